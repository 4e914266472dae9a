"""The data functions: the same as eventloom's own, wherever the tenant is."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import PgBouncer, raises_sqlstate, wait_until
from harness.fleet import PASSWORDS, SERVICE

from .calls import append, head

# {} is the schema. Later calls build on earlier ones.
CALLS = [
    """{}.append('a', 'no_stream', 'id-1', '[{{"type": "A", "tags": ["x", "y,\\"z"]}},
        {{"type": "B", "data": {{"text": "q''\\" \\\\ \\n é 😀", "n": 1.10}}}}]')""",
    """{}.append('acme', 'a', 2, 17, '{{"type": "C", "data": null, "metadata": {{"m": 1}}}}')""",
    """{}.append(NULL, 'a', 0, 17, '{{"type": "C", "data": null}}')""",
    """{}.append('b', 'any', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid, '{{"type": "D"}}')""",
    """{}.append(stream => 'b', events => '{{"type": "E"}}', append_id => NULL, expected => 1)""",
    """{}.append('a', 1, NULL, '{{"type": "A"}}')""",
    """{}.append('b', 'any', 'id-1', '{{"type": "A"}}')""",
    """{}.append('a', NULL, NULL, '{{"type": "A"}}')""",
    """{}.append('a', 'any', '', '{{"type": "A"}}')""",
    """{}.append('a', 'any', NULL, '[{{"type": "A"}}, {{"typo": "A"}}]')""",
    """{}.append(repeat('s', 513), 'any', NULL, '{{"type": "A"}}')""",
    """{}.append('other', 'a', 'any', NULL, '{{"type": "A"}}')""",
    """{}.append_many('id-2', '[{{"stream": "c", "expected": 0, "events": [{{"type": "A"}}]}},
        {{"stream": "a", "expected": 3}}]')""",
    """{}.append_many('id-3', '[{{"stream": "c", "expected": 0, "events": [{{"type": "A"}}]}}]')""",
    """{}.append_if('d', '{{"query": [{{"tags": ["new"]}}]}}', 5, '{{"type": "A"}}')""",
    """{}.append_if('d', '{{"query": [{{"tags": ["x"]}}]}}', 6, '{{"type": "A"}}')""",
    """{}.append('e', 0, 'own', '{{"type": "A",
        "event_id": "00000000-0000-0000-0000-000000000001"}}')""",
    """{}.append('e', 1, NULL, '{{"type": "A", "event_id": "no uuid"}}')""",
    "{}.close_stream('d', 1)",
    """{}.append('d', 'any', NULL, '{{"type": "A"}}')""",
    "{}.read_stream('a')",
    "{}.read_stream('a', backward => true, max_count => 2, tenant => 'acme')",
    "{}.read_stream('a', tenant => 'other')",
    "{}.read_stream('none')",
    "{}.read_stream(NULL)",
    "{}.read_log()",
    "{}.read_log(1, 3, types => '{{B,D}}')",
    "{}.read_log(tags => ARRAY['y,\"z'])",
    "{}.read_log(-1)",
    """{}.read_query('[{{"types": ["A"]}}]', 1)""",
    "{}.read_append('id-1')",
    "{}.read_append(17, 'acme')",
    "{}.read_append('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid)",
    "{}.read_append('none')",
    "{}.read_append(NULL)",
    "{}.read_append('id-1', 'other')",
    "{}.stream_version('a')",
    "{}.head_offset()",
    "{}.offset_at('infinity')",
    "{}.offset_at('2000-01-01', 'acme')",
    "{}.offset_at(NULL)",
    "{}.first_version('s')",
    "{}.read_log(1, 2, backward => true)",
    "{}.read_log(backward => NULL)",
    "{}.read_log(1, after_event_id => 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11')",
    "{}.read_log(tenant => 7)",
    "{}.list_streams(after => 'a')",
    """{}.save_snapshot('a', 2, '{{"total": 3}}')""",
    "{}.save_snapshot('a', 1, '1')",
    "{}.save_snapshot('a', 9, '1')",
    "{}.load_stream('a')",
    "{}.load_stream('a', 2)",
    "{}.imported_offset(5)",
    "{}.save_checkpoint('mail', 1, 0, 2)",
    "{}.save_checkpoint('mail', 1, 0, 3)",
    "{}.claim_tenant('mail', 1)",
    "{}.claim_tenant('mail', 1)",
    "{}.save_checkpoint('mail', 1, 2, 3)",
    "{}.save_checkpoint('mail', 1, 2, 2, 1)",
    "{}.release_claim('mail', 1, 1)",
    "{}.release_claim('mail', 1, 1)",
    "{}.claim_events('mail', 1)",
    "{}.claim_events('mail', 1, 0)",
    "{}.ack_events('mail', 1, 1)",
    "{}.ack_events('mail', 1, 1, '{{1, NULL}}')",
    "{}.nack_event('mail', 1, 1, 1, 'no', '-1 s')",
    """{}.schedule_append('k', '2999-01-01', 'a', 3, '{{"type": "A"}}')""",
    """{}.schedule_append('k', 'infinity', 'a', 'any', '{{"type": "A"}}')""",
    """{}.schedule_append('k', '2999-01-01', 'a', 'any', '{{"typo": "A"}}')""",
    "{}.cancel_scheduled('k', 'other')",
    "{}.cancel_scheduled('k')",
    "{}.cancel_scheduled('k')",
    "{}.checkpoint('mail', 1)",
    "{}.checkpoint('none', 1)",
    "{}.wait_for_events(1)",
    "{}.wait_for_events(99, '10 ms')",
    "{}.wait_for_projection('mail', 1, 2)",
    "{}.wait_for_projection('mail', 1, 3, '10 ms')",
]


def outcome(conn, call):
    try:
        cursor = conn.execute(f"SELECT * FROM {call}")
    except psycopg.Error as error:
        said = error.diag
        return error.sqlstate, said.message_primary, said.message_detail, said.message_hint
    names = [column.name for column in cursor.description]
    return [{name: value for name, value in zip(names, row)
             if name not in ("event_id", "recorded_at", "lease_until")} for row in cursor]


@pytest.mark.parametrize("placement", ["shared", "dedicated"])
def test_routed_calls_equal_direct_ones(fleet, placement):
    register = "SELECT eventloom.create_projection('mail', 1, mode => 'external')"
    fleet.router.execute("SELECT eventloom_router.migrate('mail', %s)", [register])
    if placement == "shared":
        fleet.add_shard("one", "east")
        fleet.create_tenant("acme")
    else:
        fleet.provision_tenant("acme", "west")
    plain = fleet.router.server.create_database()
    plain.execute(f"SELECT eventloom.enable_multi_tenancy(); {register};"
                  "SELECT eventloom.create_tenant('acme')")
    direct = plain.connect(fleet.app_role, options="-c eventloom.tenant=acme")
    routed = fleet.client("acme")

    states = set()
    for call in CALLS:
        expected = outcome(direct, call.format("eventloom"))
        assert outcome(routed, call.format("eventloom_router")) == expected, call
        states.add(expected[0] if isinstance(expected, tuple) else None)
    assert states >= {None, "LM001", "LM002", "LM004", "LM006", "LM007", "LM008", "22004", "54000"}
    assert not states & {"42601", "42883"}

    stored = fleet.database_of("acme").execute(
        "SELECT event_id, recorded_at FROM eventloom.events ORDER BY tenant_offset")
    assert [event_id.int for event_id, _ in stored].count(1) == 1
    routed.execute("SET TimeZone = 'Asia/Kathmandu'")
    assert routed.execute(
        "SELECT event_id, recorded_at FROM eventloom_router.read_log()").fetchall() == stored
    plain.drop()


def test_the_signatures_are_eventlooms(fleet):
    """The scope and the metadata are set with eventloom's own public functions. Only the router
    has locate, and its append_on_commit only refuses.
    """
    signatures = """SELECT proname, pg_get_function_arguments(oid), pg_get_function_result(oid)
                    FROM pg_proc WHERE pronamespace = %s::regnamespace AND proname !~ '^_'
                      AND has_function_privilege('eventloom_writer', oid, 'EXECUTE')
                      AND proname NOT IN ('set_tenant', 'current_tenant', 'set_metadata',
                                          'locate')"""
    routed = set(fleet.router.execute(signatures, ["eventloom_router"]))
    assert routed == set(fleet.router.execute(signatures, ["eventloom"]))
    assert {name for name, _, _ in routed} == {
        "append_on_commit", *(call[3:].split("(")[0] for call in CALLS)}


def test_each_tenant_reaches_its_own_database(fleet):
    shard = fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    fleet.create_tenant("b")
    own = fleet.provision_tenant("c", "west")
    conn = fleet.router.connect(fleet.app_role)
    for tenant in "abcacc":
        conn.execute("""SELECT eventloom_router.append(eventloom.set_tenant(%s), 's', 'any', NULL,
                                                       '{"type": "T"}')""", [tenant], prepare=True)

    counts = "SELECT tenant, count(*) FROM eventloom.events GROUP BY 1 ORDER BY 1"
    assert shard.execute(counts) == [("a", 2), ("b", 1)]
    assert own.execute(counts) == [("c", 3)]
    assert fleet.router.execute(counts) == []
    with raises_sqlstate("LM003"):
        head(conn)
    with raises_sqlstate("LM005", "not placed"):
        head(fleet.client("nobody"))
    with raises_sqlstate("LM005", "moved"):
        fleet.client("a").execute("""SELECT eventloom.append('s', 'any', NULL, '{"type": "T"}')""")


def test_roles_and_grants_are_checked_at_the_router(fleet):
    fleet.add_shard("one", "east")
    fleet.create_tenant("a")
    fleet.create_tenant("b")
    append(fleet.client("a"))
    reader = fleet.router.create_role("eventloom_reader")
    fleet.admin.execute("SELECT eventloom.grant_tenant('a', %s)", [reader])
    conn = fleet.router.connect(reader)

    assert head(conn) == 1
    with raises_sqlstate("42501"):
        append(conn)
    for forbidden in ("SELECT eventloom_router._head_offset('x', 'b')",
                      "SELECT eventloom_router._administrator('east', NULL)",
                      "TABLE eventloom_router.placements",
                      "CALL eventloom_router.create_tenant('c')"):
        with raises_sqlstate("42501"):
            conn.execute(forbidden)
    conn.execute("SET eventloom.tenant = 'b'")
    with raises_sqlstate("LM004"):
        head(conn)
    with raises_sqlstate("42501"):
        head(fleet.router.connect(fleet.router.create_role()))
    for forbidden in ("add_server('east')", "migrate('m', 'SELECT')"):
        with raises_sqlstate("42501"):
            fleet.admin.execute(f"SELECT eventloom_router.{forbidden}")


@pytest.mark.slow
def test_passwords_are_in_user_mappings_only(fleet):
    fleet.provision_tenant("a", "east")
    append(fleet.client("a"))
    dump = fleet.router.server.run("pg_dump", fleet.router.name).stdout
    word = PASSWORDS[SERVICE].split("'")[0]
    holders = [entry for entry in dump.split("\n\n") if word in entry]
    assert holders and all(entry.strip().startswith("CREATE USER MAPPING") for entry in holders)
    for role in (fleet.app_role, fleet.router.create_role("eventloom_reader"), fleet.admin_role):
        assert not fleet.router.execute(
            "SELECT srvname FROM pg_user_mappings WHERE umoptions IS NOT NULL", user=role)


@pytest.mark.slow
def test_a_restored_routing_database_routes(fleet, tmp_path):
    fleet.provision_tenant("a", "east")
    append(fleet.client("a"))
    home = fleet.router.server
    copy = home.create_database(extension=False)
    home.run("pg_dump", "-Fc", "-f", tmp_path / "dump", fleet.router.name)
    home.run("pg_restore", "--exit-on-error", "-d", copy.name, tmp_path / "dump")
    assert append(copy.connect(fleet.app_role, options="-c eventloom.tenant=a")) == 2
    copy.drop()


def test_a_routed_write_is_refused_in_a_transaction(fleet):
    fleet.provision_tenant("a", "east")
    conn = fleet.client("a")
    call = """eventloom_router.append('s', 'any', NULL, '{"type": "T"}')"""
    with raises_sqlstate("25001", "autocommit"), conn.transaction():
        append(conn)
    for hidden in (f"CREATE TEMP TABLE t (); SELECT {call}",
                   f"DO $$ BEGIN PERFORM {call}; EXCEPTION WHEN division_by_zero THEN END $$"):
        with raises_sqlstate("25001"):
            conn.execute(hidden)
    conn.execute("SET default_transaction_read_only = on")
    with raises_sqlstate("25006"):
        append(conn)
    with conn.transaction():
        assert head(conn) == 0


@pytest.mark.slow
def test_a_server_that_is_down_fails_only_its_tenants(fleet):
    fleet.provision_tenant("a", "east")
    fleet.provision_tenant("b", "west")
    conn = fleet.client("a")
    append(conn, append_id="first")
    fleet.targets["east"].kill()

    for _ in range(2):
        with raises_sqlstate("08006", 'tenant "a"') as raised:
            append(conn)
        assert str(fleet.targets["east"].port) not in str(raised.error)
    conn.execute("SET eventloom.tenant = 'b'")
    assert append(conn) == 1
    fleet.targets["east"].start()
    conn.execute("SET eventloom.tenant = 'a'")
    assert append(conn, append_id="first") == 1


@pytest.mark.slow
def test_a_silent_server_fails_at_the_timeout(fleet):
    fleet.provision_tenant("a", "east")
    fleet.provision_tenant("b", "west")
    fleet.router.execute("SELECT eventloom_router.add_server('east', timeout => '1 s')")
    connected, fresh = fleet.client("a"), fleet.client("a")
    append(connected)
    assert connected.execute(
        "SELECT eventloom_router.wait_for_events(1, '1.2 s')").fetchone() == (1,)

    def fails(conn):
        with raises_sqlstate("08006"):
            head(conn)

    frozen = fleet.targets["east"].processes()
    with ThreadPoolExecutor(2) as pool:
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        try:
            calls = [pool.submit(fails, conn) for conn in (connected, fresh)]
            assert append(fleet.client("b")) == 1
            for call in calls:
                call.result(timeout=60)
        finally:
            for pid in frozen:
                os.kill(pid, signal.SIGCONT)
    assert (head(connected), head(fresh)) == (1, 1)


@pytest.mark.slow
def test_a_routed_wait_wakes_and_can_be_cancelled(fleet):
    own = fleet.provision_tenant("a", "east")
    conn = fleet.client("a")

    def start_waiting(pool, after):
        call = pool.submit(conn.execute, "SELECT eventloom_router.wait_for_events(%s, '25 s')",
                           [after])
        wait_until(lambda: own.execute("""SELECT 1 FROM pg_stat_activity
            WHERE datname = current_database() AND wait_event_type = 'Extension'"""))
        return call

    with ThreadPoolExecutor(1) as pool:
        call = start_waiting(pool, 0)
        append(fleet.client("a"))
        assert call.result().fetchone() == (1,)
        call = start_waiting(pool, 1)
        conn.cancel()
        with raises_sqlstate("57014"):
            call.result()
    assert append(conn) == 2


@pytest.mark.slow
def test_pgbouncer_between_router_and_target_bounds_connections(fleet):
    own = fleet.provision_tenant("a", "east")
    sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND usename = %s"
    clients = [fleet.client("a") for _ in range(8)]
    for conn in clients[:4]:
        head(conn)
    with raises_sqlstate("08006"):
        head(clients[4])
    for conn in clients[:4]:
        conn.close()
    wait_until(lambda: own.value(sessions, [own.name, SERVICE]) == 0)

    with PgBouncer(fleet.targets["east"], default_pool_size=2) as pooler:
        fleet.define_server("east_pool", pooler.port)
        fleet.router.execute(
            "SELECT eventloom_router.add_server('east', 20, 4, pooler => 'east_pool')")
        clients = [*clients[4:], *(fleet.client("a") for _ in range(8))]
        with ThreadPoolExecutor(len(clients)) as pool:
            offsets = pool.map(lambda conn: [append(conn) for _ in range(10)], clients)
            assert sorted(sum(offsets, [])) == list(range(1, 121))
        assert own.value(sessions, [own.name, SERVICE]) <= 2
        with raises_sqlstate("LM001"):
            append(clients[0], expected=3)


def test_every_public_object_is_described(fleet):
    assert fleet.router.execute("""
        SELECT o.identity FROM pg_depend d, pg_identify_object(d.classid, d.objid, 0) o
        WHERE d.refobjid = (SELECT oid FROM pg_extension WHERE extname = 'eventloom_router')
          AND d.deptype = 'e' AND o.type <> 'type' AND o.identity !~ '^eventloom_router._'
          AND (d.classid, d.objid) NOT IN (SELECT classoid, objoid FROM pg_description)""") == []
