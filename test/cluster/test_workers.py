"""The background workers of a server that preloads the library."""

import os
import signal

import pytest

from harness import Database, wait_until
from read_model import Gate, install, put, status, wait_for_model


@pytest.fixture
def preloaded(make_server):
    return make_server(shared_preload_libraries="eventloom")


def served_database(server):
    db = server.create_database()
    install(db)
    put(db, "a")
    wait_for_model(db)
    return db


def workers(db):
    return [pid for pid, in db.server.postgres.execute(
        "SELECT pid FROM pg_stat_activity WHERE backend_type = 'eventloom worker' AND datname = %s",
        [db.name])]


def test_each_database_with_projections_gets_a_worker(preloaded):
    plain, unused = preloaded.create_database(extension=False), preloaded.create_database()
    databases = [preloaded.create_database() for _ in range(2)]
    owners = [install(db) for db in databases]
    for db, owner in zip(databases, owners):
        put(db, "a", 5)
        assert db.value("""SELECT eventloom.wait_for_projection('totals', 1, 5, '40 s',
                                                                eventloom.set_tenant('a'))""")
        assert db.execute("SELECT events, role FROM totals") == [(5, owner)]
        assert len(workers(db)) == 1
    wait_until(lambda: not workers(plain) and not workers(unused))

    databases[0].execute("SELECT eventloom.drop_projection('totals', 1)")
    wait_until(lambda: not workers(databases[0]), "the idle worker to leave")
    assert "ERROR" not in preloaded.log_text()


@pytest.mark.slow
def test_databases_take_turns_when_workers_are_few(make_server):
    server = make_server(shared_preload_libraries="eventloom", **{"eventloom.max_workers": 1})
    busy = served_database(server)
    put(busy, "a", 50000, '{"sleep": 0.02}')
    served_database(server)
    checkpoint, _ = status(busy, "a")
    wait_until(lambda: status(busy, "a")[0] > checkpoint, "the busy database's next turn", 40)

    server.configure(**{"eventloom.max_workers": 0})
    wait_until(lambda: not workers(busy), "the worker to leave")


@pytest.mark.slow
@pytest.mark.parametrize("death", ["restart", "terminate", "kill the worker", "kill the server"])
def test_work_goes_on_after_a_death_in_a_batch(preloaded, death):
    db = served_database(preloaded)
    gate = Gate(db)
    with db.connect() as conn, conn.transaction():
        put(conn, "a", 100)
        put(conn, "a", 1, gate.data)
    pid = gate.wait_for_runner()
    if death == "restart":
        preloaded.restart()
    elif death == "terminate":
        assert db.value("SELECT pg_terminate_backend(%s, 60000)", [pid])
    elif death == "kill the worker":
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: preloaded.log_text().count("ready to accept") == 2)
        assert any("signal 9" in fault for fault in preloaded.take_faults())
    else:
        preloaded.kill()
        preloaded.start()
    gate.open()
    wait_for_model(db)


@pytest.mark.slow
def test_a_new_launcher_does_not_double_the_workers(preloaded):
    db = served_database(preloaded)
    [old] = workers(db)
    assert db.value("""SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
                       WHERE backend_type = 'eventloom launcher'""")
    wait_until(lambda: set(workers(db)) - {old}, "a new worker")
    put(db, "a")
    wait_for_model(db)
    assert len(workers(db)) == 1


def test_a_cancel_unsticks_a_handler_and_counts_as_its_failure(preloaded):
    preloaded.configure(**{"eventloom.projection_attempts": 1})
    db = served_database(preloaded)
    gate = Gate(db)
    put(db, "a", 1, gate.data)
    pid = gate.wait_for_runner()
    put(db, "b")
    db.execute("SELECT pg_cancel_backend(%s)", [pid])
    wait_until(lambda: status(db, "b") == (1, "current"))
    assert status(db, "a", "checkpoint, state, failed_sqlstate") == (1, "paused", "57014")

    gate.open()
    db.execute("SELECT eventloom.resume_projection('a', 'totals', 1)")
    wait_for_model(db)
    assert workers(db) == [pid]


def test_commits_that_wake_nobody_are_found(preloaded):
    db = served_database(preloaded)
    conn = db.connect()
    conn.execute("BEGIN")
    put(conn, "b")
    conn.execute("PREPARE TRANSACTION 'later'")
    conn.execute("COMMIT PREPARED 'later'")
    wait_for_model(db)


@pytest.mark.slow
def test_the_databases_transaction_defaults_do_not_stop_it(preloaded):
    db = served_database(preloaded)
    writer = db.connect()
    for default in ("read_only = on", "isolation = serializable"):
        writer.execute(f"ALTER DATABASE {db.name} SET default_transaction_{default}")
    writer.execute("SELECT pg_terminate_backend(%s, 60000)", workers(db))
    put(writer, "a")
    wait_for_model(db)


@pytest.mark.slow
@pytest.mark.parametrize("busy_tenants", [0, 300])
def test_a_worker_makes_way_for_drop_database(preloaded, busy_tenants):
    db = preloaded.create_database()
    install(db, ["a", *map(str, range(busy_tenants))])
    with db.connect() as conn, conn.transaction():
        put(conn, "a")
        for tenant in range(busy_tenants):
            put(conn, str(tenant), 5, '{"sleep": 0.05}')
    wait_until(lambda: db.execute("TABLE totals"))
    preloaded.postgres.execute(f"DROP DATABASE {db.name}")
    served_database(preloaded)


@pytest.mark.slow
def test_a_served_database_can_be_copied_and_renamed(preloaded):
    db = served_database(preloaded)
    preloaded.postgres.execute(f"CREATE DATABASE copied TEMPLATE {db.name}")
    put(db, "a")
    wait_for_model(db)
    preloaded.postgres.execute(f"ALTER DATABASE {db.name} RENAME TO renamed")
    for name in ("renamed", "copied"):
        put(Database(preloaded, name), "b")
        wait_for_model(Database(preloaded, name))


@pytest.mark.slow
@pytest.mark.parametrize("busy", [False, True])
def test_the_extension_can_be_dropped_and_created_again(preloaded, busy):
    db = served_database(preloaded)
    if busy:
        put(db, "a", 50000, '{"sleep": 0.02}')
        wait_until(lambda: status(db, "a")[0] > 1)
    db.execute("DROP EXTENSION eventloom CASCADE; DROP TABLE totals, faults")
    wait_until(lambda: not workers(db), "the worker to leave")
    assert "ERROR" not in preloaded.log_text()
    db.execute("CREATE EXTENSION eventloom")
    install(db)
    put(db, "a", 3)
    wait_for_model(db)


@pytest.mark.slow
def test_a_standby_starts_workers_when_promoted(preloaded):
    db = served_database(preloaded)
    standby = preloaded.standby()
    copy = Database(standby, db.name)
    preloaded.configure(**{"eventloom.max_workers": 0})
    wait_until(lambda: not workers(db), "the worker to leave")
    put(db, "a", 3)
    preloaded.wait_for_replay(standby)
    assert status(copy, "a") == (1, "behind") and not workers(copy)
    standby.promote()
    wait_for_model(copy)


@pytest.mark.slow
def test_a_worker_does_not_take_the_databases_search_path(preloaded):
    """Its session is a superuser's, and the database's owner can choose that setting."""
    db = preloaded.create_database()
    db.execute(f"ALTER DATABASE {db.name} SET search_path = public, pg_catalog")
    db.execute("""
        CREATE TABLE paths (path text);
        CREATE FUNCTION note(eventloom.envelope) RETURNS void LANGUAGE sql
            AS $$ INSERT INTO paths SELECT reset_val FROM pg_settings WHERE name = 'search_path' $$;
        SELECT eventloom.create_projection('paths', 1, 'note');
        SELECT eventloom.append('s', 'any', NULL, '{"type": "A"}')""")
    assert wait_until(lambda: db.execute("TABLE paths")) == [("pg_catalog, pg_temp",)]
