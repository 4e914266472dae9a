"""One database: installation, every routine, the worker, deletion and the validator's fixes."""

import contextlib
import os
import random

import psycopg
import pytest

from harness import Server, raises_sqlstate, wait_until
from routines import MAKE_TOKEN_ONE

from . import scene, wires
from .calls import call_everything, never_succeeded
from .scene import PLANTERS
from .wires import Sighting, Watch, run

pytestmark = pytest.mark.slow

# What the validator has fixes for, among one role's objects.
FLAWS = """
ALTER TABLE {me}.orders NO FORCE ROW LEVEL SECURITY;
CREATE UNIQUE INDEX ON {me}.model ({me}.key(id));
ALTER TABLE {me}.captured DISABLE ROW LEVEL SECURITY;
GRANT TRUNCATE, TRIGGER ON {me}.model TO eventloom_reader;
CREATE MATERIALIZED VIEW {me}.kept AS SELECT * FROM {me}.orders WITH NO DATA;
CREATE FUNCTION {me}.peek() RETURNS bigint SECURITY DEFINER
    RETURN (SELECT count(*) FROM {me}.orders WHERE wires.trip('{me}', 'source'));
"""

# The trigger counts as the writer's wire. It resolves a name, by whichever path is in force.
QUEUED_BY_THE_WRITER = """
CREATE FUNCTION wires.on_event() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN PERFORM wires.trip('writer', 'event_trigger'), lower('A'); RETURN NULL; END $$;
CREATE TRIGGER on_event AFTER INSERT ON eventloom.events
    FOR EACH ROW WHEN (NEW.stream = 'queued') EXECUTE FUNCTION wires.on_event();
SET ROLE writer;
CREATE FUNCTION writer.queue() RETURNS void LANGUAGE sql
    SECURITY DEFINER SET search_path = writer, pg_catalog, pg_temp
    AS $$ SELECT eventloom.append_on_commit('queued', 'any', NULL::pg_catalog.text, '{"type": "A"}',
                                            eventloom.set_tenant('acme')) $$;
"""


@pytest.fixture(scope="module")
def watched():
    """A furnished store, its watch, and what that saw up to here."""
    with Server(shared_preload_libraries="eventloom", **{"eventloom.max_workers": 0}) as server:
        scene.create_roles(server)
        db, watch = scene.wired_database(server), Watch(server)
        db.execute("CREATE EXTENSION eventloom")
        watch.require_quiet("the installation")
        scene.furnish(db)
        for role, old, new in (("administrator", "A", "Newer"), ("table_owner", "Newer", "Newest")):
            db.execute("SELECT eventloom.create_upcaster(%s, %s, %s)",
                       [old, new, f"{role}.reshape"], role)
        for tenant in ("acme", "globex", "resting", "leaving", "going"):
            scene.add_tenant(db, tenant)
        for role in PLANTERS:
            wires.touch_names(db, role)
            run(db, f"SELECT to_json(mood) FROM {role}.loose, {role}.old_events", user=role)
        yield db, watch, watch.require_quiet("ordinary work")
        assert server.take_faults() == []


def test_every_wire_is_live_and_ordinary_work_runs_each_as_its_planter(watched):
    kinds = wires.NAME_KINDS | wires.SESSION_KINDS | scene.TABLE_KINDS
    assert watched[2] == {
        *(Sighting(kind, role, role) for kind in kinds for role in PLANTERS),
        *(Sighting(kind, role, role) for kind in ("handler", "upcaster")
          for role in ("administrator", "table_owner"))}


def test_a_careless_routine_would_be_seen(watched):
    db, watch, _ = watched
    run(db, """CREATE FUNCTION wires.careless() RETURNS text LANGUAGE plpgsql SECURITY DEFINER AS
                   $$ BEGIN SET CONSTRAINTS ALL IMMEDIATE; RETURN lower('A'); END $$""")
    with wires.connect(db, "reader") as conn, conn.transaction(force_rollback=True):
        conn.execute("INSERT INTO pg_temp.pending VALUES (1); SET TRANSACTION READ ONLY")
        conn.execute("SELECT wires.careless()")
    run(db, "DROP FUNCTION wires.careless")
    seen = set(watch.borrowed())
    assert Sighting("function", "reader", "postgres") in seen
    # From 18 on, the server itself runs a deferred trigger as the role that queued it.
    assert (Sighting("temporary_trigger", "reader", "postgres") in seen) == (
        db.server.installation.major < 18)


def test_a_table_s_code_runs_as_whoever_writes_to_it_as_in_plain_postgresql(watched):
    """The one case that is allowed. Everywhere else, each role writes only to its own tables."""
    db, watch, _ = watched
    run(db, "GRANT INSERT ON reader.captured TO writer", user="reader")
    run(db, """SELECT eventloom.set_tenant('acme');
               INSERT INTO reader.captured (tenant, id) VALUES ('acme', -1)""", user="writer")
    borrowed = watch.borrowed()
    assert {(seen.planter, seen.user) for seen in borrowed} == {("reader", "writer")}
    assert {seen.kind for seen in borrowed} <= scene.TABLE_KINDS


@pytest.fixture
def queueing(watched):
    run(watched[0], QUEUED_BY_THE_WRITER)
    yield watched
    run(watched[0], "DROP FUNCTION wires.on_event, writer.queue CASCADE")


@pytest.mark.parametrize("role, stored_early", [
    *((role, False) for role in [*PLANTERS, "postgres"]),
    ("administrator", True), ("postgres", True)])
def test_a_queued_append_runs_triggers_as_the_role_that_queued_it(queueing, role, stored_early):
    """Another role commits it, or stores it by an append, with a deferred trigger pending."""
    db, watch, _ = queueing
    with wires.connect(db, role) as conn, conn.transaction():
        conn.execute("INSERT INTO pg_temp.pending VALUES (1); SELECT writer.queue()")
        assert "event_trigger" not in {seen.kind for seen in watch.require_quiet("the call")}
        if stored_early:
            conn.execute(scene.APPEND, ["acme"])
    assert watch.require_quiet("the commit") >= {
        Sighting("event_trigger", "writer", "writer"), Sighting("function", "writer", "writer"),
        Sighting("handler", "table_owner", "table_owner")}


@pytest.mark.parametrize("role, statement", [
    *((role, "SELECT eventloom.read_log()") for role in ("reader", "administrator", "postgres")),
    *((role, "SELECT eventloom.redact_events('acme', NULL, '{/data}', 'asked', 's')")
      for role in ("administrator", "postgres"))])
def test_an_upcaster_runs_as_its_registrant_whoever_needs_it(watched, role, statement):
    """Two roles' functions make a chain. A redaction tries it from within a superuser's code."""
    db, watch, _ = watched
    with wires.connect(db, role) as conn, conn.transaction(force_rollback=True):
        conn.execute("SELECT eventloom.set_tenant('acme'); INSERT INTO pg_temp.pending VALUES (1)")
        conn.execute(statement)
    seen = watch.require_quiet("the call")
    assert seen >= {Sighting("upcaster", role, role) for role in ("administrator", "table_owner")}
    assert "temporary_trigger" not in {each.kind for each in seen}


def test_the_worker(watched):
    db, watch, _ = watched
    db.server.configure(**{"eventloom.max_workers": 1})
    wait_until(lambda: not run(db, """SELECT 1 FROM eventloom.projection_status
                                      WHERE mode = 'async' AND state <> 'current'"""), "the worker")
    db.server.configure(**{"eventloom.max_workers": 0})
    wait_until(lambda: not run(db, "SELECT 1 FROM pg_stat_activity "
                                   "WHERE backend_type = 'eventloom worker'"), "its end")
    assert Sighting("handler", "table_owner", "table_owner") in watch.require_quiet("its work")


@pytest.mark.parametrize("runner", ["administrator", "table_owner", "postgres"])
@pytest.mark.parametrize("statement", ["CALL eventloom.run_projections()",
                                       "SELECT eventloom.apply_projections()"])
def test_a_timer_is_fired_with_nobody_s_code_in_reach(watched, runner, statement):
    """The writer schedules it. Its append runs the inline handlers, each as its own role."""
    db, watch, _ = watched
    with wires.connect(db, "writer") as conn:
        conn.execute("""SELECT eventloom.schedule_append('due', '2001-01-01', 's', 'any',
                            '{"type": "A"}', eventloom.set_tenant('acme'))""")
    watch.require_quiet("the scheduling")
    with wires.connect(db, runner) as conn:
        conn.execute(statement)
    assert run(db, "SELECT error FROM eventloom.timers") == []
    assert Sighting("handler", "table_owner", "table_owner") in watch.require_quiet("the firing")


def choices(role):
    """A role names only its own sources, handlers and statements, but anyone's tables."""
    me = "wires" if role == "postgres" else role
    return {
        "tenant": ["acme"] * 4 + ["resting", "leaving", "going", "loading", "fresh"],
        "table": [f"{owner}.{table}" for owner in [*PLANTERS, *[me] * 5 * (me in PLANTERS)]
                  for table in ("orders", "captured", "loose")],
        "source": [f"{me}.old_events", f"{me}.exported", "wires.backup"],
        "handler": [f"{me}.handle"], "function": [None, f"{me}.reshape"],
        "name": ["outbox", "outbox", "stuck", "stuck", "table_owner_async", "table_owner_async",
                 "couriers", "couriers", "parking", "parking", "new", "new"],
        "continue_from": [None], "on_error": ["pause"],
        "run_as": [None, role], "tables": [None, f"{{{me}.model}}"], "token": ["1"],
        "key": ["global"], "exclude": ["{fresh}"], "statement": ["SELECT"], "version": ["1"],
        "tenant_column": ["tenant"], "stream_prefix": ["s"],
    }


def prepare_targets(db):
    """Something in the right state for each routine to act on."""
    run(db, """
        CREATE FUNCTION wires.handle(eventloom.envelope) RETURNS void LANGUAGE sql AS '';
        CREATE VIEW wires.old_events AS
            SELECT 1::bigint AS position, 's' AS stream, 'A' AS type, '{}'::jsonb AS data;
        CREATE TABLE wires.exported AS SELECT eventloom.export_tenant('globex') AS record;
        INSERT INTO administrator.records TABLE wires.exported;
        INSERT INTO table_owner.records TABLE wires.exported;
        SELECT eventloom.create_tenant('loading', false), eventloom.suspend_tenant('resting')""")
    for role in ("administrator", "table_owner"):
        run(db, f"""CREATE UNIQUE INDEX global ON {role}.captured (id);
                    SELECT eventloom.declare_global_key('{role}.captured', 'global', 'serial')""",
            user=role)
    db.execute("SELECT eventloom.create_projection('stuck', 1, 'administrator.fail')",
               user="administrator")
    db.execute("""SELECT eventloom.create_projection('parking', 1, 'administrator.fail',
                                                     on_error => 'park'),
                         eventloom.create_projection('couriers', 1, mode => 'group')""",
               user="administrator")
    db.execute("SELECT eventloom.alter_projection('table_owner_async', 1, "
               "tables => '{table_owner.model}')", user="table_owner")
    run(db, "CREATE ROLE courier LOGIN IN ROLE eventloom_reader;"
            "SELECT eventloom.grant_tenant('acme', 'courier')")
    run(db, "SELECT eventloom.claim_events('couriers', 1, 2, '1 day')", user="courier")
    run(db, MAKE_TOKEN_ONE)
    with db.connect(options="-c eventloom.projection_attempts=1") as conn:
        conn.execute("CALL eventloom.run_projections()")
    for tenant in ("leaving", "going"):
        scene.give_notice(db, tenant)
    db.execute("SELECT eventloom._begin_deletion('going')")
    run(db, "CREATE TABLE wires.backup (record jsonb); GRANT SELECT ON wires.backup TO PUBLIC")


def in_a_useful_order(routines):
    """Procedures commit, and would use up what the functions act on. A restore comes first among
    them, because a new projection would outdate its backup.
    """
    return sorted(routines, key=lambda each: (each.is_procedure, each.name != "restore_tenant"))


def test_every_routine_as_every_role(watched, soak, report):
    db, watch, _ = watched
    prepare_targets(db)
    watch.require_quiet("the preparations")
    draw, outcomes, rounds = random.Random(os.environ.get("SEED", "1")), [], 100 if soak else 1
    for role in [*PLANTERS, "postgres"]:
        run(db, """DELETE FROM wires.backup;
                   INSERT INTO wires.backup SELECT eventloom.export_tenant(tenant, true, true)
                   FROM eventloom.tenants WHERE tenant = 'resting' AND state <> 'deleted'""")
        outcomes.append(call_everything(db, role, "eventloom", draw, choices(role),
                                        lambda routines: in_a_useful_order(routines * rounds)))
        watch.require_quiet(f"the calls of {role}")
    assert never_succeeded(*outcomes) == []
    report(f"{rounds} rounds of {sum(map(len, outcomes))} pairs of a role and a routine")


def delete_a_tenant(db, tenant, role):
    scene.give_notice(db, tenant)
    with wires.connect(db, role) as conn:
        conn.execute("CALL eventloom.delete_tenant(%s)", [tenant])
    assert run(db, "SELECT 1 FROM table_owner.orders WHERE tenant = %s", [tenant]) == []


@pytest.mark.parametrize("role", ["administrator", "postgres"])
def test_deletion(watched, role):
    db, watch, _ = watched
    scene.add_tenant(db, f"deleted-by-{role}")
    watch.require_quiet("the writes")
    delete_a_tenant(db, f"deleted-by-{role}", role)
    assert watch.require_quiet("the deletion") >= {
        Sighting("deferred_trigger", owner, owner) for owner in PLANTERS}


@pytest.mark.parametrize("role", ["administrator", "postgres"])
def test_the_archive_and_expiry(watched, role):
    """The steps that random calls seldom reach. Each has events to move or to remove."""
    db, watch, _ = watched
    tenant = f"maintained-by-{role}"
    scene.add_tenant(db, tenant)
    run(db, """SELECT eventloom.drop_projection(name, version) FROM eventloom.projections
               WHERE mode <> 'inline' AND name <> 'table_owner_async'""")
    db.execute("CALL eventloom.run_projections()")
    watch.require_quiet("the writes")
    with wires.connect(db, role) as conn:
        for statement in ("CALL eventloom.archive_log(%s, 1000)",
                          "SELECT eventloom.truncate_stream(%s, 's', 2, 'old')",
                          "CALL eventloom.unarchive_log(%s, 4)",
                          "SELECT eventloom.set_expiry('', max_count => 1, tenant => %s)",
                          "SELECT eventloom.set_archiving('0', %s)",
                          "SELECT * FROM eventloom._expiry_status(%s::pg_catalog.text)"):
            conn.execute(statement, [tenant])
        conn.execute("CALL eventloom.run_maintenance()")
    assert run(db, """SELECT removed_events > 1, archived_through > 4 FROM eventloom.log_starts
                      WHERE tenant = %s""", [tenant]) == [(True, True)]
    watch.require_quiet("the maintenance")


@pytest.mark.parametrize("role", ["administrator", "postgres"])
def test_a_backup_and_its_restore(watched, role):
    db, watch, _ = watched
    tenant = f"restored-by-{role}"
    scene.add_tenant(db, tenant)
    watch.require_quiet("the writes")
    with wires.connect(db, role) as conn:
        conn.execute("CREATE TEMP TABLE backup AS "
                     f"SELECT eventloom.export_tenant('{tenant}', protected_rows => true)")
        conn.execute("CALL eventloom.restore_tenant(%s, 'pg_temp.backup')", [tenant])
    assert run(db, "SELECT 1 FROM table_owner.orders WHERE tenant = %s", [tenant])
    watch.require_quiet("the restore")


def test_a_deletion_that_would_cascade_to_another_owner_s_triggers(watched):
    db, watch, _ = watched
    scene.add_tenant(db, "entangled")
    run(db, """ALTER TABLE table_owner.orders ADD CONSTRAINT parent FOREIGN KEY (tenant, id)
                   REFERENCES administrator.orders ON DELETE CASCADE NOT VALID""")
    with raises_sqlstate("LM009", "owner"):
        delete_a_tenant(db, "entangled", "administrator")
    run(db, "ALTER TABLE table_owner.orders DROP CONSTRAINT parent")
    watch.require_quiet("the deletion")


def test_the_validator_s_fixes_and_what_they_leave(watched):
    db, watch, _ = watched
    scene.add_tenant(db, "last")
    for role in PLANTERS:
        run(db, FLAWS.format(me=role), user=role)
    errors = "SELECT count(*) FROM eventloom.validate_tenancy() WHERE severity = 'error'"
    assert run(db, errors)[0][0] >= 3 * len(PLANTERS)
    with db.connect() as conn:
        for (fix,) in conn.execute("SELECT fix FROM eventloom.validate_tenancy()").fetchall():
            # A fix may find its work done by an earlier one.
            with contextlib.suppress(psycopg.errors.UndefinedObject, psycopg.errors.UndefinedTable):
                conn.execute(fix or "")
    watch.require_quiet("the fixes")
    assert run(db, errors) == [(0,)]
    delete_a_tenant(db, "last", "administrator")
    watch.require_quiet("a deletion after the fixes")
