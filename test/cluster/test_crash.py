"""Durable when seen, in fixed interleavings. test_history.py checks it in random ones."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import Variant, install, raises_sqlstate, wait_until, wait_until_blocked

EVENT = """'{"type": "A", "tags": ["t"]}'"""

# Every way to learn of an event. The store has one stream, so each returns the last offset seen.
READS = {
    "read_stream": "SELECT max(tenant_offset) FROM eventloom.read_stream('s')",
    "read_stream backward":
        "SELECT tenant_offset FROM eventloom.read_stream('s', max_count => 1, backward => true)",
    "read_log": "SELECT max(tenant_offset) FROM eventloom.read_log()",
    "read_log by tag": "SELECT max(tenant_offset) FROM eventloom.read_log(tags => '{t}')",
    "read_query": """SELECT max(tenant_offset) FROM eventloom.read_query('{"tags": ["t"]}')""",
    "stream_version": "SELECT eventloom.stream_version('s')",
    "head_offset": "SELECT eventloom.head_offset()",
    "list_streams": "SELECT stream_version FROM eventloom.list_streams()",
    "events": "SELECT max(tenant_offset) FROM eventloom.events",
    "event_tags": "SELECT max(tenant_offset) FROM eventloom.event_tags",
    "replay": f"SELECT tenant_offset FROM eventloom.append('s', 'any', 'new', {EVENT})",
}

OLDER_READS = [
    "SELECT max(tenant_offset) FROM eventloom.read_stream('s', to_version => 1)",
    "SELECT max(tenant_offset) FROM eventloom.read_log(up_to => 1)",
    "SELECT tenant_offset FROM eventloom.events WHERE tenant_offset = 1",
]


def append(conn, append_id):
    query = f"SELECT tenant_offset FROM eventloom.append('s', 'any', %s, {EVENT})"
    return conn.execute(query, [append_id]).fetchone()[0]


def append_old_event(conn):
    """PostgreSQL keeps one commit position for 32 transactions, so the event needs that margin."""
    append(conn, "old")
    for _ in range(32):
        conn.execute("BEGIN; SELECT pg_current_xact_id(); ROLLBACK")


def read(conn, query):
    return conn.execute(query).fetchone()[0]


def returned(future):
    return future.done() and future.exception() is None


@pytest.fixture
def pool():
    """Threads for calls that block. They end when their server does."""
    threads = ThreadPoolExecutor(len(READS) + 2)
    yield threads
    threads.shutdown(wait=False)


def crash_with_an_event_in_the_wal_buffers(server, pool):
    """Return the reads and acknowledgements that told of an event which the crash then took."""
    db = server.create_database()
    role = db.create_role("eventloom_writer")
    writer, observer = db.connect(role), db.connect()
    # No commit follows a read, for its flush would stand in for the barrier.
    readers = {name: db.connect(role, autocommit=False) for name in READS}
    append_old_event(writer)

    # A flush that does not end keeps all later WAL in the buffers, where kill -9 loses it.
    server.set_flush_delay(3600)
    pool.submit(db.connect().execute, "CREATE TABLE flushing ()")
    wait_until(lambda: observer.execute(
        "SELECT FROM pg_stat_activity WHERE lower(wait_event) = 'walsync'").rowcount, "the flush")

    calls = {"append": pool.submit(append, writer, "new")}
    wait_until_blocked(writer, "WALWrite")
    assert read(observer, "SELECT count(*) FROM eventloom.events") == 2, "it is visible"
    assert [db.value(query, user=role) for query in OLDER_READS] == [1] * len(OLDER_READS)

    for name, conn in readers.items():
        pid = conn.info.backend_pid
        call = calls[name] = pool.submit(read, conn, READS[name])
        wait_until(lambda: call.done() or observer.execute(
            "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'WALWrite'", [pid]
        ).rowcount, f"{name} to return or to wait")
        assert not call.done() or call.result() == 2

    server.kill()
    server.set_flush_delay(0)
    server.start()
    assert db.value("SELECT array_agg(append_id) FROM eventloom.events") == ["old"]
    assert append(db.connect(role), "next") == 2
    return {name for name, call in calls.items() if returned(call)}


def test_a_crash_takes_only_what_nobody_was_told(make_server, pool):
    assert crash_with_an_event_in_the_wal_buffers(make_server(flush_delay=0), pool) == set()


@pytest.mark.slow
def test_without_the_barrier_every_read_tells_too_early(make_server, pool):
    variant = Variant.from_environment()
    unsafe = install(replace(variant, cflags=f"{variant.cflags} -DEVENTLOOM_TEST_WITHOUT_BARRIER"))
    server = make_server(unsafe, flush_delay=0)
    assert crash_with_an_event_in_the_wal_buffers(server, pool) == set(READS)


@pytest.mark.parametrize("name", ["read_log", "events"])
def test_a_read_flushes_an_asynchronous_commit(make_server, name):
    server = make_server(wal_writer_delay="10s")
    db = server.create_database()
    conn = db.connect(db.create_role("eventloom_writer"))
    conn.execute("SET synchronous_commit = off")
    append(conn, "new")
    assert read(conn, READS[name]) == 1
    server.kill()
    server.start()
    assert db.value("SELECT eventloom.head_offset()") == 1


class StoppedStandby:
    """A primary with one replicated event, whose synchronous standby has then stopped."""

    def __init__(self, server):
        self.server = server
        self.db = server.create_database()
        self.role = self.db.create_role("eventloom_writer")
        self.standby = server.standby(synchronous=True)
        append_old_event(self.connect())
        self.standby.stop()

    def connect(self):
        return self.db.connect(self.role)

    def assert_reads_wait(self, pool, names):
        conn = self.connect()
        for name in names:
            call = pool.submit(read, conn, READS[name])
            wait_until_blocked(conn, "SyncRep")
            conn.cancel()
            with raises_sqlstate("57014"):
                call.result()


@pytest.fixture
def stopped(make_server):
    return StoppedStandby(make_server())


def test_a_stopped_standby_holds_up_writers_and_reads_of_their_events(stopped, pool):
    writer, reader = stopped.connect(), stopped.connect()
    appending = pool.submit(append, writer, "new")
    wait_until_blocked(writer, "SyncRep")

    stopped.assert_reads_wait(pool, READS)
    assert [read(reader, query) for query in OLDER_READS] == [1] * len(OLDER_READS)
    with raises_sqlstate("57014"):
        reader.execute(f"SET LOCAL statement_timeout = '20ms'; {READS['read_log']}")
    with reader.transaction():
        reader.execute("SET LOCAL synchronous_commit = local")
        assert read(reader, READS["read_log"]) == 2

    reading = pool.submit(read, reader, READS["read_log"])
    wait_until_blocked(reader, "SyncRep")
    assert not appending.done()
    stopped.standby.start()
    assert (appending.result(), reading.result()) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("group_commit", ["auto", "off"])
def test_an_event_whose_writer_gave_up_waiting_stays_unread(stopped, pool, group_commit):
    writer, warnings = stopped.connect(), []
    writer.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    writer.execute("SELECT set_config('eventloom.group_commit', %s, false)", [group_commit])
    appending = pool.submit(append, writer, "new")
    wait_until_blocked(writer, "SyncRep")
    writer.cancel()
    assert appending.result() == 2
    assert warnings == ["canceling wait for synchronous replication due to user request"]
    stopped.assert_reads_wait(pool, READS)

    stopped.server.kill()
    stopped.server.start()
    stopped.assert_reads_wait(pool, ["read_log", "events"])

    stopped.server.kill()
    stopped.standby.start()
    stopped.standby.promote()
    assert append(stopped.standby.connect(stopped.db.name, stopped.role), "next") == 2


@pytest.mark.slow
def test_a_waiting_read_returns_once_standbys_are_not_required(stopped, pool):
    writer, reader = stopped.connect(), stopped.connect()
    appending = pool.submit(append, writer, "new")
    wait_until_blocked(writer, "SyncRep")
    reading = pool.submit(read, reader, READS["events"])
    wait_until_blocked(reader, "SyncRep")
    stopped.server.configure(synchronous_standby_names="")
    assert (appending.result(), reading.result()) == (2, 2)
