"""External consumers: checkpoints and claims across dumps, behind a pooler, and in competition."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PgBouncer, raises_sqlstate, wait_until, wait_until_blocked
from read_model import RUN, add_tenants, install, matches_log, put, running

CLAIM = "SELECT tenant, checkpoint, token FROM eventloom.claim_tenant('out', 1, %s)"
READ = "SELECT tenant_offset FROM eventloom.read_log(%s, %s, tenant => eventloom.set_tenant(%s))"
SAVE = "SELECT eventloom.save_checkpoint('out', 1, %s, %s, %s, eventloom.set_tenant(%s))"
RELEASE = "SELECT eventloom.release_claim('out', 1, %s, eventloom.set_tenant(%s))"


def add_consumer(db, types=None):
    db.execute("SELECT eventloom.create_projection('out', 1, mode => 'external', types => %s)",
               [types])
    return db.create_role("eventloom_reader", "eventloom_service")


def test_a_consumer_goes_on_in_a_restored_cluster(db, make_server):
    append = """SELECT min(tenant_offset), bool_and(was_idempotent_replay) FROM eventloom.append(
                    's', 'any', %s, (SELECT jsonb_agg('{"type": "A"}'::jsonb)
                                     FROM generate_series(1, %s)))"""
    db.execute("SELECT eventloom.create_projection('out', 1, mode => 'external')")
    db.execute(append, ["old", 100])
    db.execute(SAVE, [0, 60, None, "default"])

    copy = make_server().create_database(extension=False)
    copy.psql(db.server.run("pg_dump", "--no-privileges", db.name).stdout)
    assert copy.execute(append, ["new", 1]) == [(101, False)]
    assert copy.execute(append, ["old", 100]) == [(1, True)]
    assert copy.execute("""SELECT tenant_offset FROM eventloom.read_log(
                               eventloom.checkpoint('out', 1))""") == [(n,) for n in range(61, 102)]


def buffers(conn, query):
    [[[plan]]] = conn.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")
    return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


POLL = """
    CREATE FUNCTION poll() RETURNS bigint[] LANGUAGE plpgsql AS $$
    DECLARE
        seen bigint := eventloom.checkpoint('out', 1, eventloom.set_tenant('a'));
        head bigint := eventloom.head_offset();
    BEGIN
        PERFORM eventloom.save_checkpoint('out', 1, seen, head);
        RETURN ARRAY(SELECT tenant_offset
                     FROM eventloom.read_log(seen, up_to => head, types => '{Rare}'));
    END $$"""


@pytest.mark.slow
@pytest.mark.parametrize("query", ["SELECT poll()", "SELECT eventloom.claim_tenant('out', 1)"])
def test_a_filtered_consumer_passes_other_events_once(db, soak, query):
    events = 1_000_000 if soak else 100_000
    add_tenants(db, "a")
    add_consumer(db, ["Rare"])
    db.execute(POLL)
    conn = db.connect()
    put(conn, "a", type="Rare")
    assert conn.execute("SELECT poll()").fetchone() == ([1],)
    for _ in range(events // 50_000):
        put(conn, "a", 50_000)
    conn.execute("ANALYZE eventloom.events")

    assert buffers(conn, query) > events / 100
    assert buffers(conn, query) < 100
    # Often enough for the server to try generic plans, which it reads the catalog to make.
    for _ in range(8):
        put(conn, "a")
        assert buffers(conn, query) < 250
    put(conn, "a", type="Rare")
    assert conn.execute("SELECT poll()").fetchone() == ([events + 10],)


def test_competing_workers_deliver_each_event_once_and_in_order(db):
    tenants = [f"t{n}" for n in range(12)]
    add_tenants(db, tenants)
    role = add_consumer(db)
    for tenant in tenants:
        put(db, tenant, 100)
    delivered = {tenant: [] for tenant in tenants}

    def work():
        with db.connect(role) as conn:
            while claim := conn.execute(CLAIM, ["1 h"]).fetchone():
                tenant, checkpoint, token = claim
                offsets = [offset for offset, in conn.execute(READ, [checkpoint, 7, tenant])]
                delivered[tenant] += offsets
                conn.execute(SAVE, [checkpoint, offsets[-1], token, tenant])
                assert conn.execute(RELEASE, [token, tenant]).fetchone() == (True,)

    with ThreadPoolExecutor(6) as pool:
        for worker in [pool.submit(work) for _ in range(6)]:
            worker.result()
    assert delivered == {tenant: list(range(1, 101)) for tenant in tenants}


def test_each_step_on_another_backend_behind_pgbouncer(db):
    install(db, "a")
    role = add_consumer(db)
    put(db, "a", 5)
    with PgBouncer(db.server) as pooler:
        client = pooler.connect(db.name, role)
        backends = []

        def step(query, arguments):
            """Afterwards the pooler replaces its connections to the server."""
            with client.transaction():
                backends.append(client.execute("SELECT pg_backend_pid()").fetchone())
                rows = client.execute(query, arguments).fetchall()
            with pooler.connect("pgbouncer") as console:
                console.pgconn.exec_(f"RECONNECT {db.name}".encode())
                console.pgconn.exec_(f"WAIT_CLOSE {db.name}".encode())
            return rows

        assert step(CLAIM, ["1 ms"]) == [("a", 0, 1)]
        assert step(READ, [0, 2, "a"]) == [(1,), (2,)]
        assert step(SAVE, [0, 2, 1, "a"]) == [(2,)]
        assert wait_until(lambda: step(CLAIM, ["1 h"])) == [("a", 2, 2)]
        assert step(CLAIM, ["1 h"]) == []
        assert step(READ, [2, 10, "a"]) == [(3,), (4,), (5,)]
        with raises_sqlstate("LM008", "the claim has ended"):
            client.execute(SAVE, [2, 5, 1, "a"])
        assert step(SAVE, [2, 5, 2, "a"]) == [(5,)]
        assert step(RELEASE, [2, "a"]) == [(True,)]
        assert len(set(backends)) == len(backends)

        with pooler.connect(db.name) as administrator:
            administrator.execute(RUN)
        assert step("SELECT eventloom.wait_for_projection('totals', 1, 5, '0', "
                    "eventloom.set_tenant(%s))", ["a"]) == [(True,)]
    assert matches_log(db)


def test_open_checkpoints_keep_no_other_tenant_from_a_claim(db):
    """So many that any fixed number of shared locks would be met."""
    held, free = [f"held{n}" for n in range(1500)], [f"free{n}" for n in range(8)]
    add_tenants(db, held + free)
    role = add_consumer(db)
    holder, worker = db.connect(role), db.connect(role, options="-c lock_timeout=20s")
    for tenant in [held[0], held[-1], *free]:
        put(db, tenant)
    holder.execute("BEGIN")
    holder.execute("""
        SELECT eventloom.save_checkpoint('out', 1, 0, 0, NULL, eventloom.set_tenant(t))
        FROM unnest(%s::text[]) t""", [held])
    claims = [worker.execute(CLAIM, ["1 min"]).fetchone() for _ in range(9)]
    assert [claim and claim[0] for claim in claims] == [*free, None]


def test_an_open_claim_holds_only_its_own_tenant(db):
    add_tenants(db, "ab")
    role = add_consumer(db, ["Rare"])
    put(db, "a", 2), put(db, "b", type="Rare")
    holder, other = db.connect(role), db.connect(role, options="-c lock_timeout=5s")
    holder.execute("BEGIN")
    assert holder.execute(CLAIM, ["1 min"]).fetchone()[0] == "b"
    other.execute(SAVE, [0, 1, None, "a"])

    assert holder.execute(CLAIM, ["1 min"]).fetchone() is None
    holder.execute("COMMIT")
    assert db.value("SELECT checkpoint FROM eventloom.projection_status WHERE tenant = 'a'") == 2


def test_a_drop_waits_for_a_transaction_that_saves_several_checkpoints(db):
    add_tenants(db, "ab")
    consumer, admin = db.connect(add_consumer(db)), db.connect()
    consumer.execute(SAVE, [0, 0, None, "a"])
    consumer.execute("BEGIN")
    consumer.execute(SAVE, [0, 0, None, "a"])
    with running(admin, "SELECT eventloom.drop_projection('out', 1)") as dropped:
        wait_until_blocked(admin)
        consumer.execute(SAVE, [0, 0, None, "b"])
        consumer.execute("COMMIT")
        dropped.result(60)
    assert db.execute("TABLE eventloom.checkpoints") == []


def test_one_tenants_status_does_not_cost_by_the_number_of_tenants(db):
    add_tenants(db, "a")
    add_consumer(db)
    put(db, "a")
    query = "SELECT * FROM eventloom.projection_status WHERE tenant = 'a'"
    costs = []
    for first, last in (1, 1000), (1001, 10_000):
        db.execute("""INSERT INTO eventloom.tenants SELECT repeat('t', 60) || n, 'active', now()
                      FROM generate_series(%s::int, %s::int) n""", [first, last])
        db.execute("ANALYZE eventloom.tenants")
        conn = db.connect(db.create_role("eventloom_admin"))
        assert len(conn.execute(query).fetchall()) == 1
        costs.append(buffers(conn, query))
    assert costs[1] <= costs[0] + 5


@pytest.mark.slow
def test_no_head_is_revealed_before_the_synchronous_standby_has_it(make_server):
    server = make_server()
    db = server.create_database()
    install(db)
    role = add_consumer(db)
    db.execute("SELECT eventloom.create_projection('totals', 2, 'total', 'inline', '{Other}')")
    standby = server.standby(synchronous=True)
    standby.stop()
    writer = db.connect()
    with running(writer, """SELECT eventloom.append(eventloom.set_tenant('a'), 's', 'any', NULL,
                                                    '{"type": "A"}')"""):
        wait_until(lambda: db.value("SELECT count(*) FROM eventloom.events"))
        for query in ["TABLE eventloom.projection_status",
                      "SELECT eventloom.checkpoint('totals', 2)",
                      "SELECT eventloom.claim_tenant('out', 1)"]:
            conn = db.connect(role, options="-c eventloom.tenant=a -c statement_timeout=200")
            conn.execute("BEGIN")
            with raises_sqlstate("57014"):
                conn.execute(query)
            conn.close()
        standby.start()
        assert db.value("SELECT max(head) FROM eventloom.projection_status") == 1


def test_a_claim_that_commits_by_itself_passes_other_tenants_stretches(db):
    add_tenants(db, "ab")
    role = add_consumer(db, ["Rare"])
    put(db, "a", 2), put(db, "b", type="Rare")
    assert db.execute(CLAIM, ["1 min"], role)[0][0] == "b"
    assert db.value("SELECT checkpoint FROM eventloom.projection_status WHERE tenant = 'a'") == 2


def test_a_claim_passes_a_tenant_deleted_since_its_snapshot(db):
    add_tenants(db, "ab")
    conn = db.connect(add_consumer(db))
    put(db, "a"), put(db, "b")
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.psql("""SELECT eventloom.suspend_tenant('a'), eventloom.decide_retention('a', 'delete', 'x');
               CALL eventloom.delete_tenant('a')""")
    assert conn.execute(CLAIM, ["1 min"]).fetchone()[0] == "b"
