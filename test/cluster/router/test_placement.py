"""Shards, dedicated databases, their budget, and deletion."""

import psycopg
import pytest

from harness import Database, raises_sqlstate
from harness.fleet import SERVICE, as_owner

from .calls import append, exists, fill, head, state

ORDERS = """CREATE TABLE orders (tenant text, id int, PRIMARY KEY (tenant, id));
            SELECT eventloom.protect_table('orders')"""


def migrate(fleet, name, statements):
    fleet.router.execute("SELECT eventloom_router.migrate(%s, %s)", [name, as_owner(statements)])


def test_a_dedicated_database_is_migrated_and_closed_to_the_public(fleet):
    migrate(fleet, "orders", ORDERS)
    own = fleet.provision_tenant("acme", "east")

    assert state(own, "acme") == "active"
    assert own.value("SELECT relforcerowsecurity FROM pg_class WHERE relname = 'orders'")
    with pytest.raises(psycopg.OperationalError, match="permission denied for database"):
        own.connect(own.create_role("eventloom_writer", "eventloom_service"))
    assert not own.value("SELECT rolsuper FROM pg_roles WHERE rolname = %s", [SERVICE])
    assert append(fleet.client("acme")) == 1
    assert fleet.provision_tenant("acme", "east").name == own.name
    assert head(fleet.client("acme")) == 1
    with raises_sqlstate("23505", "move_tenant"):
        fleet.provision_tenant("acme", "west")


@pytest.mark.slow
def test_provisioning_can_be_rerun_after_a_failure_at_each_step(fleet):
    east = fleet.targets["east"]

    def fails(sqlstate, containing=""):
        with raises_sqlstate(sqlstate, containing):
            fleet.provision_tenant("acme", "east")
        with raises_sqlstate("LM005"):
            append(fleet.client("acme"))

    migrate(fleet, "orders", ORDERS)
    migrate(fleet, "unsafe", "ALTER TABLE orders ADD UNIQUE (id); GRANT SELECT ON orders TO late")
    east.stop()
    fails("08001")
    east.start()
    with east.connect("template1"):
        east.postgres.execute("ALTER ROLE router_admin SET statement_timeout = 300")
        fails("57014")
        east.postgres.execute("ALTER ROLE router_admin RESET ALL")
    fails("42704", 'migration "unsafe"')
    east.postgres.execute("CREATE ROLE late")
    fails("LM009", "validate_tenancy")

    own = fleet.database_of("acme")
    assert state(own, "acme") is None
    own.execute("ALTER TABLE orders DROP CONSTRAINT orders_id_key")
    assert fleet.provision_tenant("acme", "east").name == own.name
    assert append(fleet.client("acme")) == 1
    assert own.value("SELECT count(*) FROM eventloom.migrations") == 2


@pytest.mark.slow
def test_awkward_tenant_ids_get_databases_of_their_own(fleet):
    tenants = ["Acme", "acme", "a' \"b\\; DROP DATABASE x --", "host=x user=postgres", "日本語", "😀",
               "x" * 127 + "1", "x" * 127 + "2", "postgres", "%s %I\n", " "]
    databases = [fleet.provision_tenant(tenant, "east") for tenant in tenants]
    assert len({db.name for db in databases}) == len(tenants)
    for tenant, db in zip(tenants, databases):
        assert db.name.isidentifier() and db.name.isascii() and len(db.name) <= 63
        append(fleet.client(tenant))
        assert db.execute("SELECT tenant FROM eventloom.events") == [(tenant,)]
    for tenant, sqlstate in (("", "22023"), (None, "22004"), ("x" * 129, "54000")):
        with raises_sqlstate(sqlstate):
            fleet.provision_tenant(tenant, "east")


@pytest.mark.slow
def test_the_budget_refuses_a_database_too_many(fleet):
    fleet.router.execute("SELECT eventloom_router.add_server('east', 1)")
    fleet.provision_tenant("a", "east")
    with raises_sqlstate("LM009", "shared tables"):
        fleet.provision_tenant("b", "east")

    # The server allows 100 connections, of which 3 are reserved.
    fleet.router.execute("SELECT eventloom_router.add_server('east', 9, 49)")
    with raises_sqlstate("LM009", "would need 98 connections, and it allows 97"):
        fleet.provision_tenant("b", "east")
    assert fleet.router.value("SELECT count(*) FROM eventloom_router.databases") == 1
    fleet.router.execute("SELECT eventloom_router.add_server('east', 9, 48)")
    fleet.provision_tenant("b", "east")
    limit = "SELECT datconnlimit FROM pg_database WHERE datname = current_database()"
    assert fleet.database_of("b").value(limit) == 48


@pytest.mark.slow
def test_an_existing_store_becomes_a_shard(fleet):
    store = fleet.targets["east"].create_database()
    store.execute("SELECT eventloom.enable_multi_tenancy(); SELECT eventloom.create_tenant('a')")
    fill(store, "a", 100)
    adopt = "SELECT eventloom_router.add_shard('old', 'east', %s)"
    assert fleet.admin.execute(adopt, [store.name]).fetchone() == (1,)
    assert fleet.admin.execute(adopt, [store.name]).fetchone() == (0,)
    assert append(fleet.client("a")) == 101
    with raises_sqlstate("23505"):
        fleet.admin.execute(adopt, ["another"])
    with raises_sqlstate("42704", "add_server"):
        fleet.admin.execute("SELECT eventloom_router.add_shard('new', 'north')")


@pytest.mark.slow
def test_a_second_shard_needs_a_current_report(fleet):
    with raises_sqlstate("42704", "add_shard"):
        fleet.create_tenant("a")
    one, two = fleet.add_shard("one", "east"), fleet.add_shard("two", "west")
    for tenant in "abcd":
        fleet.create_tenant(tenant)
        fill(one, tenant, 100)
    spread = "CALL eventloom_router.spread_tenants('one', '{one, two}')"
    report = "SELECT verdict FROM eventloom_router.shard_readiness('one', 2)"

    def all_are_refused():
        for call in (spread, "CALL eventloom_router.create_tenant('e', 'two')",
                     "CALL eventloom_router.move_tenant('a', 'two')"):
            with raises_sqlstate("LM009", "shard_readiness"):
                fleet.admin.execute(call)

    all_are_refused()
    fleet.admin.execute(report)
    one.execute("UPDATE eventloom.shard_report SET reported_at = now() - interval '25 hours'")
    all_are_refused()
    assert fleet.admin.execute(report).fetchone() == ("ready",)
    for _ in range(2):
        fleet.admin.execute(spread)
        assert fleet.router.execute("SELECT tenants FROM eventloom_router.shards") == [(2,), (2,)]
    assert [append(fleet.client(tenant)) for tenant in "abcd"] == [101] * 4
    assert two.value("SELECT count(*) FROM eventloom.events") == 202


@pytest.mark.slow
def test_a_dominant_tenant_is_not_spread(fleet):
    one = fleet.add_shard("one", "east")
    fleet.add_shard("two", "west")
    for tenant, events in (("whale", 2000), ("a", 100), ("b", 100)):
        fleet.create_tenant(tenant)
        fill(one, tenant, events)
    fleet.admin.execute("SELECT eventloom_router.shard_readiness('one', 2)")
    with raises_sqlstate("LM009", "its own database"):
        fleet.admin.execute("CALL eventloom_router.spread_tenants('one', '{one, two}')")


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["shared", "dedicated"])
def test_deletion_needs_the_decision(fleet, placement):
    shard = fleet.add_shard("one", "east")
    fleet.create_tenant("other")
    append(fleet.client("other"))
    if placement == "shared":
        fleet.create_tenant("acme")
    else:
        fleet.provision_tenant("acme", "west")
    home: Database = fleet.database_of("acme")
    conn = fleet.client("acme")
    append(conn)
    delete = "CALL eventloom_router.delete_tenant('acme')"
    decide = "SELECT eventloom.decide_retention('acme', 'delete', 'left', now() + %s::interval)"

    with raises_sqlstate("LM009", "no retention decision"):
        fleet.admin.execute(delete)
    fleet.admin.execute(decide, ["1 day"])
    with raises_sqlstate("LM009", "on hold"):
        fleet.admin.execute(delete)
    fleet.admin.execute(decide, [None])
    with raises_sqlstate("LM009", "suspend_tenant"):
        fleet.admin.execute(delete)
    assert append(conn) == 2
    fleet.admin.execute("SELECT eventloom_router.suspend_tenant('acme')")

    home.server.stop()
    with raises_sqlstate("08001"):
        fleet.admin.execute(delete)
    home.server.start()
    fleet.admin.execute(delete)

    assert exists(home) == (placement == "shared")
    assert shard.execute("SELECT tenant FROM eventloom.events") == [("other",)]
    with raises_sqlstate("LM005"):
        append(conn)
    with raises_sqlstate("LM005", "deleted"):
        fleet.create_tenant("acme")
    assert fleet.router.value("SELECT count(*) FROM pg_foreign_server") == 3


@pytest.mark.slow
def test_administration_reaches_the_tenants_database(fleet):
    migrate(fleet, "picky", """
        CREATE FUNCTION picky(e eventloom.envelope) RETURNS int RETURN 1 / (e.tenant_offset - 1);
        SELECT eventloom.create_projection('picky', 1, 'picky')""")
    own = fleet.provision_tenant("acme", "east")
    conn = fleet.client("acme")
    append(conn, "secret", data={"card": "visa"})

    def administer(call):
        return fleet.admin.execute(f"SELECT eventloom_router.{call}").fetchall()

    def run_projections():
        own.psql("SET eventloom.projection_attempts = 1; CALL eventloom.run_projections()")
        return own.execute("SELECT checkpoint, state FROM eventloom.projection_status")[0]

    assert run_projections() == (0, "paused")
    administer("resume_projection('acme', 'picky', 1)")
    assert own.value("SELECT state FROM eventloom.projection_status") != "paused"
    run_projections()
    assert administer("skip_event('acme', 'picky', 1)") == [(1,)]
    administer("replay_projection('acme', 'picky', 1)")
    assert run_projections() == (0, "paused")

    assert "visa" in str(administer("export_tenant('acme')"))
    administer("erase_stream('acme', 'secret', 'asked')")
    assert "visa" not in str(administer("export_tenant('acme')"))
    administer("suspend_tenant('acme')")
    with raises_sqlstate("LM005", "suspended"):
        append(conn)
    administer("activate_tenant('acme')")
    assert append(conn) == 3
    assert fleet.router.execute("SELECT actor FROM eventloom.audit WHERE action = 'erase_stream'"
                                ) == [(fleet.admin_role,)]
