"""The programs in docs/examples, each through the same scenes, and the traps of docs/drivers.md."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlencode

import psycopg
import pytest
from psycopg.types.json import Jsonb

from harness import PgBouncer, Server, raises_sqlstate, wait_until
from harness.drivers import EXAMPLES, classpath, has_jdbc
from harness.marks import needs, runs_once
from harness.npm import NODE_POSTGRES_PACKAGE, npm_package
from harness.workspace import run

pytestmark = runs_once

needs_node = needs("node", "npm")
needs_jdbc = pytest.mark.skipif(not has_jdbc(), reason="a JDK, JDBC or HikariCP is not installed")
needs_pool = pytest.mark.skipif(importlib.util.find_spec("psycopg_pool") is None,
                                reason="psycopg_pool is not installed")

JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]
APPEND = """
    SELECT eventloom.append(eventloom.set_tenant(%s), 'order-1', 'any', NULL,
        jsonb_build_object('type', 'ItemAdded', 'data', jsonb_build_object('sku', %s::text)))"""
SKUS = "SELECT data->>'sku' FROM eventloom.events WHERE tenant = %s ORDER BY tenant_offset"


def node_directory(directory):
    """Make `import 'pg'` work for the programs in this directory."""
    (directory / "node_modules").symlink_to(npm_package(NODE_POSTGRES_PACKAGE).parent)
    return directory


@pytest.fixture(scope="module", params=[
    pytest.param("psql", marks=pytest.mark.slow),
    pytest.param("psycopg", marks=needs_pool),
    pytest.param("node", marks=[pytest.mark.slow, needs_node]),
    pytest.param("jdbc", marks=[pytest.mark.slow, needs_jdbc])])
def example(request, tmp_path_factory):
    """The command that starts one example."""
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "node":
        return ["node", shutil.copy(EXAMPLES / "orders.mjs", node_directory(directory))]
    if request.param == "jdbc":
        run("javac", "-cp", classpath(), "-d", directory, EXAMPLES / "Orders.java")
        return [*JAVA, "-cp", classpath(directory), "Orders"]
    if request.param == "psycopg":
        return [sys.executable, EXAMPLES / "orders.py"]
    return ["bash", EXAMPLES / "orders.sh"]


@pytest.fixture(scope="module")
def server():
    """Not the shared server, because a test changes its settings."""
    with Server() as own:
        yield own


class Application:
    """A role that may use two tenants, and a way to run programs as that role."""

    def __init__(self, db):
        self.db = db
        self.role = db.create_role("eventloom_writer")
        self.port = db.server.port
        db.execute("SELECT eventloom.enable_multi_tenancy()")
        for tenant in ("acme", "globex", "initech"):
            db.execute("SELECT eventloom.create_tenant(%s)", [tenant])
        for tenant in ("acme", "globex"):
            db.execute("SELECT eventloom.grant_tenant(%s, %s)", [tenant, self.role])

    def environment(self):
        url = f"jdbc:postgresql://127.0.0.1:{self.port}/{self.db.name}?"
        return {**self.db.server.client_environment(), "PGHOST": "127.0.0.1",
                "PGPORT": str(self.port), "PGDATABASE": self.db.name, "PGUSER": self.role,
                "JDBC_URL": url + urlencode({"user": self.role}), "LC_ALL": "C.UTF-8"}

    def run(self, *command, **options):
        return run(*command, env=self.environment(), timeout=120, **options)

    @contextlib.contextmanager
    def start(self, *command):
        """Yields a function that returns the program's next line, or "" at its end."""
        with subprocess.Popen(command, env=self.environment(), stdin=subprocess.DEVNULL,
                              stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
            try:
                yield lambda: process.stdout.readline().rstrip("\n")
            finally:
                os.killpg(process.pid, signal.SIGKILL)

    def waiting_for(self, wait_event):
        """Wait until one of the role's backends waits for this, and return its pid."""
        return wait_until(lambda: self.db.execute(
            "SELECT pid FROM pg_stat_activity WHERE usename = %s AND wait_event = %s",
            [self.role, wait_event]), f"the program to wait for {wait_event}")[0][0]

    def skus(self, tenant):
        return [sku for (sku,) in self.db.execute(SKUS, [tenant])]


@pytest.fixture
def app(db):
    return Application(db)


@pytest.fixture
def pooler(app):
    """Puts the application behind PgBouncer, with one server connection for all clients."""
    with PgBouncer(app.db.server, default_pool_size=1) as bouncer:
        app.port = bouncer.port
        yield bouncer


def outcome(next_line):
    """The first line that does not announce another attempt."""
    return next(line for line in iter(next_line, None) if line != "no answer")


def test_append_and_repeat(example, app):
    sku = "Ångström's \"anvil\" \\ :sku $1 %s ?"
    for expected in ("stored 1\n", "retried 1\n"):
        assert app.run(*example, "add", "acme", "order-1", "c-1", sku).stdout == expected
    assert app.skus("acme") == [sku]


@pytest.mark.slow
def test_another_error_is_not_retried(example, app):
    refused = app.run(*example, "add", "initech", "order-1", "c-1", "anvil", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert 'tenant "initech"' in refused.stderr


@pytest.mark.slow
def test_a_conflict_is_decided_again(example, app):
    rival = app.db.connect(autocommit=False)
    rival.execute(APPEND, ["acme", "rope"])
    with app.start(*example, "add", "acme", "order-1", "c-1", "anvil") as next_line:
        app.waiting_for("transactionid")
        rival.commit()
        assert [next_line(), next_line()] == ["conflict expected=0 actual=1", "stored 2"]
    assert app.skus("acme") == ["rope", "anvil"]


@pytest.mark.slow
def test_retry_after_a_timeout(example, app):
    app.db.execute(f"ALTER ROLE {app.role} SET lock_timeout = '200ms'")
    rival = app.db.connect(autocommit=False)
    rival.execute(APPEND, ["acme", "rope"])
    with app.start(*example, "add", "acme", "order-1", "c-1", "anvil") as next_line:
        assert next_line() == "no answer"
        rival.rollback()
        assert outcome(next_line) == "stored 1"
    assert app.skus("acme") == ["anvil"]


@pytest.mark.slow
def test_retry_after_a_lost_answer(example, app):
    """The commit waits for a standby that does not exist, and its connection is ended there."""
    server = app.db.server
    server.configure(synchronous_standby_names="absent")
    try:
        with app.start(*example, "add", "acme", "order-1", "c-1", "anvil") as next_line:
            app.db.execute("SELECT pg_terminate_backend(%s)", [app.waiting_for("SyncRep")])
            assert next_line() == "no answer"
            server.configure(synchronous_standby_names="")
            assert outcome(next_line) == "retried 1"
    finally:
        server.configure(synchronous_standby_names="")
    assert app.skus("acme") == ["anvil"]


@pytest.mark.slow
def test_tenants_take_turns_on_a_pool(example, app):
    for tenant in ("acme", "acme", "globex"):
        app.db.execute(APPEND, [tenant, "rope"])
    counts = app.run(*example, "count", *["acme", "globex"] * 4).stdout
    assert counts == "acme 2\nglobex 1\n" * 4


@pytest.mark.slow
def test_no_scope_is_left_behind_pgbouncer(example, app, pooler):
    next_client = pooler.connect(app.db.name, app.role)
    backend = next_client.execute("SELECT pg_backend_pid()").fetchone()
    for command, output in [(["add", "acme", "order-1", "c-1", "anvil"], "stored 1\n"),
                            (["count", *["acme", "globex"] * 4], "acme 1\nglobex 0\n" * 4)]:
        assert app.run(*example, *command).stdout == output
        assert next_client.execute("SELECT pg_backend_pid()").fetchone() == backend
        assert next_client.execute("SELECT name FROM pg_prepared_statements").fetchall() == []
        with raises_sqlstate("LM003"):
            next_client.execute("SELECT count(*) FROM eventloom.events")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["direct", "pooler"])
def test_a_consumer_resumes_at_its_checkpoint(example, route, app, request):
    if route == "pooler":
        request.getfixturevalue("pooler")
    app.db.execute("SELECT eventloom.create_projection('mailer', 1, mode => 'external')")
    saved = "SELECT tenant_offset FROM eventloom.checkpoints WHERE tenant = 'acme'"
    for tenant, sku in [("acme", "rope"), ("globex", "nails"), ("acme", "anvil")]:
        app.db.execute(APPEND, [tenant, sku])

    with app.start(*example, "consume", "acme") as next_line:
        assert [next_line(), next_line()] == ["1 rope", "2 anvil"]
        app.waiting_for("Extension")
        app.db.execute(APPEND, ["acme", "magnet"])
        assert next_line() == "3 magnet"
        wait_until(lambda: app.db.value(saved) == 3, "the checkpoint")

    app.db.execute(APPEND, ["acme", "rocket"])
    with app.start(*example, "consume", "acme") as next_line:
        assert next_line() == "4 rocket"


def prepare_a_rewind(app):
    """The log is rope, anvil. The function returned makes it rope, magnet, rocket, uncommitted."""
    app.db.execute("SELECT eventloom.create_projection('mailer', 1, mode => 'external')")
    app.db.execute(APPEND, ["acme", "rope"])
    app.db.execute("CREATE TABLE backup AS SELECT * FROM eventloom.export_tenant('acme')")
    app.db.execute(APPEND, ["acme", "anvil"])
    app.db.execute(APPEND, ["globex", "nails"])

    def rewind():
        conn = app.db.connect(autocommit=False)
        conn.execute("CALL eventloom.restore_tenant('acme', 'backup')")
        for sku in ("magnet", "rocket"):
            conn.execute(APPEND, ["acme", sku])
        return conn

    return rewind


@pytest.mark.slow
@pytest.mark.parametrize("restarted", [False, True], ids=["running", "restarted"])
def test_a_waiting_consumer_notices_a_rewound_log(example, restarted, app):
    rewind = prepare_a_rewind(app)
    if restarted:
        app.db.execute("""SELECT eventloom.save_checkpoint(
                              'mailer', 1, 0, 2, tenant => eventloom.set_tenant('acme'))""")
    with app.start(*example, "consume", "acme") as next_line:
        if not restarted:
            assert [next_line(), next_line()] == ["1 rope", "2 anvil"]
        app.waiting_for("Extension")
        rewind().commit()
        assert next_line() == "rewound"
        assert [next_line(), next_line()] == ["2 magnet", "3 rocket"]


@pytest.mark.slow
def test_a_page_that_has_left_the_log_is_not_saved(example, app):
    """The save alone would succeed: the checkpoint is still 0, and the new log has an offset 2."""
    restore = prepare_a_rewind(app)()
    with app.start(*example, "consume", "acme") as next_line:
        assert [next_line(), next_line()] == ["1 rope", "2 anvil"]
        restore.commit()
        assert next_line() == "rewound"
        assert [next_line() for _ in range(3)] == ["1 rope", "2 magnet", "3 rocket"]


@pytest.mark.slow
def test_a_session_scope_does_leak_through_pgbouncer(app, pooler):
    pooler.connect(app.db.name, app.role).execute("SET eventloom.tenant = 'acme'")
    other = pooler.connect(app.db.name, app.role)
    assert other.execute("SELECT eventloom.current_tenant()").fetchone() == ("acme",)


@pytest.mark.slow
def test_psycopg_traps(db):
    conn = db.connect()
    append = "SELECT stream_version FROM eventloom.append('s', 'any', NULL, %s)"
    with pytest.raises(psycopg.ProgrammingError, match="cannot adapt type 'dict'"):
        conn.execute(append, [{"type": "A"}])
    assert conn.execute(append, [Jsonb({"type": "A"})]).fetchall() == [(1,)]

    db.connect(autocommit=False).execute(append, [Jsonb({"type": "A"})])
    conn.execute("SET lock_timeout = '50ms'")
    with raises_sqlstate("55P03"):
        conn.execute(append, [Jsonb({"type": "A"})])


NODE_TRAPS = """
import pg from 'pg';
const pool = new pg.Pool();
const append = (expected, events) => pool.query(
    "SELECT * FROM eventloom.append(eventloom.set_tenant('acme'), 's', $1, NULL, $2)",
    [expected, events]).then(({ rows }) => JSON.stringify(rows[0].stream_version), (e) => e.code);
console.log(await append('any', [{ type: 'A' }]));
console.log(await append('any', JSON.stringify([{ type: 'A' }])));
console.log(await append('any', { type: 'A' }));
console.log(await append(undefined, { type: 'A' }));
await pool.end();
"""


@pytest.mark.slow
@needs_node
def test_node_traps(app, tmp_path):
    output = app.run("node", "--input-type=module", input=NODE_TRAPS, cwd=node_directory(tmp_path))
    assert output.stdout.split() == ["22P02", '"1"', '"2"', "22004"]


JDBC_TRAPS = """
import java.sql.*;

class Traps {
    static void append(Connection conn, String events, boolean update) throws SQLException {
        PreparedStatement statement = conn.prepareStatement("SELECT eventloom.append("
            + "eventloom.set_tenant('acme'), 's', 'any', NULL, " + events + ")");
        statement.setString(1, "{\\"type\\": \\"A\\"}");
        try {
            if (update) statement.executeUpdate(); else statement.executeQuery();
            System.out.println("ok");
        } catch (SQLException error) {
            System.out.println(error.getSQLState());
        }
    }

    public static void main(String[] args) throws SQLException {
        Connection conn = DriverManager.getConnection(System.getenv("JDBC_URL"));
        append(conn, "?", false);
        append(conn, "?::jsonb", false);
        append(conn, "?::jsonb", true);
    }
}
"""


@pytest.mark.slow
@needs_jdbc
def test_jdbc_traps(app, tmp_path):
    (tmp_path / "Traps.java").write_text(JDBC_TRAPS)
    output = app.run(*JAVA, "-cp", classpath(), tmp_path / "Traps.java")
    assert output.stdout.split() == ["42883", "ok", "0100E"]
    assert len(app.skus("acme")) == 2    # executeUpdate failed after the commit
