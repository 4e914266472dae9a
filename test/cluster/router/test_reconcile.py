"""reconcile() after a restore or a total loss of the routing database."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, release, wait_until_blocked
from harness.fleet import Fleet, as_owner, old_router_is_available

from .calls import exists, fill, state
from .recovery import (LEFTOVERS, call, dump, heads, lose, populate, reconcile, records, restore,
                       start_afresh, step_to)


def migrate(fleet, name, columns="", protect=False):
    return fleet.router.execute(
        "SELECT DISTINCT outcome FROM eventloom_router.migrate(%s, %s)",
        [name, as_owner(f"CREATE TABLE {name} ({columns})"
                        + f"; SELECT eventloom.protect_table('{name}')" * protect)])


def delete(fleet, tenant):
    call(fleet, f"decide_retention('{tenant}', 'delete', 'left')")
    call(fleet, f"suspend_tenant('{tenant}')")
    call(fleet, f"CALL delete_tenant('{tenant}')")


def test_a_lost_router_finds_its_tenants(fleet):
    fleet.add_shard("one", "east")
    fleet.create_tenant("acme")
    truth = records(fleet)
    start_afresh(fleet)
    assert {("database", "one", "added"), ("placement", "acme", "added")} < reconcile(fleet)
    assert (records(fleet), reconcile(fleet), heads(fleet, "acme")) == (truth, set(), [1])


@pytest.mark.slow
def test_an_old_dump_and_an_empty_router_are_brought_up_to_date(fleet):
    migrate(fleet, "zebra")
    populate(fleet)
    fleet.create_tenant("gone")
    dropped = fleet.provision_tenant("mover", "east")
    before = dump(fleet)

    migrate(fleet, "aardvark")
    delete(fleet, "gone")
    own = fleet.provision_tenant("it's", "west")
    call(fleet, "CALL move_tenant('acme', 'two')")
    call(fleet, "CALL move_tenant('mover', 'two')")
    call(fleet, "CALL delete_old_copies('mover')")
    assert reconcile(fleet) == set()
    truth = records(fleet)

    restore(fleet, before)
    assert reconcile(fleet) == {
        ("database", own.name, "added"), ("database", dropped.name, "removed"),
        ("migration", "aardvark", "added"), ("migration result", "aardvark", "added"),
        ("migration result", "zebra", "added"),
        ("placement", "it's", "added"), ("placement", "acme", "changed"),
        ("placement", "mover", "changed"), ("placement", "gone", "removed"),
        ("old copy", "acme", "added"), ("decision", "gone", "changed")}
    assert (records(fleet), reconcile(fleet)) == (truth, set())

    start_afresh(fleet)
    reconcile(fleet)
    assert (records(fleet), reconcile(fleet)) == (truth, set())
    assert heads(fleet, "acme", "other", "it's", "mover") == [101, 101, 1, 1]
    assert migrate(fleet, "aardvark") == [("already applied",)]
    assert fleet.provision_tenant("new", "east").execute("TABLE zebra UNION TABLE aardvark") == []
    with raises_sqlstate("LM005", "deleted"):
        fleet.create_tenant("gone")


@pytest.mark.slow
def test_nothing_changes_that_depends_on_a_silent_server(fleet):
    populate(fleet)
    before = dump(fleet)
    call(fleet, "CALL move_tenant('acme', 'two')")
    restore(fleet, before)
    stale = records(fleet)
    for name, server in fleet.targets.items():
        server.stop()
        assert reconcile(fleet) == {("server", name, "unreachable")}
        assert records(fleet) == stale
        server.start()


@pytest.mark.slow
def test_the_operator_chooses_between_two_live_copies(fleet):
    one, two = populate(fleet)
    two.execute("SELECT eventloom.create_tenant('acme')")
    fill(two, "acme", 200)
    before = records(fleet)
    assert (reconcile(fleet), records(fleet)) == ({("placement", "acme", "conflict")}, before)
    with raises_sqlstate("LM009", "another database"):
        call(fleet, "activate_tenant('acme')")
    with raises_sqlstate("LM009", "no whole copy"):
        call(fleet, "keep_copy('other', 'two')")

    call(fleet, "keep_copy('acme', 'two')")
    assert (state(one, "acme"), reconcile(fleet)) == ("moved", set())
    assert records(fleet)["old_copies"] == [("acme", "one")]
    assert heads(fleet, "acme", "other") == [201, 101]


@pytest.mark.slow
def test_a_move_is_found_again_at_each_step(fleet):
    migrate(fleet, "notes", "tenant text, body text", protect=True)
    shards = populate(fleet)
    for number, phase in enumerate(["subscribing", "switching", "activating", "finishing"]):
        target = ("two", "one")[number % 2]
        step_to(fleet, target, phase)
        start_afresh(fleet)
        found = reconcile(fleet)
        assert ("replication", "acme", "removed") in found if phase == "finishing" else (
            ("move", "acme", "added") in found), found
        assert reconcile(fleet) <= {("move", "acme", "unfinished")}
        call(fleet, f"CALL move_tenant('acme', '{target}')")
        assert fleet.database_of("acme").name == fleet.database(target).name
        assert heads(fleet, "acme", "other") == [101 + number] * 2
        assert [shard.value(LEFTOVERS) for shard in shards] == [0, 0]


@pytest.mark.slow
def test_a_dump_from_the_middle_of_a_move_that_has_ended(fleet):
    shards = populate(fleet)
    for ending, home in (("abort_move('acme')", "one"), ("CALL move_tenant('acme')", "two")):
        step_to(fleet, "two", "catching_up")
        during = dump(fleet)
        call(fleet, ending)
        restore(fleet, during)
        assert ("move", "acme", "removed") in reconcile(fleet)
        call(fleet, "CALL delete_old_copies('acme')")
        assert fleet.database_of("acme").name == fleet.database(home).name
        assert [shard.value(LEFTOVERS) for shard in shards] == [0, 0]
    assert heads(fleet, "acme", "other") == [101, 101]


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.slow
def test_beside_a_running_move(fleet, restored):
    one, _ = populate(fleet)
    before = dump(fleet)
    if restored:
        restore(fleet, before)
    with ThreadPoolExecutor(1) as pool:
        moving = pool.submit(fleet.router.execute,
                             "CALL eventloom_router.move_tenant('acme', server => 'west')",
                             user=fleet.admin_role)
        found = set()
        while not moving.done():
            found |= reconcile(fleet)
        moving.result()
    assert {outcome for _, _, outcome in found} <= {"unfinished", "busy"}, found
    assert (state(one, "acme"), reconcile(fleet)) == ("moved", set())
    assert heads(fleet, "acme", "other") == [101, 101]


@pytest.mark.parametrize("statement", ["move_tenant('acme', server => 'west')",
                                       "provision_tenant('new', 'west')"])
@pytest.mark.slow
def test_a_database_that_is_being_prepared_is_left_alone(fleet, statement):
    populate(fleet)
    fleet.admin.execute("SET lock_timeout = '10s'")
    preparer = fleet.router.connect(fleet.admin_role)
    with ThreadPoolExecutor(1) as pool:
        with fleet.router.connect() as obstacle, obstacle.transaction():
            # It is ready on its server, and the router has yet to note that.
            obstacle.execute("LOCK pg_foreign_server IN SHARE MODE")
            preparing = pool.submit(preparer.execute, f"CALL eventloom_router.{statement}")
            wait_until_blocked(preparer)
            found = reconcile(fleet)
        preparing.result()
    assert {outcome for _, _, outcome in found} <= {"unfinished", "busy"}, found
    assert reconcile(fleet) == set()


@pytest.mark.slow
def test_an_interrupted_deletion_is_found(fleet):
    populate(fleet)
    call(fleet, "CALL move_tenant('acme', server => 'west')")
    own = fleet.database_of("acme")
    call(fleet, "decide_retention('acme', 'delete', 'left')")
    call(fleet, "suspend_tenant('acme')")
    call(fleet, "_begin_deletion('acme')")
    start_afresh(fleet)
    assert ("placement", "acme", "unfinished") in reconcile(fleet)
    call(fleet, "CALL delete_tenant('acme')")
    assert not exists(own) and reconcile(fleet) == set()
    assert fleet.database("one").execute("SELECT DISTINCT tenant FROM eventloom.events"
                                         ) == [("other",)]


@pytest.mark.slow
def test_the_databases_of_the_first_release_are_found(fleet, make_server):
    if not (release.is_available() and old_router_is_available()):
        pytest.skip("the release's sources or PL/Proxy are missing")
    home = make_server(installation=release.install_release())
    old = Fleet(home, **fleet.targets)
    first = old.add_shard("one", "east")
    old.create_tenant("early")
    before = dump(old)
    own = old.provision_tenant("Late one", "west")
    assert heads(old, "Late one") == [1]

    release.install_checkout_over(home.installation)
    restore(old, before)
    with raises_sqlstate("23505"):
        old.create_tenant("Late one")
    assert reconcile(old) == {("database", "one", "changed"),
                              ("database", f"west/{own.name}", "unclaimed")}
    assert ("placement", "Late one", "added") in reconcile(old, f"west/{own.name}")
    assert heads(old, "Late one", "early") == [2, 1]

    # The dump has no fleet id, and the databases have one by now.
    lose(old)
    restore(old, before)
    assert ("placement", "Late one", "added") in reconcile(old)
    first.drop()
    own.drop()
