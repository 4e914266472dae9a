"""The views metrics and blockers, and the exporter's query file."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.errors import InsufficientPrivilege

from harness import raises_sqlstate, wait_until, wait_until_blocked
from harness.marks import needs
from sql_exporter import READ_TIME, exporter, queries

APPEND = """SELECT count(*) FROM eventloom.append(
                eventloom.set_tenant(%s), 's', %s::text, %s, '[{"type": "T"}, {"type": "T"}]')"""
COUNTERS = ["appends", "events", "replays", "conflicts", "group_commits"]


@pytest.fixture
def store(db):
    db.execute("""SELECT eventloom.enable_multi_tenancy(),
                         eventloom.create_tenant('a'), eventloom.create_tenant('b')""")
    return db


def append(conn, tenant="a", expected="any", append_id=None):
    conn.execute(APPEND, [tenant, expected, append_id])


def metrics(db):
    return dict(db.execute("TABLE eventloom.metrics", user=db.create_role("pg_monitor")))


def counters(db):
    return {name: value for name, value in metrics(db).items() if name in COUNTERS and value}


def test_counters_count_every_session_of_their_own_database(store, server):
    elsewhere = server.create_database()
    append(store.connect(), "a", "0", "first")
    append(store.connect(), "b")
    assert counters(store) == {"appends": 2, "events": 4, "group_commits": 2}

    conn = store.connect(options="-c eventloom.group_commit=off")
    append(conn, "a", "0", "first")
    append(conn)
    with raises_sqlstate("LM001"):
        append(conn, "a", "0")
    with raises_sqlstate("LM007"):
        conn.execute("""SELECT eventloom.append_if('s', '{"query": []}', NULL, '{"type": "T"}',
                                                   eventloom.set_tenant('a'))""")
    assert counters(store) == {
        "appends": 3, "events": 6, "replays": 1, "conflicts": 2, "group_commits": 2}
    assert counters(elsewhere) == {}
    elsewhere.drop()


def test_lock_wait_time_covers_a_wait(store):
    holder, waiter = store.connect(autocommit=False), store.connect()
    append(holder)
    with ThreadPoolExecutor(1) as pool:
        [(start,)] = holder.execute("SELECT clock_timestamp()")
        waiting = pool.submit(append, waiter)
        wait_until_blocked(waiter)
        before = metrics(store)["lock_wait_seconds"]
        [(waited,)] = holder.execute("SELECT longest_wait FROM eventloom.blockers")
        holder.commit()
        waiting.result()
    elapsed = store.value("SELECT clock_timestamp()") - start
    counted = metrics(store)["lock_wait_seconds"] - before
    assert 0 < waited.total_seconds() <= counted <= elapsed.total_seconds()


def test_gauges_follow_the_store_and_name_no_tenant(store):
    before = metrics(store)
    store.execute("""
        SELECT eventloom.create_tenant('customer' || i, i > 3) FROM generate_series(1, 500) i;
        SELECT eventloom.suspend_tenant('b'), eventloom.set_tenant('a');
        SELECT eventloom.create_projection('customer', 1, mode => 'external');
        SELECT eventloom.append('customer', 'any', NULL, '{"type": "T", "tags": ["t"]}')
        FROM generate_series(1, 7);
        SELECT eventloom.save_snapshot('customer', 1, '1')""")
    store.execute("CALL eventloom.archive_log('a', 2)")
    store.execute("""SELECT eventloom.set_tenant('a');
                     SELECT eventloom.save_checkpoint('customer', 1, 0, 1);
                     SELECT eventloom.truncate_stream('a', 'customer', 2, 'old')""")
    append(store.connect(), "customer9")
    after = metrics(store)
    assert after.keys() == before.keys()
    assert {name: after[name] for name in after if name.startswith("tenants_")} == {
        "tenants_provisioning": 3, "tenants_active": 498, "tenants_suspended": 1,
        "tenants_moved": 0, "tenants_deleted": 0}
    assert (after["projections"], after["projection_lag"], after["projection_max_lag"]) == (1, 8, 6)
    assert all(after[name] > before[name] for name in after if name.endswith("_bytes"))


def test_a_standby_has_the_gauges_and_counters_of_its_own(make_server):
    primary = make_server()
    db = primary.create_database()
    append(db.connect(), "default")
    monitor = db.create_role("pg_monitor")
    with primary.standby().connect(db.name, monitor) as conn:
        found = dict(conn.execute("TABLE eventloom.metrics").fetchall())
    assert (found["tenants_active"], found["appends"]) == (1, 0)


@pytest.mark.parametrize("view", ["blockers", "tenant_stats"])
@pytest.mark.parametrize("group", ["pg_monitor", "pg_read_all_data", "eventloom_service"])
def test_only_administrators_see_tenants(store, view, group):
    append(store.connect(autocommit=False))
    query = f"TABLE eventloom.{view}"
    assert store.execute(query, user=store.create_role("eventloom_admin"))
    with contextlib.suppress(InsufficientPrivilege):
        assert store.execute(query, user=store.create_role(group)) == []


@pytest.mark.parametrize("hold", [
    ["APPEND"], ["SAVEPOINT s", "APPEND"], ["SAVEPOINT s", "APPEND", "RELEASE s", "APPEND"],
    ["SELECT eventloom.suspend_tenant('a')"],
], ids=["append", "savepoint", "released savepoint", "suspend"])
def test_blockers_names_the_holder_and_the_waiters(store, hold):
    admin = store.create_role("eventloom_admin")
    append(store.connect(), "b")
    holder = store.connect(autocommit=False, application_name="checkout")
    for statement in hold:
        append(holder) if statement == "APPEND" else holder.execute(statement)
    query = """SELECT tenant, pid, role, application_name, state, waiting_pids,
                      open_for > '0', longest_wait < open_for FROM eventloom.blockers"""
    who = ("a", holder.info.backend_pid, "postgres", "checkout", "idle in transaction")
    assert store.execute(query, user=admin) == [(*who, [], True, None)]

    waiters = [store.connect() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(append, waiter) for waiter in waiters]
        for waiter in waiters:
            wait_until_blocked(waiter)
        seen = store.execute(query, user=admin)
        holder.rollback()
        for result in waiting:
            result.result()
    assert seen == [(*who, sorted(waiter.info.backend_pid for waiter in waiters), True, True)]
    assert store.execute(query, user=admin) == []


def test_blockers_keeps_the_waiters_when_the_row_changes_under_them(store):
    """They queued on a version of the tenant's row that a change of state has replaced."""
    admin = store.connect(autocommit=False)
    admin.execute("SELECT eventloom.suspend_tenant('a'), eventloom.activate_tenant('a')")
    writers = [store.connect(autocommit=False) for _ in range(3)]
    pids = {writer.info.backend_pid for writer in writers}
    with ThreadPoolExecutor(3) as pool:
        for writer in writers:
            pool.submit(append, writer)
            wait_until_blocked(writer)
        admin.commit()
        try:
            wait_until(lambda: [{pid, *waiting} for pid, waiting in store.execute(
                "SELECT pid, waiting_pids FROM eventloom.blockers")] == [pids], timeout=10)
        finally:
            store.execute("SELECT pg_terminate_backend(unnest(%s::int[]))", [list(pids)])


def test_blockers_names_a_prepared_transaction(store):
    with store.connect() as conn:
        conn.execute("BEGIN")
        append(conn)
        conn.execute("PREPARE TRANSACTION 'forgotten'")
    assert store.execute("SELECT tenant, pid, prepared_gid, state FROM eventloom.blockers") == [
        ("a", None, "forgotten", "prepared")]


def test_the_exporter_queries_give_every_metric_once(store):
    names = list(metrics(store))
    # A stand-in whose values say which metric each row came from.
    store.execute("""ALTER VIEW eventloom.metrics RENAME TO real_metrics;
                     CREATE VIEW eventloom.metrics AS
                     SELECT name, name AS value FROM eventloom.real_metrics""")
    rows = [row for name, query in queries().items() if name != READ_TIME
            for row in store.execute(query)]
    assert sorted(row[-1] for row in rows) == sorted(names)


@needs("prometheus-sql-exporter")
def test_the_exporter_serves_the_metrics(store):
    append(store.connect())
    expected = metrics(store)
    with exporter(store) as scrape:
        series = scrape()
    assert sorted(one.value for one in series if one.name != READ_TIME) == sorted(expected.values())
    assert [(one.name, one.value) for one in series if one.labels.get("state") == "active"] == [
        ("sql_eventloom_tenants", 2)]


@needs("prometheus-sql-exporter")
@pytest.mark.slow
def test_the_read_time_stands_still_while_the_metrics_cannot_be_read(store, server):
    def read_time():
        [found] = [one.value for one in scrape() if one.name == READ_TIME]
        return found

    def wait_for_a_failed_read():
        logged = len(server.log_text())
        wait_until(lambda: "extract(epoch FROM now())" in server.log_text()[logged:])

    with exporter(store, interval="100ms") as scrape:
        store.execute("ALTER VIEW eventloom.metrics RENAME TO hidden")
        wait_for_a_failed_read()
        last = read_time()
        wait_for_a_failed_read()
        assert read_time() == last
        store.execute("ALTER VIEW eventloom.hidden RENAME TO metrics")
        wait_until(lambda: read_time() > last)


def test_a_readiness_report_on_an_old_snapshot_is_a_serialization_failure(db):
    db.execute("SELECT eventloom.create_tenant('default')")
    late = db.connect(db.create_role("eventloom_admin"))
    late.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    db.execute("SELECT eventloom.shard_readiness(1)")
    with raises_sqlstate("40001"):
        late.execute("SELECT eventloom.shard_readiness(2)")
