"""A store of two tenants, and a way to stop maintenance in the middle of a step."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from harness import wait_until

STREAMS = 5
ARCHIVE = "CALL archive_log('a', 1000000)"
UNARCHIVE = "CALL unarchive_log('a')"
MAINTAIN = "CALL run_maintenance()"
APPEND = """SELECT stream_version, tenant_offset, was_idempotent_replay
            FROM append(%s, 'any', %s::text, '{"type": "T"}')"""

# Event n is in the stream 's' || n % 5, and has the append id 'id' || n.
FILL = f"""
    SELECT count(*) FROM generate_series(head_offset() + 1, head_offset() + %s) n,
        append('s' || n %% {STREAMS}, 'any', 'id' || n, jsonb_build_object(
            'type', 'T', 'data', jsonb_build_object('n', n, 'secret', 'of s' || n %% {STREAMS}),
            'tags', jsonb_build_array('k' || n %% 3)))"""

# Every step that changes something updates its tenant's row in log_starts.
GATE = """
    CREATE FUNCTION public.gate() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
        'BEGIN PERFORM pg_advisory_xact_lock_shared(16); RETURN NULL; END';
    CREATE TRIGGER gate AFTER UPDATE ON eventloom.log_starts EXECUTE FUNCTION public.gate();
    ALTER TABLE eventloom.log_starts ENABLE ALWAYS TRIGGER gate"""


def in_thread(function, *arguments):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def rows(conn, query, arguments=None):
    cursor = conn.execute(query, arguments)
    return cursor.fetchall() if cursor.description is not None else []


def column(conn, query, arguments=None):
    return [value for value, in conn.execute(query, arguments)]


def value(conn, query, arguments=None):
    [only] = column(conn, query, arguments)
    return only


class Store:
    """Tenants a, b and c, with an ordinary administrator and a writer whose tenant is a."""

    def __init__(self, db):
        self.db = db
        self.admin_role = db.create_role("eventloom_admin")
        self.writer_role = db.create_role("eventloom_writer")
        db.execute(f"""
            GRANT CREATE ON SCHEMA public TO {self.admin_role};
            SELECT eventloom.enable_multi_tenancy();
            SELECT eventloom.create_tenant(t) FROM unnest('{{a, b, c}}'::text[]) t;
            SELECT eventloom.grant_tenant(tenant, '{self.writer_role}') FROM eventloom.tenants""")
        self.messages = []
        self.admin = self.connect(self.admin_role, tenant="")
        self.admin.add_notice_handler(lambda notice: self.messages.append(notice.message_primary))
        self.writer = self.connect()
        self.fill(20, "b")

    def connect(self, role=None, tenant="a", db=None):
        return (db or self.db).connect(
            role or self.writer_role, client_encoding="UTF8",
            options=f"-c search_path=public,eventloom -c eventloom.tenant={tenant}")

    def fill(self, count, tenant="a"):
        with self.connect(tenant=tenant) as conn:
            conn.execute(FILL, [count])

    def log(self, tenant="a", db=None):
        with self.connect(tenant=tenant, db=db) as conn:
            return column(conn, "SELECT e::text FROM read_log(0, NULL) e")

    def offsets(self):
        return column(self.writer, "SELECT tenant_offset FROM read_log(0, NULL)")

    def in_table(self, tenant="a"):
        return self.db.value("SELECT count(*) FROM eventloom.events WHERE tenant = %s", [tenant])

    def archive(self, up_to=1000000):
        self.admin.execute("CALL archive_log('a', %s)", [up_to])

    def keep(self, count, tenant="a"):
        self.admin.execute("SELECT set_expiry('s', max_count => %s, tenant => %s)", [count, tenant])

    def is_waiting(self, conn):
        return self.db.value("SELECT pg_blocking_pids(%s) <> '{}'", [conn.info.backend_pid])

    @contextlib.contextmanager
    def stopped_in(self, call):
        """The call's first step has done its work, and has yet to take the tenant's lock."""
        self.db.execute(GATE)
        with self.db.connect() as gate:
            gate.execute("SELECT pg_advisory_lock(16)")
            running = in_thread(self.admin.execute, call)
            wait_until(lambda: running.done() or self.is_waiting(self.admin))
            assert not running.done(), running.result()
            yield running

    def race(self, call, conn, query, arguments=None):
        """Runs a query, or takes it as far as a lock, in the middle of the call's first step."""
        with self.stopped_in(call) as running:
            racing = in_thread(rows, conn, query, arguments)
            wait_until(lambda: racing.done() or self.is_waiting(conn))
        running.result(60)
        return racing.result(60)
