"""set_metadata, the caller's own event ids, and who a captured change is from."""

import uuid

import pytest
from psycopg.types.json import Jsonb

from harness import raises_sqlstate

from .shop import append, queue

TABLES = """
    CREATE TABLE teams (org text, id int PRIMARY KEY);
    CREATE TABLE users (id int PRIMARY KEY, team int REFERENCES teams ON DELETE CASCADE);
    GRANT ALL ON teams, users TO {role};
    SELECT eventloom.capture_table('teams', 'team-', 'org'),
           eventloom.capture_table('users', 'user-')"""


def set_metadata(conn, metadata):
    return conn.execute("SELECT eventloom.set_metadata(%s)", [Jsonb(metadata)]).fetchone()[0]


def test_metadata_is_settled_at_each_call_and_ends_with_the_transaction(shop):
    conn = shop.connect()
    with conn.transaction():
        assert set_metadata(conn, {"user": "é", "ip": 1}) == {"user": "é", "ip": 1}
        queue(conn, events=[{"type": "T"}, {"type": "T", "metadata": {"ip": None, "own": 2}}])
        with conn.transaction(force_rollback=True):
            set_metadata(conn, {"undone": True})
        append(conn)
        set_metadata(conn, {"user": "b"})
        conn.execute("SELECT eventloom.close_stream('s', 'any')")
        assert set_metadata(conn, None) == {}
        queue(conn, "t")
        set_metadata(conn, {"late": True})
    append(conn, "t")
    assert shop.log(column="metadata") == [
        {"user": "é", "ip": 1}, {"user": "é", "ip": None, "own": 2}, {"user": "é", "ip": 1},
        {"user": "b"}, {}, {}]

    shop.db.execute("""SELECT eventloom.set_metadata('{"user": "b"}');
                       SELECT eventloom.erase_stream('a', 's', 'asked to')""")
    assert shop.log(column="metadata") == [{}] * 7


def test_bad_metadata_is_refused(shop):
    conn = shop.connect()
    for sqlstate, metadata in (("22023", [1]), ("22023", '{"a": 1}'),
                               ("54000", {"a": "x" * 70000})):
        with raises_sqlstate(sqlstate):
            set_metadata(conn, metadata)
    with raises_sqlstate("54000"), conn.transaction():
        set_metadata(conn, {"a": "x" * 60000})
        queue(conn, events=[{"type": "T"}] * 2000)


@pytest.mark.parametrize("call", [append, queue])
def test_an_event_may_bring_its_id(shop, call):
    conn, own, nil = shop.connect(), uuid.uuid4(), uuid.UUID(int=0)
    given = [str(own).upper(), own.hex, str(nil), None]
    call(conn, append_id="x", events=[{"type": "T", "event_id": each} for each in given])
    call(conn, append_id="x", events=[{"type": "T"}] * 4)
    *kept, made = shop.log(column="event_id")
    assert (kept, made.version) == ([own, own, nil], 7)
    for sqlstate, bad in (("22P02", "order-1"), ("22023", 7)):
        with raises_sqlstate(sqlstate, '"event_id" of event 1'):
            call(conn, events={"type": "T", "event_id": bad})

    shop.as_owner("""CREATE TEMP TABLE saved AS SELECT * FROM eventloom.export_tenant('a');
                     SELECT eventloom.import_tenant('c', 'saved')""")
    assert shop.log("c", "event_id") == [*kept, made]


def test_a_captured_change_has_the_metadata_of_its_moment(shop):
    shop.as_owner(TABLES.format(role=shop.role))
    conn = shop.connect()
    with conn.transaction():
        for user, change in enumerate(["INSERT INTO teams VALUES ('a', 1)",
                                       "INSERT INTO users VALUES (1, NULL)",
                                       "UPDATE users SET team = 1", "DELETE FROM teams"]):
            set_metadata(conn, {"user": user})
            conn.execute(change)
        with conn.cursor().copy("COPY teams FROM STDIN") as rows:
            rows.write_row(["a", 2])
        set_metadata(conn, {"user": "later"})
    assert shop.log(column="metadata -> 'user'") == [0, 1, 2, 3, 3, 3]


def test_an_immediate_capture_is_stored_after_the_queue_and_can_be_read(shop):
    shop.as_owner(TABLES.format(role=shop.role))
    shop.connect().execute("""DO $$ BEGIN
        COMMIT;
        PERFORM eventloom.append_on_commit('s', 0, NULL, '{"type": "T"}');
        INSERT INTO teams VALUES ('a', 1);
        SET CONSTRAINTS ALL IMMEDIATE;
        ASSERT eventloom.head_offset() = 2;
        INSERT INTO teams VALUES ('a', 2);
        ASSERT eventloom.head_offset() = 3; END $$""")
    assert shop.log() == ["s", "team-1", "team-2"]


def test_a_security_definer_function_writes_for_a_role_without_rights(shop):
    visitor, definer = shop.db.create_role(), shop.db.create_role("eventloom_writer")
    shop.as_owner(f"""{TABLES.format(role=f'{visitor}, {definer}')};
                      SELECT eventloom.grant_tenant('b', '{definer}')""")
    shop.db.execute("""
        CREATE FUNCTION sign_up(org text, id int) RETURNS void SECURITY DEFINER SET search_path = ''
        BEGIN ATOMIC
            INSERT INTO teams VALUES (org, id); INSERT INTO users VALUES (id, NULL);
        END""", user=definer)
    conn = shop.db.connect(visitor)
    with conn.transaction():
        set_metadata(conn, {"user": "visitor"})
        conn.execute("SELECT sign_up('b', 1)")
    assert shop.log("b", "stream || metadata") == [
        'team-1{"user": "visitor"}', 'user-1{"user": "visitor"}']

    # The function's rights reach neither another tenant nor the visitor's own writes.
    for statement in ("SELECT sign_up('a', 2)",
                      "SELECT sign_up('b', 2); INSERT INTO teams VALUES ('b', 3)"):
        with raises_sqlstate("LM004"):
            conn.execute(statement)
    assert (shop.log("a"), len(shop.log("b"))) == ([], 2)


def test_a_change_keeps_the_tenant_and_the_rights_of_its_writer(shop):
    of_a, of_b = (shop.db.create_role("eventloom_writer") for _ in range(2))
    shop.db.execute(f"GRANT {of_a} TO {shop.role}; GRANT eventloom_writer TO {shop.owner}")
    shop.as_owner(f"""{TABLES.format(role='PUBLIC')};
        SELECT eventloom.grant_tenant('a', '{of_a}'), eventloom.grant_tenant('b', '{of_b}'),
               eventloom.grant_tenant('a', '{shop.owner}')""")
    shop.db.execute("""CREATE FUNCTION fire() RETURNS void SECURITY DEFINER LANGUAGE plpgsql
                       AS 'BEGIN SET CONSTRAINTS ALL IMMEDIATE; END'""", user=of_a)
    conn = shop.db.connect(of_b)
    conn.execute("""INSERT INTO teams VALUES ('b', 1); INSERT INTO users VALUES (1, 1);
                    SELECT fire()""")
    shop.db.execute(f"""SET ROLE {of_b}; INSERT INTO users VALUES (2, 1); SET ROLE {of_a}""")
    with raises_sqlstate("LM004"):
        conn.execute("INSERT INTO teams VALUES ('a', 2); SELECT fire()")

    # A cascade does not take its tenant from the table's owner.
    with raises_sqlstate("LM003"):
        shop.db.execute("DELETE FROM teams", user=shop.role)

    conn.execute("BEGIN; INSERT INTO users VALUES (3, 1)")
    shop.as_owner(f"""SELECT eventloom.revoke_tenant('b', '{of_b}'),
                             eventloom.grant_tenant('a', '{of_b}')""")
    with raises_sqlstate("LM004"):
        conn.execute("COMMIT")
    assert (shop.log("a"), shop.log("b")) == ([], ["team-1", "user-1", "user-2"])


def test_a_change_that_would_be_lost_or_misattributed_is_refused(shop):
    shop.as_owner(TABLES.format(role=shop.role))
    conn = shop.connect()
    with raises_sqlstate("0A000", "metadata"):
        conn.execute("""INSERT INTO users SELECT (eventloom.set_metadata(
            jsonb_build_object('n', n)) ->> 'n')::int FROM generate_series(1, 2) n""")
    conn.execute("INSERT INTO users VALUES (1)")
    close = "SELECT eventloom.close_stream('user-1', 'any')"
    with raises_sqlstate("LM006", "SET CONSTRAINTS"):
        conn.execute(f"DELETE FROM users; {close}")
    conn.execute(f"DELETE FROM users; SET CONSTRAINTS ALL IMMEDIATE; {close}")
    assert shop.log(column="type") == ["RowInserted", "RowDeleted", "$closed"]


def test_what_a_handler_sets_lasts_for_one_event(shop):
    shop.db.execute(f"GRANT eventloom_writer TO {shop.owner}")
    shop.as_owner("""
        CREATE FUNCTION echo(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            PERFORM eventloom.set_metadata('{"first": true}') WHERE e.tenant_offset = 1;
            PERFORM eventloom.append('echo', 'any', NULL, '{"type": "Echo"}'); END $$;
        SELECT eventloom.create_projection('echo', 1, 'echo', 'inline', '{T}')""")
    conn = shop.connect()
    with conn.transaction():
        set_metadata(conn, {"user": 1})
        queue(conn, events=[{"type": "T"}] * 2)
        set_metadata(conn, None)
    assert shop.log(column="metadata")[2:] == [{"first": True}, {"user": 1}]
