"""Consumer groups with several sessions."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import raises_sqlstate, wait_until, wait_until_blocked
from read_model import add_tenants, running

CLAIM = """SELECT tenant, stream, stream_version, token
           FROM eventloom.claim_events('g', 1, %s, %s, %s)"""
ACK = "SELECT eventloom.ack_events('g', 1, %s, tenant => eventloom.set_tenant(%s))"


def create(db, tenants="ab"):
    """Returns a role that may use every tenant."""
    if tenants:
        add_tenants(db, tenants)
    db.execute("SELECT eventloom.create_projection('g', 1, mode => 'group')")
    return db.create_role("eventloom_writer", "eventloom_service")


def put(client, tenant, streams, each=1):
    client.execute("""SELECT count(*) FROM generate_series(0, %s * %s - 1) n,
                      eventloom.append(eventloom.set_tenant(%s), 's' || n %% %s, 'any', NULL,
                                       '{"type": "A"}')""", [streams, each, tenant, streams])


def claim(conn, count=100, lease="1 h", wait="0 s"):
    return conn.execute(CLAIM, [count, lease, wait]).fetchall()


@pytest.mark.parametrize("tenants", ["", "ab"])
def test_workers_share_a_tenant_and_never_a_stream(db, tenants):
    role = create(db, tenants)
    names = list(tenants) or ["default"]
    for tenant in names:
        put(db, tenant, streams=12, each=20)
    done, busy, guard = {}, set(), threading.Lock()

    def work(seed):
        chance, conn = random.Random(seed), db.connect(role)
        conn.execute("SET eventloom.projection_attempts = 100")
        while sum(done.values()) < 240 * len(names):
            if not (rows := claim(conn, chance.choice([1, 3, 30]), wait="50 ms")):
                continue
            streams, failed = {row[:2] for row in rows}, chance.choice([*rows, *[None] * len(rows)])
            with guard:
                assert not streams & busy
                busy.update(streams)
                for row in rows:
                    if not (failed and row[1] == failed[1] and row[2] >= failed[2]):
                        assert done.get(row[:2], 0) + 1 == row[2]
                        done[row[:2]] = row[2]
            with conn.transaction():
                if failed:
                    conn.execute("SELECT eventloom.set_tenant(%s)", [failed[0]])
                    conn.execute("""SELECT eventloom.nack_event('g', 1, %s, tenant_offset, '', '0')
                                    FROM eventloom.read_stream(%s, %s, max_count => 1)""",
                                 [failed[3], failed[1], failed[2]])
                conn.execute(ACK, [rows[0][3], rows[0][0]])
                with guard:
                    busy.difference_update(streams)

    with ThreadPoolExecutor(4) as pool:
        try:
            list(pool.map(work, range(4), timeout=60))
        finally:
            done["stop"] = 10 ** 6
    assert db.execute("SELECT DISTINCT state, in_flight FROM eventloom.projection_status") == [
        ("current", 0)]


@pytest.mark.parametrize("limited", [False, True])
def test_a_wait_ends_with_an_append_an_acknowledgement_or_a_lease(db, limited):
    role = create(db)
    if limited:
        role = db.create_role("eventloom_reader")
        db.execute("SELECT eventloom.grant_tenant('a', %s)", [role])
    conn = db.connect(role)

    def wait_through(action, lease="1 h"):
        with running(conn, CLAIM, [1, lease, "1 min"]) as waiting:
            wait_until_blocked(conn, "Extension")
            action()
            [row] = waiting.result(30).fetchall()
        return row

    first = wait_through(lambda: put(db, "a", 1, each=2))
    second = wait_through(lambda: db.execute(ACK, [first[3], "a"]), lease="300 ms")
    [third] = claim(conn, wait="1 min")
    assert [row[2] for row in (first, second, third)] == [1, 2, 2]


def test_a_waiting_claim_holds_up_no_drop_and_hears_of_it(db):
    conn = db.connect(create(db))
    put(db, "a", 1)
    claim(conn)
    with running(conn, CLAIM, [1, "1 h", "1 min"]) as waiting:
        wait_until_blocked(conn, "Extension")
        db.execute("SELECT eventloom.drop_projection('g', 1)")
        with raises_sqlstate("42704"):
            waiting.result(30)


def test_an_open_claim_keeps_only_its_tenant_and_gives_it_back(db):
    role = create(db)
    put(db, "a", 2)
    holder, other = db.connect(role), db.connect(role)
    with holder.transaction() as transaction:
        assert len(claim(holder, 1)) == 1
        put(db, "b", 1)
        assert [row[0] for row in claim(other)] == ["b"]
        assert claim(other) == []
        raise psycopg.Rollback(transaction)
    assert [row[:2] for row in claim(other)] == [("a", "s0"), ("a", "s1")]


def test_an_old_snapshot_claims_nothing_twice_and_hides_nothing(db):
    role = create(db)
    put(db, "a", 1, each=2)
    old, other = db.connect(role), db.connect(role)
    other.execute(ACK, [claim(other, 1)[0][3], "a"])
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    assert len(claim(other)) == 1
    with raises_sqlstate("40001"):
        claim(old)
    old.execute("ROLLBACK; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    put(db, "b", 1)
    assert claim(old) == []
    with raises_sqlstate("25000"):
        claim(old, wait="1 s")
    assert [row[0] for row in claim(other)] == ["b"]


def test_prepared_appends_and_acknowledgements_are_found(db):
    role = create(db)
    conn, writer = db.connect(role), db.connect(role)
    put(db, "a", 1, each=2)
    [first] = claim(conn, 1)
    writer.execute("BEGIN")
    writer.execute(ACK, [first[3], "a"])
    put(writer, "b", 1)
    writer.execute(f"PREPARE TRANSACTION '{db.name}'")
    assert claim(conn) == []
    db.execute(f"COMMIT PREPARED '{db.name}'", user=role)
    assert sorted(row[:3] for row in claim(conn) + claim(conn)) == [("a", "s0", 2), ("b", "s0", 1)]


@pytest.mark.slow
def test_a_crash_keeps_claims_and_acknowledgements(make_server):
    server = make_server(wal_writer_delay="10s")
    db = server.create_database()
    role = create(db)
    put(db, "a", 3)
    with db.connect(role) as conn:
        [acknowledged], [open_claim] = claim(conn, 1), claim(conn, 1)
        conn.execute(ACK, [acknowledged[3], "a"])
    server.kill()
    server.start()
    conn = db.connect(role)
    assert [row[1] for row in claim(conn)] == ["s2"]
    assert conn.execute(ACK, [open_claim[3], "a"]).fetchone() == (1,)


@pytest.mark.slow
def test_many_parked_streams_hold_back_only_themselves(db):
    conn = db.connect(create(db))
    put(db, "a", 300)
    conn.execute("""SET eventloom.projection_attempts = 1; SELECT eventloom.set_tenant('a');
                    SELECT eventloom.nack_event('g', 1, token, tenant_offset, 'no')
                    FROM eventloom.claim_events('g', 1, 300)""")
    put(db, "a", 301, each=2)
    assert [row[1:3] for row in claim(conn)] == [("s300", 1), ("s300", 2)]
    assert db.value("SELECT eventloom.retry_parked('a', 'g', 1)") == 300
    assert len(wait_until(lambda: claim(conn, 1000))) == 900
