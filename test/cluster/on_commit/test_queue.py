"""What append_on_commit settles at the call, and what at the commit."""

import random

import psycopg
import pytest

from harness import PgBouncer, Variant, raises_sqlstate
from harness.memory import memory_growth

from .shop import INLINE, Shop, append, queue

TWO = [{"type": "T"}, {"type": "U", "data": [1], "tags": ["t"]}]


def test_the_tenant_is_free_until_the_commit(shop):
    conn, other = shop.connect(), shop.connect()
    other.execute("SET lock_timeout = '10s'")
    with conn.transaction():
        queue(conn, "mine", "no_stream", "first", TWO)
        assert append(other, "theirs") == 1
        assert conn.execute("SELECT FROM eventloom.read_append('first')").rowcount == 0
        assert conn.execute("SELECT eventloom.head_offset()").fetchone() == (1,)
    append(other, "mine")
    assert conn.execute("""SELECT tenant_offset, stream_version, type, data, tags
                           FROM eventloom.read_append('first')""").fetchall() == [
        (2, 1, "T", {}, []), (3, 2, "U", [1], ["t"])]
    assert conn.execute(
        "SELECT FROM eventloom.read_append('first', eventloom.set_tenant('b'))").rowcount == 0


def test_a_certain_failure_comes_at_the_call(shop):
    conn = shop.connect()
    append(conn, "old", append_id="stored")
    conn.execute("SELECT eventloom.close_stream('closed', 'any')")
    shop.db.execute("SELECT eventloom.suspend_tenant('b')")
    with conn.transaction():
        queue(conn, "new", "no_stream", "queued", TWO)
        queue(conn, "loose", "any")
        for sqlstate, call in [
            ("LM001", dict(stream="old", expected="no_stream")),
            ("LM001", dict(stream="new", expected=1)),
            ("LM001", dict(stream="new", expected=3)),
            ("LM001", dict(stream="loose", expected=0)),
            ("LM002", dict(stream="other", append_id="stored")),
            ("LM002", dict(stream="new", append_id="queued")),
            ("LM005", dict(tenant="b")),
            ("LM006", dict(stream="closed")),
            ("22023", dict(events={"typo": "T"})),
        ]:
            with raises_sqlstate(sqlstate), conn.transaction():
                queue(conn, **call)
        queue(conn, "old", "no_stream", "stored")
        queue(conn, "new", "no_stream", "queued", TWO)
        queue(conn, "new", 2)
    assert shop.log() == ["old", "closed", "new", "new", "loose", "new"]

    with raises_sqlstate("25006"), conn.transaction():
        conn.execute("SET TRANSACTION READ ONLY")
        queue(conn)
    with raises_sqlstate("42501"):
        queue(shop.db.connect(shop.db.create_role("eventloom_reader", "eventloom_service")))


@pytest.mark.parametrize("sqlstate, rival", [
    ("LM001", """SELECT eventloom.append('late', 0, NULL, '{"type": "T"}')"""),
    ("LM002", """SELECT eventloom.append('other', 0, 'id', '{"type": "T"}')"""),
    ("LM005", "SELECT eventloom.suspend_tenant('b')"),
    ("LM006", "SELECT eventloom.close_stream('late', 'any')"),
])
def test_a_failure_at_the_commit_stores_nothing_and_names_the_stream(shop, sqlstate, rival):
    conn = shop.connect()
    conn.execute("BEGIN; INSERT INTO orders VALUES (1)")
    queue(conn, "early")
    queue(conn, "late", "no_stream", "id", tenant="b")
    shop.db.execute(f"SELECT eventloom.set_tenant('b'); {rival}")
    with raises_sqlstate(sqlstate, '"late"'):
        conn.execute("COMMIT")
    queue(conn, "next")
    assert (shop.orders(), shop.log()) == (0, ["next"])


def test_what_others_do_meanwhile_can_make_a_command_right_or_a_retry(shop):
    conn, other = shop.connect(), shop.connect()
    conn.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    queue(conn, "ahead", 1)
    queue(conn, "twin", "no_stream", "same")
    append(other, "ahead")
    append(other, "twin", "no_stream", "same")
    conn.execute("COMMIT")
    assert shop.log() == ["ahead", "twin", "ahead"]


def test_an_old_snapshot_reads_its_own_append(shop):
    conn = shop.connect()
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    append(shop.connect(), append_id="theirs")
    append(conn, append_id="7", events=TWO)
    read = "SELECT tenant_offset FROM eventloom.read_append({})"
    assert conn.execute(read.format(7)).fetchall() == [(2,), (3,)]
    assert conn.execute(read.format("'theirs'")).fetchall() == []


@pytest.mark.parametrize("padding", [0, pytest.param(300_000, marks=pytest.mark.slow)])
def test_random_savepoints_and_appends_keep_the_order_of_the_calls(shop, padding):
    """With padding, the queue is in its file most of the time."""
    shop.as_owner(INLINE)
    choices, conn = random.Random(padding), shop.connect()
    calls, savepoints = [], []
    conn.execute("BEGIN")
    for number in range(400):
        tenant, stream = choices.choice("ab"), f"s{choices.randrange(40)}"
        version = calls.count((tenant, stream))
        step = choices.choice([queue] * 8 + [append, "stale", "save", "save", "release", "undo"])
        if step == "save":
            conn.execute("SAVEPOINT s")
            savepoints.append(len(calls))
        elif step == "release" and savepoints:
            conn.execute("RELEASE s")
            savepoints.pop()
        elif step == "undo" and savepoints:
            conn.execute("ROLLBACK TO s; RELEASE s")
            del calls[savepoints.pop():]
        elif step == "stale" and version > 0:
            conn.execute("SAVEPOINT s")
            with raises_sqlstate("LM001"):
                queue(conn, stream, version - 1, tenant=tenant)
            conn.execute("ROLLBACK TO s; RELEASE s")
        elif callable(step):
            # The id of a command that was rolled back is used again, for another.
            step(conn, stream, version, str(len(calls)),
                 {"type": "T", "data": [number, "x" * padding]}, tenant)
            calls.append((tenant, stream))
    conn.execute("COMMIT")
    expected = {tenant: [stream for owner, stream in calls if owner == tenant] for tenant in "ab"}
    assert len(calls) > 30
    assert {tenant: shop.log(tenant) for tenant in "ab"} == expected
    assert dict(shop.db.execute("TABLE seen")) == expected


def test_an_erasure_reaches_what_is_queued(shop):
    conn = shop.db.connect()
    with conn.transaction():
        queue(conn, events={"type": "T", "data": "secret"})
        assert conn.execute("SELECT eventloom.erase_stream('a', 's', 'asked')").fetchone() == (1,)
    assert shop.log(column="data") == [None, {}]


@pytest.mark.parametrize("inline", [False, True])
def test_procedures_and_prepared_transactions(shop, inline):
    if inline:
        shop.as_owner(INLINE)
    conn = shop.connect()
    conn.execute("""DO $$ BEGIN
        FOR n IN 1..4 LOOP
            PERFORM eventloom.append_on_commit('s' || n, 0, n, '{"type": "T"}');
            IF n = 2 THEN ROLLBACK; ELSIF n < 4 THEN COMMIT; END IF;
        END LOOP; END $$""")
    for stream, end in (("kept", "COMMIT"), ("dropped", "ROLLBACK")):
        conn.execute("BEGIN")
        queue(conn, stream)
        conn.execute("PREPARE TRANSACTION 'queued'")
        assert stream not in shop.log()
        conn.execute(f"{end} PREPARED 'queued'")
    assert shop.log() == ["s1", "s3", "s4", "kept"]
    assert not inline or shop.db.execute("SELECT streams FROM seen") == [(shop.log(),)]


def test_a_handler_appends_at_once(shop):
    shop.db.execute(f"GRANT eventloom_writer TO {shop.owner}")
    shop.as_owner("""
        CREATE FUNCTION echo(e eventloom.envelope) RETURNS void
            RETURN eventloom.append_on_commit(e.stream, 'any', NULL, '{"type": "Echo"}');
        SELECT eventloom.create_projection('echo', 1, 'echo', 'inline', '{T}')""")
    conn = shop.connect()
    with conn.transaction():
        queue(conn, "s", 0)
        queue(conn, "s", 2)
    assert shop.log(column="type") == ["T", "Echo", "T", "Echo"]


def test_a_trigger_on_the_events_runs_as_the_caller_and_its_constraints_are_checked(shop):
    outsider = shop.db.create_role()
    shop.db.execute(f"""
        CREATE TABLE notes (who text, path text, scope text,
                            id int REFERENCES orders DEFERRABLE INITIALLY DEFERRED);
        GRANT ALL ON notes TO PUBLIC;
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.notes VALUES (current_user, current_setting('search_path'),
                                             eventloom.current_tenant(), 1);
            RETURN NULL; END $$;
        CREATE TRIGGER note AFTER INSERT ON eventloom.events FOR EACH ROW EXECUTE FUNCTION note();
        CREATE FUNCTION place() RETURNS void SECURITY DEFINER SET search_path = pg_catalog
            SET eventloom.tenant = b
            RETURN eventloom.append_on_commit('s', 'any', NULL, '{{"type": "T"}}');
        ALTER FUNCTION place OWNER TO {shop.role}""")
    with raises_sqlstate("23503"):
        shop.db.execute("SELECT place()", user=outsider)
    shop.db.execute("SELECT place(); INSERT INTO orders VALUES (1)", user=outsider)
    assert shop.db.execute("TABLE notes") == [(shop.role, "pg_catalog", "b", 1)]


@pytest.mark.slow
def test_a_pooled_session_keeps_nothing(shop, server):
    with PgBouncer(server, default_pool_size=1) as pooler:
        first, second = (pooler.connect(shop.db.name, shop.role) for _ in range(2))
        for end in ("ROLLBACK", "COMMIT"):
            first.execute("""BEGIN; SELECT eventloom.set_metadata('{"user": 1}')""")
            queue(first, end)
            first.execute(end)
            queue(second, "second")
    assert shop.log(column="stream || metadata") == ["second{}", 'COMMIT{"user": 1}', "second{}"]


MANY = """SELECT count(eventloom.append_on_commit('s' || %(from)s + n, 0, %(from)s + n,
                                                  '{"type": "T"}'))
          FROM (SELECT generate_series(1, %(count)s::int)) series (n)"""


@pytest.mark.slow
def test_memory_is_flat_in_the_number_of_commands(make_server, soak, report):
    shop = Shop(make_server().create_database())
    growth = []
    sizes = (100_000, 1_000_000) if soak else (70_000, 210_000)
    for start, count in zip((0, sizes[0]), sizes):
        conn = shop.connect()
        growth.append(memory_growth(conn.info.backend_pid, lambda: conn.execute(
            MANY, {"from": start, "count": count})))
    report(f"{sizes} commands took {growth} bytes")
    assert shop.db.value("SELECT count(*) FROM eventloom.events") == sum(sizes)

    # A sanitizer reuses memory late.
    assert growth[1] < growth[0] + 2_000_000 or Variant.from_environment() != Variant()


def test_a_full_temporary_file_loses_nothing(shop):
    shop.db.execute(f"ALTER ROLE {shop.role} SET temp_file_limit = '1MB'")
    conn, queued = shop.connect(), []
    conn.execute("BEGIN")
    with raises_sqlstate("53400"):
        for number in range(100):
            queue(conn, f"s{number}", events={"type": "T", "data": "x" * 200_000})
            queued.append(f"s{number}")
            conn.execute("SAVEPOINT s")
    conn.execute("ROLLBACK TO s")
    try:
        conn.execute("COMMIT")
    except psycopg.errors.ConfigurationLimitExceeded:
        queued = []
    assert shop.log() == queued
