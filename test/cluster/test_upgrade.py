"""Versions of the extension: released scripts upgrade to today's schema, and others are refused."""

import difflib
import random
import re
import shutil

import psycopg
import pytest

from harness import ROOT, Installation, Server, Variant, raises_sqlstate
from harness.build import PgConfig
from harness.marks import runs_once
from harness.store_contents import store_contents
from routines import all_routines, furnish

pytestmark = runs_once

FROZEN = [script for script in sorted(ROOT.glob("extension/versions/*.sql"))
          if script.stem.count("--") == 1]

# What differs between two databases whatever they hold: OIDs, transaction ids, a random key.
INCIDENTAL = re.compile(
    r"^(--|\\(un)?restrict |SELECT pg_catalog\.binary_upgrade_(set_next|create_empty_extension)"
    r"|SET relfrozenxid = |WHERE oid = '[0-9]|UPDATE pg_catalog\.pg_class$|$)")

DUMPED_TABLES = """
    SELECT format('%s %s dumps %s %s', extname, extversion, c.oid::regclass, c.condition)
    FROM pg_extension LEFT JOIN unnest(extconfig, extcondition) AS c (oid, condition) ON true
    ORDER BY 1"""


def catalog(db):
    """The definition of every object. Only --binary-upgrade looks inside an extension."""
    dump = db.server.run("pg_dump", "--schema-only", "--binary-upgrade", db.name).stdout
    return [*(line for line in dump.splitlines() if not INCIDENTAL.match(line)),
            *(line for (line,) in db.execute(DUMPED_TABLES))]


def difference(upgraded, fresh):
    return "\n".join(difflib.unified_diff(catalog(upgraded), catalog(fresh), "upgraded", "fresh",
                                          lineterm=""))


def install_version(server, extension, version=None):
    db = server.create_database(extension=False)
    clause = f"VERSION '{version}'" if version else ""
    db.execute(f"CREATE EXTENSION {extension} {clause} CASCADE")
    return db


@pytest.fixture(scope="module")
def own_server():
    """A server whose extension directory these tests may write to."""
    installation = Installation(PgConfig.find(), Variant.from_environment()).add_checkout()
    with Server(installation) as server:
        yield server
        assert server.take_faults() == []


@pytest.fixture
def scripts(own_server, tmp_path):
    """The server's extension directory. Our scripts in it are put back after the test."""
    directory = own_server.installation.sharedir / "extension"
    for script in directory.glob("eventloom*.sql"):
        shutil.copy(script, tmp_path)
    yield directory
    for script in directory.glob("eventloom*.sql"):
        script.unlink()
    shutil.copytree(tmp_path, directory, dirs_exist_ok=True)
    directory.chmod(0o755)


def release_next(server, scripts, change, upgrade):
    """Add the version "next": today's schema and a change. Return a database at today's."""
    today = install_version(server, "eventloom")
    version = today.value("SELECT extversion FROM pg_extension WHERE extname = 'eventloom'")
    script = (scripts / f"eventloom--{version}.sql").read_text()
    (scripts / "eventloom--next.sql").write_text(f"{script}\n{change}")
    (scripts / f"eventloom--{version}--next.sql").write_text(upgrade)
    return today


@pytest.mark.parametrize("frozen", [pytest.param(script, id=script.stem) for script in FROZEN] or [
    pytest.param(None, marks=pytest.mark.skip(reason="no version has been frozen yet"))])
def test_a_released_version_upgrades_to_a_fresh_install(frozen, own_server, scripts):
    """For the current version, this shows that the schema has not changed since its release."""
    extension, version = frozen.stem.split("--")
    if extension == "eventloom_router" and not own_server.installation.has_extension("plproxy"):
        pytest.skip("PL/Proxy is not installed")
    fresh = install_version(own_server, extension)
    shutil.copy(frozen, scripts)
    upgraded = install_version(own_server, extension, version)
    upgraded.execute(f"ALTER EXTENSION {extension} UPDATE")
    if found := difference(upgraded, fresh):
        pytest.fail(f"{frozen.name} needs an upgrade script for this change:\n{found}", False)


CHANGES = {
    "column": "ALTER TABLE eventloom.audit ADD note text",
    "index": "CREATE INDEX ON eventloom.events (tenant, type)",
    "function": "ALTER FUNCTION eventloom.head_offset PARALLEL UNSAFE",
    "privilege": "GRANT SELECT ON eventloom.audit TO eventloom_reader",
    "policy": "ALTER POLICY eventloom_tenant ON eventloom.events USING (true)",
    "row security": "ALTER TABLE eventloom.events NO FORCE ROW LEVEL SECURITY",
    "trigger": "ALTER TABLE eventloom.store DISABLE TRIGGER invalidate",
    "comment": "COMMENT ON TYPE eventloom.envelope IS 'An event.'",
    "dump": "SELECT pg_extension_config_dump('eventloom.audit', 'WHERE false')",
    "member": "ALTER EXTENSION eventloom DROP FUNCTION eventloom.head_offset",
}


def upgrade_to_next(server, scripts, change, upgrade):
    upgraded = release_next(server, scripts, change, upgrade)
    upgraded.execute("ALTER EXTENSION eventloom UPDATE TO next")
    return difference(upgraded, install_version(server, "eventloom", "next"))


def test_a_complete_upgrade_script_is_accepted(own_server, scripts):
    everything = ";\n".join(CHANGES.values())
    if found := upgrade_to_next(own_server, scripts, everything, everything):
        pytest.fail(found, False)


@pytest.mark.parametrize("forgotten", CHANGES)
def test_a_change_missing_from_an_upgrade_script_is_noticed(forgotten, own_server, scripts):
    assert upgrade_to_next(own_server, scripts, CHANGES[forgotten], "")


EVENT = """'{"type": "A"}'"""
CALLS = [
    f"SELECT eventloom.append('s', 'any', NULL, {EVENT})",
    f"SELECT eventloom.append('default', 's', 'any', 'first', {EVENT})",
    f"""SELECT eventloom.append_if('s', '{{"query": [{{"tags": ["t"]}}]}}', NULL, {EVENT})""",
    """SELECT eventloom.append_many(NULL,
           '[{"stream": "s", "expected": "any", "events": {"type": "A"}}]')""",
    "SELECT eventloom.close_stream('s', 'any')",
    "SELECT eventloom.erase_stream('default', 's', 'asked to')",
    "SELECT eventloom.import_events('default', 'history')",
    "SELECT eventloom.save_snapshot('s', 1, '{}')",
    "SELECT eventloom.save_checkpoint('mailer', 1, 0, 1)",
    "SELECT eventloom.claim_tenant('mailer', 1)",
    "SELECT eventloom.create_projection('late', 1, mode => 'external')",
    "CALL eventloom.run_projections()",
    "SELECT eventloom.enable_multi_tenancy()",
    "SELECT eventloom.create_tenant('late')",
    "SELECT eventloom.suspend_tenant('default')",
    "SELECT eventloom.read_stream('s')",
    "SELECT eventloom.read_log()",
    "SELECT eventloom.head_offset()",
    "SET ROLE eventloom_reader; SELECT FROM eventloom.events",
]


@pytest.mark.parametrize("reconnect", [True, False], ids=["new session", "open session"])
def test_the_library_refuses_an_unknown_schema_version(reconnect, own_server, scripts):
    """An open session checks again when one of the tables changes, so upgrades change one."""
    db = release_next(own_server, scripts, "", "ALTER TABLE eventloom.store RESET (fillfactor)")
    db.execute("""CREATE VIEW history AS
                  SELECT 1::bigint AS position, 'h' AS stream, 'A' AS type, '{}'::jsonb AS data""")
    conn = db.connect()
    conn.execute(f"SELECT eventloom.append('s', 'any', 'first', {EVENT})")
    conn.execute("SELECT eventloom.create_projection('mailer', 1, mode => 'external')")
    db.execute("ALTER EXTENSION eventloom UPDATE TO next")
    before = store_contents(db)
    for call in CALLS:
        with raises_sqlstate("55000", "does not know schema version next") as raised:
            (db if reconnect else conn).execute(call)
        assert "ALTER EXTENSION eventloom UPDATE" in raised.error.diag.message_hint
    assert store_contents(db) == before


def test_no_routine_writes_to_an_unknown_schema_version(own_server, scripts):
    db = release_next(own_server, scripts, "", "ALTER TABLE eventloom.store RESET (fillfactor)")
    owner = furnish(db)
    db.execute("""INSERT INTO old_events VALUES (1, 'old', 'A', '{}');
                  INSERT INTO exported SELECT eventloom.export_tenant('acme');
                  SELECT eventloom.protect_table('parted');
                  SELECT eventloom.capture_table('parted', 'part-');
                  SELECT eventloom.declare_global_key('orders', 'orders_code_key', 'ours');
                  ALTER EXTENSION eventloom UPDATE TO next""")
    conn = db.connect(owner, options="-c eventloom.tenant=acme")
    before = store_contents(db), catalog(db)
    public = [routine for routine in all_routines(db) if not routine.name.startswith("_")]
    chance, refusing, answering = random.Random(1), set(), set()
    for routine in public * 30:
        try:
            conn.execute(*routine.plausible_call(chance))
            answering.add(routine.name)
        except psycopg.Error as error:
            if "does not know schema version next" in str(error):
                refusing.add(routine.name)
    # These are plain SQL, and reach the library only when they have something to change.
    assert answering == {"enable_multi_tenancy", "undeclare_global_key", "validate_tenancy"}
    assert {routine.name for routine in public} - refusing == {
        "enable_multi_tenancy", "validate_tenancy"}
    assert (store_contents(db), catalog(db)) == before
