"""External consumers: checkpoints and claims across dumps, behind a pooler, and in competition."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PgBouncer, raises_sqlstate, wait_until
from read_model import RUN, add_tenants, install, matches_log, put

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
