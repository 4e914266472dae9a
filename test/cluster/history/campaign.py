"""A store with clients at work on it."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import Database, wait_until

from .clients import STREAMS, TENANTS, Archiver, Consumer, Reader, Runner, StandbyReader, Writer
from .records import COLUMNS, INLINE_STREAM, Event, History, Progress, Stored

APPLICATION = f"""
CREATE EXTENSION amcheck;
CREATE TABLE app (append_id text PRIMARY KEY);
GRANT SELECT, INSERT ON app TO eventloom_writer;
SELECT eventloom.enable_multi_tenancy();

-- It has no key that could hide an event handled twice.
CREATE TABLE projected (n bigserial, tenant text, tenant_offset bigint, event_id uuid);
CREATE FUNCTION project(e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
    INSERT INTO public.projected (tenant, tenant_offset, event_id)
    VALUES (e.tenant, e.tenant_offset, e.event_id) $$;
SELECT eventloom.create_projection('copy', 1, 'public.project');
SELECT eventloom.create_projection('outbox', 1, mode => 'external');

-- Only some appends reach the inline projection, so that the others write nothing but events.
CREATE TABLE inlined (n bigserial, tenant text, tenant_offset bigint, event_id uuid);
CREATE FUNCTION inline(e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
    INSERT INTO public.inlined (tenant, tenant_offset, event_id)
    VALUES (e.tenant, e.tenant_offset, e.event_id) $$;
SELECT eventloom.create_projection('inline', 1, 'public.inline', 'inline', '{{{INLINE_STREAM}}}');
"""

AMCHECK = """
SELECT c.relname, h.msg FROM pg_class c, verify_heapam(c.oid, check_toast => true) h
WHERE c.relnamespace = 'eventloom'::regnamespace AND c.relkind = 'r'
UNION ALL
SELECT relname, 'corrupt' FROM pg_class
WHERE CASE WHEN relnamespace = 'eventloom'::regnamespace AND relkind = 'i'
                AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree')
           THEN bt_index_parent_check(oid, heapallindexed => true, rootdescend => true) IS NULL END
"""

LOOK_UPS = {"by stream": "read_stream(%s, max_count => NULL",
            "by tag": "read_log(tags => ARRAY[%s], max_count => NULL"}


class Campaign:
    """The clients run for the length of a `with` block. The seed fixes choices, not timing."""

    def __init__(self, server, seed, standby=False):
        self.primary = server
        self.seed = seed
        self.random = random.Random(seed)
        self.history = History()
        self.over = threading.Event()
        self.acknowledged = 0
        self.errors = Counter()
        self.archiving = Counter()      # the archiver's calls

        db = server.create_database(extension=False)
        db.execute("CREATE EXTENSION eventloom")
        db.execute(APPLICATION)
        for tenant in TENANTS:
            db.execute("SELECT eventloom.create_tenant(%s)", [tenant])
        db.execute("SELECT eventloom.set_archiving('50 ms', %s)", [TENANTS[-1]])
        self.database = db.name
        self.role = db.create_role("eventloom_writer", "eventloom_service")
        self.administrator = db.create_role("eventloom_admin")
        self.standby = server.standby(synchronous=True, fsync="off") if standby else None

    @property
    def db(self):
        return Database(self.primary, self.database)

    def __enter__(self):
        kinds = [Writer] * 5 + [Reader] * 2 + [Runner, Consumer, Archiver]
        kinds += [StandbyReader] if self.standby else []
        self._pool = ThreadPoolExecutor(len(kinds))
        self._clients = [self._pool.submit(kind(self, f"{kind.__name__}{number}").run)
                         for number, kind in enumerate(kinds)]
        return self

    def __exit__(self, failure, *_):
        self.over.set()
        self._pool.shutdown(wait=failure is None)
        self._raise_client_failure()

    def _raise_client_failure(self):
        for client in self._clients:
            if client.done():
                client.result()

    def wait_until(self, condition, what):
        wait_until(lambda: self._raise_client_failure() or condition(), what, timeout=120)

    def work(self, at_most=60):
        """Let a random number of appends be acknowledged."""
        target = self.acknowledged + self.random.randint(1, at_most)
        self.wait_until(lambda: self.acknowledged >= target, "appends to be acknowledged")

    def client_pids(self):
        return [pid for (pid,) in self.db.execute(
            """SELECT pid FROM pg_stat_activity
               WHERE application_name = 'client' OR backend_type LIKE 'eventloom%' ORDER BY 1""")]

    def note_progress(self):
        self.history.progress += [Progress(*row) for row in self.db.execute(
            """SELECT tenant, name, tenant_offset,
                      (SELECT coalesce(max(e.tenant_offset), 0) FROM eventloom.all_events e
                       WHERE e.tenant = c.tenant)
               FROM eventloom.checkpoints c""")]

    def _read(self, source, *arguments):
        return [Event(*row) for row in self.db.execute(f"SELECT {COLUMNS} FROM {source}",
                                                       arguments or None)]

    def stored(self):
        """Catch up the projection, have amcheck look at the store, and read all of it.

        It is read as the archiver left it, and again with nothing in the archive.
        """
        db = self.db
        self.note_progress()
        wait_until(lambda: db.execute("CALL eventloom.run_projections()") or not db.execute(
            "SELECT 1 FROM eventloom.projection_status WHERE name = 'copy' AND lag > 0"),
            "the projection to catch up")
        db.execute("SELECT eventloom.set_archiving(NULL, %s)", [TENANTS[-1]])
        assert db.execute(AMCHECK) == []
        events = self._read("eventloom.all_events")
        found = {way: [event for tenant in TENANTS for stream in STREAMS for event in self._read(
            f"eventloom.{read}, tenant => eventloom.set_tenant(%s))", stream, tenant)]
            for way, read in LOOK_UPS.items()}
        for tenant in TENANTS:
            db.execute("CALL eventloom.unarchive_log(%s)", [tenant])
        return Stored(
            events=events,
            found=found | {"in the table": self._read("eventloom.events")},
            tagged=db.execute("SELECT tenant, tag, tenant_offset FROM eventloom.event_tags"),
            rows={append_id for (append_id,) in db.execute("TABLE app")},
            projected=db.execute(
                "SELECT tenant, tenant_offset, event_id FROM projected ORDER BY n"),
            inlined=db.execute("SELECT tenant, tenant_offset, event_id FROM inlined ORDER BY n"),
            consumer_checkpoints=dict(db.execute(
                "SELECT tenant, tenant_offset FROM eventloom.checkpoints WHERE name = 'outbox'")))
