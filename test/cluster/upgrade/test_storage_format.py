"""The library serves any version with a storage format that it knows, and refuses the others."""

import random

import psycopg
import pytest

from harness import raises_sqlstate
from harness.marks import runs_once
from harness.store_contents import store_contents
from routines import all_routines, furnish

from .versions import add_next_version, catalog, version

pytestmark = [runs_once, pytest.mark.slow]

# An open session checks again when one of the tables changes, so upgrade scripts change one.
SAME_FORMAT = "ALTER TABLE eventloom.store RESET (fillfactor)"
UNKNOWN_FORMAT = f"""
    CREATE OR REPLACE FUNCTION eventloom._storage_format() RETURNS integer
        LANGUAGE sql AS 'SELECT 3';
    {SAME_FORMAT}"""
REFUSAL = "does not know storage format 3"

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

in_either_session = pytest.mark.parametrize("reconnect", [True, False],
                                            ids=["new session", "open session"])


def update_beside_a_session(db):
    """Returns a session that used the store before the update."""
    db.execute("""CREATE VIEW history AS
                  SELECT 1::bigint AS position, 'h' AS stream, 'A' AS type, '{}'::jsonb AS data""")
    conn = db.connect()
    conn.execute(f"SELECT eventloom.append('s', 'any', 'first', {EVENT})")
    conn.execute("SELECT eventloom.create_projection('mailer', 1, mode => 'external')")
    db.execute("ALTER EXTENSION eventloom UPDATE TO next")
    assert version(db) == "next"
    return conn


@in_either_session
def test_a_later_version_with_the_same_format_is_served(reconnect, own_server, scripts):
    db = add_next_version(own_server, scripts, "", SAME_FORMAT)
    conn = update_beside_a_session(db)
    if reconnect:
        conn = db.connect()
    conn.execute(f"SELECT eventloom.append('s', 1, NULL, {EVENT})")
    conn.execute("SELECT eventloom.save_checkpoint('mailer', 1, 0, 2)")
    assert conn.execute("SELECT tenant_offset FROM eventloom.read_log()").fetchall() == [(1,), (2,)]


@in_either_session
def test_an_unknown_format_is_refused(reconnect, own_server, scripts):
    db = add_next_version(own_server, scripts, "", UNKNOWN_FORMAT)
    conn = update_beside_a_session(db)
    before = store_contents(db)
    for call in CALLS:
        with raises_sqlstate("55000", REFUSAL) as raised:
            (db if reconnect else conn).execute(call)
        assert raised.error.diag.message_hint
    assert store_contents(db) == before


def test_no_routine_writes_to_an_unknown_format(own_server, scripts):
    db = add_next_version(own_server, scripts, "", UNKNOWN_FORMAT)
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
            if REFUSAL in str(error):
                refusing.add(routine.name)
    # set_metadata uses no table. The others are plain SQL, and reach the library only when they
    # have something to change.
    assert answering == {"enable_multi_tenancy", "require_event_types", "set_metadata",
                         "undeclare_global_key"}
    assert {routine.name for routine in public} - refusing == {
        "enable_multi_tenancy", "set_metadata"}
    assert (store_contents(db), catalog(db)) == before
