"""The router, with tripwires in its own database and in its shards, and the way from 0.1.0."""

import os
import random

import pytest

from harness import Database, raises_sqlstate, release
from harness.fleet import ADMINISTRATOR, SERVICE, Fleet, old_router_is_available, target_server
from harness.marks import runs_once

from . import scene, wires
from .calls import attempt, call_everything, never_succeeded
from .wires import Sighting, Watch, run

pytestmark = pytest.mark.slow

# With dblink elsewhere, the script's path has PL/Proxy's schema before dblink's.
DBLINK = "CREATE SCHEMA links; CREATE EXTENSION dblink SCHEMA links;"
IN_SHARDS = ("table_owner", "database_owner")
IN_ROUTER = ("reader", "writer", "administrator", "database_owner")

SETTINGS = ["role = database_owner", "standard_conforming_strings = off", "array_nulls = off",
            "transform_null_equals = on", "quote_all_identifiers = on"]

ROUTED_APPEND = """SELECT eventloom_router.append(eventloom.set_tenant(%s), 's', 'any',
                                                  NULL::pg_catalog.text, '{"type": "A"}')"""

CHOICES = {
    "tenant": ["acme"], "shard": ["one"], "server": ["east"], "onto": ["{one, one}"],
    "name": ["outbox"], "version": ["1"], "place": ["one"],
    "statements": ["SELECT pg_catalog.now()"], "shards": ["2"],
    "leave_protected_rows": ["true"], "token": [None], "database": ["one"], "adopt": ["{}"],
    "role": ["table_owner"], "lock_timeout": ["1 min"], "decision": ["retain"],
    "key": ["timer"], "due_at": ["2999-01-01"],
}

# These change where a tenant is, or how it is reached. The tour calls them in a useful order.
BY_THE_TOUR = {"add_server", "provision_tenant", "delete_tenant", "move_tenant", "suspend_tenant",
               "resume_projection", "skip_event", "drain_shard", "_begin_drain", "remove_shard",
               "remove_server", "mark_applied", "withdraw_migration", "restore_tenant",
               "claim_tenant", "release_claim", "read_append", "claim_events", "ack_events",
               "nack_event"}

UNPINNED = """
    SELECT p.oid::regprocedure::text FROM pg_proc p
    WHERE p.pronamespace::regnamespace::text IN ('eventloom', 'eventloom_router') AND p.prosecdef
      AND NOT coalesce(p.proconfig @> '{"search_path=pg_catalog, pg_temp"}', false)"""

# What the members of our extensions, and their views' rules, have bound outside their schemas.
BOUND_ELSEWHERE = """
    SELECT DISTINCT o.identity
    FROM pg_depend member JOIN pg_extension e ON e.oid = member.refobjid AND member.deptype = 'e'
    LEFT JOIN pg_rewrite r ON r.ev_class = member.objid
    JOIN pg_depend d ON d.objid IN (member.objid, r.oid),
    pg_identify_object(d.refclassid, d.refobjid, 0) o
    WHERE e.extname IN ('eventloom', 'eventloom_router') AND o.schema = 'public'"""


@pytest.fixture(autouse=True)
def needs_router():
    if not old_router_is_available():
        pytest.skip("PL/Proxy or dblink is not installed")


def routing_database(server, planters):
    db = scene.wired_database(server, planters, DBLINK)
    run(db, wires.CLUSTER_FUNCTIONS, user="database_owner")
    # What PL/Proxy's own script resolves is not ours to settle.
    run(db, "CREATE EXTENSION plproxy SCHEMA public")
    return db


def furnished_shard(server, tenants=("acme", "mover")):
    db = scene.wired_database(server, IN_SHARDS)
    db.execute("CREATE EXTENSION eventloom")
    scene.furnish(db, IN_SHARDS)
    db.execute("SELECT eventloom.create_projection('stuck', 1, 'table_owner.fail')",
               user="table_owner")
    for tenant in tenants:
        scene.add_tenant(db, tenant, IN_SHARDS)
    return db


def adopt(router, name, shard):
    for setting in SETTINGS:
        run(shard, f"ALTER DATABASE {shard.name} SET {setting}", user="database_owner")
    router.execute("SELECT eventloom_router.add_shard(%s, 'east', %s)", [name, shard.name],
                   user="administrator")


def tour(router, shard):
    """Takes tenants through every state, also on a shard of the release. Each call must succeed."""
    admin = wires.connect(router, "administrator")
    for tenant in ("acme", "mover"):
        admin.execute(ROUTED_APPEND, [tenant])
    assert router.execute("""SELECT DISTINCT outcome FROM eventloom_router.migrate('first',
                                 'CREATE TABLE migrated (n text)')""") == [("applied",)]
    router.execute("SELECT eventloom_router.mark_applied('marked', 'east', %s, 'SELECT')",
                   [shard.name])
    assert router.execute("SELECT applied FROM eventloom_router.withdraw_migration('marked') "
                          "ORDER BY 1 DESC LIMIT 1") == [(True,)]
    for call in ("resume_projection", "skip_event"):
        with shard.connect(options=f"{wires.UNEXPOSED} -c eventloom.projection_attempts=1") as conn:
            conn.execute("CALL eventloom.run_projections()")
        admin.execute(f"SELECT eventloom_router.{call}('acme', 'stuck', 1)")
    admin.execute("CALL eventloom_router.create_tenant('new', 'one')")
    admin.execute("CALL eventloom_router.provision_tenant('own', 'east')")
    assert admin.execute("SELECT DISTINCT message FROM eventloom_router.database_status"
                         ).fetchall() == [(None,)]

    # A snapshot in which the tenant is still placed, in a database that has been dropped since.
    with router.connect("reader") as late:
        late.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT eventloom.set_tenant('own')")
        for tenant in ("own", "new"):
            admin.execute("SELECT eventloom_router.suspend_tenant(%s)", [tenant])
            admin.execute("SELECT eventloom.decide_retention(%s, 'delete', 'left')", [tenant])
            admin.execute("CALL eventloom_router.delete_tenant(%s)", [tenant])
        with raises_sqlstate("LM005"):
            late.execute("SELECT eventloom_router.head_offset()")


def tour_of_the_fleet(router, server):
    """What needs shards of this version. The moves carry the rows of the roles' wired tables."""
    admin = wires.connect(router, "administrator")
    adopt(router, "two", furnished_shard(server, ["resident"]))
    admin.execute("CALL eventloom_router.move_tenant('mover', 'two')")
    for database in ("one", "two"):
        admin.execute("SELECT eventloom_router.keep_copy('mover', %s)", [database])
    admin.execute("SELECT eventloom_router.activate_tenant('mover')")
    admin.execute("SELECT eventloom_router.decide_retention('mover', 'delete', 'moved')")

    # The router forgets something of each kind, and learns it from the shards.
    run(router, """DELETE FROM eventloom_router.old_copies;
                   DELETE FROM eventloom.retention_decisions;
                   DELETE FROM eventloom_router.placements WHERE database = 'two';
                   DELETE FROM eventloom_router.migration_results;
                   DELETE FROM eventloom_router.migrations;
                   SELECT eventloom_router._forget_database('two')""")
    assert {kind for (kind,) in admin.execute("SELECT kind FROM eventloom_router.reconcile()")} == {
        "database", "migration", "migration result", "placement", "old copy", "decision"}
    admin.execute("CALL eventloom_router.delete_old_copies('mover')")
    admin.execute("SELECT eventloom_router._begin_move('mover', 'one', NULL, false)")
    assert admin.execute("SELECT message FROM eventloom_router.move_status").fetchall() == [(None,)]
    admin.execute("CALL eventloom_router.drain_shard('two')")
    for tenant in ("mover", "resident"):
        admin.execute("CALL eventloom_router.delete_old_copies(%s)", [tenant])
    admin.execute("SELECT eventloom_router.remove_shard('two')")

    admin.execute("""CREATE TABLE administrator.backup AS
                     SELECT record FROM eventloom_router.export_tenant('mover', true, true) record;
                     CREATE VIEW administrator.restored AS SELECT record FROM administrator.backup
                     WHERE wires.trip('administrator', 'source')""")
    admin.execute("SELECT eventloom_router.suspend_tenant('mover')")
    admin.execute("CALL eventloom_router.restore_tenant('mover', 'administrator.restored')")

    with wires.connect(router, "reader") as reader:
        reader.execute("SELECT eventloom_router.read_append(1, eventloom.set_tenant('acme'))")
        [(tenant, token)] = reader.execute(
            "SELECT tenant, token FROM eventloom_router.claim_tenant('outbox', 1, '1 min')")
        reader.execute("SELECT eventloom_router.release_claim('outbox', 1, %s, "
                       "eventloom.set_tenant(%s))", [token, tenant])

        for shard in router.execute("SELECT dbname FROM eventloom_router.databases"):
            run(Database(server, *shard), """SELECT eventloom.create_projection(
                'workers', 1, mode => 'group', run_as => 'reader')""")
        [(tenant, offset, token)] = reader.execute("""SELECT tenant, tenant_offset, token
            FROM eventloom_router.claim_events('workers', 1, 1, wait => '10 s')""")
        reader.execute("SELECT eventloom_router.nack_event('workers', 1, %s, %s, 'failed', NULL, "
                       "eventloom.set_tenant(%s))", [token, offset, tenant])
        reader.execute("SELECT eventloom_router.ack_events('workers', 1, %s, NULL, "
                       "eventloom.set_tenant(%s))", [token, tenant])

    assert router.execute("""SELECT DISTINCT outcome FROM eventloom_router.migrate('confined',
        $$SELECT pg_catalog.count(*) FROM pg_catalog.pg_class$$, 'table_owner')""") == [
        ("applied",)]


def test_the_router(soak, report):
    with target_server() as server:
        scene.create_roles(server)
        watch, router = Watch(server), routing_database(server, IN_ROUTER)
        fleet = Fleet(server, router, east=server)
        watch.require_quiet("the installation")
        assert run(router, UNPINNED) == run(router, BOUND_ELSEWHERE) == []

        shard = furnished_shard(server)
        adopt(router, "one", shard)
        tour(router, shard)
        tour_of_the_fleet(router, server)
        watch.require_quiet("the tour")

        # With these, no tenant dominates the shard, and it may be spread.
        run(shard, """SELECT eventloom.create_tenant('t' || n) FROM generate_series(1, 4) n;
                      SELECT eventloom.append(eventloom.set_tenant('t' || n), 's', 0, 'first',
                          (SELECT jsonb_agg('{"type": "A"}'::jsonb) FROM generate_series(1, 30)))
                      FROM generate_series(1, 4) n""")
        draw, outcomes = random.Random(os.environ.get("SEED", "1")), []
        for turn in range(30 if soak else 1):
            for role in [*IN_ROUTER[:-1], "postgres"]:
                choices = {**CHOICES, "dbname": [shard.name], "stream": [f"{role}-{turn}"],
                           "append_id": [None], "stream_version": ["1"]}
                outcomes.append(call_everything(router, role, "eventloom_router", draw, choices,
                                                arrange=in_a_useful_order, keep=True, tries=3))
                watch.require_quiet(f"the calls of {role}")
        assert never_succeeded(*outcomes) == ["append_on_commit"]
        with wires.connect(router, "writer") as writer, raises_sqlstate("0A000"):
            writer.execute("""SELECT eventloom_router.append_on_commit(
                's', 'any', NULL::pg_catalog.text, '{"type": "A"}',
                eventloom.set_tenant('acme'))""")
        fleet.add_server("again", server)
        router.execute("SELECT eventloom_router.remove_server('again')")
        watch.require_quiet("the removal of a server")
        report(f"{sum(map(len, outcomes))} times a role and a routine")
        assert server.take_faults() == []


def in_a_useful_order(routines):
    """What closes a stream comes last, and the plan of a spread after its report."""
    last = ["spread_tenants", "close_stream", "erase_stream"]
    return sorted((routine for routine in routines if routine.name not in BY_THE_TOUR),
                  key=lambda routine: (last.index(routine.name) if routine.name in last else -1))


@runs_once
def test_the_release_trips_the_wires_and_its_update_does_not():
    if not release.is_available():
        pytest.skip(release.MISSING)
    with target_server(installation=release.install_release()) as server:
        scene.create_roles(server)
        watch, router = Watch(server), routing_database(server, ["database_owner"])
        Fleet(server, router, east=server)
        assert Sighting("function", "database_owner", "postgres") in watch.borrowed()
        assert run(router, BOUND_ELSEWHERE) != []

        shard = furnished_shard(server)
        scene.add_tenant(shard, "going", IN_SHARDS)
        scene.give_notice(shard, "going")
        run(shard, "SELECT eventloom._begin_deletion('going')")
        watch.take()
        with wires.connect(shard, "table_owner") as conn:
            assert attempt(conn, ["SELECT eventloom._delete_batch('going')"], pending=True)
        assert Sighting("temporary_trigger", "table_owner", "postgres") in watch.borrowed()

        router.execute("SELECT eventloom_router.add_shard('user=x', 'east')", user="administrator")
        router.execute("SELECT eventloom_router.add_shard('one', 'east', %s)", [shard.name],
                       user="administrator")
        router.execute("SELECT eventloom_router.head_offset(eventloom.set_tenant('acme'))")
        assert {seen.user for seen in watch.borrowed()} >= {ADMINISTRATOR, SERVICE}

        release.install_checkout_over(server.installation)
        router.execute("ALTER EXTENSION eventloom UPDATE; ALTER EXTENSION eventloom_router UPDATE")
        watch.require_quiet("the update of the router")
        assert run(router, UNPINNED) == run(router, BOUND_ELSEWHERE) == []
        assert run(router, "SELECT 1 FROM pg_foreign_server WHERE srvoptions::text ~ 'user='") == []

        # The shard still has the schema of the release.
        adopt(router, "one", shard)
        tour(router, shard)
        watch.require_quiet("the tour")
        assert router.execute("""SELECT DISTINCT outcome FROM eventloom_router.migrate(
                                     'update', 'ALTER EXTENSION eventloom UPDATE')""") == [
            ("applied",)]
        watch.require_quiet("the update of the shard")
        assert run(shard, UNPINNED) == run(shard, BOUND_ELSEWHERE) == []
        assert server.take_faults() == []
