"""The migration coordinator."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until
from harness.fleet import OWNER

from .calls import append, notices
from .moving import leftovers, move, step_to
from .recipes import BALANCES, recipe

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


@pytest.fixture
def shard(fleet):
    """The only database, with the tenants a and b."""
    made = fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    fleet.create_tenant("b")
    return made


def migrate(conn, name, statements=None, **options):
    """Each tenant's outcome, or the SQLSTATE of its failure."""
    named = "".join(f", {option} => %s" for option in options)
    return dict(conn.execute(f"""SELECT tenant, coalesce(error_code, outcome)
                                 FROM eventloom_router.migrate(%s, %s{named})""",
                             [name, statements, *options.values()]))


def outcome(*arguments, **options):
    """What migrate() gave for all tenants alike."""
    [only] = set(migrate(*arguments, **options).values())
    return only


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
        run = pool.submit(migrate, conn, "count", COUNT, lock_timeout="0")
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
        run = pool.submit(migrate, conn, "count", COUNT, lock_timeout="0")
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


@pytest.mark.slow
def test_a_migration_gives_way_to_an_open_reader(fleet, shard):
    conn = fleet.router.connect(options="-c statement_timeout=60s")
    migrate(conn, "table", COUNTER)
    reader = shard.connect()
    reader.execute("BEGIN; TABLE applied")
    assert outcome(conn, "column", "ALTER TABLE applied ADD more int") == "55P03"
    assert shard.execute("TABLE applied") == []
    assert fleet.admin.execute("""SELECT missing_migrations FROM eventloom_router.database_status
                               """).fetchall() == [(["column"],)]
    reader.close()
    assert outcome(conn, "column") == "applied"

    assert outcome(conn, "seen", """CREATE TABLE seen AS SELECT current_setting('lock_timeout');
                                    SELECT 1 / 0""", lock_timeout="1 min") == "22012"
    assert outcome(conn, "seen", "CREATE TABLE seen AS SELECT current_setting('lock_timeout')")
    assert shard.value("TABLE seen") == "1min"
    with raises_sqlstate("22023"):
        migrate(conn, "negative", "SELECT", lock_timeout="-1 s")


def test_a_migration_cannot_leave_its_role(fleet, shard):
    conn = fleet.router.connect()
    said = notices(conn)
    for block in (recipe("migrate('schema'"), BALANCES):
        assert {row[2] for row in conn.execute(block)} == {"applied"}
    assert len(said) == 2
    for tenant, amount in (("a", 5), ("b", 7), ("a", 100)):
        append(fleet.client(tenant), data={"amount": amount})
    assert shard.execute("TABLE balances ORDER BY 1") == [("a", 105), ("b", 7)]
    assert shard.execute("""SELECT owner::text, relowner::regrole::text
                            FROM eventloom.projections, pg_class WHERE relname = 'balances'
                         """) == [(OWNER, OWNER)]
    assert shard.execute("""SELECT options, statements ~ 'add_up' FROM eventloom.migrations
                            WHERE name = 'balances'""") == [({"role": OWNER, "position": 2}, True)]

    for statements, refusal in {
        "CREATE ROLE intruder": "42501", "RESET ROLE": "42501", "COMMIT": "0A000",
        "RESET SESSION AUTHORIZATION": "42501", "CREATE TEMP TABLE t ()": "42501",
        "SELECT set_config('role', 'none', false)": "42501", "TABLE balances": "LM003",
        "SELECT eventloom._run_migration('postgres', '', 'SELECT')": "42501",
    }.items():
        assert outcome(conn, "escape", statements, role=OWNER) == refusal, statements
    assert outcome(conn, "escape", "CREATE ROLE intruder") == "42501"
    assert outcome(conn, "escape", "SELECT", role="none") == "42704"
    with raises_sqlstate("42710", "another role"):
        migrate(conn, "balances", role="postgres")


@pytest.mark.slow
def test_a_migration_during_a_move_changes_each_row_once(fleet):
    one, two = fleet.add_shard("one", "east"), fleet.add_shard("two", "west")
    conn = fleet.router.connect()
    conn.execute(recipe("migrate('schema'"))
    conn.execute(BALANCES)
    fleet.create_tenant("acme")
    append(fleet.client("acme"), data={"amount": 5})
    step_to(fleet, "switching")

    # The target gets the source's update by replication, and then makes its own.
    one.execute("CREATE TABLE gate ()")
    conn.execute("SELECT eventloom_router.migrate('cents', %s)",
                 ["TABLE gate; UPDATE balances SET total = total * 100"])
    wait_until(lambda: two.value("SELECT total FROM balances") == 500)
    two.execute("CREATE TABLE gate ()")
    conn.execute("SELECT eventloom_router.migrate('cents')")
    assert two.value("SELECT total FROM balances") == 50000
    move(fleet)
    assert two.execute("TABLE balances") == [("acme", 500)]
    assert leftovers(one, two) == []


@pytest.mark.slow
def test_a_store_that_has_the_changes_is_adopted(fleet):
    conn = fleet.router.connect()
    store = fleet.targets["east"].create_database()
    store.execute(f"""SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a');
                      CREATE TABLE balances (); {COUNTER}""")
    conn.execute(recipe("migrate('schema'"))
    conn.execute(BALANCES)
    adopt = "SELECT eventloom_router.add_shard('one', 'east', %s)", [store.name]
    with raises_sqlstate("42P07", "balances"):
        fleet.admin.execute(*adopt)
    mark = recipe("mark_applied").replace("'shop'", f"'{store.name}'")
    with raises_sqlstate("42501"):
        fleet.admin.execute(mark)
    conn.execute(mark)
    assert fleet.admin.execute(*adopt).fetchone() == (1,)

    # What the store had from the start becomes a migration for the others.
    mark = "SELECT eventloom_router.mark_applied('table', 'east', %s, %s)"
    said = notices(conn)
    with conn.transaction(force_rollback=True):
        conn.execute(mark, [store.name, COUNTER])
    assert len(said) == 1 and "mark_applied" in said[0]
    with raises_sqlstate("42710", "other statements"):
        conn.execute(mark, [store.name, "SELECT"])
    conn.execute(mark, [store.name, COUNTER])
    assert migrate(conn, "count", COUNT) == {"a": "applied"}
    assert fleet.provision_tenant("b", "west").execute("TABLE applied") == [(1,)]


@pytest.mark.slow
def test_a_failing_migration_is_withdrawn(fleet, shard):
    conn = fleet.router.connect()
    said = notices(conn)
    assert outcome(conn, "backfill", "CREATE TABEL t ()") == "42601"
    assert "is not kept" in said[-1]
    other = fleet.provision_tenant("c", "west")
    withdraw = recipe("withdraw_migration")

    def withdrawn():
        return [row[1:] for row in conn.execute(withdraw)]

    assert outcome(conn, "backfill", "SELECT 1 / 0") == "22012"
    with raises_sqlstate("42501"):
        fleet.admin.execute(withdraw)
    assert withdrawn() == [(False, None)] * 2
    with raises_sqlstate("42704"):
        withdrawn()

    shard.execute(COUNTER)
    assert migrate(conn, "backfill", COUNT) == {"a": "applied", "b": "applied", "c": "42P01"}
    with raises_sqlstate("42P01"):
        fleet.provision_tenant("d", "east")
    other.server.stop()
    assert withdrawn() == [(True, None), (None, "08001"), (False, None)]
    other.server.start()
    fleet.provision_tenant("d", "east")
    said.clear()
    with conn.transaction():
        assert outcome(conn, "later", "SELECT") == "applied"
    assert "migrate" in said[0]
    with raises_sqlstate("55000", "withdrawn"):
        migrate(conn, "backfill")
    assert shard.execute("""SELECT n, options -> 'withdrawn' FROM applied, eventloom.migrations
                            WHERE name = 'backfill'""") == [(1, True)]
