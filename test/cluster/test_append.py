"""Appends from real connections: many writers, prepared transactions, group commit and memory."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import raises_sqlstate, wait_until_blocked
from harness.memory import memory_growth

EVENT = '{"type": "A"}'
APPEND = f"SELECT tenant_offset FROM eventloom.append('s', 'any', NULL, '{EVENT}')"


def race(db, count, query, arguments=lambda number: None):
    """Run the query on many connections at once; return each one's value or SQLSTATE."""
    start = threading.Barrier(count)

    def run(number):
        with db.connect() as conn:
            start.wait()
            try:
                return conn.execute(query, arguments(number)).fetchone()[0]
            except psycopg.Error as error:
                return error.sqlstate

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_twenty_writers_on_one_new_stream(db):
    """With "any" all succeed, in turn. With an expected version exactly one does."""
    query = "SELECT stream_version FROM eventloom.append(%s, %s, NULL, %s)"
    assert sorted(race(db, 20, query, lambda _: ("s", "any", EVENT))) == list(range(1, 21))
    assert Counter(race(db, 20, query, lambda _: ("s", 20, EVENT))) == {21: 1, "LM001": 19}
    assert Counter(race(db, 20, query, lambda _: ("t", 0, EVENT))) == {1: 1, "LM001": 19}


def test_sixteen_writers_decide_on_one_tag(db):
    """Of the writers that claim a tag, exactly one succeeds."""
    query = "SELECT stream_version FROM eventloom.append_if(%s, %s, NULL, %s)"

    def claim(stream, tag):
        return (stream, json.dumps({"query": [{"tags": [tag]}]}),
                json.dumps({"type": "Claimed", "tags": [tag]}))

    assert Counter(race(db, 16, query, lambda n: claim(f"a{n}", "seat"))) == {1: 1, "LM007": 15}
    assert race(db, 16, query, lambda n: claim(f"b{n}", f"seat{n}")) == [1] * 16


def test_a_write_open_in_another_database_delays_no_read(db, server):
    """Transaction ids are shared by all databases, so a read must not wait on the oldest."""
    other = server.create_database()
    with other.connect() as conn, conn.transaction():
        conn.execute(APPEND)
        db.execute(APPEND)
        assert db.value("SELECT count(*) FROM eventloom.read_log()") == 1
    other.drop()


@pytest.mark.slow
@pytest.mark.parametrize("ending, offset", [("COMMIT", 3), ("ROLLBACK", 2)])
def test_a_prepared_append_keeps_the_lock_through_a_crash(make_server, ending, offset):
    server = make_server(max_prepared_transactions=2)
    db = server.create_database()
    db.execute(APPEND)
    conn = db.connect()
    conn.execute(f"BEGIN; {APPEND}; PREPARE TRANSACTION 'p'")
    assert conn.execute("SHOW synchronous_commit").fetchone() == ("on",)
    server.kill()
    server.start()

    waiter = db.connect()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(waiter.execute, APPEND)
        wait_until_blocked(waiter)
        assert db.value("SELECT eventloom.head_offset()") == 1
        db.execute(f"{ending} PREPARED 'p'")
        assert waiting.result().fetchone() == (offset,)


def test_the_wait_for_the_lock_obeys_lock_timeout(db):
    db.execute(APPEND)
    with db.connect() as holder, holder.transaction():
        holder.execute(APPEND)
        with raises_sqlstate("55P03"):
            db.execute(f"SET lock_timeout = '20ms'; {APPEND}")


def test_appends_leave_no_dead_rows(db):
    db.execute(APPEND)
    location = db.value("SELECT ctid FROM eventloom.tenants")
    for _ in range(5):
        db.execute(APPEND)
    assert db.value("SELECT ctid FROM eventloom.tenants") == location


def test_expected_version_in_binary(db):
    conn = db.connect()
    conn.execute("CREATE TABLE e (v eventloom.expected_version)")
    conn.execute("INSERT INTO e VALUES ('Any'), ('NoStream'), ('stream_exists'), (0), (4294967296)")
    with conn.cursor().copy("COPY e TO STDOUT (FORMAT binary)") as copy:
        dumped = b"".join(bytes(block) for block in copy)
    conn.execute("TRUNCATE e")
    with conn.cursor().copy("COPY e FROM STDIN (FORMAT binary)") as copy:
        copy.write(dumped)
    assert db.value("SELECT array_agg(v::text) FROM e") == [
        "any", "no_stream", "stream_exists", "0", "4294967296"]


@pytest.mark.parametrize("setting, statements, grouped", [
    ("eventloom.group_commit = auto", [APPEND], True),
    ("eventloom.group_commit = auto", ["SELECT FROM app", APPEND, APPEND, "TABLE app"], True),
    ("eventloom.group_commit = auto", ["INSERT INTO app VALUES (1)", APPEND], False),
    ("eventloom.group_commit = auto", [APPEND, "INSERT INTO app VALUES (1)"], False),
    ("eventloom.group_commit = auto", [APPEND, "INSERT INTO unlogged VALUES (1)", APPEND], False),
    ("eventloom.group_commit = auto", [f"INSERT INTO app {APPEND}"], False),
    ("eventloom.group_commit = auto", [f"WITH i AS (INSERT INTO app VALUES (1)) {APPEND}"], False),
    ("eventloom.group_commit = always", ["INSERT INTO app VALUES (1)", APPEND], True),
    ("eventloom.group_commit = always", ["INSERT INTO app VALUES (1)"], False),
    ("eventloom.group_commit = off", [APPEND], False),
    ("synchronous_commit = off", [APPEND], False),
    ("synchronous_commit = local", [APPEND], True),
])
def test_when_commits_are_grouped(db, setting, statements, grouped):
    conn = db.connect()
    conn.execute(f"CREATE TABLE app (n bigint); CREATE UNLOGGED TABLE unlogged (n int); {APPEND}")
    conn.execute(f"SET {setting}")
    state = """SELECT value, current_setting('synchronous_commit')
               FROM eventloom._counters() WHERE name = 'group_commits'"""
    count, level = conn.execute(state).fetchone()
    with conn.transaction():
        for statement in statements:
            conn.execute(statement)
    assert conn.execute(state).fetchone() == (count + grouped, level)


@pytest.mark.parametrize("table", ["events", "event_tags", "tenants"])
def test_what_a_trigger_on_our_tables_writes_is_the_applications(db, table):
    conn = db.connect()
    if table != "tenants":
        conn.execute(APPEND)
    conn.execute(f"""CREATE TABLE app (n int);
                     CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
                         'BEGIN INSERT INTO app VALUES (1); RETURN NULL; END';
                     CREATE TRIGGER note AFTER INSERT ON eventloom.{table}
                         FOR EACH ROW EXECUTE FUNCTION note()""")
    grouped = "SELECT value FROM eventloom._counters() WHERE name = 'group_commits'"
    before = db.value(grouped)
    conn.execute("""SELECT eventloom.append('t', 0, NULL, '{"type": "A", "tags": ["t"]}')""")
    assert (db.value("SELECT count(*) FROM app"), db.value(grouped)) == (1, before)


@pytest.mark.parametrize("first, second, sqlstate", [
    ("close_stream('s', 'any')", f"append('s', 'any', NULL, '{EVENT}')", "LM006"),
    (f"append('s', 'any', 'id', '{EVENT}')", f"append('t', 'any', 'id', '{EVENT}')", "LM002"),
])
def test_a_final_refusal_waits_until_its_reason_is_durable(db, first, second, sqlstate):
    writer, refused = db.connect(), db.connect()
    refused.execute(APPEND)
    writer.execute("SET synchronous_commit = off")
    with writer.transaction():
        written = writer.execute(
            f"SELECT pg_current_wal_insert_lsn() FROM eventloom.{first}").fetchone()
    with raises_sqlstate(sqlstate):
        refused.execute(f"SELECT eventloom.{second}")
    assert refused.execute("SELECT pg_current_wal_flush_lsn() > %s", written).fetchone()[0]


def test_a_commit_that_fails_late_restores_synchronous_commit(db):
    """The serializable check comes after the callback that makes the commit asynchronous."""
    db.execute(APPEND)
    db.execute("CREATE TABLE app (n int)")
    appender, other = db.connect(), db.connect()
    appender.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT FROM app")
    other.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT FROM eventloom.read_log()")
    appender.execute(APPEND)
    other.execute("INSERT INTO app VALUES (1); COMMIT")
    with raises_sqlstate("40001"):
        appender.execute("COMMIT")
    assert appender.execute("SHOW synchronous_commit").fetchone() == ("on",)
    assert appender.execute(APPEND).fetchone() == (2,)


@pytest.mark.slow
@pytest.mark.parametrize("loop", [
    "DO $$ BEGIN FOR i IN 1..{count} LOOP PERFORM {call}; END LOOP; END $$",
    "SELECT count(*) FROM (SELECT {call} FROM (SELECT generate_series(1, {count}) i) s) t",
])
def test_appends_in_one_transaction_do_not_grow_the_backend(db, soak, loop):
    call = """eventloom.append('s' || i % 100, 'any', gen_random_uuid(),
                               '{"type": "A", "data": [1], "tags": ["t"]}')"""
    conn = db.connect()
    with conn.transaction():
        conn.execute(loop.format(call=call, count=1000))
        count = 1_000_000 if soak else 60_000
        query = loop.format(call=call, count=count)
        growth = memory_growth(conn.info.backend_pid, lambda: conn.execute(query))
        assert conn.execute("SELECT eventloom.head_offset()").fetchone() == (1000 + count,)
    assert growth < 1 << 20


@pytest.mark.slow
def test_the_largest_batch_is_stored_and_can_be_cancelled(db):
    conn = db.connect()
    conn.execute("""CREATE TABLE batch AS
                    SELECT jsonb_agg(jsonb_build_object('type', 'A', 'tags', ARRAY[i::text])) events
                    FROM generate_series(1, 100000) i""")
    query = "SELECT count(*), max(tenant_offset) FROM batch, eventloom.append('s', 0, 'id', events)"
    with raises_sqlstate("57014"):
        conn.execute(f"SET LOCAL statement_timeout = '50ms'; {query}")
    assert conn.execute(query).fetchone() == (100_000, 100_000)
    assert conn.execute(f"{query} WHERE was_idempotent_replay").fetchone() == (100_000, 100_000)
