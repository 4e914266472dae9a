"""A store that uses every feature, and the checks that a copy of it must pass."""

import json
from dataclasses import dataclass

from harness import Database, raises_sqlstate
from harness.store_contents import store_contents

PAYLOAD = {"text": "tab\t line\n 'single' \"double\" back\\slash \\. \\N 日本", "long": "x" * 9000}

ROLES = """
    CREATE ROLE clerk LOGIN IN ROLE eventloom_writer;
    CREATE ROLE "Globex Reader" LOGIN IN ROLE eventloom_reader;
    CREATE ROLE operator LOGIN IN ROLE eventloom_admin, eventloom_service;"""

TABLES = """
    CREATE SCHEMA app;
    GRANT USAGE ON SCHEMA app TO PUBLIC;
    CREATE VIEW app.history AS
        SELECT n * 10::bigint AS position, 'old-1' AS stream, 'Old' AS type, '{}'::jsonb AS data
        FROM generate_series(1, 3) n;

    CREATE TABLE app.customers (tenant text, id integer, code text UNIQUE, secret text,
                                PRIMARY KEY (tenant, id));
    CREATE TABLE app.totals (tenant text, projection text, events integer,
                             PRIMARY KEY (tenant, projection));
    GRANT SELECT, INSERT, UPDATE ON app.customers, app.totals TO clerk, operator;
    SELECT eventloom.protect_table('app.customers'), eventloom.protect_table('app.totals'),
           eventloom.declare_global_key('app.customers', 'customers_code_key', 'we issue them'),
           eventloom.capture_table('app.customers', 'customer-', exclude => '{secret}');

    CREATE FUNCTION app.add_one(projection text) RETURNS void LANGUAGE sql AS $$
        INSERT INTO app.totals AS t (projection, events) VALUES (projection, 1)
        ON CONFLICT ON CONSTRAINT totals_pkey DO UPDATE SET events = t.events + 1 $$;
    CREATE FUNCTION app.count_inline(eventloom.envelope) RETURNS void
        RETURN app.add_one('inline');
    CREATE FUNCTION app.count_async(eventloom.envelope) RETURNS void
        RETURN app.add_one('async');
    CREATE FUNCTION app.wrap(data jsonb) RETURNS jsonb IMMUTABLE
        RETURN jsonb_build_object('was', data);
    CREATE FUNCTION app.fail(eventloom.envelope) RETURNS void LANGUAGE plpgsql AS
        'BEGIN RAISE division_by_zero; END';"""

SETUP = """
    SELECT eventloom.append('before-tenants', 0, NULL, '{"type": "Early"}');
    SELECT eventloom.enable_multi_tenancy();
    SELECT eventloom.create_tenant('acme'), eventloom.create_tenant('globex'),
           eventloom.create_tenant('pending', activate => false);
    SELECT eventloom.grant_tenant('acme', 'clerk'),
           eventloom.grant_tenant('globex', '"Globex Reader"');
    SELECT eventloom.import_events('globex', 'app.history');
    SELECT eventloom.create_tenant('gone'), eventloom.suspend_tenant('gone'),
           eventloom.decide_retention('gone', 'delete', 'left'),
           eventloom.decide_retention('globex', 'retain', 'a lawsuit', '2999-01-01');
    CALL eventloom.delete_tenant('gone');
    INSERT INTO eventloom.migrations VALUES ('first');

    -- Before there is a projection to keep them: the start of one stream, and all of another.
    SELECT eventloom.append(eventloom.set_tenant('acme'), stream, 0, stream,
                            '[{"type": "Noted", "tags": ["order:1"]}, {"type": "Noted"}]')
    FROM unnest('{trimmed-1, emptied-1}'::text[]) stream;
    SELECT eventloom.close_stream('emptied-1', 2, tenant => eventloom.set_tenant('acme'));
    SELECT eventloom.truncate_stream('acme', 'trimmed-1', 2, 'old'),
           eventloom.truncate_stream('acme', 'emptied-1', 4, 'old');

    SET ROLE operator;
    SELECT eventloom.create_projection('inline', 1, 'app.count_inline', 'inline'),
           eventloom.create_projection('async', 1, 'app.count_async'),
           eventloom.create_projection('broken', 1, 'app.fail', types => '{Paid}'),
           eventloom.create_projection('mailer', 1, mode => 'external');"""

ACTIVITY = """
    SELECT eventloom.append('secret-1', 0, 'secret', '{"type": "Told", "tags": ["person:1"]}');
    SELECT eventloom.append('closed-1', 0, NULL, '{"type": "Opened"}');
    SELECT eventloom.close_stream('closed-1', 1);
    SELECT eventloom.save_snapshot('order-1', 1, '{"paid": false}');
    SELECT eventloom.save_checkpoint('mailer', 1, 0, 2);
    INSERT INTO app.customers (id, code, secret) VALUES (1, 'C-1', 'hush');
    SELECT eventloom.append('note-1', 0, NULL, '{"type": "Noted", "tags": ["customer:7"]}');"""

# It leaves the async projection one event behind, and the broken one paused.
ADMINISTRATION = """
    SET eventloom.projection_attempts = 1;
    CALL eventloom.run_projections();
    SELECT eventloom.erase_stream('acme', 'secret-1', 'asked to');
    SELECT eventloom.shard_readiness(2);"""

# What a move that was given up can leave.
MOVE_RECORDS = """
    INSERT INTO eventloom.tenant_moves (tenant, move_id, phase, peer, rows_left)
    VALUES ('globex', gen_random_uuid(), 'kept', 'west', false);
    INSERT INTO eventloom.move_markers VALUES ('globex', gen_random_uuid());
    INSERT INTO eventloom.widened_identities VALUES ('app.totals', 'd', NULL);"""

# This leaves a parked event, and its claim open.
GROUPS_AND_TIMERS = """
    SELECT eventloom.create_projection('outbox', 1, mode => 'group'),
           eventloom.create_projection('latest', 1, mode => 'group', start => 'now');
    SELECT eventloom.schedule_append('renew', '2999-01-01', 'old-1', 3, '{"type": "Renewed"}',
                                     eventloom.set_tenant('globex'));
    SET ROLE "Globex Reader";
    SET eventloom.projection_attempts = 1;
    SELECT eventloom.nack_event('outbox', 1, token, tenant_offset, 'refused')
    FROM eventloom.claim_events('outbox', 1, 1, '1 day');"""

# Old events are read with their data wrapped.
CHANGES = """
    SET ROLE operator;
    SELECT eventloom.define_event_type(type) FROM unnest('{A, Placed, Paid, Renewed}'::text[]) type;
    SELECT eventloom.define_event_type('Noted', '!exists($.forbidden)'),
           eventloom.require_event_types(true),
           eventloom.create_upcaster('Opened', 'Begun', 'app.wrap'),
           eventloom.create_upcaster('Begun', 'Started');
    SELECT eventloom.redact_events('globex', '{"types": ["Old"]}', '{/data}', 'asked to');"""

# The archive ends with closed-1. Nothing is due under the rules, so workers change nothing.
ARCHIVE = """
    CALL eventloom.archive_log('acme', 10);
    CALL eventloom.archive_log('globex', 2);
    SELECT eventloom.set_expiry('trimmed-', max_count => 1, tenant => 'acme'),
           eventloom.set_expiry('session-', '30 days'), eventloom.set_archiving('100 years');"""
REMOVED_EVENTS = 4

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
    "SELECT e::text FROM eventloom.all_events e ORDER BY tenant_offset",
    "SELECT e::text FROM eventloom.load_stream('trimmed-1') e",
    "SELECT eventloom.first_version('trimmed-1'), eventloom.stream_version('emptied-1')",
    "SELECT e::text FROM eventloom.read_log(types => '{Started}', backward => true) e",
    "SELECT t::text FROM eventloom.event_types t ORDER BY type",
    "SELECT * FROM eventloom.list_streams()",
    "SELECT eventloom.head_offset(), eventloom.stream_version('order-1')",
    "SELECT e::text FROM eventloom.load_stream('order-1') e",
    "SELECT eventloom.checkpoint('mailer', 1), eventloom.wait_for_events(0)",
    "SELECT eventloom.wait_for_projection('async', 1, 1)",
    "SELECT * FROM eventloom.projection_status ORDER BY name",
    "SELECT * FROM app.totals ORDER BY projection",
]


def append(db, stream, user="clerk"):
    return db.value("""SELECT tenant_offset
                       FROM eventloom.append(%s, 'any', NULL, '{"type": "Noted"}')""",
                    [stream], user)


def create_roles(server):
    server.postgres.execute(ROLES)


def copy_roles(source, target):
    """The extra role keeps the roles' numbers from happening to agree."""
    roles = source.run("pg_dumpall", "--roles-only").stdout
    target.postgres.psql("CREATE ROLE bystander;\n" + roles.replace("CREATE ROLE postgres;", ""))


def create_tables(db):
    db.execute(TABLES)


def fill(db):
    db.psql(SETUP)
    db.execute(PLACE, [EVENTS], "clerk")
    db.execute(ACTIVITY, user="clerk")
    db.psql(ADMINISTRATION, "operator")
    db.execute(MOVE_RECORDS)
    db.execute(GROUPS_AND_TIMERS)
    db.psql(ARCHIVE, "operator")
    db.execute(CHANGES)


@dataclass
class Expected:
    """What the original held and answered."""

    tables: dict
    reads: list

    @staticmethod
    def of(db: Database):
        tables = {f"{schema}.{table}": rows for schema in ("eventloom", "app")
                  for table, rows in store_contents(db, schema).items()}
        return Expected(tables, [db.execute(query, user="clerk") for query in READS])


def check_reads(db, expected):
    """The copy holds what the original held, no more, and guards it in the same way."""
    found = Expected.of(db)
    assert found.tables.keys() == expected.tables.keys()
    for table, rows in expected.tables.items():
        assert found.tables[table] == rows, f"{table}: {set(found.tables[table]) ^ set(rows)}"
    for query, rows, original in zip(READS, found.reads, expected.reads):
        assert rows == original, f"{query} gives {rows}"
    findings = db.execute("SELECT * FROM eventloom.validate_tenancy()", user="operator")
    assert findings == [], findings
    for view in ("metrics", "tenant_stats", "maintenance_rules", "expiry_status"):
        assert db.execute(f"TABLE eventloom.{view}", user="operator")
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
    for event in ('{"type": "Undefined"}', '{"type": "Noted", "data": {"forbidden": 1}}'):
        with raises_sqlstate("LM010"):
            db.execute("SELECT eventloom.append('order-2', 0, NULL, %s)", [event], "clerk")
    for stream in ("closed-1", "secret-1", "emptied-1"):
        with raises_sqlstate("LM006"):
            append(db, stream)
    with raises_sqlstate("42501"):
        append(db, "order-1", "Globex Reader")
    for tenant in ("pending", "gone"):
        with raises_sqlstate("LM005"):
            db.execute("""SELECT eventloom.append(eventloom.set_tenant(%s), 's', 0, NULL,
                                                  '{"type": "A"}')""", [tenant])
    assert db.value("SELECT eventloom.import_events('globex', 'app.history')") == 0

    db.execute("SELECT eventloom.create_tenant('late')", user="operator")
    assert db.value("SELECT actor FROM eventloom.audit WHERE tenant = 'late'") == "operator"

    db.execute("UPDATE app.customers SET code = 'C-2'", user="clerk")
    [(offset, captured)] = db.execute(
        "SELECT tenant_offset, data::text FROM eventloom.read_stream('customer-1', 2)",
        user="clerk")
    assert offset == head + 2 and "C-2" in captured and "hush" not in captured
    check_projections(db, offset)
    check_archive(db)


def check_archive(db):
    """It can be added to and undone, and no read can tell."""
    log = db.execute(READS[0], user="clerk")
    for call, in_table in (("archive_log('acme', 1000)", 0), ("unarchive_log('acme')", len(log))):
        db.execute(f"CALL eventloom.{call}", user="operator")
        assert db.value("SELECT count(*) FROM eventloom.events", user="clerk") == in_table
        assert db.execute(READS[0], user="clerk") == log


def check_projections(db, head):
    """Each event has been handled once, whether before the copy or after."""
    if "eventloom" not in db.value("SHOW shared_preload_libraries"):
        db.execute("CALL eventloom.run_projections()", user="operator")
    assert db.value("SELECT eventloom.wait_for_projection('async', 1, %s, '60 s')", [head], "clerk")
    assert db.execute("SELECT projection, events FROM app.totals ORDER BY 1", user="clerk") == [
        ("async", head - REMOVED_EVENTS), ("inline", head - REMOVED_EVENTS)]
    assert db.value("SELECT state FROM eventloom.projection_status WHERE name = 'broken'",
                    user="clerk") == "paused"


def create(server):
    """The filled store in a new database called "store". The server must not have the roles yet."""
    db = server.create_database("store", extension=False)
    db.execute("CREATE EXTENSION eventloom")
    create_roles(server)
    create_tables(db)
    fill(db)
    return db
