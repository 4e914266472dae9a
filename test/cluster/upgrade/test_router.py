"""A router works with shards one version behind or ahead, and refuses one it cannot talk to."""

import pytest

from harness import raises_sqlstate, release
from harness.database import unique_name
from harness.fleet import Fleet, old_router_is_available, target_server
from harness.store_contents import store_contents

from .old_store import add_and_drop_columns, table_columns, table_rows
from .versions import catalog, dumped_schema, require_same_lines, update, version, with_old_names

pytestmark = pytest.mark.slow

MAILER = "SELECT eventloom.create_projection('mailer', 1, mode => 'external')"
EVENT = """'{"type": "A", "data": {"text": "q\\" é"}, "tags": ["t"]}'"""

# Each takes a new stream's name, and appends one event.
APPENDS = [
    f"append(%(s)s, 'no_stream', %(s)s::text, {EVENT})",
    f"append(eventloom.current_tenant(), %(s)s, 1, NULL::text, {EVENT})",
    f"""append_if(%(s)s, '{{"query": [{{"tags": ["unused"]}}]}}', NULL::text, {EVENT})""",
    f"""append_many(NULL::text, jsonb_build_array(jsonb_build_object(
            'stream', %(s)s::text, 'expected', 3, 'events', {EVENT}::jsonb)))""",
    "close_stream(%(s)s, 4)",
]
READS = [
    "read_log()", "read_log(1, 3, 9, '{A}', '{t}', 's')", "read_log(tags => '{t}', max_count => 2)",
    "read_stream('s0', backward => true, max_count => 2)", "load_stream('s0')",
    """read_query('[{"tags": ["t"]}]', 1)""", "list_streams('s')", "stream_version('s0')",
    "head_offset()", "imported_offset(1)", "checkpoint('mailer', 1)", "wait_for_events(0)",
    "wait_for_projection('mailer', 1, 1)",
]


@pytest.fixture(scope="module")
def targets(git_history):
    """One server has the release's files. The other had them, and now has this checkout's."""
    if not old_router_is_available():
        pytest.skip("PL/Proxy or dblink is not installed")
    with (target_server(installation=release.install_release()) as behind,
          target_server(installation=release.install_release()) as ahead):
        ahead.create_database().drop()    # its later copies have the release's schema
        release.install_checkout_over(ahead.installation)
        yield {"behind": behind, "ahead": ahead}
        assert behind.take_faults() + ahead.take_faults() == []


def make_fleet(home, targets, shard="old_files"):
    """The tenant acme is on one of three shards, which are named after what they run."""
    fleet = Fleet(home, **targets)
    fleet.router.execute("SELECT eventloom_router.migrate('mailer', %s)", [MAILER])
    shards = [fleet.add_shard("old_files", "behind"), targets["ahead"].create_database(),
              fleet.add_shard("new_schema", "ahead")]
    fleet.admin.execute("SELECT eventloom_router.add_shard('old_schema', 'ahead', %s)",
                        [shards[1].name])
    assert [version(db) == release.VERSION for db in shards] == [True, True, False]
    fleet.create_tenant("acme", shard)
    return fleet


def install_new_files(fleet):
    release.install_checkout_over(fleet.router.server.installation)
    fleet.admin = fleet.router.connect(fleet.admin_role)


def routed(conn, call, arguments=None):
    return conn.execute(f"SELECT * FROM eventloom_router.{call}", arguments).fetchall()


def check_routed_calls(fleet, conn, tenant="acme"):
    """Every routed function, against the same call made directly in the tenant's database."""
    [(head,)] = routed(conn, "head_offset()")
    stream = {"s": f"s{head}"}
    results = [routed(conn, call, stream) for call in APPENDS]
    assert [row[3] for [row] in results] == list(range(head + 1, head + len(APPENDS) + 1))
    assert routed(conn, APPENDS[0], stream) == [(*results[0][0][:-1], True)]
    assert routed(conn, "save_snapshot(%(s)s, 2, '[1]')", stream) == [(True,)]
    [(start,)] = routed(conn, "checkpoint('mailer', 1)")
    routed(conn, "save_checkpoint('mailer', 1, %s, %s)", [start, head + 1])
    with raises_sqlstate("LM006"):
        routed(conn, f"append(%(s)s, 'any', NULL::text, {EVENT})", stream)

    with fleet.database_of(tenant).connect(options=f"-c eventloom.tenant={tenant}") as direct:
        for call in READS:
            expected = direct.execute(f"SELECT * FROM eventloom.{call}").fetchall()
            assert expected and routed(conn, call) == expected, call


def check_administration(fleet, conn, tenant="acme"):
    routed(fleet.admin, "suspend_tenant(%s)", [tenant])
    with raises_sqlstate("LM005"):
        routed(conn, APPENDS[0], {"s": "refused"})
    routed(fleet.admin, "activate_tenant(%s)", [tenant])
    [(head,)] = routed(conn, "head_offset()")
    secret = {"s": f"secret-{head}"}
    routed(conn, APPENDS[0], secret)
    routed(fleet.admin, "erase_stream(%s, %s, 'asked to')", [tenant, secret["s"]])
    assert routed(conn, "read_stream(%(s)s)", secret)[0][6] is None
    exported = [record["kind"] for (record,) in routed(fleet.admin, "export_tenant(%s)", [tenant])]
    assert [(exported.count("event"),)] == routed(conn, "head_offset()")


def move(fleet, conn, shard):
    before = [routed(conn, call) for call in READS]
    source = fleet.database_of("acme")
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme', %s)", [shard])
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert fleet.database_of("acme").name == fleet.database(shard).name
    assert [routed(conn, call) for call in READS] == before
    assert source.value("SELECT count(*) FROM eventloom.events WHERE tenant = 'acme'") == 0


def refuse_move(fleet, conn, shard):
    source = fleet.database_of("acme")
    with raises_sqlstate("55000"):
        fleet.admin.execute("CALL eventloom_router.move_tenant('acme', %s)", [shard])
    routed(fleet.admin, "abort_move('acme')")
    assert fleet.database_of("acme").name == source.name
    check_routed_calls(fleet, conn)


@pytest.mark.parametrize("router", ["old files", "old schema", "updated"])
def test_calls_administration_and_moves(router, old_server, targets):
    fleet = make_fleet(old_server, targets)
    if router != "old files":
        install_new_files(fleet)
    if router == "updated":
        update(fleet.router)
        update(fleet.router, "eventloom_router")

    for shard in ("old_files", "old_schema", "new_schema"):
        # The router asks every database of 0.1.0 on the servers, so also those of other tests.
        tenant = "acme" if shard == "old_files" else unique_name("tenant")
        if tenant != "acme":
            # Putting one more shard in use needs a report.
            routed(fleet.admin, "shard_readiness('old_files', 3)")
            fleet.create_tenant(tenant, shard)
        check_routed_calls(fleet, fleet.client(tenant), tenant)
        check_administration(fleet, fleet.client(tenant), tenant)

    # A move needs one version of the schema in the router and in both databases.
    conn = fleet.client("acme")
    refuse_move(fleet, conn, "new_schema")
    if router == "updated":
        refuse_move(fleet, conn, "old_schema")
    else:
        move(fleet, conn, "old_schema")
        check_routed_calls(fleet, conn)

    for server in targets:
        tenant = unique_name("tenant")
        dedicated = fleet.provision_tenant(tenant, server)
        routed(fleet.client(tenant), APPENDS[0], {"s": "s"})
        assert dedicated.value("SELECT count(*) FROM eventloom.events") == 1


@pytest.mark.parametrize("phase", ["snapshots", "switching", "activating"])
def test_a_move_that_the_release_left_unfinished(phase, old_server, targets):
    """It is aborted before the shards are updated, or resumed after that."""
    fleet = make_fleet(old_server, targets, "old_schema")
    target = targets["ahead"].create_database()
    fleet.admin.execute("SELECT eventloom_router.add_shard('target', 'ahead', %s)", [target.name])
    # The router asks every database of 0.1.0 on the servers, so also those of other tests.
    aborted, resumed = f"aborted-{phase}", f"resumed-{phase}"
    before = {}
    for tenant in (aborted, resumed):
        fleet.create_tenant(tenant, "old_schema")
        conn = fleet.client(tenant)
        check_routed_calls(fleet, conn, tenant)
        before[tenant] = [routed(conn, call) for call in READS]
        routed(fleet.admin, "shard_readiness('old_schema', 2)")
        routed(fleet.admin, "_begin_move(%s, 'target', NULL, false)", [tenant])
        while fleet.router.value("SELECT phase FROM eventloom_router.moves WHERE tenant = %s",
                                 [tenant]) != phase:
            routed(fleet.admin, "_move_step(%s)", [tenant])

    install_new_files(fleet)
    update(fleet.router)
    update(fleet.router, "eventloom_router")
    if phase == "activating":
        with raises_sqlstate("LM009", "has switched"):
            routed(fleet.admin, "abort_move(%s)", [aborted])
        fleet.admin.execute("CALL eventloom_router.move_tenant(%s)", [aborted])
    else:
        routed(fleet.admin, "abort_move(%s)", [aborted])
    update(fleet.database("old_schema"))
    update(target)
    fleet.admin.execute("CALL eventloom_router.move_tenant(%s)", [resumed])

    homes = {aborted: "target" if phase == "activating" else "old_schema", resumed: "target"}
    for tenant, home in homes.items():
        fleet.admin.execute("CALL eventloom_router.delete_old_copies(%s)", [tenant])
        conn = fleet.client(tenant)
        assert [routed(conn, call) for call in READS] == before[tenant]
        check_routed_calls(fleet, conn, tenant)
        assert [shard for shard in ("old_schema", "target") if fleet.database(shard).value(
            "SELECT count(*) FROM eventloom.events WHERE tenant = %s", [tenant])] == [home]
    assert fleet.router.execute("TABLE eventloom_router.moves") == []


def test_a_router_and_its_shards_are_updated_under_an_open_session(old_server, targets):
    fleet = make_fleet(old_server, targets)
    router = fleet.router
    add_and_drop_columns(router, "eventloom_router")
    router.execute(f"""
        CREATE VIEW log WITH (security_invoker) AS SELECT * FROM eventloom_router.read_log();
        CREATE ROLE everything;
        GRANT EXECUTE ON ALL ROUTINES IN SCHEMA eventloom_router TO everything;
        GRANT SELECT ON ALL TABLES IN SCHEMA eventloom_router TO everything;
        GRANT SELECT ON log TO {fleet.app_role};
        REVOKE EXECUTE ON FUNCTION eventloom_router.skip_event FROM eventloom_admin""")
    install_new_files(fleet)
    conn = fleet.client("acme")
    check_routed_calls(fleet, conn)
    move(fleet, conn, "old_schema")
    columns = table_columns(router, "eventloom_router")
    rows, schema, definitions = table_rows(router, columns), dumped_schema(router), catalog(router)

    with raises_sqlstate("55000"):
        router.execute("ALTER EXTENSION eventloom_router UPDATE")
    require_same_lines(catalog(router), definitions)
    for extension in ("eventloom", "eventloom_router"):
        update(router, extension)
        check_routed_calls(fleet, conn)
        check_administration(fleet, conn)
    assert table_rows(router, columns) == rows
    require_same_lines(with_old_names(dumped_schema(router)), schema)

    assert router.execute("""SELECT DISTINCT outcome FROM eventloom_router.migrate(
                                 'update', 'ALTER EXTENSION eventloom UPDATE')""") == [("applied",)]
    assert version(fleet.database("old_schema")) == version(router)
    check_routed_calls(fleet, conn)
    assert conn.execute("TABLE log").fetchall() == routed(conn, "read_log()")


def test_a_dump_of_the_release_s_router_is_restored(old_server, targets):
    fleet = make_fleet(old_server, targets, "old_schema")
    check_routed_calls(fleet, fleet.client("acme"))
    dump = old_server.run("pg_dump", fleet.router.name).stdout
    release.install_checkout_over(old_server.installation)
    fleet.router = old_server.create_database(extension=False)
    fleet.router.psql(dump)
    assert version(fleet.router, "eventloom_router") != release.VERSION
    fleet.admin, conn = fleet.router.connect(fleet.admin_role), fleet.client("acme")
    check_routed_calls(fleet, conn)
    update(fleet.database("old_schema"))
    move(fleet, conn, "new_schema")


def declare_protocols(shard, protocols):
    shard.execute(f"""CREATE OR REPLACE FUNCTION eventloom._router_protocols() RETURNS int4range
                      LANGUAGE sql AS 'SELECT int4range{protocols}'""")


def test_a_shard_with_no_protocol_in_common_is_refused(make_server, targets):
    fleet = make_fleet(make_server(), targets, "new_schema")
    conn = fleet.client("acme")
    check_routed_calls(fleet, conn)
    shard, stranger = fleet.database("new_schema"), targets["ahead"].create_database()
    update(stranger)
    for db in (shard, stranger):
        declare_protocols(db, (7, 9))
    before = store_contents(shard), store_contents(stranger)
    for call in ("SELECT eventloom_router.suspend_tenant('acme')",
                 "SELECT eventloom_router.erase_stream('acme', 's0', 'asked to')",
                 "SELECT eventloom_router.export_tenant('acme')",
                 "SELECT eventloom_router.shard_readiness('new_schema', 2)",
                 "CALL eventloom_router.create_tenant('globex', 'new_schema')",
                 f"SELECT eventloom_router.add_shard('stranger', 'ahead', '{stranger.name}')"):
        with raises_sqlstate("55000", "protocol"):
            fleet.admin.execute(call)
    assert store_contents(shard) == before[0]
    assert store_contents(stranger)["tenants"] == before[1]["tenants"]

    # A later version that still speaks this router's protocol.
    declare_protocols(shard, (1, 9))
    check_administration(fleet, conn)
    fleet.create_tenant("globex", "new_schema")


@pytest.mark.parametrize("refusing", ["source", "target"])
def test_a_move_needs_a_protocol_in_common_with_both_shards(refusing, make_server, targets):
    fleet = Fleet(make_server(), ahead=targets["ahead"])
    shards = {name: fleet.add_shard(name, "ahead") for name in ("source", "target")}
    fleet.create_tenant("acme", "source")
    routed(fleet.client("acme"), APPENDS[0], {"s": "s"})
    declare_protocols(shards[refusing], (7, 9))
    with raises_sqlstate("55000", "protocol"):
        fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'target')")
    assert fleet.database_of("acme").name == shards["source"].name
    assert shards["target"].value("SELECT count(*) FROM eventloom.events") == 0
    assert shards["source"].value(
        "SELECT state FROM eventloom.tenants WHERE tenant = 'acme'") == "active"
