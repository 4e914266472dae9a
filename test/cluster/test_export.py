"""export_tenant and import_tenant through files, under load and at size."""

import contextlib
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.types.json import Jsonb

from harness import ROOT, raises_sqlstate, wait_until, wait_until_blocked
from harness.memory import memory_growth

TABLES = ["events", "event_tags", "snapshots", "checkpoints", "imported_positions"]
AWKWARD = ["back\\slash", "\\\\", "\\N", "\\.", "\n\\.\n", "\\u0041", "it's \"quoted\"", "a,b;c",
           "line\nbreak\r\n", "tab\there", "\x01\x02\x1a\x7f", "żółć 日本語 🦊", "\u2028", " "]
TRANSFER = [{"stream": "from", "expected": 0, "events": {"type": "Sent", "tags": ["transfer"]}},
            {"stream": "to", "expected": 0, "events": {"type": "Got", "tags": ["transfer"]}}]


@pytest.fixture
def acme(db):
    """A connection in the scope of the tenant acme, which has a neighbour."""
    conn = db.connect()
    conn.execute("""
        SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('acme'),
               eventloom.create_tenant('other');
        SELECT eventloom.create_projection('out', 1, mode => 'external');
        SELECT eventloom.append(eventloom.set_tenant('other'), 's', 0, NULL, '{"type": "Private"}');
        SET eventloom.tenant = acme""")
    return conn


def contents(db, tenant):
    return {table: db.execute(f"""SELECT (to_jsonb(t) - 'tenant')::text FROM eventloom.{table} t
                                  WHERE tenant = %s ORDER BY 1""", [tenant]) for table in TABLES}


def documented(word):
    """The first example of docs/export.md that has the word."""
    blocks = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    return next(block for block in blocks if word in block)


def run_documented(db, word, directory, check=True, **environment):
    """Runs it as an administrator."""
    return db.server.run(
        "psql", "-Xq", "--set=ON_ERROR_STOP=1", db.conninfo(db.create_role("eventloom_admin")),
        input=documented(word), cwd=directory, check=check, env=environment)


def test_the_documented_round_trip_keeps_everything(db, acme, make_server, tmp_path):
    acme.execute("""
        CREATE TEMP VIEW history AS
        SELECT 9007199254740992 + i AS position, 'old' AS stream, 'T' AS type, to_jsonb(i) AS data
        FROM generate_series(1, 3) i;
        SELECT eventloom.import_events('acme', 'history')""")
    for text in AWKWARD:
        event = {"type": text, "data": {text: text}, "metadata": {text: [text]}, "tags": [text]}
        acme.execute("SELECT eventloom.append(%s, 0, %s::text, %s)", [text, text, Jsonb(event)])
        acme.execute("SELECT eventloom.save_snapshot(%s, 1, %s)", [text, Jsonb(text)])
    acme.execute("SELECT eventloom.append_many('transfer-1', %s)", [Jsonb(TRANSFER)])
    acme.execute("""
        SELECT eventloom.append('numbers', 0, NULL, '{"type": "T", "data": [1.10, 1e40, -0.0]}');
        SELECT eventloom.append('gone', 0, 'id', '{"type": "T", "data": "secret", "tags": ["t"]}');
        SELECT eventloom.erase_stream('acme', 'gone', 'asked to');
        SELECT eventloom.close_stream('numbers', 1);
        SELECT eventloom.save_checkpoint('out', 1, 0, 5)""")
    original = contents(db, "acme")
    assert all(original.values())

    run_documented(db, "export_tenant", tmp_path, PGCLIENTENCODING="LATIN1", PGTZ="Asia/Tokyo",
                   PGDATESTYLE="German")
    exported = (tmp_path / "acme.export").read_text()
    assert "Private" not in exported and "secret" not in exported
    target = make_server().create_database()
    target.execute("SELECT eventloom.enable_multi_tenancy()")
    run_documented(target, "import_tenant", tmp_path, PGTZ="America/Lima", PGDATESTYLE="SQL, DMY")
    assert contents(target, "acme-copy") == original
    target.execute("SELECT eventloom.activate_tenant('acme-copy')")

    copy = target.connect(options="-c eventloom.tenant=acme-copy")
    assert copy.execute("""SELECT stream, was_idempotent_replay
                           FROM eventloom.append_many('transfer-1', %s)""",
                        [Jsonb(TRANSFER)]).fetchall() == [("from", True), ("to", True)]
    with raises_sqlstate("LM002"):
        copy.execute("SELECT eventloom.append_many('transfer-1', %s)", [Jsonb(TRANSFER[:1])])
    for stream in "gone", "numbers":
        with raises_sqlstate("LM006"):
            copy.execute("""SELECT eventloom.append(%s, 'any', NULL, '{"type": "T"}')""", [stream])
    assert copy.execute("""
        SELECT (SELECT array_agg(stream) FROM eventloom.read_query('{"tags": ["transfer"]}')),
               (SELECT data IS NULL FROM eventloom.read_stream('gone', max_count => 1)),
               eventloom.imported_offset(9007199254740994),
               (SELECT tenant_offset FROM eventloom.append('old', 3, NULL, '{"type": "T"}'))
        """).fetchone() == (["from", "to"], True, 2, len(original["events"]) + 1)


@pytest.mark.parametrize("damage, cause", [
    (lambda text: "".join(text.splitlines(True)[:-1]), "truncated"),
    (lambda text: text[:-20], "invalid input syntax for type json"),
    (lambda text: text + text, "repeated"),
    (lambda text: text.replace("Paid", "Void"), "edited"),
], ids=["lines lost", "cut in a line", "appended twice", "edited"])
def test_a_damaged_file_is_refused(db, acme, tmp_path, damage, cause):
    acme.execute("""SELECT eventloom.append('s', 0, NULL, '{"type": "Paid"}')""")
    run_documented(db, "export_tenant", tmp_path)
    file = tmp_path / "acme.export"
    file.write_text(damage(file.read_text()))
    assert cause in run_documented(db, "import_tenant", tmp_path, check=False).stderr
    assert db.value("SELECT count(*) FROM eventloom.tenants WHERE tenant = 'acme-copy'") == 0


@pytest.mark.parametrize("decision", [None, "'retain', 'a lawsuit'",
                                      "'delete', 'a lawsuit', now() + '1 day'"])
def test_the_documented_restore_leaves_no_copy_and_respects_a_hold(db, acme, tmp_path, decision):
    append = """SELECT eventloom.append('s', 'any', NULL, '{"type": "T"}')"""
    acme.execute(append)
    run_documented(db, "export_tenant", tmp_path)
    acme.execute(append)
    if decision:
        acme.execute(f"SELECT eventloom.decide_retention('acme', {decision})")
    decisions = db.execute("TABLE eventloom.retention_decisions")

    run_documented(db, "restore_tenant", tmp_path, check=not decision)
    assert db.execute("SELECT tenant, state, eventloom._head(tenant) FROM eventloom.tenants "
                      "ORDER BY 1") == [("acme", "active", 2 if decision else 1),
                                        ("other", "active", 1)]
    assert db.execute("TABLE eventloom.retention_decisions") == decisions


@pytest.mark.parametrize("call", ["import_events('acme', 'history')",
                                  "import_tenant('copy', 'saved')"])
def test_an_import_and_a_new_inline_projection_do_not_deadlock(db, acme, call):
    """The import stops in its source, with the tenant locked and no event stored yet."""
    acme.execute("""
        SELECT eventloom.append('s', 0, NULL, '{"type": "T"}');
        CREATE TABLE records AS SELECT eventloom.export_tenant('acme');
        CREATE VIEW gate AS SELECT FROM pg_advisory_xact_lock(1);
        CREATE VIEW saved AS SELECT records.* FROM gate, records;
        CREATE VIEW history AS
        SELECT 1 AS position, 's' AS stream, 'T' AS type, '1' AS data FROM gate;
        CREATE TABLE seen (tenant text);
        CREATE FUNCTION see(e eventloom.envelope) RETURNS void LANGUAGE sql
            AS 'INSERT INTO public.seen VALUES (e.tenant)';
        GRANT ALL ON saved, history, seen TO eventloom_admin;
        SELECT pg_advisory_lock(1)""")
    importer, creator = (db.connect(db.create_role("eventloom_admin")) for _ in range(2))
    with ThreadPoolExecutor(2) as pool:
        imported = pool.submit(importer.execute, f"SELECT eventloom.{call}")
        wait_until_blocked(importer)
        created = pool.submit(creator.execute,
                              "SELECT eventloom.create_projection('see', 1, 'see', 'inline')")
        try:
            wait_until(lambda: created.done() or db.value(
                "SELECT pg_blocking_pids(%s) <> '{}'", [creator.info.backend_pid]))
        finally:
            acme.execute("SELECT pg_advisory_unlock(1)")
        imported.result(), created.result()
    assert db.execute("SELECT tenant FROM seen ORDER BY 1") == db.execute(
        "SELECT tenant FROM eventloom.events ORDER BY 1")


def test_an_export_is_one_moment_of_a_busy_tenant(db, acme):
    """Each transaction appends two events, then puts a snapshot and the checkpoint at them."""
    done = threading.Event()

    def write():
        while not done.is_set():
            acme.execute("""
                SELECT eventloom.append('s', 'any', NULL, '[{"type": "A"}, {"type": "B"}]');
                SELECT eventloom.save_snapshot('s', head, '1'),
                       eventloom.save_checkpoint('out', 1, head - 2, head)
                FROM eventloom.head_offset() head""")

    heads = set()
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        writer = pool.submit(write)
        stack.callback(done.set)
        wait_until(lambda: db.value("SELECT count(*) > 400 FROM eventloom.events"))
        while len(heads) < 10 and not writer.done():
            records = [record for (record,) in db.execute("SELECT eventloom.export_tenant('acme')")]
            last = {record["kind"]: record for record in records}
            head = Counter(record["kind"] for record in records)["event"]
            assert head == last["event"]["tenant_offset"] == last["snapshot"]["stream_version"]
            assert head == last["checkpoint"]["tenant_offset"] == last["trailer"]["counts"]["event"]
            heads.add(head)
    writer.result()


def test_an_export_neither_waits_for_an_open_append_nor_holds_one_up(db, acme):
    append = """SELECT eventloom.append('s', 'any', NULL, '{"type": "T"}')"""
    acme.execute("SET lock_timeout = '10s'")
    exporter = db.connect(autocommit=False, options="-c lock_timeout=10s")
    with acme.transaction():
        acme.execute(append)
        assert exporter.execute("SELECT eventloom.export_tenant('acme')").rowcount == 2
    acme.execute(append)
    assert exporter.execute("SELECT eventloom.export_tenant('acme')").rowcount == 4


@pytest.mark.slow
def test_a_standby_can_export(make_server):
    primary = make_server()
    db = primary.create_database()
    db.execute("""SELECT eventloom.append('s', 0, NULL, '{"type": "T"}')""")
    with primary.standby().connect(db.name) as conn:
        kinds = conn.execute("SELECT r ->> 'kind' FROM eventloom.export_tenant('default') r")
        assert kinds.fetchall() == [("header",), ("event",), ("trailer",)]


def test_of_two_imports_at_once_one_is_refused(db, acme):
    acme.execute("""SELECT eventloom.append('s', 0, NULL, '{"type": "T"}')""")
    acme.execute("CREATE TABLE saved AS SELECT eventloom.export_tenant('acme')")
    load, rival = "SELECT eventloom.import_tenant('copy', 'saved')", db.connect()
    with ThreadPoolExecutor(1) as pool:
        with acme.transaction():
            acme.execute(load)
            second = pool.submit(rival.execute, load)
            wait_until_blocked(rival)
        with raises_sqlstate("LM009", "here already"):
            second.result()
    assert contents(db, "copy") == contents(db, "acme")


@pytest.mark.slow
def test_memory_stays_flat(db, acme):
    events, payload = 20_000, 4000
    acme.execute(f"""
        CREATE TEMP VIEW history AS
        SELECT i AS position, 's' || i % 1000 AS stream, 'T' AS type, ARRAY['t'] AS tags,
               to_jsonb(repeat('x', {payload})) AS data FROM generate_series(1, {events}) i;
        SELECT eventloom.import_events('acme', 'history')""")
    for name, statement in [
        ("export", "CREATE UNLOGGED TABLE saved AS SELECT * FROM eventloom.export_tenant('acme')"),
        ("import", "SELECT eventloom.import_tenant('copy', 'saved')"),
    ]:
        with db.connect() as conn:
            growth = memory_growth(conn.info.backend_pid, lambda: conn.execute(statement))
        assert growth < 32 * 2**20, name
    assert db.value("SELECT events FROM eventloom.tenant_stats WHERE tenant = 'copy'") == events
