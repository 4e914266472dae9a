"""A server that has no shared memory to spare still appends, reads and waits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until_blocked

APPEND = """SELECT tenant_offset FROM eventloom.append('s', 'any', NULL, '{"type": "A"}')"""
APPENDS = "SELECT value FROM eventloom.metrics WHERE name = 'appends'"


def overflow_the_lock_table(server):
    """It keeps the spare fixed memory, but for a remainder that depends on the settings."""
    for connections in range(20, 300):
        server.restart(max_connections=connections, max_locks_per_transaction=10,
                       shared_buffers="1MB")
        with raises_sqlstate("53200"):
            server.postgres.execute(
                "SELECT count(pg_advisory_xact_lock(n)) FROM generate_series(1, 1000000) n")
        # An allocation takes 128 bytes at least, and an append makes two.
        if server.postgres.value("SELECT size < 256 FROM pg_shmem_allocations WHERE name IS NULL"):
            return
    pytest.fail("memory was always left")


def refuse_dynamic_segments(server):
    server.restart()
    (server.data / "pg_dynshmem").chmod(0o500)


def store_with(server, lack):
    db = server.create_database()
    role = db.create_role("eventloom_writer")
    lack(server)
    return db, role


@pytest.mark.slow
@pytest.mark.parametrize("lack", [overflow_the_lock_table, refuse_dynamic_segments])
def test_sessions_do_without(make_server, lack):
    db, role = store_with(make_server(), lack)
    waiter = db.connect(role)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(waiter.execute, "SELECT eventloom.wait_for_events(0, '50 s')")
        assert db.value(APPEND, user=role) == 1
        assert waiting.result().fetchall() == [(1,)]
    assert db.value("SELECT count(*) FROM eventloom.read_log()", user=role) == 1
    assert "eventloom continues without shared memory" in db.server.log_text()


@pytest.mark.slow
def test_a_preloaded_library_has_its_memory_reserved(make_server):
    server = make_server(shared_preload_libraries="eventloom", **{"eventloom.max_workers": 0})
    db, role = store_with(server, refuse_dynamic_segments)
    assert [db.value(APPEND, user=role) for _ in range(2)] == [1, 2]
    assert db.value(APPENDS) == 2
    assert "without shared memory" not in server.log_text()


@pytest.mark.slow
def test_reads_still_wait_for_the_standby(make_server):
    server = make_server()
    standby = server.standby(synchronous=True)
    db, role = store_with(server, refuse_dynamic_segments)
    assert db.value(APPEND, user=role) == 1
    standby.stop()
    writer, reader = db.connect(role), db.connect(role)
    with ThreadPoolExecutor(1) as pool:
        appending = pool.submit(writer.execute, APPEND)
        wait_until_blocked(writer, "SyncRep")
        writer.cancel()
        appending.result()
        assert reader.execute("SELECT FROM eventloom.read_log(up_to => 1)").rowcount == 1
        reading = pool.submit(reader.execute, "SELECT FROM eventloom.read_log()")
        wait_until_blocked(reader, "SyncRep")
        standby.start()
        assert reading.result().rowcount == 2
    assert "eventloom continues without shared memory" in server.log_text()
