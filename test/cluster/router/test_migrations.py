"""The migration coordinator."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until

from .calls import notices

COUNTER = "CREATE TABLE applied (n int)"
COUNT = "INSERT INTO applied VALUES (1)"


@pytest.fixture
def placed(fleet):
    """a and b share a database on east, where c has its own; d has its own on west."""
    fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    fleet.create_tenant("b")
    fleet.provision_tenant("c", "east")
    fleet.provision_tenant("d", "west")
    return fleet


def migrate(conn, name, statements=None):
    """Each tenant's outcome, or the SQLSTATE of its failure."""
    return dict(conn.execute("""SELECT tenant, coalesce(error_code, outcome)
                                FROM eventloom_router.migrate(%s, %s)""", [name, statements]))


def times_applied(fleet):
    return [fleet.database_of(tenant).value("SELECT count(*) FROM applied") for tenant in "acd"]


@pytest.mark.slow
def test_one_failure_stops_no_other_and_a_rerun_touches_only_it(placed):
    conn = placed.router.connect()
    progress = notices(conn)
    assert migrate(conn, "table", COUNTER) == dict.fromkeys("abcd", "applied")
    assert [line[:6] for line in progress] == ["1 of 3", "2 of 3", "3 of 3"]

    placed.database_of("c").execute("ALTER TABLE applied ADD CONSTRAINT no CHECK (n = 0)")
    rows = conn.execute("SELECT * FROM eventloom_router.migrate('count', %s)", [COUNT]).fetchall()
    assert [(row[0], row[2], row[3]) for row in rows] == [
        ("a", "applied", None), ("b", "applied", None), ("c", "failed", "23514"),
        ("d", "applied", None)]
    assert 'constraint "no"' in rows[2][4] and all(row[5].total_seconds() > 0 for row in rows)
    assert migrate(conn, "later", "SELECT")["c"] == "55000"
    assert placed.router.value("""SELECT count(*) FROM eventloom_router.migration_results
                                  WHERE outcome = 'failed'""") == 2

    placed.database_of("c").execute("ALTER TABLE applied DROP CONSTRAINT no")
    placed.targets["west"].stop()
    assert migrate(conn, "count") == {**dict.fromkeys("abd", "already applied"), "c": "applied"}
    placed.targets["west"].start()
    assert times_applied(placed) == [1, 1, 1]
    with raises_sqlstate("42710", "other statements"):
        migrate(conn, "count", "SELECT")
    assert set(migrate(conn, "count", COUNT + ";\r\n").values()) == {"already applied"}


@pytest.mark.slow
def test_a_server_killed_during_a_migration(placed):
    conn = placed.router.connect()
    migrate(conn, "table", COUNTER)
    stalled = placed.database_of("d")
    stalled.connect().execute("BEGIN; LOCK applied")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(migrate, conn, "count", COUNT)
        wait_until(lambda: stalled.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        stalled.server.kill()
        assert run.result() == {**dict.fromkeys("abc", "applied"), "d": "08006"}
    assert migrate(conn, "count")["d"] == "08001"
    stalled.server.start()
    assert migrate(conn, "count")["d"] == "applied"
    assert times_applied(placed) == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["cancel", "kill"])
def test_an_interrupted_coordinator_applies_nothing_twice(placed, interruption):
    conn = placed.router.connect()
    migrate(conn, "table", COUNTER)
    stalled = placed.database_of("d")
    blocker = stalled.connect()
    blocker.execute("BEGIN; LOCK applied")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(migrate, conn, "count", COUNT)
        wait_until(lambda: stalled.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        if interruption == "cancel":
            conn.cancel()
        else:
            placed.router.server.kill()
            placed.router.server.start()
        try:
            assert run.exception(timeout=30) is not None
        finally:
            blocker.close()
    if interruption == "cancel":
        assert run.exception().sqlstate == "57014"
        assert conn.execute("SELECT dblink_get_connections()").fetchone() == (None,)

    conn = placed.router.connect()
    with conn.transaction(force_rollback=True):
        stalled.server.stop()
        assert migrate(conn, "count", "SELECT")["a"] == "42710"
        stalled.server.start()
    outcomes = migrate(conn, "count", COUNT)
    assert [outcomes[tenant] for tenant in "abc"] == ["already applied"] * 3
    assert times_applied(placed) == [1, 1, 1]


def test_a_migration_is_one_transaction_and_can_be_corrected(placed):
    conn = placed.router.connect()
    assert set(migrate(conn, "table", f"{COUNTER}; SELECT 1 / 0").values()) == {"22012"}
    assert set(migrate(conn, "table", COUNTER).values()) == {"applied"}
    update = 'ALTER EXTENSION eventloom UPDATE TO "{}"'
    assert "applied" not in migrate(conn, "update", update.format("9.9.9")).values()
    assert set(migrate(conn, "update", update.format("0.2.0")).values()) == {"applied"}
    with raises_sqlstate("22004"):
        migrate(conn, "unknown")
