"""A store that the release has filled with every feature, and what must become of it.

Its core is the release's own sample store, which stays as it was when today's gains features.
"""

import functools
import importlib.util
import json
from dataclasses import dataclass

from psycopg import sql
from psycopg.rows import dict_row

from harness import raises_sqlstate, release

from . import user_objects
from .versions import version

STATES = {"provisioning", "active", "suspended", "moved", "deleted"}

# "leaving" is a deletion that was interrupted: the tenant is deleted, and its rows are still there.
MORE_TENANTS = """
    SELECT eventloom.create_tenant(t) FROM unnest('{resting, elsewhere, leaving}'::text[]) t;
    SELECT FROM unnest('{resting, elsewhere, leaving}'::text[]) t, eventloom.append_many('opening',
        '[{"stream": "a", "expected": 0, "events": {"type": "Sent", "tags": ["transfer"]}},
          {"stream": "b", "expected": 0, "events": {"type": "Got", "data": null}}]',
        eventloom.set_tenant(t));
    SELECT eventloom.suspend_tenant('resting'), eventloom._fence('elsewhere');
    SELECT eventloom.suspend_tenant('leaving'),
           eventloom.decide_retention('leaving', 'delete', 'left');
    SELECT eventloom._begin_deletion('leaving');
    SELECT eventloom.claim_tenant('mailer', 1, '1 day');"""

COLUMNS = """
    SELECT attrelid::regclass::text, array_agg(attname::text ORDER BY attnum)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE relnamespace::regnamespace::text = ANY (%s) AND relkind = 'r'
      AND attnum > 0 AND NOT attisdropped GROUP BY 1"""

# As clerk, who may use only acme.
READS = [
    "SELECT * FROM eventloom.read_log()",
    "SELECT * FROM eventloom.read_log(types => '{Placed}', tags => '{customer:7}')",
    "SELECT * FROM eventloom.read_stream('order-1', backward => true)",
    """SELECT * FROM eventloom.read_query('[{"tags": ["order:1"]}]')""",
    "SELECT * FROM eventloom.events ORDER BY tenant_offset",
    "SELECT * FROM eventloom.list_streams()",
    "SELECT * FROM eventloom.load_stream('order-1')",
    "SELECT eventloom.head_offset(), eventloom.stream_version('order-1')",
    "SELECT eventloom.checkpoint('mailer', 1), eventloom.wait_for_events(0)",
    "SELECT eventloom.wait_for_projection('async', 1, 1)",
    "SELECT * FROM eventloom.projection_status ORDER BY name",
    "SELECT * FROM app.totals ORDER BY projection",
    *user_objects.READS,
]


@functools.cache
def sample():
    spec = importlib.util.spec_from_file_location(
        "released_sample_store", release.sources() / "test/cluster/sample_store.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def table_columns(db, *schemas):
    return dict(db.execute(COLUMNS, [list(schemas)]))


def add_and_drop_columns(db, schema="eventloom"):
    db.execute(";".join(f"ALTER TABLE {table} ADD mistake text; ALTER TABLE {table} DROP mistake"
                        for table in table_columns(db, schema)))


def create(server):
    """The filled store, in a database called "store". The server must have the release's files."""
    db = sample().create(server)
    assert version(db) == release.VERSION
    add_and_drop_columns(db)
    db.psql(MORE_TENANTS)
    user_objects.create(db)
    assert {state for (state,) in db.execute("SELECT state FROM eventloom.tenants")} == STATES
    return db


def table_rows(db, columns):
    """The given columns of each table, as one JSON object a row. Numbers keep their spelling."""
    with db.connect() as conn:
        return {table: [json.loads(row, parse_float=str) for (row,) in conn.execute(sql.SQL(
                    """SELECT to_jsonb(t)::text COLLATE "C" FROM (SELECT {} FROM {}) t ORDER BY 1"""
                ).format(sql.SQL(", ").join(map(sql.Identifier, names)), sql.SQL(table)))]
                for table, names in columns.items()}


def answers(db):
    with db.connect("clerk", row_factory=dict_row) as conn:
        return {query: conn.execute(query).fetchall() for query in READS}


@dataclass
class Original:
    """What the store held and answered. Later versions may add tables, columns and warnings."""

    columns: dict
    rows: dict
    answers: dict
    privileges: dict

    @staticmethod
    def of(db):
        columns = table_columns(db, "eventloom", "app", "own")
        rows = table_rows(db, columns)
        assert [table for table in rows if not rows[table]] == []
        return Original(columns, rows, answers(db), user_objects.privileges(db))

    def check_rows(self, db, busy=()):
        """Rows of the busy tenants are not compared."""
        def settled(rows):
            return [row for row in rows if row.get("tenant") not in busy]

        for table, rows in table_rows(db, self.columns).items():
            assert settled(rows) == settled(self.rows[table]), table

    def check_reads(self, db, busy=()):
        """It holds and answers the same, and guards it in the same way. Works on a standby."""
        self.check_rows(db, busy)
        for query, rows in answers(db).items():
            expected = self.answers[query]
            assert len(rows) == len(expected), query
            assert [{name: row[name] for name in old} for row, old in zip(rows, expected)
                    ] == expected, query
        user_objects.check_privileges(db, self.privileges)
        assert db.execute("SELECT * FROM eventloom.validate_tenancy() WHERE severity = 'error'",
                          user="operator") == []
        assert db.value("SELECT eventloom.imported_offset(20)", user="Globex Reader") == 2
        with raises_sqlstate("LM003"):
            db.execute("SELECT eventloom.head_offset()")
        with raises_sqlstate("LM004"):
            db.execute("SELECT eventloom.set_tenant('globex'); TABLE own.events", user="clerk")
        with raises_sqlstate("42501"):
            db.execute("TABLE eventloom.audit", user="clerk")


def check_writes(db):
    """Work goes on where it stopped, for the tenants in every state."""
    sample().check_writes(db)
    user_objects.check_writes(db)

    append = """SELECT tenant_offset
                FROM eventloom.append(eventloom.set_tenant(%s), 'a', 'any', NULL, %s)"""
    for tenant in ("resting", "elsewhere", "leaving"):
        with raises_sqlstate("LM005"):
            db.execute(append, [tenant, '{"type": "A"}'])
    db.execute("SELECT eventloom.activate_tenant('resting')", user="operator")
    assert db.value(append, ["resting", '{"type": "A"}']) == 3

    left = "SELECT count(*) FROM eventloom.events WHERE tenant = 'leaving'"
    assert db.value(left) == 2
    db.execute("CALL eventloom.delete_tenant('leaving')", user="operator")
    assert db.value(left) == 0
