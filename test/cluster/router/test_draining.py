"""Taking shards and servers out of use."""

import pytest

from harness import raises_sqlstate
from harness.fleet import OWNER

from .calls import append, exists, head, notices, state
from .recipes import BALANCES, recipe

DRAIN = "CALL eventloom_router.drain_shard(%s, %s)"
REMOVE_SHARD = "SELECT * FROM eventloom_router.remove_shard(%s, %s)"
REMOVE_SERVER = "SELECT * FROM eventloom_router.remove_server(%s, %s)"


def placements(fleet):
    return dict(fleet.router.execute("SELECT tenant, database FROM eventloom_router.placements"))


def databases(fleet):
    return [name for (name,) in fleet.router.execute(
        "SELECT database FROM eventloom_router.databases ORDER BY 1")]


def step_until(fleet, tenant, phase):
    while fleet.router.value("SELECT phase FROM eventloom_router.moves WHERE tenant = %s",
                             [tenant]) != phase:
        assert fleet.admin.execute("SELECT eventloom_router._move_step(%s)", [tenant]).fetchone()[0]


def balance(fleet, login):
    """acme's total, read where the router says that it is."""
    [(host, port, dbname)] = fleet.client("acme").execute(recipe("locate"))
    [server] = [server for server in fleet.targets.values() if str(server.port) == port]
    with server.connect(dbname, login, host=host, options="-c eventloom.tenant=acme") as conn:
        return conn.execute("SELECT total FROM balances").fetchall()


@pytest.mark.slow
def test_a_shard_is_drained_and_removed(fleet):
    one = fleet.add_shard("one", "east")
    fleet.router.execute(recipe("migrate('schema'"))
    fleet.router.execute(BALANCES)
    for amount, tenant in enumerate(("acme", "globex", "initech"), 5):
        fleet.create_tenant(tenant)
        append(fleet.client(tenant), data={"amount": amount})
    with raises_sqlstate("LM009", "no other shard"):
        fleet.admin.execute(DRAIN, ["one", None])
    for name in ("three", "two"):
        fleet.add_shard(name, "west")
    for server in fleet.targets.values():
        server.postgres.execute("CREATE ROLE drained_api LOGIN "
                                "IN ROLE eventloom_reader, eventloom_service")
    assert balance(fleet, "drained_api") == [(5,)]
    for onto in ("{}", "{one}"):
        with raises_sqlstate("22023"):
            fleet.admin.execute(DRAIN, ["one", onto])
    with raises_sqlstate("42501"):
        fleet.client("acme").execute(DRAIN, ["one", None])
    with raises_sqlstate("LM009", '"acme", "globex", "initech"'):
        fleet.admin.execute(REMOVE_SHARD, ["one", True])

    # Interrupted in its first move. The shard is closed from then on.
    fleet.targets["west"].stop()
    with raises_sqlstate("08001"):
        fleet.admin.execute(DRAIN, ["one", "{two, three}"])
    fleet.targets["west"].start()
    with raises_sqlstate("LM009", "drained"):
        fleet.create_tenant("late", "one")
    fleet.admin.execute(DRAIN, ["one", "{two, three}"])
    fleet.admin.execute(recipe("drain_shard"))
    assert placements(fleet) == {"acme": "three", "globex": "two", "initech": "three"}
    append(fleet.client("acme"), data={"amount": 100})
    assert balance(fleet, "drained_api") == [(105,)]
    with raises_sqlstate("LM005"):
        one.execute("SET eventloom.tenant = 'acme'; TABLE balances", user="drained_api")
    with raises_sqlstate("LM009", "drained"):
        fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'one')")

    with raises_sqlstate("LM009", "old copies"):
        fleet.admin.execute(REMOVE_SHARD, ["one", False])
    with raises_sqlstate("LM009", '"one"'):
        fleet.router.execute(REMOVE_SERVER, ["east", True])
    fleet.admin.execute(recipe("delete_old_copies"))
    fleet.admin.execute("SELECT eventloom_router.reconcile()")
    assert databases(fleet) == ["three", "two"] and exists(one)
    with raises_sqlstate("42501"):
        fleet.admin.execute(REMOVE_SERVER, ["east", False])
    assert fleet.router.execute(REMOVE_SERVER, ["east", False]) == []
    assert fleet.router.execute("SELECT server FROM eventloom_router.servers") == [("west",)]
    assert one.value("SELECT relowner::regrole::text FROM pg_class WHERE relname = 'balances'"
                     ) == OWNER


@pytest.mark.slow
def test_the_databases_are_asked_and_not_the_router(fleet):
    one = fleet.add_shard("one", "east")
    two = fleet.add_shard("two", "west")
    one.execute("SELECT eventloom.create_tenant('unrecorded')")
    for call in (DRAIN, ["one", None]), (REMOVE_SHARD, ["one", True]):
        with raises_sqlstate("LM009", '"unrecorded"'):
            fleet.admin.execute(*call)
    fleet.create_tenant("acme")
    assert placements(fleet) == {"acme": "two"}
    fleet.admin.execute("SELECT eventloom_router.cancel_drain('one')")
    assert fleet.admin.execute("SELECT bool_or(draining) FROM eventloom_router.database_status"
                               ).fetchone() == (False,)

    # A router that has forgotten an old copy, and then a whole database.
    append(fleet.client("acme"))
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme', server => 'west')")
    fleet.router.execute("DELETE FROM eventloom_router.old_copies")
    with raises_sqlstate("LM009", "old copies"):
        fleet.admin.execute(REMOVE_SHARD, ["two", False])
    fleet.router.execute("DELETE FROM eventloom_router.databases WHERE database = 'one'")
    with raises_sqlstate("LM009", one.name):
        fleet.router.execute(REMOVE_SERVER, ["east", False])

    two.server.stop()
    with raises_sqlstate("08001"):
        fleet.admin.execute(REMOVE_SHARD, ["two", True])
    two.server.start()
    two.drop()
    said = notices(fleet.admin)
    with fleet.admin.transaction():
        assert fleet.admin.execute(REMOVE_SHARD, ["two", False]).fetchall() == []
    assert "remove_shard" in said[0] and head(fleet.client("acme")) == 1


@pytest.mark.slow
def test_a_dropped_database_loses_its_tenants_only_when_told(fleet):
    one = fleet.add_shard("one", "east")
    fleet.create_tenant("acme")
    own = fleet.provision_tenant("globex", "east")
    one.drop()
    with raises_sqlstate("LM009", '"acme"'):
        fleet.admin.execute(REMOVE_SHARD, ["one", False])
    assert fleet.admin.execute(REMOVE_SHARD, ["one", True]).fetchall() == [("acme",)]
    assert append(fleet.client("globex")) == 1
    with raises_sqlstate("LM005"):
        head(fleet.client("acme"))

    # The server answers, but has been set up anew.
    own.drop()
    with raises_sqlstate("LM009", own.name):
        fleet.router.execute(REMOVE_SERVER, ["east", False])
    assert fleet.router.execute(REMOVE_SERVER, ["east", True]) == [("globex",)]


@pytest.mark.slow
def test_a_server_is_lost_in_the_middle_of_moves(fleet):
    east = fleet.add_shard("one", "east")
    moves = {"leaving": "catching_up", "left": "activating"}
    for tenant in moves:
        fleet.create_tenant(tenant, "one")
    for tenant in ("coming", "come"):
        fleet.provision_tenant(tenant, "west")
    for tenant, phase in {**moves, "coming": "catching_up", "come": "activating"}.items():
        append(fleet.client(tenant))
        place = [None, "west"] if tenant in moves else ["one", None]
        fleet.admin.execute("SELECT eventloom_router._begin_move(%s, %s, %s, false)",
                            [tenant, *place])
        step_until(fleet, tenant, phase)

    fleet.router.execute(f"""
        CREATE TABLE backup AS SELECT record FROM eventloom_router.export_tenant('coming') record;
        GRANT SELECT ON backup TO {fleet.admin_role}""")
    west = fleet.targets["west"]
    abandoned = [fleet.database(name) for name in databases(fleet) if name != "one"]
    west.stop()
    with raises_sqlstate("08001"):
        fleet.router.execute(REMOVE_SERVER, ["west", False])
    assert fleet.router.execute(recipe("lost => true")) == [("coming",), ("left",)]

    assert placements(fleet) == {"leaving": "one", "come": "one"}
    assert [append(fleet.client(tenant)) for tenant in ("leaving", "come")] == [2, 2]
    assert databases(fleet) == ["one"]
    assert fleet.admin.execute("TABLE eventloom_router.move_status").fetchall() == []
    assert east.execute("TABLE eventloom.move_status") == []
    assert sorted(fleet.router.execute("TABLE eventloom_router.old_copies")) == [
        ("coming", "one"), ("left", "one")]
    assert state(east, "left") == "moved"

    # A whole copy is opened. An unfinished one may be all that is left, so a restore spares it.
    fleet.admin.execute("SELECT eventloom_router.keep_copy('left', 'one')")
    fleet.admin.execute("SELECT eventloom_router.activate_tenant('left')")
    restore = "CALL eventloom_router.restore_tenant('coming', 'backup')"
    with raises_sqlstate("LM009", "has an old copy"):
        fleet.admin.execute(restore)
    fleet.provision_tenant("coming", "east")
    fleet.admin.execute(restore)
    assert [append(fleet.client(tenant)) for tenant in ("left", "coming")] == [2, 2]
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('coming')")
    assert fleet.router.execute("TABLE eventloom_router.old_copies") == []
    assert fleet.admin.execute("SELECT * FROM eventloom_router.reconcile()").fetchall() == []

    # The next tests share the server.
    west.start()
    for db in abandoned:
        for (name,) in db.execute("""SELECT subname FROM pg_subscription JOIN pg_database d
                                     ON d.oid = subdbid WHERE datname = current_database()"""):
            db.execute(f"""ALTER SUBSCRIPTION {name} DISABLE;
                           ALTER SUBSCRIPTION {name} SET (slot_name = NONE);
                           DROP SUBSCRIPTION {name}""")
        db.drop()
