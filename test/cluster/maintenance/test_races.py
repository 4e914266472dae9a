"""What happens in the middle of a step. The step gives way, and brings back no payload."""

import random

import psycopg
import pytest

from harness import raises_sqlstate, wait_until

from .store import APPEND, ARCHIVE, FILL, MAINTAIN, UNARCHIVE, column, in_thread, rows, value

CALLS = [ARCHIVE, UNARCHIVE, MAINTAIN]
ERASE = "SELECT erase_stream('a', 's1', 'asked')"
REDACT = """SELECT redact_events('a', '{"types": ["T"]}', '{/data/secret}', 'asked', 's1')"""
SECRETS = """SELECT count(*) FROM eventloom.all_events
             WHERE tenant = 'a' AND data ->> 'secret' = 'of s1'"""

# The first archiving in a tenant differs: the others cannot see yet that it has a past.
each_step = pytest.mark.parametrize("call, archived", [
    (ARCHIVE, 0), (ARCHIVE, 40), (UNARCHIVE, 40), (MAINTAIN, 0), (MAINTAIN, 40)])


@pytest.fixture
def rival(store, archived):
    """A second administrator, in a store of 100 events whose rule would leave the last 75."""
    store.fill(100)
    store.archive(archived)
    store.keep(15)
    return store.connect(store.admin_role, tenant="")


def left_by(call, head=100):
    return list(range(26 if call == MAINTAIN else 1, head + 1))


@each_step
def test_appends_and_retries_do_not_wait(store, rival, call):
    with store.stopped_in(call) as running:
        store.writer.execute("SET lock_timeout = '10s'")
        assert rows(store.writer, APPEND, ["other", "new"]) == [(1, 101, False)]
        assert rows(store.writer, """
            SELECT tenant_offset, was_idempotent_replay FROM append('s1', 0, 'id1',
                '{"type": "T", "data": {"n": 1, "secret": "of s1"}, "tags": ["k1"]}')
            """) == [(1, True)]
        with raises_sqlstate("LM001"):
            store.writer.execute("""SELECT append('s1', 0, NULL, '{"type": "T"}')""")
    running.result(60)
    assert store.offsets() == left_by(call, 101)


@each_step
@pytest.mark.parametrize("change", [ERASE, REDACT], ids=["erase", "redact"])
def test_a_payload_stays_gone(store, rival, call, change):
    assert store.race(call, rival, change) == [(20,)]
    assert store.db.value(SECRETS) == 0
    store.admin.execute(UNARCHIVE)
    assert store.db.value(SECRETS) == 0
    assert store.offsets()[-70:] == list(range(32, 102))


@each_step
def test_a_snapshot(store, rival, call):
    """That of version 2 is useless once the rule has removed version 3."""
    store.race(call, store.writer, "SELECT save_snapshot('s1', 2, '{}')")
    loaded = rows(store.writer, "SELECT type, stream_version FROM load_stream('s1')")
    start = ("$truncated", 5) if call == MAINTAIN else ("$snapshot", 2)
    assert loaded == [start, *(("T", version) for version in range(start[1] + 1, 21))]


@pytest.mark.parametrize("archived", [0, 40])
def test_an_erasure_waits_for_a_snapshot_of_an_event_that_leaves(store, rival):
    with store.writer.transaction():
        assert value(store.writer, """SELECT save_snapshot('s1', 12, '"of s1"')""")
        archiving = in_thread(store.archive)
        wait_until(lambda: archiving.done() or store.is_waiting(store.admin))
        erasing = in_thread(rows, rival, ERASE)
        wait_until(lambda: erasing.done() or store.is_waiting(rival))
    archiving.result(60)
    erasing.result(60)
    assert store.db.value("SELECT count(state) FROM eventloom.snapshots") == 0
    assert store.db.value(SECRETS) == 0


@each_step
def test_a_restore(store, rival, call):
    rival.execute("CREATE TABLE backup AS SELECT export_tenant('a') AS record")
    exported = store.log()
    store.writer.execute(APPEND, ["later", None])
    store.race(call, rival, "CALL restore_tenant('a', 'backup')")
    store.admin.execute(call)
    assert store.log() == exported[left_by(call)[0] - 1:]
    assert rows(store.writer, APPEND, ["s1", None]) == [(21, 101, False)]


@each_step
def test_a_deletion(store, rival, call):
    rival.execute("SELECT suspend_tenant('a'), decide_retention('a', 'delete', 'gone')")
    with store.stopped_in(call) as running:
        deleting = in_thread(rival.execute, "CALL delete_tenant('a')")
        wait_until(lambda: deleting.done() or store.is_waiting(rival))
    deleting.result(60)
    error = running.exception(60)
    assert error is None or (call != MAINTAIN and error.sqlstate == "LM005")
    for table in ("events", "event_tags", "archive_segments", "archive_keys", "archived_streams",
                  "removed_streams", "log_starts", "tenant_rules"):
        assert store.db.value(f"SELECT count(*) FROM eventloom.{table} WHERE tenant = 'a'") == 0


@each_step
def test_a_second_archiver(store, rival, call):
    before = store.log()
    store.race(call, rival, ARCHIVE)
    assert store.log() == before[left_by(call)[0] - 1:]
    assert store.db.value("""SELECT coalesce(sum(events), 0) FROM eventloom.archive_segments
                          """) + store.in_table() == len(left_by(call))


@pytest.mark.parametrize("archived", [0, 40])
@pytest.mark.parametrize("keeper", [
    "SELECT decide_retention('a', 'retain', 'a lawsuit', now() + '1 day')",
    "SELECT decide_retention('a', 'retain', 'for good')",
    "SELECT create_projection('late', 1, mode => 'external')",
    "SELECT replay_projection('a', 'done', 1)"])
def test_nothing_is_removed_under_an_open_transaction_that_needs_it(store, rival, keeper):
    rival.execute("SELECT create_projection('done', 1, mode => 'external')")
    store.writer.execute("SELECT save_checkpoint('done', 1, 0, 100)")
    with rival.transaction():
        rival.execute(keeper)
        running = in_thread(store.admin.execute, MAINTAIN)
        wait_until(lambda: running.done() or store.is_waiting(store.admin))
    running.result(60)
    assert len(store.offsets()) == 100


def test_a_hold_keeps_back_no_other_tenant_until_its_transaction_has_very_many(store):
    hold = "SELECT decide_retention(%s, 'retain', 'lawsuit')"
    truncate = "SELECT truncate_stream(%s, 'none', 1, 'old')"
    store.admin.execute("SELECT create_tenant('t' || n) FROM generate_series(1, 1000) n")
    store.admin.execute("SET lock_timeout = '100ms'")
    with store.connect(store.admin_role, tenant="") as lawyer, lawyer.transaction():
        for n in 20 * [1] + list(range(1, 61)):
            lawyer.execute(hold, [f"t{n}"])
        for n in range(61, 200):
            with raises_sqlstate("22023", "has no stream"):
                store.admin.execute(truncate, [f"t{n}"])
        for n in range(61, 1001):
            lawyer.execute(hold, [f"t{n}"])
        assert store.db.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") < 100
        for tenant in ("t1", "t1000"):
            with raises_sqlstate("55P03"):
                store.admin.execute(truncate, [tenant])


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_hold_locks_its_tenant_alone_after_a_savepoint_and_when_prepared(store, level):
    hold = "SELECT decide_retention('a', 'retain', 'lawsuit')"
    store.fill(20)
    store.fill(20, "c")
    store.admin.execute("SET lock_timeout = '100ms'")
    lawyer = store.connect(store.admin_role, tenant="")
    with lawyer.transaction(force_rollback=True):   # its lock on the store is not remembered
        lawyer.execute("SELECT create_projection('late', 1, mode => 'external')")
    lawyer.execute(f"""BEGIN ISOLATION LEVEL {level}; SAVEPOINT s; {hold}; ROLLBACK TO s; {hold};
                       PREPARE TRANSACTION 'hold'""")
    try:
        assert value(store.admin, "SELECT truncate_stream('c', 's1', 3, 'old')") == 2
        with raises_sqlstate("55P03"):
            store.admin.execute("SELECT truncate_stream('a', 's1', 3, 'old')")
    finally:
        lawyer.execute("COMMIT PREPARED 'hold'")
    with raises_sqlstate("LM009"):
        store.admin.execute("SELECT truncate_stream('a', 's1', 3, 'old')")
    assert len(store.offsets()) == 20


@pytest.mark.parametrize("archived", [0, 40])
def test_a_rebuild_waits_for_a_truncation_and_is_refused(store, rival):
    rival.execute("""CREATE TABLE seen (tenant text, n bigint); SELECT protect_table('seen');
                     CREATE FUNCTION see(e envelope) RETURNS void LANGUAGE sql
                         AS 'INSERT INTO seen VALUES (e.tenant, e.tenant_offset)';
                     SELECT create_projection('seen', 1, 'see', tables => '{seen}')""")
    rival.execute("CALL run_projections()")
    with rival.transaction():
        rival.execute("SELECT truncate_stream('a', 's1', 5, 'old')")
        running = in_thread(store.admin.execute, "CALL rebuild_projection('seen', 1, 'a')")
        wait_until(lambda: running.done() or store.is_waiting(store.admin))
    assert running.exception(60).sqlstate == "LM009"
    assert store.db.value("SELECT count(*) FROM seen WHERE tenant = 'a'") == 100


def test_everything_at_once(store, soak):
    """A deadlock would reach one of the clients as an error."""
    store.fill(300)
    store.keep(100)
    erased = []

    def maintain(seed):
        choices = random.Random(seed)
        with store.connect(store.admin_role) as conn:
            while not erasing.done():
                conn.execute(choices.choice(CALLS))

    def write():
        with store.connect() as conn:
            while not erasing.done():
                conn.execute(FILL, [5])
                try:
                    conn.execute("""SELECT save_snapshot(%s, 1, '"private"')""",
                                 [f"p{len(erased)}"])
                except psycopg.Error as error:
                    assert error.sqlstate in ("LM006", "22023")

    def erase():
        for n in range(300 if soak else 12):
            store.writer.execute("""SELECT append(%s, 0, NULL, '{"type": "P", "data": "private"}')
                                 """, [f"p{n}"])
            store.admin.execute(REDACT)
            store.admin.execute("SELECT erase_stream('a', %s, 'asked')", [f"p{n}"])
            erased.append(n)

    erasing = in_thread(erase)
    for client in [erasing, in_thread(write), in_thread(maintain, 1), in_thread(maintain, 2)]:
        client.result(1200)
    assert value(store.writer, """SELECT count(*) FROM all_events WHERE data = '"private"'""") == 0
    assert store.db.value("SELECT count(state) FROM eventloom.snapshots") == 0
    assert column(store.writer, """
        SELECT stream FROM read_log(0, NULL) GROUP BY stream
        HAVING count(*) <> stream_version(stream) - first_version(stream) + 1""") == []
    assert len(store.offsets()) + store.db.value(
        "SELECT coalesce(sum(removed_events), 0) FROM eventloom.log_starts") == value(
            store.writer, "SELECT head_offset()")
