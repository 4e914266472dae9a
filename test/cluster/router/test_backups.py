"""export_tenant and restore_tenant through the router."""

import json

import pytest

from backup.shop import WHOLE, contents, warnings_of
from harness import raises_sqlstate
from harness.fleet import as_owner
from harness.memory import memory_growth

from . import recovery

SCHEMA = """CREATE TABLE public.notes (tenant text, body text);
            SELECT eventloom.protect_table('public.notes')"""
RESTORE = "CALL eventloom_router.restore_tenant('acme', 'backup')"


def append(fleet, tenant, stream):
    fleet.client(tenant).execute("SELECT eventloom_router.append(%s, 'any', NULL, %s)",
                                 [stream, json.dumps({"type": "A", "data": "it's \\"})])


def export(fleet, options=WHOLE):
    fleet.admin.execute("CREATE TEMP TABLE backup AS "
                        f"SELECT eventloom_router.export_tenant('acme'{options}) AS record")


def delete(fleet):
    fleet.admin.execute("SELECT eventloom_router.suspend_tenant('acme'), "
                        "eventloom.decide_retention('acme', 'delete', 'left')")
    fleet.admin.execute("CALL eventloom_router.delete_tenant('acme')")


def erased(db):
    return db.execute("SELECT tenant, stream FROM eventloom.events WHERE data IS NULL")


@pytest.fixture
def shard(fleet):
    shard = fleet.add_shard("one", "east")
    fleet.router.execute("SELECT eventloom_router.migrate('notes', %s)", [as_owner(SCHEMA)])
    for tenant in ("acme", "globex"):
        fleet.create_tenant(tenant)
        append(fleet, tenant, "ann")
        append(fleet, tenant, "bob")
        shard.execute("INSERT INTO notes VALUES (%s, 'first')", [tenant])
    return shard


def test_a_round_trip_with_the_router_s_grants_and_audit(fleet, shard):
    clerk = fleet.router.create_role("eventloom_writer")
    fleet.admin.execute("SELECT eventloom.grant_tenant('acme', %s)", [clerk])
    export(fleet)
    before = [contents(shard, tenant) for tenant in ("acme", "globex")]
    append(fleet, "acme", "ann")
    shard.execute("DELETE FROM notes WHERE tenant = 'acme'")
    fleet.admin.execute("SELECT eventloom.revoke_tenant('acme', %s)", [clerk])
    warnings = warnings_of(fleet.admin)
    fleet.admin.execute(RESTORE)

    assert [contents(shard, tenant) for tenant in ("acme", "globex")] == before
    assert warnings == [f'role "{clerk}" has a grant for tenant "acme" again']
    assert fleet.router.value("SELECT eventloom_router.head_offset()", user=clerk) == 2
    assert fleet.router.execute("""SELECT action, actor FROM eventloom.audit
                                   WHERE action ~ 'export|restore' ORDER BY acted_at""") == [
        ("export_tenant", fleet.admin_role), ("restore_tenant", fleet.admin_role)]
    with fleet.admin.transaction():
        fleet.admin.execute(RESTORE)
    assert len(warnings) == 2 and "restore_tenant" in warnings[1]


@pytest.mark.slow
def test_a_refusal_changes_nothing_and_leaves_no_connection(fleet, shard):
    export(fleet)
    append(fleet, "acme", "ann")
    before = contents(shard, "acme")
    fleet.admin.execute("SELECT eventloom.decide_retention('acme', 'retain', 'court')")
    with raises_sqlstate("LM009", "retain"):
        fleet.admin.execute(RESTORE)
    fleet.admin.execute("SELECT eventloom.decide_retention('acme', 'delete', 'settled')")
    with raises_sqlstate("LM009", 'of tenant "acme"'):
        fleet.admin.execute(RESTORE.replace("acme", "globex"))
    assert fleet.admin.execute("SELECT dblink_get_connections()").fetchall() == [(None,)]
    with raises_sqlstate("42501"):
        fleet.client("acme").execute(RESTORE.replace("backup", "pg_class"))
    fleet.admin.execute("DELETE FROM backup WHERE record ->> 'kind' = 'row'")
    with raises_sqlstate("22023", "truncated"):
        fleet.admin.execute(RESTORE)
    assert contents(shard, "acme") == before


@pytest.mark.slow
def test_a_moving_tenant_and_a_shard_without_the_procedure_are_refused(fleet, shard):
    export(fleet)
    fleet.router.execute("INSERT INTO eventloom_router.moves VALUES ('acme', 'one', 'two')")
    with raises_sqlstate("LM009", "being moved"):
        fleet.admin.execute(RESTORE)
    fleet.router.execute("DELETE FROM eventloom_router.moves")
    shard.execute("ALTER PROCEDURE eventloom.restore_tenant RENAME TO not_yet")
    for call in (RESTORE, "SELECT eventloom_router.export_tenant('acme', grants => true)"):
        with raises_sqlstate("55000", "UPDATE"):
            fleet.admin.execute(call)
    assert fleet.admin.execute("SELECT eventloom_router.export_tenant('acme', false)").rowcount == 4


@pytest.mark.slow
def test_a_deleted_tenant_comes_back_without_what_was_erased(fleet, shard):
    export(fleet)
    fleet.admin.execute("SELECT eventloom_router.erase_stream('acme', 'ann', 'asked')")
    delete(fleet)
    # As if its database had been dropped: only the router remembers the erasure.
    shard.execute("SET session_replication_role = replica; DELETE FROM eventloom.audit")
    fleet.admin.execute(RESTORE)
    assert erased(shard) == [("acme", "ann")]
    fleet.admin.execute("SELECT eventloom_router.activate_tenant('acme')")
    append(fleet, "acme", "bob")


@pytest.mark.slow
def test_a_tenant_that_the_fleet_never_had(fleet, shard):
    export(fleet)
    fleet.admin.execute(RESTORE.replace("acme", "copy"))
    fleet.admin.execute("SELECT eventloom_router.activate_tenant('copy')")
    assert contents(shard, "copy") == contents(shard, "acme")
    append(fleet, "copy", "ann")


@pytest.mark.slow
def test_an_erasure_on_the_old_shard_is_repeated_after_a_move(fleet, shard):
    export(fleet)
    shard.execute("SELECT eventloom.erase_stream('acme', 'ann', 'asked')")
    target = fleet.add_shard("two", "west")
    fleet.admin.execute("SELECT eventloom_router.shard_readiness('one', 2)")
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'two')")
    fleet.admin.execute(RESTORE)
    assert erased(target) == [("acme", "ann")]

    # Both shards have a tombstone then, and only the last is that of a deletion.
    delete(fleet)
    fleet.admin.execute(RESTORE)
    assert fleet.database_of("acme").name == target.name and erased(target) == [("acme", "ann")]


@pytest.mark.slow
def test_an_old_router_restores_no_second_copy(fleet, shard):
    export(fleet)
    shard.execute("SELECT eventloom.erase_stream('acme', 'ann', 'asked')")
    fleet.router.execute(f"GRANT CREATE ON SCHEMA public TO {fleet.admin_role}")
    fleet.admin.execute("CREATE TABLE public.backup AS TABLE backup")
    other = fleet.add_shard("two", "west")
    before = recovery.dump(fleet)
    delete(fleet)
    fleet.admin.execute("CALL eventloom_router.drain_shard('one')")
    fleet.admin.execute(RESTORE)
    fleet.admin.execute(RESTORE.replace("acme", "copy"))
    assert erased(other).count(("acme", "ann")) == 1

    recovery.restore(fleet, before)
    with raises_sqlstate("LM009", "another database"):
        fleet.admin.execute(RESTORE)
    with raises_sqlstate("23505"):
        fleet.admin.execute(RESTORE.replace("acme", "copy"))


@pytest.mark.slow
def test_the_router_s_memory_does_not_grow_with_the_export(fleet, shard):
    """It is 40 MB."""
    shard.execute("INSERT INTO notes SELECT 'acme', repeat('x', 10000) "
                  "FROM generate_series(1, 4000)")
    export(fleet)
    shard.execute("DELETE FROM notes WHERE tenant = 'acme'")
    assert memory_growth(fleet.admin.info.backend_pid,
                         lambda: fleet.admin.execute(RESTORE)) < 25 * 2**20
    assert shard.value("SELECT count(*) FROM notes WHERE tenant = 'acme'") == 4001
