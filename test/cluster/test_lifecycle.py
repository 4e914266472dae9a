"""Suspending and deleting a tenant while other sessions work, and when the work is interrupted."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until, wait_until_blocked

APPEND = """SELECT tenant_offset
            FROM eventloom.append(eventloom.set_tenant(%s), 's', 'any', NULL, '{"type": "T"}')"""
DELETE = "CALL eventloom.delete_tenant('a')"
EVENTS = 45_000     # three batches
TABLES = {"eventloom.events", "eventloom.event_tags", "eventloom.snapshots",
          "eventloom.checkpoints", "eventloom.imported_positions", "eventloom.tenant_grants",
          "eventloom.shard_plan", "notes", "notes_low"}
RECORDS = {"eventloom.tenants", "eventloom.audit", "eventloom.retention_decisions"}


def fill(db, events):
    """Gives tenants a and b rows in every table, and leaves a ready to be deleted."""
    db.execute("""
        SELECT eventloom.enable_multi_tenancy();
        SELECT eventloom.create_projection('p', 1, mode => 'external');
        CREATE TABLE notes (tenant text, id int, PRIMARY KEY (tenant, id)) PARTITION BY RANGE (id);
        CREATE TABLE notes_low PARTITION OF notes DEFAULT;
        SELECT eventloom.protect_table('notes')""")
    for tenant, count in ("a", events), ("b", 10):
        db.psql(f"""
            CREATE TEMP VIEW history AS
            SELECT i AS position, 'old' AS stream, 'T' AS type, to_jsonb(i) AS data,
                   CASE WHEN i < 9 THEN ARRAY['t'] END AS tags
            FROM generate_series(1, {count}) i;
            SET eventloom.tenant = {tenant};
            SELECT eventloom.create_tenant('{tenant}');
            SELECT eventloom.import_events('{tenant}', 'history');
            SELECT eventloom.grant_tenant('{tenant}', 'pg_monitor');
            SELECT eventloom.save_snapshot('old', 1, '1'), eventloom.save_checkpoint('p', 1, 0, 1);
            INSERT INTO notes (id) VALUES (1), (2)""")
    db.execute("""SELECT eventloom.shard_readiness(2), eventloom.suspend_tenant('a'),
                         eventloom.decide_retention('a', 'delete', 'left')""")
    assert set(rows_of(db, "a")) == TABLES | RECORDS


def rows_of(db, tenant):
    """The count and digest of the tenant's rows, in each table that has any."""
    with db.connect() as conn:
        tables = conn.execute("""
            SELECT c.oid::regclass::text FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
            WHERE a.attname = 'tenant' AND c.relkind IN ('r', 'p')""").fetchall()
        rows = {table: conn.execute(f"""SELECT count(*), sum(hashtext(t::text)) FROM {table} t
                                        WHERE tenant = %s""", [tenant]).fetchone()
                for (table,) in tables}
    return {table: found for table, found in rows.items() if found[0]}


def hold_last_event(db):
    """A transaction that stops the deletion in its last batch of events."""
    conn = db.connect(autocommit=False)
    conn.execute("""SELECT FROM eventloom.events WHERE tenant = 'a' AND tenant_offset = %s
                    FOR SHARE""", [EVENTS])
    return conn


def completions(db):
    return db.value("SELECT count(*) FROM eventloom.audit WHERE detail ? 'complete'")


def test_no_append_commits_after_suspend_returns(db):
    db.execute("SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a')")
    head = "SELECT count(*) FROM eventloom.events"

    def write(conn):
        acknowledged = 0
        with raises_sqlstate("LM005", "suspended"):
            while True:
                conn.execute(APPEND, ["a"])
                acknowledged += 1
        return acknowledged

    with ThreadPoolExecutor(6) as pool:
        writers = [pool.submit(write, db.connect()) for _ in range(6)]
        wait_until(lambda: db.value(head) > 300, "the writers to get going")
        with db.connect() as admin:
            admin.execute("SELECT eventloom.suspend_tenant('a')")
            [(at_suspension,)] = admin.execute(head)
        assert sum(writer.result() for writer in writers) == at_suspension == db.value(head)


def test_deletion_reports_its_batches_and_removes_everything(db):
    fill(db, EVENTS)
    before, other = rows_of(db, "a"), rows_of(db, "b")
    conn = db.connect(db.create_role("eventloom_admin"))
    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    conn.execute(DELETE)

    batches = [re.fullmatch(r"deleted (\d+) rows from (\S+)", text).groups() for text in notices]
    assert [int(n) for n, table in batches if table == "eventloom.events"] == [20000, 20000, 5000]
    for table in "eventloom.event_tags", "eventloom.snapshots", "eventloom.imported_positions":
        assert sum(int(n) for n, source in batches if source == table) == before[table][0]
    assert ("2", "public.notes") in batches
    assert set(rows_of(db, "a")) == RECORDS
    assert rows_of(db, "b") == other
    assert completions(db) == 1


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["cancel", "kill"])
def test_an_interrupted_deletion_keeps_its_progress_and_can_be_rerun(make_server, interruption):
    server = make_server()
    db = server.create_database()
    fill(db, EVENTS)
    other = rows_of(db, "b")
    obstacle, deleter = hold_last_event(db), db.connect()
    with ThreadPoolExecutor(1) as pool:
        deletion = pool.submit(deleter.execute, DELETE)
        wait_until_blocked(deleter)
        if interruption == "cancel":
            deleter.cancel()
        else:
            server.kill()
            server.start()
        assert deletion.exception().sqlstate == ("57014" if interruption == "cancel" else None)
    obstacle.close()

    assert rows_of(db, "a")["eventloom.events"][0] == 5000
    assert completions(db) == 0
    for statement in APPEND, "SELECT eventloom.activate_tenant(%s)":
        with raises_sqlstate("LM005", "deleted"):
            db.execute(statement, ["a"])
    with raises_sqlstate("LM009", "here already"):
        db.execute("CREATE TEMP TABLE t (r jsonb); SELECT eventloom.import_tenant('a', 't')")

    db.execute(DELETE)
    assert set(rows_of(db, "a")) == RECORDS
    assert rows_of(db, "b") == other
    assert completions(db) == 1


def test_deletion_and_another_tenant_do_not_wait_for_each_other(db):
    fill(db, EVENTS)
    app = db.create_role("eventloom_writer", "eventloom_service")
    db.execute(f"GRANT SELECT, INSERT, UPDATE ON notes TO {app}")
    obstacle, deleter = hold_last_event(db), db.connect()
    other = db.connect(app, autocommit=False, options="-c lock_timeout=10s")
    with ThreadPoolExecutor(1) as pool:
        deletion = pool.submit(deleter.execute, DELETE)
        wait_until_blocked(deleter)
        try:
            assert other.execute(APPEND, ["b"]).fetchone() == (11,)
            other.execute("""
                UPDATE notes SET id = id + 2;
                SELECT eventloom.save_snapshot('s', 1, '1'), eventloom.save_checkpoint('p', 1, 1, 2)
                """)
            db.execute("SET lock_timeout = '10s'; SELECT eventloom.create_tenant('c')")
            obstacle.close()
            deletion.result(timeout=60)
            other.commit()
        finally:
            obstacle.close()
            other.close()
    assert set(rows_of(db, "a")) == RECORDS


def test_a_new_hold_stops_a_deletion_at_its_next_batch(db):
    fill(db, EVENTS)
    obstacle, deleter, lawyer = db.connect(autocommit=False), db.connect(), db.connect()
    obstacle.execute("SELECT FROM eventloom.snapshots WHERE tenant = 'a' FOR SHARE")
    with ThreadPoolExecutor(2) as pool:
        deletion = pool.submit(deleter.execute, DELETE)
        wait_until_blocked(deleter)
        hold = pool.submit(lawyer.execute,
                           "SELECT eventloom.decide_retention('a', 'retain', 'lawsuit')")
        wait_until_blocked(lawyer)
        os.kill(lawyer.info.backend_pid, signal.SIGSTOP)    # however slowly the hold wakes up
        try:
            obstacle.close()
            wait_until(lambda: deletion.done() or db.value(
                "SELECT %s = ANY (pg_blocking_pids(%s))",
                (lawyer.info.backend_pid, deleter.info.backend_pid)), "the deletion to stop")
        finally:
            os.kill(lawyer.info.backend_pid, signal.SIGCONT)
        hold.result()
        with raises_sqlstate("LM009", "retain"):
            deletion.result()
    assert rows_of(db, "a")["eventloom.events"][0] == EVENTS


@pytest.mark.parametrize("obstacle, sqlstate, removal", [
    ("""CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER keep BEFORE DELETE ON notes FOR EACH ROW EXECUTE FUNCTION keep()""",
     "LM009", "DROP TRIGGER keep ON notes"),
    ("CREATE RULE keep AS ON DELETE TO notes DO INSTEAD NOTHING",
     "LM009", "DROP RULE keep ON notes"),
    ("""CREATE TABLE links (owner text, id int, FOREIGN KEY (owner, id) REFERENCES notes);
        INSERT INTO links VALUES ('a', 1)""", "23503", "DELETE FROM links"),
], ids=["trigger", "rule", "foreign key"])
def test_a_deletion_that_cannot_remove_a_row_is_not_complete(db, obstacle, sqlstate, removal):
    fill(db, 10)
    db.execute(obstacle)
    with raises_sqlstate(sqlstate, "notes"):
        db.execute(DELETE)
    assert completions(db) == 0
    db.execute(removal)
    db.execute(DELETE)
    assert set(rows_of(db, "a")) == RECORDS


def test_deletion_inside_a_transaction_block_changes_nothing(db):
    fill(db, 10)
    before = rows_of(db, "a")
    with db.connect() as conn, raises_sqlstate("2D000"), conn.transaction():
        conn.execute(DELETE)
    assert rows_of(db, "a") == before


def test_deletion_works_where_transactions_default_to_serializable(db):
    fill(db, 10)
    db.connect(options="-c default_transaction_isolation=serializable").execute(DELETE)
    assert set(rows_of(db, "a")) == RECORDS
