"""The archive, truncation and expiry. An age is over at once or never, so no clock decides."""

from ..sessions import EVERY_TENANT, Broken, Refused, call, literal
from ..store import ADMINS, PREFIXES, READERS, STREAMS, TAGS
from ..turn import step
from .log import READABLE
from .projections import free_runners

AT_ONCE, NEVER = "00:00:00", "1 day"

# Every way to an event, for one tenant.
READS = "SELECT " + ", ".join(f"ARRAY(SELECT md5(r::text) FROM {read})" for read in (
    "eventloom.all_events r WHERE tenant = eventloom.current_tenant() ORDER BY tenant_offset",
    "eventloom.read_log(max_count => NULL) r", "eventloom.read_log(0, 7, backward => true) r",
    "eventloom.read_log(0, NULL, types => '{Paid}') r",
    "eventloom.read_log(stream_prefix => 's') r",
    f"unnest(ARRAY{[*TAGS, 'person-1']}) t, eventloom.read_log(tags => ARRAY[t]) r",
    "eventloom.list_streams() r", "eventloom.head_offset() r",
    "eventloom.list_streams() s, eventloom.read_stream(s.stream) r",
    "eventloom.list_streams() s, eventloom.load_stream(s.stream) r",
    "eventloom.read_log() e, eventloom.offset_at(e.recorded_at) r",
    "eventloom.read_log() e, eventloom.read_append(coalesce(e.append_id, 'none')) r"))

# Each event, and whether a hold, a projection or a parked event keeps it.
EVENTS = """
    SELECT stream, stream_version, tenant_offset,
           EXISTS (SELECT FROM eventloom.retention_decisions
                   WHERE tenant = e.tenant AND coalesce(hold_until > now(), decision = 'retain'))
           OR EXISTS (SELECT FROM eventloom.projection_status
                      WHERE tenant = e.tenant AND mode <> 'inline' AND checkpoint < e.tenant_offset)
           OR EXISTS (SELECT FROM eventloom.held_streams h WHERE h.tenant_offset <= e.tenant_offset
                      AND (h.tenant, h.stream) = (e.tenant, e.stream))
    FROM eventloom.all_events e WHERE tenant = '{}' ORDER BY 3"""

RULES = """SELECT stream_prefix, max_age, max_count FROM eventloom.maintenance_rules
           WHERE action = '{}' AND coalesce(tenant = '{}', true) ORDER BY tenant NULLS FIRST"""


def is_readable(turn, tenant):
    return turn.campaign.tenants.states[tenant] in READABLE


def reads(turn):
    if is_readable(turn, turn.tenant):
        return turn.look(f"SELECT {call('set_tenant', turn.tenant)}; {READS}")


def events_of(turn, tenant):
    """For each offset: the stream, the version, and whether something keeps the event."""
    return {int(offset): (stream, int(version), kept == "t")
            for stream, version, offset, kept in turn.look(EVENTS.format(tenant))}


def in_table(turn, tenant):
    return [int(offset) for (offset,) in turn.look(
        f"SELECT tenant_offset FROM eventloom.events WHERE tenant = '{tenant}' ORDER BY 1")]


def move_events(turn, procedure, is_archived):
    offsets, table = list(events_of(turn, turn.tenant)), in_table(turn, turn.tenant)
    before = reads(turn)
    offset = turn.pick(0, *offsets, *offsets[-3:], 1000)
    turn.campaign.call(turn, f"CALL {call(procedure, turn.tenant, offset)}")
    if reads(turn) != before:
        raise Broken("archiving_changes_no_read", f"{before} became {reads(turn)}")
    wanted = [each for each in offsets if not is_archived(each <= offset, each not in table)]
    if in_table(turn, turn.tenant) != wanted:
        raise Broken("archiving_ends_at_the_offset", f"{in_table(turn, turn.tenant)}, not {wanted}")


@step(5, ADMINS, "LM005", commits=True, prefers=READABLE, clears_way=0.85)
def archive_log(turn):
    move_events(turn, "archive_log", lambda is_before, was_archived: is_before or was_archived)


@step(1.5, ADMINS, "LM005", commits=True, prefers=READABLE, clears_way=0.85)
def unarchive_log(turn):
    move_events(turn, "unarchive_log", lambda is_before, was_archived: is_before and was_archived)


def change_rule(turn, routine, *arguments):
    """Rules for all tenants are locked as a tenant's rows are."""
    turn.touches.add("rules")
    turn.select(routine, *arguments, tenant=turn.pick(None, turn.tenant, turn.tenant))


@step(1.5, ADMINS, "LM005", prefers=READABLE)
def set_expiry(turn):
    change_rule(turn, "set_expiry", turn.pick(*PREFIXES), *turn.pick(
        (None, 0), (None, 1), (None, 3), (AT_ONCE, None), (NEVER, None), (NEVER, 2)))


@step(0.7, ADMINS, "LM005", prefers=READABLE)
def drop_expiry(turn):
    change_rule(turn, "drop_expiry", turn.pick(*PREFIXES))


@step(0.7, ADMINS, "LM005", prefers=READABLE)
def set_archiving(turn):
    change_rule(turn, "set_archiving", turn.pick(AT_ONCE, NEVER, None))


def due(turn, tenant, events):
    rules = {prefix: rule for prefix, *rule in turn.look(RULES.format("expire", tenant))}
    versions = {stream: version for stream, version, _ in events.values()}

    def is_due(stream, version, _):
        prefixes = [prefix for prefix in rules if stream.startswith(prefix)]
        if not prefixes or stream == "$redactions":
            return False
        max_age, max_count = rules[max(prefixes, key=len)]
        later = versions[stream] - version
        return max_age == AT_ONCE or max_count is not None and later >= int(max_count)

    return {offset for offset, event in events.items() if is_due(*event)}


def check_removed(turn, tenant, before, asked):
    """Just those have gone that were asked for and that nothing keeps."""
    gone = before.keys() - events_of(turn, tenant).keys()
    if gone != (wanted := {offset for offset in asked if not before[offset][2]}):
        raise Broken("removal_is_exact", f"in {tenant}: {sorted(gone)}, not {sorted(wanted)}")
    turn.campaign.removed += len(gone)


@step(1.2, ADMINS, commits=True, every_tenant=True)
def run_maintenance(turn):
    """It would wait two seconds for each locked tenant. Readers of old snapshots stay."""
    turn.transactions.commit_all(turn.transactions.in_the_way({EVERY_TENANT}, None))
    turn.campaign.tenants.refresh()
    before = {tenant: events_of(turn, tenant) for tenant in turn.campaign.tenants.states
              if is_readable(turn, tenant)}
    turn.campaign.call(turn, "CALL eventloom.run_maintenance()")
    for tenant, events in before.items():
        check_removed(turn, tenant, events, due(turn, tenant, events))
        rules = turn.look(RULES.format("archive", tenant))
        if rules and rules[-1][1] == AT_ONCE and (left := in_table(turn, tenant)):
            raise Broken("old_events_are_archived", f"in tenant {tenant}: {left}")


@step(2, ADMINS, "LM005 LM009 22023", needs_read_committed=True, prefers=READABLE,
      stops_runners=True, clears_way=0.5)
def truncate_stream(turn):
    before, is_committed = events_of(turn, turn.tenant), not turn.session.transaction
    if not (events := [event for event in before.values() if event[0] != "$redactions"]):
        return False
    stream, version, kept = turn.pick(*[event for event in events if not event[2]] * 5, *events)
    try:
        turn.select("truncate_stream", turn.tenant, stream, version + 1, "too long")
    except Refused as refusal:
        if is_committed and refusal.sqlstate in ("22023", None if kept else "LM009"):
            raise Broken("removal_is_exact", refusal) from None
        raise
    if is_committed:
        check_removed(turn, turn.tenant, before, {
            offset for offset, event in before.items()
            if event[0] == stream and event[1] <= version})


@step(2.5, ("shop",), "LM005 LM008 LM009", needs_read_committed=True, commits=True,
      every_tenant=True, clears_way=1)
def catch_up_and_remove(turn):
    """Single steps seldom bring every projection and consumer far enough."""
    free_runners(turn)
    turn.run("CALL eventloom.run_projections()")
    turn.run_in_scope(
        """SELECT eventloom.save_checkpoint(n, v, eventloom.checkpoint(n, v),
                                            eventloom.head_offset())
           FROM (VALUES ('mailer', 1), ('mailer', 2), ('indexer', 1)) p (n, v)""",
        "SELECT hand_over(token, 0) FROM (SELECT DISTINCT token FROM in_hand ORDER BY 1) c")
    for _ in turn.campaign.tenants.states:
        turn.run("SELECT hand_over(pick_up(100, '1 day', 100), 0)")
    return turn.pick(truncate_stream, run_maintenance)(turn)


@step(1, READERS, "LM005", prefers=READABLE, only_reads=True)
def load_what_is_left(turn):
    """Whoever folds a stream is told if its start is missing."""
    stream = literal(turn.pick(*STREAMS))
    if wrong := turn.run_in_scope(f"""
            SELECT * FROM eventloom.first_version({stream}) first,
                 (SELECT type, stream_version FROM eventloom.load_stream({stream}) LIMIT 1) l
            WHERE CASE type WHEN '$snapshot' THEN stream_version < first - 1
                            WHEN '$truncated' THEN stream_version <> first - 1
                            ELSE (stream_version, first) <> (1, 1) END"""):
        raise Broken("missing_history_is_told", wrong)
