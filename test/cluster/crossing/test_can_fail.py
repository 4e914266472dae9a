"""The campaign notices each kind of damage, and the faults of the last release."""

import dataclasses
import re

import pytest

from harness import Server, release
from harness.marks import runs_once

from . import closing
from .bystander import BYSTANDER
from .campaign import Campaign
from .change_invariants import CHANGE_INVARIANTS
from .invariants import INVARIANTS
from .past_invariants import PAST_INVARIANTS
from .queued import NOTE
from .sessions import Broken, as_sql
from .steps import STEPS
from .steps.maintenance import check_removed, events_of
from .steps.redaction import check_still_redacted, events_where
from .steps.transfer import adopt_place_of_group, delivered
from .store import SERVER_SETTINGS
from .turn import Step, Turn
from .work_invariants import WORK_INVARIANTS

pytestmark = pytest.mark.slow

ID_FROM_THE_SERVER = r"\w{8}-\w{4}-7\w{3}-\w{4}-\w{12}"
FIRST = "stream = 's4' AND stream_version = 1"
FIRED = "(SELECT id FROM alarms WHERE due_at < now())"

# They are done to the bystander, the only tenant of a campaign that has taken no step.
CORRUPTIONS = [
    ("offsets_have_no_gap", f"DELETE FROM eventloom.events WHERE {FIRST}"),
    ("versions_have_no_gap", f"UPDATE eventloom.events SET stream_version = 2 WHERE {FIRST}"),
    ("offsets_have_no_gap", "DELETE FROM eventloom.archive_segments"),
    ("archive_is_the_start", "UPDATE eventloom.log_starts SET archived_through = 3"),
    ("archived_streams_are_listed", "DELETE FROM eventloom.archived_streams"),
    ("removals_are_counted", "UPDATE eventloom.log_starts SET removed_events = 1"),
    ("tags_are_indexed", "DELETE FROM eventloom.event_tags WHERE tag = 'blue'"),
    ("tags_are_indexed", "UPDATE eventloom.events SET tags = '{}'"),
    ("inline_models_fold_log", "UPDATE tallies SET amount = amount + 1 WHERE version = 1"),
    ("inline_models_fold_log", "DELETE FROM tallies WHERE version = 1 AND stream = 's1'"),
    ("async_models_fold_log", "UPDATE tallies SET offsets = offsets || offsets WHERE version = 2"),
    ("async_models_fold_log", "DELETE FROM eventloom.checkpoints"),
    ("only_poison_stops_a_model", "UPDATE eventloom.checkpoints SET attempts = 1"),
    ("nothing_is_ahead_of_log", "UPDATE eventloom.checkpoints SET tenant_offset = 1000"),
    ("nothing_is_ahead_of_log", "UPDATE eventloom.snapshots SET stream_version = 1000"),
    ("erased_stays_erased", "UPDATE eventloom.events SET type = '$erased' WHERE stream = 's2'"),
    ("ids_and_metadata_are_as_given", f"""UPDATE eventloom.events SET data = jsonb_build_object(
        'given', '{{"metadata": {{"user": 1}}}}' || jsonb_build_object('event_id', event_id))
        WHERE {FIRST}"""),
    ("tables_replay_events", "UPDATE accounts SET balance = -1"),
    ("tables_replay_events", "DELETE FROM devices"),
    ("tables_replay_events", f"INSERT INTO devices VALUES ('{BYSTANDER}', 9)"),
    ("tables_replay_events", """UPDATE eventloom.events SET data = data || '{"old": {}}'"""),
    ("group_loses_nothing", "DELETE FROM eventloom.group_claims"),
    ("group_loses_nothing", "DELETE FROM eventloom.held_streams"),
    ("group_loses_nothing", "UPDATE eventloom.group_states SET passed = 1"),
    ("group_loses_nothing", "UPDATE deliveries SET offsets = offsets || offsets"),
    ("stream_has_one_worker", """INSERT INTO eventloom.group_claims
        SELECT tenant, name, version, 1, lease, lease_until, streams, versions, offsets, attempts
        FROM eventloom.group_claims"""),
    ("claims_are_as_told", "DELETE FROM in_hand WHERE stream = 's5'"),
    ("array_handler_gets_each_event_once", "UPDATE bulks SET offsets = offsets[2:]"),
    ("array_handler_gets_each_event_once",
     "UPDATE bulks SET offsets = ARRAY(SELECT unnest(offsets) ORDER BY 1 DESC)"),
    ("late_start_gets_each_event_once", """
        UPDATE eventloom.projections SET name = 'recent' WHERE name = 'bulk';
        UPDATE eventloom.checkpoints SET name = 'recent' WHERE name = 'bulk';
        INSERT INTO recents TABLE bulks;
        INSERT INTO eventloom.starts VALUES ('bystander', 'recent', 1, 1)"""),
    ("only_poison_is_parked", "UPDATE eventloom.held_streams SET name = 'bulk'"),
    ("timer_fires_once", f"UPDATE eventloom.events SET event_id = {FIRED} WHERE {FIRST}"),
    ("timer_fires_once",
     f"UPDATE eventloom.timers SET events = jsonb_build_object('event_id', {FIRED})"),
    ("timer_is_never_early", "UPDATE alarms SET due_at = '3000-01-01'"),
    ("timer_keeps_its_expectation", "UPDATE alarms SET expected = expected + 1"),
    ("withdrawn_timer_is_gone", f"UPDATE alarms SET fate = 'withdrawn' WHERE id = {FIRED}"),
    ("withdrawn_timer_is_gone", "UPDATE alarms SET fate = 'replaced'"),
    ("timer_is_not_lost", "DELETE FROM eventloom.timers"),
    ("inline_models_fold_log", f"""UPDATE eventloom.events
        SET type = 'Billed', data = '{{"cents": 300}}' WHERE {FIRST}"""),
    ("rules_hold", f"""UPDATE eventloom.events
        SET type = 'Metered', data = '{{"amount": 0}}' WHERE {FIRST}"""),
    ("redacted_stays_redacted", f"""UPDATE eventloom.events SET stream = '$redactions',
        data = '{{"offsets": [1], "paths": ["/data/amount"]}}' WHERE {FIRST}"""),
    ("snapshots_keep_no_redacted_value", f"""UPDATE eventloom.snapshots SET state = (
        SELECT jsonb_build_object('emails_of', ARRAY[event_id]) FROM eventloom.events
        WHERE {FIRST})"""),
]


@pytest.fixture(scope="module")
def shared():
    with Server(**SERVER_SETTINGS) as server:
        yield Campaign(server, "1")


@pytest.fixture
def damage(shared):
    """Runs statements, without triggers, whose effect only the inspector sees."""
    shared.inspector.run("BEGIN; SET LOCAL session_replication_role = replica")
    yield shared.inspector.run
    shared.inspector.run("ROLLBACK")


@pytest.fixture
def campaign(make_server):
    return Campaign(make_server(**SERVER_SETTINGS), "1")


def broken_in(campaign, state="active"):
    return [broken.invariant for broken in campaign.invariants.check(BYSTANDER, state)]


def test_each_invariant_has_a_corruption():
    assert {invariant for invariant, _ in CORRUPTIONS} == {
        *INVARIANTS, *WORK_INVARIANTS, *CHANGE_INVARIANTS, *PAST_INVARIANTS}


@pytest.mark.parametrize("invariant, corruption", CORRUPTIONS)
def test_an_invariant_fails(shared, damage, invariant, corruption):
    assert broken_in(shared) == []
    damage(corruption)
    assert invariant in broken_in(shared)


def test_rows_that_outlive_a_deletion(shared, damage):
    assert broken_in(shared, "deleted") == []
    damage(f"""INSERT INTO eventloom.audit
               VALUES (now(), 'shop', 'delete_tenant', '{BYSTANDER}', '{{"complete": true}}')""")
    assert broken_in(shared, "deleted") == ["deletion_leaves_nothing"]


def test_a_restore_that_drops_the_events_in_flight(shared, damage):
    turn = Turn(shared, STEPS[0], shared.sessions[0], BYSTANDER)
    before = delivered(turn)
    adopt_place_of_group(turn, before)
    damage("DELETE FROM eventloom.group_claims")
    with pytest.raises(Broken, match="restore_skips_no_delivery"):
        adopt_place_of_group(turn, before)


@pytest.mark.parametrize("where", ["is_stored", "NOT is_stored"])
def test_a_restore_that_brings_a_value_back(shared, where):
    turn = Turn(shared, STEPS[0], shared.sessions[0], BYSTANDER)
    with pytest.raises(Broken, match="restore_repeats_redactions"):
        check_still_redacted(turn, set(events_where(turn, where)))


def test_a_removal_that_is_not_as_asked(shared, damage):
    turn = Turn(shared, STEPS[0], shared.sessions[0], BYSTANDER)
    before = events_of(turn, BYSTANDER)
    check_removed(turn, BYSTANDER, before, set(before))     # the indexer keeps them all
    damage(f"DELETE FROM eventloom.events WHERE {FIRST}")
    with pytest.raises(Broken, match="removal_is_exact"):
        check_removed(turn, BYSTANDER, before, set(before))


def test_a_blocked_bystander(shared, damage):
    shared.bystander.check_not_blocked()
    damage("SELECT FROM eventloom.checkpoints FOR UPDATE")
    with pytest.raises(Broken, match="bystander_not_blocked: 55P03"):
        shared.bystander.check_not_blocked()


def test_a_queued_event_that_the_commit_does_not_store(shared):
    session, event_id = shared.sessions[0], "00000000-0000-0000-0000-000000000001"
    shared.transactions.begin(session, session.level, guards_each_step=False)
    session.transaction.queued.add((BYSTANDER, event_id))
    session.run(NOTE.format(event_id))
    with pytest.raises(Broken, match="commit_stores_the_queue"):
        shared.transactions.end(session.transaction, "COMMIT")


def test_the_checks_of_the_whole_store(campaign):
    campaign.db.execute("UPDATE notes SET body = 'theirs'")
    with pytest.raises(Broken, match="bystander_unchanged"):
        campaign.sweep()

    campaign.db.execute("CREATE UNIQUE INDEX ON orders (id)")
    with pytest.raises(Broken, match="validator_is_clean"):
        closing.check_validator(campaign.db)

    campaign.db.execute("SET session_replication_role = replica; DELETE FROM orders")
    with pytest.raises(Broken, match="dump_restores: .*foreign key"):
        closing.check_dump(campaign.db)

    campaign.db.execute("CREATE FUNCTION eventloom.novelty() RETURNS int RETURN 1")
    assert "eventloom.novelty()" in campaign.never_succeeded()


def test_an_unexpected_error_shows_the_seed_and_the_statements(make_server):
    def divide(turn):
        turn.run("SELECT 1 / 0")

    campaign = Campaign(make_server(**SERVER_SETTINGS), "7",
                        [Step(divide, 1, ("api",), prefers=(None,))])
    with pytest.raises(AssertionError, match='(?s)divide gets 22012.*Seed "7".*\nSELECT 1 / 0;'):
        campaign.run(1)


def test_a_seed_gives_the_same_sequence(make_server, campaign):
    other = Campaign(make_server(**SERVER_SETTINGS), campaign.seed)
    campaign.take(100)
    other.take(100)
    first, second = (re.sub(ID_FROM_THE_SERVER, "", as_sql(each.transcript))
                     for each in (campaign, other))
    assert first == second


FAULTS_OF_RELEASE = {
    "bystander_unchanged",          # a trigger that fires in a deletion sees every tenant's rows
    "inline_models_fold_log",       # at REPEATABLE READ a handler misses what others committed
    "reads_skip_nothing",           # there, read_log shows its own append after a gap
    "tables_replay_events",         # capturing a table again drops its pending events
    "close_account gets 55P03",     # a deletion waits for the writers of another tenant
}

# The steps that lead to them, with weights that make the test short.
WEIGHTS = {"create_tenant": 20, "forget_tenant": 20, "begin": 20, "end": 15,
           "end_what_holds_others_up": 20, "append_to_young_stream": 30, "append_and_read_log": 8,
           "place_order": 8, "insert_captured": 4, "capture_after_change": 2, "close_account": 2}


@runs_once
@pytest.mark.skipif(not release.is_available(), reason=release.MISSING)
def test_the_release_fails(make_server):
    """It goes on after each failure, until it has met all that are known."""
    steps = [dataclasses.replace(step, weight=WEIGHTS[step.name])
             for step in STEPS if step.name in WEIGHTS]
    campaign = Campaign(make_server(release.install_release(), **SERVER_SETTINGS), "1", steps)
    found = set()
    while not found >= FAULTS_OF_RELEASE and campaign.taken < 10_000:
        try:
            campaign.take(1)
        except Broken as broken:
            found.add(broken.invariant)
    assert found >= FAULTS_OF_RELEASE
