"""Where a log and a stream end: behind aborted appends, deletions by hand and old snapshots."""

import pytest

from harness import raises_sqlstate

ABORTED = 20_000
HEAD = "SELECT eventloom.head_offset()"


def append(count=1, stream="s"):
    return f"""SELECT max(tenant_offset) FROM eventloom.append('{stream}', 'any', gen_random_uuid(),
                   (SELECT jsonb_agg('{{"type": "A", "tags": ["t"]}}'::jsonb)
                    FROM generate_series(1, {count})))"""


def value(conn, query):
    return conn.execute(query).fetchone()[0]


def column(conn, name, call):
    return value(conn, f"SELECT ARRAY(SELECT {name} FROM eventloom.{call})")


def buffers(conn, query):
    plan = value(conn, f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")[0]["Plan"]
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


def abort(conn, count):
    with conn.transaction(force_rollback=True):
        conn.execute(append(count))


@pytest.fixture
def connect(db):
    """Connects an ordinary writer to tenant b, whose neighbours have events too."""
    role = db.create_role("eventloom_writer", "eventloom_service")
    db.execute("""SELECT eventloom.enable_multi_tenancy();
                  SELECT eventloom.create_tenant(name) FROM unnest('{a,b,c}'::text[]) name;
                  ALTER TABLE eventloom.events SET (autovacuum_enabled = off)""")

    def scoped(tenant="b"):
        return db.connect(role, options=f"-c eventloom.tenant={tenant}")

    for neighbour in "ac":
        scoped(neighbour).execute(append(3))
    return scoped


def test_an_aborted_append_slows_nothing_down(db, connect):
    conn = connect()
    conn.execute(append(500))
    calls = [append(), HEAD, "SELECT eventloom.stream_version('s')",
             "SELECT eventloom.wait_for_events(0, '0 s')", "SELECT eventloom.list_streams()",
             "SELECT eventloom.read_log(500)", "SELECT eventloom.read_stream('s', 500)",
             "SELECT eventloom.read_stream('s', max_count => 1, backward => true)",
             "SELECT eventloom.read_log(500, types => '{B}')",
             "SELECT eventloom.read_log(500, tags => '{t}')"]

    def costs():
        for call in calls:
            conn.execute(call)
        return {call: buffers(conn, call) for call in calls}

    before = costs()
    abort(conn, ABORTED)
    for step in ("SELECT", "VACUUM (INDEX_CLEANUP off) eventloom.events"):
        db.execute(step)
        for level in ("read committed", "serializable"):
            conn.execute(f"SET default_transaction_isolation = '{level}'")
            dearer = {call: cost for call, cost in costs().items() if cost > before[call] + 35}
            assert not dearer, (step, level, before)
    assert column(conn, "tenant_offset", "read_log()") == list(range(1, 511))
    assert column(conn, "stream_version", "read_stream('s', backward => true)") == list(
        range(510, 0, -1))


@pytest.mark.parametrize("vacuum", ["SELECT", "VACUUM (INDEX_CLEANUP off) eventloom.events",
                                    "VACUUM (INDEX_CLEANUP on) eventloom.events"])
def test_events_deleted_by_hand_hide_no_head(db, connect, vacuum):
    conn = connect()
    conn.execute(append(100))
    abort(conn, 3000)
    assert value(conn, append(1400)) == 1500
    db.execute("""DELETE FROM eventloom.events
                  WHERE tenant = 'b' AND tenant_offset < 1500 AND tenant_offset <> 100""")
    db.execute(vacuum)
    abort(connect(), 1000)
    assert [value(each, HEAD) for each in (conn, connect())] == [1500, 1500]
    assert value(conn, append()) == 1501
    assert column(conn, "stream_version", "read_stream('s')") == [100, 1500, 1501]


def test_each_snapshot_has_its_own_head_behind_an_aborted_append(connect):
    writer, old, reader = connect(), connect(), connect()
    abort(writer, 3000)
    assert value(reader, HEAD) == 0
    writer.execute(append(5))
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert value(old, HEAD) == 5
    writer.execute(append(400))
    for ending, head in (("ROLLBACK", 405), ("COMMIT", 1005)):
        writer.execute("BEGIN")
        writer.execute(append(600))
        assert [value(each, HEAD) for each in (writer, old, reader)] == [1005, 5, 405]
        writer.execute(ending)
        assert [value(each, HEAD) for each in (writer, old, reader)] == [head, 5, head]


def test_a_serializable_read_of_the_head_conflicts_with_every_later_append(db, connect):
    """Write skew with an append that lands pages away from the head that was read."""
    db.execute("CREATE TABLE app (n int); GRANT ALL ON app TO PUBLIC")
    reader, writer = connect(), connect()
    writer.execute(append())
    abort(writer, 12_000)
    reader.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {HEAD}")
    writer.execute(append(2000))
    writer.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE app; {append()}; COMMIT")
    with raises_sqlstate("40001"):
        reader.execute("INSERT INTO app VALUES (1); COMMIT")


@pytest.mark.slow
def test_a_standby_finds_the_head_behind_an_aborted_append(make_server):
    primary = make_server(autovacuum="off")
    db = primary.create_database()
    standby = primary.standby()
    conn = db.connect()
    conn.execute(append(7))
    abort(conn, ABORTED)
    conn.execute(append())
    primary.wait_for_replay(standby)
    with standby.connect(db.name) as reader:
        assert value(reader, HEAD) == 8
        assert buffers(reader, HEAD) < 20


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_read_stops_before_what_its_snapshot_cannot_see(connect, level):
    conn, other = connect(), connect()
    conn.execute(append(2))
    conn.execute(f"BEGIN ISOLATION LEVEL {level}; {HEAD}")
    other.execute(f"{append()}; {append(stream='theirs')}")
    conn.execute(f"{append(40)}; {append(stream='theirs')}; {append(2, 'mine')}")

    for call in ("read_log()", "read_log(tags => '{t}')", "read_log(types => '{A}')",
                 "read_query('[]')"):
        assert column(conn, "tenant_offset", call) == [1, 2], call
    assert column(conn, "tenant_offset", "read_log(20)") == []
    assert value(conn, HEAD) == value(conn, "SELECT eventloom.wait_for_events(0)") == 2
    for call, versions in {"read_stream('s')": [1, 2], "load_stream('s')": [1, 2],
                           "read_stream('s', backward => true)": [2, 1],
                           "read_stream('theirs')": [], "read_stream('mine')": [1, 2],
                           "stream_version('s')": [2], "stream_version('theirs')": [0]}.items():
        assert column(conn, "stream_version", call) == versions, call
    assert conn.execute("SELECT * FROM eventloom.list_streams()").fetchall() == [
        ("mine", 2), ("s", 2)]
    conn.execute("COMMIT")
    assert value(conn, HEAD) == 47


def test_a_transaction_reads_its_own_events_when_nothing_is_hidden(connect):
    conn = connect()
    conn.execute(append(2))
    conn.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {append(40)}; {append()}")
    assert column(conn, "tenant_offset", "read_log(30)") == list(range(31, 44))
    assert value(conn, HEAD) == 43
