"""Captured tables under concurrent writers, and in a restored database."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate
from read_model import RUN, SCHEMA, add_tenants, matches_log, status

ACCOUNTS = """
    CREATE TABLE accounts (org text, id int, gone int, balance int, pin text,
                           PRIMARY KEY (org, id));
    ALTER TABLE accounts DROP gone;
    SELECT eventloom.capture_table('accounts', 'account-', 'org', '{pin}');
    INSERT INTO accounts SELECT 'a', id, 0, 'hush' FROM generate_series(1, 5) id"""


def test_concurrent_changes_form_an_unbroken_history_of_each_row(db):
    add_tenants(db, "a")
    db.execute(ACCOUNTS)

    def transfer(seed):
        choices = random.Random(seed)
        with db.connect() as conn:
            for _ in range(50):
                with conn.transaction(force_rollback=choices.random() < 0.2):
                    for account in sorted(choices.sample(range(1, 6), 2)):
                        conn.execute("UPDATE accounts SET balance = balance + %s WHERE id = %s",
                                     [choices.randint(1, 9), account])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(transfer, range(6)))

    rows = {}
    events = db.execute("SELECT stream, data FROM eventloom.events ORDER BY tenant_offset")
    for stream, data in events:
        assert data.get("old") == rows.get(stream)
        rows[stream] = data["new"]
    assert len(events) > 400
    assert rows == dict(db.execute("SELECT 'account-' || id, to_jsonb(a) - 'pin' FROM accounts a"))


def test_a_capture_survives_dump_and_restore(db, server):
    add_tenants(db, "a")
    db.execute(ACCOUNTS)
    db.execute("ALTER TABLE accounts RENAME pin TO old_pin; ALTER TABLE accounts ADD pin text")
    copy = server.create_database(extension=False)
    copy.psql(server.run("pg_dump", db.name).stdout)
    copy.execute("UPDATE accounts SET balance = 1 WHERE id = 2")
    assert copy.execute("""SELECT stream, stream_version, data -> 'new' FROM eventloom.events
                           WHERE tenant_offset > 5""") == [
        ("account-2", 2, {"org": "a", "id": 2, "balance": 1, "pin": None})]

    copy.execute("SELECT eventloom.uncapture_table('accounts'); DELETE FROM accounts")
    assert copy.value("SELECT count(*) FROM eventloom.events") == 6
    copy.drop()


def test_projections_handle_captured_events(db):
    add_tenants(db, "a")
    db.execute(SCHEMA)
    db.execute("SELECT eventloom.drop_projection('totals', 1),"
               "eventloom.create_projection('totals', 2, 'total', 'inline')")
    db.execute(ACCOUNTS)
    assert status(db, "a") == (5, "current") and matches_log(db)


def test_only_an_async_handler_can_write_to_a_captured_table(db):
    add_tenants(db, "a")
    db.execute(ACCOUNTS)
    db.execute("""
        CREATE FUNCTION welcome(e eventloom.envelope) RETURNS void LANGUAGE sql AS
            $$ UPDATE accounts SET balance = 10 WHERE id = (e.data #> '{new, id}')::int $$;
        SELECT eventloom.create_projection('welcome', 1, 'welcome', types => '{RowInserted}')""")
    db.execute(RUN)
    assert db.value("SELECT count(*) FROM eventloom.events WHERE type = 'RowUpdated'") == 5

    db.execute("UPDATE accounts SET balance = 0")
    with raises_sqlstate("42501", "deferred trigger"):
        db.execute("SELECT eventloom.create_projection('welcome', 2, 'welcome', 'inline', "
                   "'{RowInserted}')")


def test_what_changes_rows_without_events_is_warned_of(db):
    add_tenants(db, "a")
    owner = db.create_role("eventloom_admin")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {owner}")
    conn = db.connect(owner)
    conn.execute("""
        CREATE TABLE plain (id int PRIMARY KEY);
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE early PARTITION OF parted FOR VALUES IN (1);
        SELECT eventloom.capture_table('parted', 'p'), eventloom.capture_table('plain', 'q')""")
    warnings = []
    conn.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    for statement, warned in [
        ("TRUNCATE early", True),
        ("CREATE TABLE late PARTITION OF parted FOR VALUES IN (2)", False),
        ("TRUNCATE late", True),
        ("CREATE TABLE loose (id int NOT NULL)", False),
        ("ALTER TABLE parted ATTACH PARTITION loose FOR VALUES IN (3)", True),
        ("TRUNCATE loose", True),
        ("ALTER TABLE parted DETACH PARTITION loose", True),
        ("TRUNCATE loose", False),
        ("DROP TABLE late", True),
        ("ALTER TABLE plain ADD n int", False),
        ("ALTER TABLE plain ALTER n TYPE bigint USING n * 100", True),
        ("CREATE TABLE child () INHERITS (plain)", True),
        ("ALTER TABLE child NO INHERIT plain", False),
        ("ALTER TABLE child INHERIT plain", True),
        ("SELECT eventloom.uncapture_table('parted')", False),
        ("TRUNCATE early; DROP TABLE early; DROP TABLE plain, child", False),
    ]:
        warnings.clear()
        conn.execute(statement)
        assert ["no events" in warning for warning in warnings] == [True] * warned, statement


def test_what_outdates_or_widens_a_capture_is_warned_of(db):
    owner = db.create_role("eventloom_admin")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {owner}")
    conn = db.connect(owner)
    conn.execute("CREATE TABLE u (id int PRIMARY KEY, n int, pw text, pin text, gone text)")
    warnings = []
    conn.add_notice_handler(lambda notice: warnings.append(
        f"{notice.severity} {notice.message_primary} {notice.message_detail}"))
    capture = "SELECT eventloom.capture_table('u', 'u', exclude => '{%s}')"
    for statement, wanted in [
        (capture % "pw, pin, gone", None),
        ("ALTER TABLE u ADD UNIQUE (n); ALTER TABLE u RENAME pin TO code", None),
        ("ALTER TABLE u DROP CONSTRAINT u_pkey, ADD PRIMARY KEY (id, n)", "primary key"),
        (capture % "pw, code, gone", None),
        ("ALTER TABLE u DROP gone", '"gone"'),
        (capture % "pw", '"code"'),
        ("DROP TRIGGER eventloom_capture ON u", "no more events"),
        (capture % "pw", None),
        ("SELECT eventloom.uncapture_table('u')", None),
    ]:
        warnings.clear()
        conn.execute(statement)
        assert len(warnings) == (wanted is not None), statement
        assert all(each.startswith("WARNING") and wanted in each for each in warnings), statement


@pytest.mark.slow
def test_an_excluded_column_may_be_too_large_for_json(db):
    add_tenants(db, "a")
    db.execute("""
        CREATE TABLE files (org text, id int PRIMARY KEY, body bytea COMPRESSION lz4);
        INSERT INTO files VALUES ('a', 1, repeat(repeat('x', 1000), 135000)::bytea);
        SELECT eventloom.capture_table('files', 'file-', 'org', '{body}');
        GRANT DELETE ON files TO PUBLIC""")
    db.execute("DELETE FROM files", user=db.create_role("eventloom_writer", "eventloom_service"))
    assert db.value("SELECT data FROM eventloom.events") == {"old": {"org": "a", "id": 1}}
