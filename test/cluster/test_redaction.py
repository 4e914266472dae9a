"""No table of eventloom's has a redacted value, whatever ran beside the redaction or came after."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from backup.shop import WHOLE, contents, warnings_of
from harness import wait_until, wait_until_blocked

SECRET = "ann@example.com"
REDACT = f"""SELECT eventloom.redact_events('acme', '{{"tags": ["user:{SECRET}"]}}',
                 '{{/data/email, /metadata/by}}', 'asked', remove_tags => '{{user:{SECRET}}}')"""
SNAPSHOT = f"""SELECT eventloom.save_snapshot('ann', 1, '{{"email": "{SECRET}"}}')"""
SCHEDULE = "SELECT eventloom.schedule_append('later', now() + %s::interval, 'ann', %s::text, %s)"

SCHEMA = """
    SELECT eventloom.enable_multi_tenancy();
    SELECT eventloom.create_tenant('acme'), eventloom.create_tenant('globex');
    CREATE TABLE emails (tenant text, tenant_offset bigint, email text);
    SELECT eventloom.protect_table('emails');
    CREATE FUNCTION note(e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
        INSERT INTO emails SELECT e.tenant, e.tenant_offset, e.data ->> 'email'
        WHERE e.type = 'SignedUp';
        UPDATE emails SET email = NULL WHERE e.data -> 'offsets' @> to_jsonb(tenant_offset) $$;
    SELECT eventloom.create_projection('emails', 1, 'note', 'inline', '{SignedUp, $redacted}')"""

# It fails on acme's value, once advisory lock 1 is free.
FAILING = """
    CREATE FUNCTION choke(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        IF e.tenant = 'acme' AND e.data ->> 'email' IS NOT NULL THEN
            PERFORM pg_advisory_xact_lock_shared(1);
            RAISE invalid_parameter_value USING MESSAGE = 'cannot mail ' || (e.data ->> 'email');
        END IF;
    END $$;
    SELECT eventloom.create_projection('choke', 1, 'choke', '{}', on_error => '{}')"""
RUN = "CALL eventloom.run_projections()"


def event(email=SECRET):
    return json.dumps({"type": "SignedUp", "data": {"email": email, "plan": 1},
                       "metadata": {"by": email}, "tags": [f"user:{email}", "web"]})


def tables_with(db, value=SECRET):
    with db.connect() as conn:
        tables = conn.execute("""SELECT relname FROM pg_class WHERE relkind = 'r'
                                 AND relnamespace = 'eventloom'::regnamespace""").fetchall()
        return {table for (table,) in tables if conn.execute(
            f"SELECT FROM eventloom.{table} t WHERE strpos(t::text, %s) > 0", [value]).rowcount}


class Store:
    """Each tenant has a stream "ann". Only acme's has the secret."""

    def __init__(self, db):
        self.db = db
        self.role = db.create_role("eventloom_admin", "eventloom_writer", "eventloom_service")
        db.execute(f"GRANT CREATE ON SCHEMA public TO {self.role}")
        db.execute(SCHEMA, user=self.role)
        self.keeper = db.connect(db.create_role("eventloom_admin"))
        self.app = self.connect()
        self.sign_up(self.app)
        self.sign_up(self.connect("globex"), "other@example.com")

    def connect(self, tenant="acme"):
        return self.db.connect(self.role, options=f"-c eventloom.tenant={tenant}")

    def sign_up(self, conn, email=SECRET):
        """Returns whether it was a retry."""
        return conn.execute("SELECT was_idempotent_replay FROM eventloom.append('ann', 0, 'a', %s)",
                            [event(email)]).fetchone()[0]

    def export(self, options="", table="backup"):
        self.keeper.execute(f"CREATE TEMP TABLE {table} AS "
                            f"SELECT eventloom.export_tenant('acme'{options}) AS record")

    def restore(self, table="backup"):
        self.keeper.execute("CALL eventloom.restore_tenant('acme', %s)", [table])

    def assert_redacted(self):
        assert tables_with(self.db) == set()
        read = self.app.execute("SELECT data, metadata, tags FROM eventloom.read_stream('ann')")
        assert read.fetchone() == ({"email": None, "plan": 1}, {"by": None}, ["web"])
        assert self.app.execute("SELECT DISTINCT email FROM emails").fetchall() == [(None,)]

    def marks(self):
        return self.app.execute("SELECT eventloom.stream_version('$redactions')").fetchone()[0]


@pytest.fixture
def store(db):
    made = Store(db)
    before = contents(db, "globex")
    yield made
    assert contents(db, "globex") == before


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as made:
        yield made


def begin(pool, store, conn, statement, *arguments):
    """Start a statement, and return its future once it has ended or waits for a lock."""
    running = pool.submit(conn.execute, statement, *arguments)
    wait_until(lambda: running.done() or store.db.value("SELECT pg_blocking_pids(%s)",
                                                        [conn.info.backend_pid]))
    return running


def test_every_copy_goes(store):
    store.app.execute(SNAPSHOT)
    store.app.execute(SCHEDULE, ["1 day", "any", event()])
    for version, on_error in enumerate(["pause", "park"]):
        store.app.execute(FAILING.format("async", on_error).replace("choke", f"choke{version}"))
    store.app.execute(RUN)
    assert tables_with(store.db) == {"events", "event_tags", "snapshots", "timers", "failures",
                                     "held_streams"}
    store.keeper.execute(REDACT)
    store.assert_redacted()


def test_a_snapshot_that_was_saved_first_is_found(store, pool):
    with store.app.transaction():
        assert store.app.execute(SNAPSHOT).fetchone() == (True,)
        redacting = begin(pool, store, store.keeper, REDACT)
    redacting.result()
    store.assert_redacted()


@pytest.mark.parametrize("commits", ["before the save", "after the save"])
@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_snapshot_of_what_was_read_before_is_not_kept(store, pool, isolation, commits):
    store.app.execute(f"BEGIN ISOLATION LEVEL {isolation}; SELECT eventloom.read_stream('ann')")
    store.keeper.execute(f"BEGIN; {REDACT}" + "; COMMIT" * (commits == "before the save"))
    saving = begin(pool, store, store.app, SNAPSHOT)
    store.keeper.execute("COMMIT")
    error = saving.exception()
    if error is None:
        assert saving.result().fetchone() == (False,)
    else:
        assert (isolation, error.sqlstate) == ("REPEATABLE READ", "40001")
    store.app.execute("COMMIT")
    store.assert_redacted()
    assert store.app.execute("SELECT eventloom.save_snapshot('ann', 1, '{}')").fetchone() == (True,)


@pytest.mark.parametrize("commits", ["before the failure", "after the failure"])
@pytest.mark.parametrize("on_error", ["pause", "park"])
def test_a_handler_fails_on_the_value_meanwhile(store, pool, on_error, commits):
    store.app.execute(FAILING.format("async", on_error))
    gate = store.db.connect()
    gate.execute("SELECT pg_advisory_lock(1)")
    running = pool.submit(store.app.execute, RUN)
    wait_until_blocked(store.app, "advisory")
    redacting = begin(pool, store, store.keeper,
                      f"BEGIN; {REDACT}" + "; COMMIT" * (commits == "before the failure"))
    gate.close()
    redacting.result()
    wait_until(lambda: running.done() or store.keeper.info.backend_pid in store.db.value(
        "SELECT pg_blocking_pids(%s)", [store.app.info.backend_pid]))
    store.keeper.execute("COMMIT")
    running.result()
    store.assert_redacted()


def test_a_timer_that_is_due_meanwhile_fires_without_the_value(store, pool):
    store.app.execute(SCHEDULE, ["0 s", "any", event()])
    with store.keeper.transaction():
        store.keeper.execute(REDACT)
        firing = begin(pool, store, store.app, RUN)
    firing.result()
    store.app.execute(RUN)
    assert store.app.execute("SELECT eventloom.stream_version('ann')").fetchone() == (2,)
    store.assert_redacted()


def test_an_append_that_came_first_is_found(store, pool):
    with store.app.transaction():
        store.app.execute("SELECT eventloom.append('ann', 1, NULL, %s)", [event()])
        redacting = begin(pool, store, store.keeper, REDACT)
    assert redacting.result().fetchone() == (2,)
    store.assert_redacted()


@pytest.mark.parametrize("deleted", [False, True], ids=["in place", "after deletion"])
@pytest.mark.parametrize("options", ["", WHOLE], ids=["without rows", "with rows"])
def test_a_restore_repeats_it(store, options, deleted):
    store.app.execute(SNAPSHOT)
    store.app.execute(SCHEDULE, ["1 day", "any", event()])
    store.app.execute(FAILING.format("async", "park"))
    store.app.execute(RUN)
    store.export(options)
    store.keeper.execute(REDACT)
    if deleted:
        store.keeper.execute("SELECT eventloom.suspend_tenant('acme'), "
                             "eventloom.decide_retention('acme', 'delete', 'left')")
        store.keeper.execute("CALL eventloom.delete_tenant('acme')")
    warnings = warnings_of(store.keeper)
    store.restore()
    if deleted:
        store.keeper.execute("SELECT eventloom.activate_tenant('acme')")
    store.assert_redacted()
    assert any("redactions were repeated" in said for said in warnings) == bool(options)
    assert (store.marks(), store.sign_up(store.app)) == (1, True)


def test_a_restore_leaves_what_came_after_the_redaction(store):
    store.keeper.execute(REDACT)
    store.app.execute("SELECT eventloom.append('again', 0, NULL, %s)", [event()])
    store.export(WHOLE)
    before = contents(store.db, "acme")
    store.restore()
    assert contents(store.db, "acme") == before and "events" in tables_with(store.db)


def test_a_store_that_imported_the_tenant_repeats_it_too(store, server):
    store.export(table="older")
    store.keeper.execute(REDACT)
    store.export(table="newer")
    elsewhere = server.create_database()
    elsewhere.execute("SELECT eventloom.enable_multi_tenancy()")
    keeper = elsewhere.connect(elsewhere.create_role("eventloom_admin"))
    for table in ("older", "newer"):
        records = store.keeper.execute(f"SELECT array_agg(record::text) FROM {table}").fetchone()
        keeper.execute(f"CREATE TEMP TABLE {table} (record jsonb)")
        keeper.execute(f"INSERT INTO {table} SELECT unnest(%s::text[])::jsonb", records)
        assert (SECRET in str(records)) == (table == "older")

    keeper.execute("SELECT eventloom.import_tenant('acme', 'newer')")
    assert tables_with(elsewhere) == set()
    keeper.execute("CALL eventloom.restore_tenant('acme', 'older')")
    assert tables_with(elsewhere) == set()
    assert tables_with(elsewhere, "SignedUp") == {"events"}

    # An import repeats none.
    keeper.execute("SELECT eventloom.import_tenant('copy', 'older')")
    assert tables_with(elsewhere) == {"events", "event_tags"}
    elsewhere.drop()


def test_a_timer_that_was_scheduled_first_is_found(store, pool):
    with store.app.transaction():
        store.app.execute(SCHEDULE, ["0 s", "any", event()])
        redacting = begin(pool, store, store.keeper, REDACT)
    redacting.result()
    store.assert_redacted()


def test_a_repetition_deletes_a_snapshot_that_has_come_back(store):
    redact = """SELECT eventloom.redact_events('acme', '{"tags": ["web"]}', '{/data/email}', 'r')"""
    store.keeper.execute(redact)
    store.app.execute(SNAPSHOT)
    store.keeper.execute(redact)
    assert "snapshots" not in tables_with(store.db)


@pytest.mark.parametrize("before, after, email", [
    ("create_upcaster('SignedUp', 'Joined')", "drop_upcaster('SignedUp')", None),
    ("head_offset()", "create_upcaster('SignedUp', 'Joined')", SECRET)])
def test_a_restore_repeats_what_matched_whatever_the_upcasters_are(store, before, after, email):
    store.export(WHOLE)
    store.app.execute(f"SELECT eventloom.{before}")
    store.keeper.execute("""SELECT eventloom.redact_events('acme', '{"types": ["Joined"]}',
                                                           '{/data/email}', 'asked')""")
    store.app.execute(f"SELECT eventloom.{after}")
    store.restore()
    read = store.app.execute("SELECT data ->> 'email' FROM eventloom.read_stream('ann')")
    assert read.fetchall() == [(email,)]
