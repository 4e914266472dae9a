"""What an administrator cannot get from the router. ../tripwires/ covers other roles' code."""

import pytest

from harness import raises_sqlstate
from harness.fleet import PASSWORDS, SERVICE

from .calls import append, exists, head, notices, state

# Whatever makes the server say more, and needs no privilege.
TALKATIVE = """
    SET client_min_messages = debug5; SET debug_pretty_print = off; SET debug_print_parse = on;
    SET debug_print_rewritten = on; SET debug_print_plan = on; SET plpgsql.print_strict_params = on;
    SET log_parameter_max_length_on_error = -1; SET plan_cache_mode = force_custom_plan"""


def shows(text, secret):
    """As it is, or as the bytes of a constant in a plan."""
    words = " ".join(text.split())
    return secret in words or " ".join(map(str, secret.encode())) in words


@pytest.mark.slow
def test_no_setting_prints_a_password(fleet):
    said = []
    fleet.admin.add_notice_handler(lambda notice: said.append(
        f"{notice.message_primary} {notice.message_detail} {notice.context}"))
    fleet.admin.execute(TALKATIVE)
    shard = fleet.add_shard("one", "east")
    printed = " ".join(said) + fleet.router.server.log_text()
    assert shows(printed, shard.name)
    # The part of each password that quoting leaves alone.
    assert [password for password in PASSWORDS.values()
            if shows(printed, password.partition("'")[0])] == []


# The public routines and relations of each role, less those of the roles that it includes.
GRANTED = {
    "public": "",
    "eventloom_service": "",
    "eventloom_reader": """checkpoint claim_tenant head_offset imported_offset list_streams
        load_stream locate read_append read_log read_query read_stream release_claim
        save_checkpoint stream_version wait_for_events wait_for_projection
        claim_events ack_events nack_event offset_at first_version""",
    "eventloom_admin": """abort_move activate_tenant add_shard cancel_drain create_tenant
        database_status databases decide_retention delete_old_copies delete_tenant drain_shard
        draining_shards erase_stream export_tenant fleet keep_copy migration_results migrations
        move_status move_tenant moves old_copies placements provision_tenant reconcile remove_shard
        replay_projection restore_tenant resume_projection servers shard_readiness shards
        redact_events skip_event spread_tenants suspend_tenant
        truncate_stream set_expiry drop_expiry set_archiving""",
    "eventloom_writer": """append append_if append_many append_on_commit close_stream save_snapshot
        schedule_append cancel_scheduled""",
    # They decide where the credentials are sent, and what runs with them.
    "postgres": "add_server mark_applied migrate remove_server withdraw_migration",
}


def test_who_may_use_what(fleet):
    def usable(role):
        return {name for (name,) in fleet.router.execute("""
            SELECT proname FROM pg_proc WHERE pronamespace = 'eventloom_router'::regnamespace
              AND has_function_privilege(%(role)s, oid, 'EXECUTE')
            UNION SELECT relname FROM pg_class WHERE relnamespace = 'eventloom_router'::regnamespace
              AND relkind IN ('r', 'v') AND has_table_privilege(%(role)s, oid, 'SELECT')""",
                                                         {"role": role})}

    found = {role: usable(role) for role in GRANTED}
    assert {name for name in found["eventloom_writer"] if name.startswith("_")} == {
        "_read_log_0_1", "_read_query_0_1", "_wait_for_events_0_1"}
    found["postgres"] -= found["eventloom_admin"] | found["eventloom_writer"]
    found["eventloom_writer"] -= found["eventloom_reader"]
    assert {role: sorted(name for name in names if not name.startswith("_"))
            for role, names in found.items()} == {
        role: sorted(names.split()) for role, names in GRANTED.items()}


def test_a_shard_s_name_is_no_connection_option(fleet):
    fleet.admin.execute("SELECT eventloom_router.add_shard(%s, 'east')", ["user=x ' host=\\"])
    fleet.create_tenant("acme")
    client = fleet.client("acme")
    assert append(client) == 1
    assert fleet.database_of("acme").execute("""
        SELECT usename FROM pg_stat_activity
        WHERE datname = current_database() AND query ~ 'eventloom.[a]ppend'""") == [(SERVICE,)]
    with raises_sqlstate("22023", "template"):
        fleet.admin.execute("SELECT eventloom_router.add_shard('template1', 'east')")


@pytest.mark.slow
def test_steps_act_only_on_what_is_committed(fleet):
    def refused(*steps):
        with raises_sqlstate("25001"), fleet.admin.transaction(force_rollback=True):
            for step in steps:
                fleet.admin.execute(f"SELECT eventloom_router.{step}")

    fleet.add_shard("one", "east")
    fleet.create_tenant("globex")
    source = fleet.provision_tenant("acme", "west")
    append(fleet.client("acme"))
    refused("_reserve_tenant('unrecorded', true, 'west')", "_finish_tenant('unrecorded')")
    with raises_sqlstate("22004"):
        fleet.admin.execute("SELECT eventloom_router._reserve_tenant('acme', NULL, NULL)")

    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', 'one', NULL, false)")
    while fleet.router.value("SELECT phase FROM eventloom_router.moves") != "switching":
        fleet.admin.execute("SELECT eventloom_router._move_step('acme')")
    # These would open the target and drop the source, which the placement would then name again.
    refused("_move_step('acme')", "_move_step('acme')", "_discard_step('acme')")
    assert exists(source) and state(fleet.database("one"), "acme") == "moved"
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme')")
    refused("cancel_drain('one')", "_discard_step('acme')")
    assert exists(source)

    fleet.admin.execute("SELECT eventloom_router.suspend_tenant('acme')")
    decide = "SELECT eventloom.decide_retention('acme', 'delete', 'left')"
    with raises_sqlstate("25001"), fleet.admin.transaction(force_rollback=True):
        fleet.admin.execute(decide)
        fleet.admin.execute("SELECT eventloom_router._begin_deletion('acme')")
    assert head(fleet.client("acme")) == 1
    fleet.admin.execute(decide)
    refused("_begin_deletion('acme')", "_deletion_step('acme')")
    assert append(fleet.client("globex")) == 1


def test_a_migration_s_path_and_warnings(fleet):
    shard = fleet.add_shard("one", "east")
    owner = shard.create_role("eventloom_admin")
    shard.execute(f"""CREATE SCHEMA "a, b" AUTHORIZATION {owner};
                      ALTER DATABASE {shard.name} SET search_path = "a, b", pg_catalog""")
    conn = fleet.router.connect()
    said = notices(conn)

    def warnings(name, statements):
        said.clear()
        assert conn.execute("SELECT outcome, message FROM eventloom_router.migrate(%s, %s)",
                            [name, statements]).fetchall() == [("applied", None)]
        return said[:-1]

    assert warnings("ordinary", f"""SET LOCAL ROLE {owner};
        CREATE FUNCTION handle(eventloom.envelope) RETURNS void LANGUAGE sql AS '';
        SELECT eventloom.create_projection('ordinary', 1, 'handle')""") == []
    [warning] = warnings("superuser", """
        SELECT eventloom.create_projection('unconfined', 1, 'handle'),
               eventloom.create_projection('mailer', 1, mode => 'external')""")
    assert 'projection "unconfined"' in warning and "row-level security" in warning

    shard.execute('CREATE FUNCTION "a, b".abs(int) RETURNS int RETURN 0', user=owner)
    [warning] = warnings("built-in", "CREATE TABLE result AS SELECT abs(-1)")
    assert "overloads" in warning
    assert shard.value('TABLE "a, b".result') == 1
