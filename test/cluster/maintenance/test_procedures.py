"""The procedures report, can be stopped, and let no tenant hold up another."""

import re
import time

import pytest

from harness import raises_sqlstate, wait_until

from .store import APPEND, ARCHIVE, MAINTAIN, UNARCHIVE, in_thread

# The first holds the tenant's lock, and the second only the row of an event.
HOLDS = {"append": """SELECT append('s1', 'any', NULL, '{"type": "T"}')""",
         "snapshot": "SELECT save_snapshot('s1', 1, '{}')"}


def test_the_last_notice_has_the_totals(store):
    store.fill(1200)
    store.archive(1100)
    store.admin.execute("CALL unarchive_log('a', 50)")
    store.keep(100)
    store.admin.execute("SELECT set_archiving('0', 'a')")
    store.admin.execute(MAINTAIN)
    assert {"archived 1100 events", "brought back 1050 events"} <= set(store.messages)
    assert store.messages[-1] == "removed 700 events and archived 500"


@pytest.mark.slow
def test_a_long_call_reports_its_progress(store):
    store.fill(1200)
    with store.stopped_in(ARCHIVE) as running:
        time.sleep(2)  # the interval of the reports
    running.result(60)
    assert (store.messages[0], store.messages[-1]) == (
        "archived 1000 events", "archived 1200 events")


@pytest.mark.parametrize("call", [ARCHIVE, UNARCHIVE, MAINTAIN])
def test_a_cancelled_step_leaves_no_trace(store, call):
    store.fill(100)
    store.archive(40)
    store.keep(1)
    before = store.log()
    with store.stopped_in(call) as running:
        store.admin.cancel()
        with raises_sqlstate("57014"):
            running.result(60)
    assert (store.log(), store.in_table()) == (before, 60)
    assert store.admin.execute("""
        SELECT current_setting('session_replication_role'), current_setting('synchronous_commit'),
               current_setting('lock_timeout'), current_user::text""").fetchall() == [
        ("origin", "on", "0", store.admin_role)]
    store.admin.execute(call)
    assert store.in_table() == {ARCHIVE: 0, UNARCHIVE: 100, MAINTAIN: 5}[call]


def test_a_cancelled_call_keeps_its_finished_steps(store):
    store.fill(1200)
    with store.db.connect() as holder, holder.transaction():
        holder.execute("SELECT FROM eventloom.events WHERE tenant_offset = 1100 FOR SHARE")
        running = in_thread(store.archive)
        wait_until(lambda: store.in_table() == 200 and store.is_waiting(store.admin))
        wait_until(lambda: store.admin.cancel() or running.done())
        with raises_sqlstate("57014"):
            running.result()
    assert (store.offsets(), store.in_table()) == (list(range(1, 1201)), 200)


@pytest.mark.parametrize("hold", HOLDS)
def test_lock_timeout(store, hold):
    store.fill(10)
    store.admin.execute("SET lock_timeout = '300ms'; SET statement_timeout = '10s'")
    with store.writer.transaction():
        store.writer.execute(HOLDS[hold])
        with raises_sqlstate("55P03"):
            store.archive(10)
    assert store.in_table() == len(store.offsets())


@pytest.mark.parametrize("hold", HOLDS)
def test_archiving_outwaits_an_open_transaction(store, hold):
    store.fill(10)
    with store.writer.transaction():
        store.writer.execute(HOLDS[hold])
        running = in_thread(store.archive, 10)
        wait_until(lambda: store.is_waiting(store.admin))
        store.writer.execute(APPEND, ["s2", None])
    running.result(60)
    assert store.in_table() == len(store.offsets()) - 10


@pytest.mark.parametrize("hold", HOLDS)
def test_an_open_transaction_holds_up_only_its_own_tenant(store, hold):
    store.admin.execute("SET statement_timeout = '10s'")
    for tenant in "ac":
        store.fill(20, tenant)
        store.keep(1, tenant)
    with store.writer.transaction(force_rollback=True):
        store.writer.execute(HOLDS[hold])
        store.admin.execute(MAINTAIN)
    assert 'tenant "a" is locked, and is left for the next run' in store.messages
    assert (store.in_table("a"), store.in_table("c")) == (20, 5)
    store.admin.execute(MAINTAIN)
    assert store.in_table("a") == 5


def test_a_failing_tenant_holds_up_no_other(store):
    for tenant in "ac":
        store.fill(20, tenant)
        store.keep(1, tenant)
    store.archive()
    store.db.execute("UPDATE eventloom.archive_segments SET checksum = checksum + 1")
    with raises_sqlstate("XX001", 'offsets 1 to 20 of tenant "a"'):
        store.admin.execute(MAINTAIN)
    assert re.match('maintenance of tenant "a" has failed', store.messages[-1])
    assert store.in_table("c") == 5


def test_a_redaction_keeps_a_snapshot_that_stands_for_removed_events_and_says_so(store):
    store.fill(20)
    store.writer.execute("SELECT save_snapshot('s1', 2, '1'), save_snapshot('s2', 2, '2')")
    store.admin.execute("SELECT truncate_stream('a', 's1', 3, 'summed up')")
    store.admin.execute("""SELECT redact_events('a', '{"types": ["T"]}', '{/data/secret}', 'r')""")
    assert store.db.execute("SELECT stream FROM eventloom.snapshots") == [("s1",)]
    assert 'may have the values: those of stream "s1"' in store.messages[-1]


def test_a_rule_cannot_reach_into_the_future_nor_take_over_unannounced(store):
    with raises_sqlstate("22023", "negative part"):
        store.admin.execute("SELECT set_expiry('s', '-1 year 361 days')")
    store.admin.execute("SELECT set_expiry('', '1 day'), set_expiry('s', '9 years')")
    before = store.db.value("SELECT max(set_at) FROM eventloom.default_rules")
    store.admin.execute("SELECT drop_expiry('s')")
    assert store.messages == ['the streams that begin with "s" now follow the rule for ""']
    assert store.db.value("SELECT set_at FROM eventloom.default_rules") > before
