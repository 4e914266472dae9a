"""A store that uses every feature, and the checks that a copy of it must pass."""

import json
from dataclasses import dataclass

from harness import Database, raises_sqlstate
from harness.store_contents import store_contents

PAYLOAD = {"text": "tab\t line\n 'single' \"double\" back\\slash \\. \\N 日本", "long": "x" * 9000}

ROLES = """
    CREATE ROLE clerk LOGIN IN ROLE eventloom_writer;
    CREATE ROLE "Globex Reader" LOGIN IN ROLE eventloom_reader;
    CREATE ROLE operator LOGIN IN ROLE eventloom_admin;"""

TABLES = """
    CREATE SCHEMA app;
    GRANT USAGE ON SCHEMA app TO PUBLIC;
    CREATE VIEW app.history AS
        SELECT n * 10::bigint AS position, 'old-1' AS stream, 'Old' AS type, '{}'::jsonb AS data
        FROM generate_series(1, 3) n;"""

SETUP = """
    SELECT eventloom.append('before-tenants', 0, NULL, '{"type": "Early"}');
    SELECT eventloom.enable_multi_tenancy();
    SELECT eventloom.create_tenant('acme'), eventloom.create_tenant('globex'),
           eventloom.create_tenant('pending', activate => false);
    SELECT eventloom.grant_tenant('acme', 'clerk'),
           eventloom.grant_tenant('globex', '"Globex Reader"');
    SELECT eventloom.import_events('globex', 'app.history');"""

ACTIVITY = """
    SELECT eventloom.append('secret-1', 0, 'secret', '{"type": "Told", "tags": ["person:1"]}');
    SELECT eventloom.append('closed-1', 0, NULL, '{"type": "Opened"}');
    SELECT eventloom.close_stream('closed-1', 1);"""

PLACE = """SELECT tenant_offset, event_id, was_idempotent_replay
           FROM eventloom.append('order-1', 0, 'place', %s)"""
EVENTS = json.dumps([{"type": "Placed", "data": PAYLOAD, "tags": ["order:1", "customer:7"]},
                     {"type": "Paid", "metadata": {"trace": "t"}}])

# As clerk, who may use only acme.
READS = [
    "SELECT e::text FROM eventloom.read_log() e",
    "SELECT e::text FROM eventloom.read_log(tags => '{customer:7}') e",
    "SELECT e::text FROM eventloom.read_stream('order-1', backward => true) e",
    """SELECT e::text FROM eventloom.read_query('[{"tags": ["order:1"]}]') e""",
    "SELECT e::text FROM eventloom.events e ORDER BY tenant_offset",
    "SELECT * FROM eventloom.list_streams()",
    "SELECT eventloom.head_offset(), eventloom.stream_version('order-1')",
]


def append(db, stream, user="clerk"):
    return db.value("""SELECT tenant_offset
                       FROM eventloom.append(%s, 'any', NULL, '{"type": "Noted"}')""",
                    [stream], user)


def create_roles(server):
    server.postgres.execute(ROLES)


def create_tables(db):
    db.execute(TABLES)


def fill(db):
    db.execute(SETUP)
    db.execute(PLACE, [EVENTS], "clerk")
    db.execute(ACTIVITY, user="clerk")
    db.execute("SELECT eventloom.erase_stream('acme', 'secret-1', 'asked to')", user="operator")


@dataclass
class Expected:
    """What the original held and answered."""

    tables: dict
    reads: list

    @staticmethod
    def of(db: Database):
        tables = {schema: store_contents(db, schema) for schema in ("eventloom", "app")}
        return Expected(tables, [db.execute(query, user="clerk") for query in READS])


def check_reads(db, expected):
    """The copy holds what the original held, no more, and guards it in the same way."""
    assert Expected.of(db) == expected
    assert db.value("SELECT eventloom.imported_offset(20)", user="Globex Reader") == 2
    with raises_sqlstate("LM003"):
        db.execute("SELECT eventloom.head_offset()")
    with raises_sqlstate("LM004"):
        db.execute("SELECT eventloom.set_tenant('globex'); TABLE eventloom.events", user="clerk")
    with raises_sqlstate("42501"):
        db.execute("TABLE eventloom.audit", user="clerk")


def check_writes(db):
    """Work goes on where it stopped."""
    head = db.value("SELECT eventloom.head_offset()", user="clerk")
    originals = db.execute("""SELECT tenant_offset, event_id, true
                              FROM eventloom.read_stream('order-1')""", user="clerk")
    assert db.execute(PLACE, [EVENTS], "clerk") == originals
    assert append(db, "order-1") == head + 1
    with raises_sqlstate("LM007"):
        db.execute("""SELECT eventloom.append_if('order-2', '{"query": [{"tags": ["order:1"]}]}',
                                                 NULL, '{"type": "Placed"}')""", user="clerk")
    for stream in ("closed-1", "secret-1"):
        with raises_sqlstate("LM006"):
            append(db, stream)
    with raises_sqlstate("42501"):
        append(db, "order-1", "Globex Reader")
    with raises_sqlstate("LM005"):
        db.execute("""SELECT eventloom.append(eventloom.set_tenant('pending'), 's', 0, NULL,
                                              '{"type": "Early"}')""")
    assert db.value("SELECT eventloom.import_events('globex', 'app.history')") == 0

    db.execute("SELECT eventloom.create_tenant('late')", user="operator")
    assert db.execute("SELECT actor, tenant FROM eventloom.audit ORDER BY id DESC LIMIT 1") == [
        ("operator", "late")]


def create(server):
    """The filled store in a new database called "store". The server must not have the roles yet."""
    db = server.create_database("store", extension=False)
    db.execute("CREATE EXTENSION eventloom")
    create_roles(server)
    create_tables(db)
    fill(db)
    return db
