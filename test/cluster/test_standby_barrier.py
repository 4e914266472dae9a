"""While a synchronous standby is down, a read waits exactly if the standby lacks its events."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Server, raises_sqlstate, release, wait_until, wait_until_blocked

APPEND = """SELECT FROM eventloom.append('s', 'any', NULL, '{"type": "A"}')"""
READS = ["SELECT count(*) FROM eventloom.read_log()", "SELECT count(*) FROM eventloom.events"]

# Each way to commit an append. The last statement is the one that waits for the standby.
COMMITS = {
    "group": [APPEND],
    "ordinary": ["SET eventloom.group_commit = off", APPEND],
    "savepoint": ["BEGIN", "SAVEPOINT s", APPEND, "RELEASE s", "COMMIT"],
    "prepared": ["SET synchronous_commit = local", "BEGIN", "SAVEPOINT s", APPEND,
                 "PREPARE TRANSACTION 'p'", "RESET synchronous_commit", "COMMIT PREPARED 'p'"],
}


class Store:
    """The tenants a and c, on a primary with a synchronous standby."""

    def __init__(self, server, standby):
        self.server, self.standby = server, standby
        self.db = server.create_database()
        self.role = self.db.create_role("eventloom_writer", "eventloom_service")
        self.db.execute("""SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a'),
                                  eventloom.create_tenant('c')""")
        self.pool = ThreadPoolExecutor(4)

    def connect(self, tenant):
        return self.db.connect(self.role, options=f"-c eventloom.tenant={tenant}")

    def begin_commit(self, conn, how):
        """Commit as far as the wait for the stopped standby."""
        for statement in COMMITS[how][:-1]:
            conn.execute(statement)
        call = self.pool.submit(conn.execute, COMMITS[how][-1])
        wait_until_blocked(conn, "SyncRep")
        return call

    def commit_and_give_up(self, conn, how):
        call = self.begin_commit(conn, how)
        conn.cancel()
        call.result()

    def outcome(self, conn, query):
        """The query's value, or "waits"."""
        pid = conn.info.backend_pid
        call = self.pool.submit(conn.execute, query)
        wait_until(lambda: call.done() or self.db.execute(
            "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND wait_event = 'SyncRep'", [pid]))
        if call.done():
            return call.result().fetchone()[0]
        conn.cancel()
        with raises_sqlstate("57014"):
            call.result()
        return "waits"

    def reads(self, conn):
        return {self.outcome(conn, query) for query in READS}


@pytest.fixture(scope="module")
def pair():
    with Server(wal_keep_size=0, autovacuum="off", wal_writer_delay="10s",
                wal_writer_flush_after=0) as server:
        # The slot keeps the standby's WAL; one test drops it.
        server.postgres.execute("SELECT pg_create_physical_replication_slot('standby', true)")
        yield Store(server, server.standby(synchronous=True, primary_slot_name="standby"))
        assert server.take_faults() == []


@pytest.fixture
def store(pair):
    if not pair.standby.running:
        pair.standby.start()
    pair.db.execute("TRUNCATE eventloom.events")
    return pair


@pytest.mark.slow
@pytest.mark.parametrize("how", COMMITS)
def test_a_read_waits_for_its_own_events_only(store, how):
    writer, reader = store.connect("a"), store.connect("c")
    # An open transaction, older than all that follow, must not make them look recent.
    with store.db.connect(autocommit=False) as old:
        old.execute("SELECT pg_current_xact_id()")
        for statement in COMMITS[how]:
            writer.execute(statement)
        store.standby.stop()
        assert store.reads(reader) == {0}

        store.commit_and_give_up(store.connect("c"), how)
        assert store.reads(reader) == {"waits"}
        assert store.reads(writer) == store.reads(store.connect("a")) == {1}

        store.commit_and_give_up(writer, how)
        assert store.reads(writer) == {"waits"}
        old.rollback()
    store.standby.start()
    assert reader.execute(READS[0]).fetchone() == writer.execute(
        "SELECT count(*) - 1 FROM eventloom.events").fetchone() == (1,)


@pytest.mark.slow
def test_a_commit_that_the_library_never_sees_is_waited_for(store):
    """As the apply worker of a subscription makes them."""
    store.standby.stop()
    store.db.execute("""
        SET synchronous_commit = local;
        INSERT INTO eventloom.events (tenant, stream, stream_version, tenant_offset, event_id, type,
                                      data, recorded_at)
        VALUES ('a', 's', 1, 1, gen_random_uuid(), 'A', '{}', now())""")
    assert store.reads(store.connect("a")) == {"waits"}


@pytest.mark.slow
def test_much_unconfirmed_wal_changes_nothing(store):
    """More commits than a session lists, and more bytes than it reads in one go."""
    store.connect("a").execute(APPEND)
    store.db.execute("CREATE TABLE filler (n integer)")
    store.standby.stop()
    store.db.execute("""
        SET synchronous_commit = local;
        DO $$ BEGIN
            FOR n IN 1..20000 LOOP
                BEGIN INSERT INTO filler VALUES (n); EXCEPTION WHEN division_by_zero THEN END;
            END LOOP;
        END $$;
        SELECT pg_switch_wal()""")
    store.commit_and_give_up(store.connect("c"), "ordinary")
    assert (store.reads(store.connect("a")), store.reads(store.connect("c"))) == ({1}, {"waits"})


@pytest.mark.slow
def test_half_a_commit_record_is_not_a_commit(store):
    """The WAL writer sends the full pages of an asynchronous commit at once, and the rest later."""
    store.db.execute("CREATE TABLE padding (); GRANT INSERT ON padding TO PUBLIC")
    store.connect("c").execute(APPEND)
    writer, observer = store.connect("a"), store.db.connect()

    def positions():
        return observer.execute("""
            SELECT pg_current_wal_insert_lsn() - '0/0', pg_current_wal_flush_lsn() - '0/0',
                   (SELECT flush_lsn - '0/0' FROM pg_stat_replication)""").fetchone()

    positions()    # the first call may prune catalogs, which wakes the WAL writer
    writer.execute("""SET synchronous_commit = off; BEGIN;
        DO $$ BEGIN
            FOR n IN 1..3000 LOOP
                BEGIN INSERT INTO padding DEFAULT VALUES; EXCEPTION WHEN division_by_zero THEN END;
            END LOOP;
        END $$""")
    writer.execute(f"{APPEND}; COMMIT")
    end = positions()[0]
    wait_until(lambda: end - positions()[2] < 8192, "the last full page")
    store.standby.stop()
    if positions()[1] >= end:
        pytest.skip("the rest was flushed before the standby had stopped")
    store.db.execute("SET synchronous_commit = local; CREATE TABLE later ()")
    assert (store.reads(store.connect("a")), store.reads(store.connect("c"))) == ({"waits"}, {1})


@pytest.mark.slow
def test_readers_stay_out_of_the_queue_of_committers(store):
    """The server asserts that its positions differ, and puts each in the title of its process."""
    store.standby.stop()
    writer, reader = store.connect("a"), store.connect("a")
    calls = [store.begin_commit(writer, "group"), store.pool.submit(reader.execute, READS[0])]
    wait_until_blocked(reader, "SyncRep")

    def is_queued(conn):
        with open(f"/proc/{conn.info.backend_pid}/cmdline") as title:
            return "waiting for" in title.read()

    queued = is_queued(writer), is_queued(reader)
    store.standby.start()
    for call in calls:
        call.result()
    assert queued == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "always"])
def test_a_listener_hears_of_an_append_only_when_it_is_durable(store, mode):
    listener, writer, heard = store.connect("a"), store.connect("a"), []
    listener.add_notify_handler(lambda notification: heard.append(notification.payload))
    listener.execute("LISTEN news")
    store.standby.stop()
    writer.execute(f"SET eventloom.group_commit = {mode}")
    calls = [store.pool.submit(writer.execute, f"SELECT pg_notify('news', 'appended'); {APPEND}")]
    wait_until_blocked(writer, "SyncRep")

    # Another notification makes the listener look at the queue.
    other = store.connect("c")
    pid = other.info.backend_pid
    calls.append(store.pool.submit(other.execute, "SET synchronous_commit = local; NOTIFY news"))
    wait_until(lambda: calls[1].done() or store.db.value("SELECT pg_blocking_pids(%s)", [pid]))
    listener.execute("SELECT")
    early = list(heard)
    store.standby.start()
    for call in calls:
        call.result()
    assert early == []
    wait_until(lambda: listener.execute("SELECT") and "appended" in heard)


@pytest.mark.slow
def test_older_events_are_read_when_the_unconfirmed_wal_is_gone(store):
    """The standby cannot return from this, so it is the last test that uses it."""
    writer = store.connect("a")
    for _ in range(2):
        writer.execute(APPEND)
    store.standby.stop()
    store.commit_and_give_up(store.connect("c"), "ordinary")
    segment = store.db.value("SELECT pg_walfile_name(pg_current_wal_lsn())")
    wait_until(lambda: not store.db.value("SELECT active FROM pg_replication_slots"))
    for statement in ["SELECT pg_drop_replication_slot('standby')", "SELECT pg_switch_wal()",
                      "CHECKPOINT"]:
        store.db.execute(statement)
    assert not (store.server.data / "pg_wal" / segment).exists()
    older = "SELECT count(*) FROM eventloom.read_log(up_to => 1)"
    assert store.outcome(store.connect("a"), older) == 1
    assert store.reads(store.connect("c")) == {"waits"}


@pytest.mark.slow
@pytest.mark.skipif(not release.is_available(), reason=release.MISSING)
def test_the_released_library_and_this_one_wait_for_each_other(make_server):
    server = make_server(release.install_release())
    store = Store(server, server.standby(synchronous=True))
    old = {tenant: store.connect(tenant) for tenant in "ac"}
    for conn in old.values():
        conn.execute(APPEND)
    release.install_checkout_over(server.installation)
    new = {tenant: store.connect(tenant) for tenant in "ac"}
    assert store.reads(new["a"]) == {1}
    assert release.holds_replaced_library(old["a"]) and not release.holds_replaced_library(new["a"])
    store.standby.stop()

    store.commit_and_give_up(new["a"], "ordinary")
    assert store.reads(old["a"]) == {"waits"}
    assert store.reads(new["c"]) == {1}
    store.commit_and_give_up(old["c"], "ordinary")
    assert store.reads(new["c"]) == {"waits"}
