"""Every promise, checked on recorded histories of concurrent clients under random faults."""

import copy
import os
from collections import Counter
from dataclasses import replace

import pytest

from harness import Server, Variant, install
from harness.small_disk import small_disk
from harness.workspace import run
from history import faults
from history.campaign import Campaign
from history.checker import check
from history.records import Outcome, Progress

SEED = os.environ.get("SEED", "1")
SETTINGS = {"flush_delay": faults.FLUSH_DELAY, "shared_preload_libraries": "eventloom",
            "eventloom.maintenance_interval": "1s"}
# test_crash has the quick tests of crashes.
pytestmark = pytest.mark.slow

CRASHES = [faults.crash_during_a_stalled_flush, faults.crash, faults.crash_one_backend]
CONSUMED = "SELECT max(checkpoint) FROM eventloom.projection_status WHERE name = 'outbox'"
INLINED = "SELECT count(*) FROM inlined"

each_group_commit = pytest.mark.parametrize("group_commit", ["auto", "always", "off"])


def settings(group_commit):
    return {**SETTINGS, "eventloom.group_commit": group_commit}


def record(campaign, blows):
    with campaign:
        for blow in blows:
            faults.interrupt_clients(campaign)
            campaign.work()
            blow(campaign)
        campaign.work()
        campaign.wait_until(lambda: {"archive_log", "unarchive_log"} <= set(campaign.archiving),
                            "the archiver")
    return campaign.history, campaign.stored()


def survive(campaign, blows, report):
    history, stored = record(campaign, blows)
    assert {promise: how[:3] for promise, how in check(history, stored).items()} == {}
    outcomes = Counter(command.outcome.value for command in history.commands)
    queued = sum(command.queued for command in history.commands if command.answers)
    assert queued
    report(f"{len(blows)} faults, {len(stored.events)} events, {len(history.reads)} reads, "
           f"{len(stored.inlined)} projected inline, commands {dict(outcomes)}, "
           f"{queued} appended at the commit, archiving {dict(campaign.archiving)}, "
           f"errors {dict(campaign.errors)}")


@each_group_commit
def test_crashes(make_server, soak, report, group_commit):
    """The long forms of the three settings come to 207 crashes."""
    campaign = Campaign(make_server(**settings(group_commit)), f"{SEED} {group_commit}")
    survive(campaign, CRASHES * (23 if soak else 1), report)


@each_group_commit
def test_failovers(make_server, soak, report, group_commit):
    campaign = Campaign(make_server(**settings(group_commit)), f"{SEED} {group_commit}", True)
    survive(campaign, [faults.crash_during_a_stalled_flush] + [faults.fail_over] * (
        4 if soak else 1), report)


@pytest.fixture
def disk():
    with small_disk(megabytes=128) as path:
        yield path or pytest.skip("this user may not mount a tmpfs")


@each_group_commit
def test_a_full_disk(disk, make_server, soak, report, group_commit):
    # The harness keeps dynamic shared memory on this disk, and the server's own statistics crash
    # it when they cannot get more.
    server = make_server(start=False, wal_keep_size=0, min_wal_size="32MB", max_wal_size="32MB",
                         min_dynamic_shared_memory="16MB", **settings(group_commit))
    run("mv", server.data, disk)
    server.data = disk / server.data.name
    server.start()
    blows = [faults.fill_the_disk, faults.fill_the_disk_and_the_wal] * 3
    survive(Campaign(server, f"{SEED} {group_commit}"), blows if soak else blows[1:2], report)


@pytest.mark.soak
def test_a_build_without_the_barrier_is_caught(make_server, report):
    variant = Variant.from_environment()
    unsafe = install(replace(variant, cflags=f"{variant.cflags} -DEVENTLOOM_TEST_WITHOUT_BARRIER"))
    campaign = Campaign(make_server(unsafe, **SETTINGS), SEED)
    broken = check(*record(campaign, [faults.crash_during_a_stalled_flush] * 10))
    lost = [how for how in broken["durable when seen"] if how.startswith("read and lost")]
    assert lost
    report(f"10 faults, {len(lost)} reads returned an event that was then lost")


@pytest.fixture(scope="module")
def sound():
    """A real history that passes, with an example of all that the corruptions need."""
    with Server() as server:
        with Campaign(server, SEED) as campaign:
            history = campaign.history
            campaign.wait_until(lambda: batch(history) and page(history) and exact(history)
                                and campaign.db.value(CONSUMED) and campaign.db.value(INLINED),
                                "a varied history")
        recorded = history, campaign.stored()
    assert check(*recorded) == {}
    return recorded


def acknowledged(history, wanted):
    return next((c for c in history.commands if c.answers and wanted(c)), None)


def batch(history):
    return acknowledged(history, lambda command: command.size > 1 and command.writes_row)


def exact(history):
    return acknowledged(history, lambda command: command.expected is not None)


def page(history):
    return next((read for read in history.reads if len(read.events) > 2), None)


def alter_event(history, stored, **changes):
    event = batch(history).answers[0][0][-1]
    stored.events[stored.events.index(event)] = event._replace(**changes)


def alter_read(history, **changes):
    page(history).events[0] = page(history).events[0]._replace(**changes)


def repeat_stale(history):
    history.reads.append(replace(page(history), events=[], started=float("inf")))


CORRUPTIONS = [
    ("tenant order", "gap", lambda h, s: alter_event(h, s, offset=10**9)),
    ("tenant order", "skipped", lambda h, s: page(h).events.pop(1)),
    ("stream order", "versions", lambda h, s: alter_event(h, s, version=1)),
    ("stream order", "stored at", lambda h, s: setattr(exact(h), "expected", 10**9)),
    ("atomic", "whole", lambda h, s: s.events.remove(batch(h).answers[0][0][-1])),
    ("atomic", "the row", lambda h, s: s.rows.remove(batch(h).append_id)),
    ("atomic", "rolled back", lambda h, s: setattr(batch(h), "outcome", Outcome.ROLLED_BACK)),
    ("atomic", "tag index", lambda h, s: s.tagged.pop()),
    ("archive", "by tag", lambda h, s: s.found["by tag"].pop()),
    ("archive", "in the table", lambda h, s: s.found["in the table"].append(s.events[0])),
    ("retry", "twice", lambda h, s: s.events.extend(batch(h).answers[0][0])),
    ("retry", "replay", lambda h, s: batch(h).answers.append((batch(h).answers[0][0], False))),
    ("durable when seen", "acknowledged", lambda h, s: alter_event(h, s, event_id=None)),
    ("durable when seen", "committed and lost", lambda h, s: h.commands.append(
        replace(batch(h), append_id="lost", answers=[]))),
    ("durable when seen", "read and lost", lambda h, s: alter_read(h, event_id=None)),
    ("isolation", "another tenant", lambda h, s: alter_read(h, tenant="other")),
    ("isolation", "nobody", lambda h, s: alter_event(h, s, tenant="other")),
    ("commit order", "committed before", lambda h, s: repeat_stale(h)),
    ("commit order", "placed before", lambda h, s: setattr(batch(h), "started", float("inf"))),
    ("checkpoint", "ahead", lambda h, s: h.progress.append(Progress("acme", "copy", 2, 1))),
    ("checkpoint", "never got", lambda h, s: h.consumed.clear()),
    ("exactly once", "read model", lambda h, s: s.projected.append(s.projected[0])),
    ("exactly once", "read model", lambda h, s: s.projected.pop()),
    ("atomic", "inline", lambda h, s: s.inlined.append(s.inlined[0])),
    ("atomic", "inline", lambda h, s: s.inlined.pop()),
]


@pytest.mark.parametrize("promise, words, corrupt", CORRUPTIONS)
def test_the_checker_notices(sound, promise, words, corrupt):
    history, stored = copy.deepcopy(sound)
    corrupt(history, stored)
    assert any(words in how for how in check(history, stored).get(promise, []))
