"""A router whose records are old drops, opens and creates nothing on their word."""

import pytest

from harness import raises_sqlstate
from harness.fleet import Fleet

from .calls import exists, fill, notices, state
from .recovery import (LEFTOVERS, call, dump, heads, populate, reconcile, restore, start_afresh,
                       step_to)

pytestmark = pytest.mark.slow

DELETE = "SELECT eventloom.decide_retention('acme', 'delete', 'left')"


def events(db, tenant="acme"):
    return db.value("SELECT count(*) FROM eventloom.events WHERE tenant = %s", [tenant])


def databases(fleet):
    return [server.postgres.value("SELECT count(*) FROM pg_database")
            for server in fleet.targets.values()]


def test_the_live_database_is_not_an_old_copy(fleet):
    one, _ = populate(fleet)
    call(fleet, "_begin_move('acme', NULL, 'west', false)")
    call(fleet, "_move_step('acme')")
    during = dump(fleet)
    call(fleet, "CALL move_tenant('acme')")
    own = fleet.database_of("acme")
    heads(fleet, "acme")

    restore(fleet, during)
    with raises_sqlstate("LM009", "cannot be aborted"):
        call(fleet, "abort_move('acme')")
    call(fleet, "CALL delete_old_copies('acme')")

    # What abort_move of 0.1.0 made of that dump.
    fleet.router.execute("""WITH m AS (DELETE FROM eventloom_router.moves RETURNING tenant, target)
                            INSERT INTO eventloom_router.old_copies TABLE m""")
    with raises_sqlstate("LM009", "it is the live one"):
        call(fleet, "CALL delete_old_copies('acme')")
    with raises_sqlstate("LM009", "lives in it"):
        fleet.router.execute("SELECT eventloom_router._drop_database(%s)", [own.name])
    fleet.admin.execute(DELETE)
    for refused in ("CALL delete_tenant('acme')", "activate_tenant('acme')"):
        with raises_sqlstate("LM009"):
            call(fleet, refused)
    assert (events(one), events(own)) == (100, 101)

    reconcile(fleet)
    call(fleet, "CALL delete_old_copies('acme')")
    assert (events(one), heads(fleet, "acme", "other")) == (0, [102, 101])


@pytest.mark.parametrize("shard, host", [("two", None), (None, "west")])
def test_a_copy_that_is_being_filled_goes_only_after_its_replication(fleet, shard, host):
    one, _ = populate(fleet)
    step_to(fleet, shard, "catching_up", host)
    [(name, move)] = fleet.router.execute("""
        WITH m AS (DELETE FROM eventloom_router.moves RETURNING *),
             o AS (INSERT INTO eventloom_router.old_copies SELECT tenant, target FROM m)
        SELECT target, move_id FROM m""")
    target = fleet.database(name)
    with raises_sqlstate("LM009", "being moved there"):
        call(fleet, "CALL delete_old_copies('acme')")

    # An abort that got no further than the source's record.
    one.execute("SELECT eventloom._keep_tenant('acme', %s)", [move])
    assert one.value(LEFTOVERS) and target.value(LEFTOVERS) and events(target) == 100
    call(fleet, "CALL delete_old_copies('acme')")
    assert (events(target), target.value(LEFTOVERS)) == (0, 0) if shard else not exists(target)
    assert (one.value(LEFTOVERS), reconcile(fleet)) == (0, set())
    assert heads(fleet, "acme", "other") == [101, 101]


def test_the_only_copy_is_kept_and_can_be_opened(fleet):
    one, _ = populate(fleet)
    call(fleet, "CALL move_tenant('acme', server => 'west')")
    fleet.database_of("acme").drop()
    with raises_sqlstate("LM009", "does not live where it is placed"):
        call(fleet, "CALL delete_old_copies('acme')")
    assert reconcile(fleet) == {("placement", "acme", "conflict")}

    call(fleet, "keep_copy('acme', 'one')")
    assert state(one, "acme") == "suspended"
    call(fleet, "activate_tenant('acme')")
    assert [outcome for _, _, outcome in reconcile(fleet)] == ["removed"]
    assert heads(fleet, "acme", "other") == [101, 101]


def test_no_second_tenant_is_made(fleet):
    populate(fleet)
    call(fleet, "_reserve_tenant('begun', false, 'one')")
    before = dump(fleet)
    fleet.create_tenant("begun")
    call(fleet, "CALL move_tenant('begun', server => 'east')")
    fleet.provision_tenant("own", "west")
    fleet.add_shard("three", "west")
    fleet.create_tenant("shared", "three")
    count = databases(fleet)

    restore(fleet, before)
    for refused in ("CALL create_tenant('own')", "CALL provision_tenant('own', 'east')",
                    "CALL create_tenant('shared')", "CALL provision_tenant('shared', 'west')",
                    "CALL create_tenant('begun')", "_finish_tenant('begun')",
                    "add_shard('three', 'east', 'another')"):
        with raises_sqlstate("23505"):
            call(fleet, refused)
    start_afresh(fleet)
    with raises_sqlstate("23505"):
        fleet.provision_tenant("own", "east")
    assert databases(fleet) == count


def test_only_a_router_that_missed_nothing_does_without_a_server(fleet):
    one = fleet.add_shard("one", "east")
    before = dump(fleet)
    fleet.provision_tenant("acme", "west")
    fleet.targets["west"].stop()
    warnings = notices(fleet.admin)
    fleet.create_tenant("other")
    assert warnings == ['server "west" could not be asked']

    restore(fleet, before)
    with raises_sqlstate("08001", "west"):
        fleet.create_tenant("acme")
    assert reconcile(fleet) == {("server", "west", "unreachable"), ("placement", "other", "added")}
    with raises_sqlstate("08001", "west"):
        fleet.create_tenant("acme")
    assert state(one, "acme") is None

    fleet.targets["west"].start()
    reconcile(fleet)
    fleet.targets["west"].stop()
    fleet.create_tenant("third")


def test_a_new_tenant_costs_no_visit_to_dedicated_databases(fleet):
    fleet.add_shard("one", "east")
    own = fleet.provision_tenant("acme", "west")
    own.server.postgres.execute(f"ALTER DATABASE {own.name} ALLOW_CONNECTIONS false")
    warnings = notices(fleet.admin)
    fleet.create_tenant("other")
    assert warnings == []
    assert reconcile(fleet) == {("database", own.name, "unreachable")}


def test_an_unfinished_tenant_of_an_old_dump_is_neither_opened_nor_dropped(fleet):
    call(fleet, "_reserve_tenant('acme', true, 'east')")
    before = dump(fleet)
    own = fleet.provision_tenant("acme", "east")
    restore(fleet, before)
    fleet.admin.execute(DELETE)
    with raises_sqlstate("LM009", "it is active"):
        call(fleet, "CALL delete_tenant('acme')")
    own.execute("SELECT eventloom.suspend_tenant('acme')")
    fleet.provision_tenant("acme", "east")
    assert state(own, "acme") == "suspended"


def test_a_decision_to_keep_counts_wherever_it_was_made(fleet):
    one, two = populate(fleet)
    call(fleet, "CALL move_tenant('acme', 'two')")
    for db in (fleet.router, one, two):
        for number, keep in enumerate(("'retain', %s", "'delete', %s, now() + '1 day'")):
            db.execute(f"SELECT eventloom.decide_retention('acme', {keep})",
                       [f"{db.name} {number}"])
            # Made in ignorance of the first, so it does not lift that.
            (two if db is fleet.router else fleet.router).execute(DELETE)
            with raises_sqlstate("LM009", ("retain", "on hold")[number]):
                call(fleet, "CALL delete_old_copies('acme')")
            call(fleet, "decide_retention('acme', 'delete', 'lifted')")
    assert events(one) == 100

    call(fleet, "decide_retention('acme', 'retain', 'in court')")
    decider = fleet.admin_role
    start_afresh(fleet)
    reconcile(fleet)
    assert fleet.router.execute("SELECT reason, decided_by FROM eventloom.retention_decisions"
                                ) == [("in court", decider)]
    with raises_sqlstate("LM009", "retain"):
        call(fleet, "CALL delete_old_copies('acme')")
    fleet.admin.execute(DELETE)
    call(fleet, "CALL delete_old_copies('acme')")
    assert (events(one), events(one, "other"), events(two)) == (0, 100, 100)


@pytest.mark.parametrize("way", ["CALL create_tenant('acme')", "add_shard('one', 'east', '{}')",
                                 "reconcile()"])
def test_a_deleted_tenant_is_imported_and_placed_again(fleet, way):
    one = fleet.add_shard("one", "east")
    for tenant in ("acme", "other"):
        fleet.create_tenant(tenant)
        fill(one, tenant, 100)
    one.execute("CREATE TABLE saved AS SELECT r AS record FROM eventloom.export_tenant('acme') r")
    fleet.admin.execute(DELETE)
    call(fleet, "suspend_tenant('acme')")
    call(fleet, "CALL delete_tenant('acme')")
    one.execute("SELECT eventloom.import_tenant('acme', 'saved')")
    call(fleet, way.format(one.name))
    call(fleet, "activate_tenant('acme')")
    assert heads(fleet, "acme", "other") == [101, 101]
    with raises_sqlstate("LM009", "no retention decision"):
        call(fleet, "CALL delete_tenant('acme')")


def test_administration_is_audited_and_warns_in_a_transaction(fleet):
    one, _ = populate(fleet)
    warnings = notices(fleet.admin)
    call(fleet, "erase_stream('acme', 'filled-1', 'asked')")
    assert warnings == []
    assert fleet.router.execute(
        "SELECT actor, tenant, detail FROM eventloom.audit WHERE action = 'erase_stream'"
    ) == [(fleet.admin_role, "acme", {"stream": "filled-1", "reason": "asked", "database": "one"})]
    with fleet.admin.transaction(force_rollback=True):
        call(fleet, "export_tenant('acme')")
        call(fleet, "export_tenant('acme', grants => true)")
    assert one.execute("SELECT detail FROM eventloom.audit WHERE action = 'route' ORDER BY acted_at"
                       ) == [({"action": action, "actor": fleet.admin_role},)
                             for action in ("erase_stream", "export_tenant", "export_tenant")]

    for irreversible in ("suspend_tenant('acme')", "activate_tenant('acme')", "reconcile()",
                         "erase_stream('other', 'filled-1', 'asked')", "keep_copy('acme', 'one')",
                         "decide_retention('acme', 'retain', 'asked')",
                         f"add_shard('one', 'east', '{one.name}')"):
        warnings.clear()
        with fleet.admin.transaction(force_rollback=True):
            call(fleet, irreversible)
        assert warnings == [irreversible.partition("(")[0] + " cannot be rolled back"]

    with fleet.router.connect() as superuser:
        warnings = notices(superuser)
        with superuser.transaction(force_rollback=True):
            superuser.execute("SELECT eventloom_router.migrate('forgotten', 'SELECT')")
    assert "migrate cannot be rolled back" in warnings
    assert ("migration", "forgotten", "added") in reconcile(fleet)


def test_a_new_database_has_the_encoding_of_the_fleet(fleet):
    fleet.targets["east"].postgres.execute(
        "CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'")
    call(fleet, "add_shard('latin', 'east')")
    for tenant in ("é", "日本語"):
        call(fleet, f"_reserve_tenant('{tenant}', true, 'west')")
    assert fleet.provision_tenant("é", "west").value("SHOW server_encoding") == "LATIN1"
    start_afresh(fleet)
    reconcile(fleet)
    assert heads(fleet, "é") == [1]


def test_another_routers_databases_are_left_alone(fleet):
    own = fleet.provision_tenant("acme", "east")
    shard = fleet.add_shard("one", "east")
    store = fleet.targets["east"].create_database()
    store.execute("SELECT eventloom.enable_multi_tenancy(); SELECT eventloom.create_tenant('a')")

    rival = Fleet(fleet.router.server, **fleet.targets)
    assert {outcome for _, _, outcome in reconcile(rival)} == {"unclaimed"}
    assert rival.provision_tenant("acme", "east").name != own.name
    assert reconcile(rival) == reconcile(fleet) == set()
    with raises_sqlstate("LM009", "belongs to the router"):
        call(rival, f"add_shard('mine', 'east', '{shard.name}')")
    rival.admin.execute(DELETE)
    call(rival, "suspend_tenant('acme')")
    call(rival, "CALL delete_tenant('acme')")
    assert exists(own) and heads(fleet, "acme") == [1]
    rival.router.drop()
