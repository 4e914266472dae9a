"""Moving a tenant: under load, between any placements, and interrupted at every step."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, raises_sqlstate, wait_until
from harness.fleet import Fleet, target_server

from . import moving
from .calls import append, exists, exported, fill, head, notices, state
from .moving import assert_stored, leftovers, move, phase_of, step, step_to, two_shards, writers

pytestmark = pytest.mark.slow
shards = moving.shards    # a fixture

PHASES = ["preparing", "clearing", "publishing", "subscribing", "copying", "catching_up",
          "switching", "activating", "finishing"]


def test_the_manual_s_recipe(fleet, shards):
    one, two = shards
    manual = (ROOT / "docs/moving-tenants.md").read_text()
    [block] = re.findall(r"^```sql\n-- as shop_owner\n(.*?)^```$", manual, re.MULTILINE | re.DOTALL)
    before = exported(one, "acme")
    for statement in block.splitlines():
        fleet.admin.execute(statement)
    assert exported(two, "acme") == before and one.execute("TABLE eventloom.events") == []
    assert append(fleet.client("acme")) == 301 and leftovers(one, two) == []


def test_a_draining_shard_takes_no_move_even_after_reconcile(fleet, shards):
    one, two = shards
    fleet.admin.execute("CALL eventloom_router.drain_shard('two')")
    fleet.admin.execute("SELECT eventloom_router.reconcile()")
    with raises_sqlstate("LM009", "being drained"):
        move(fleet, "two")
    assert phase_of(fleet) is None and state(two, "acme") is None
    fleet.admin.execute("SELECT eventloom_router.cancel_drain('two')")
    move(fleet, "two")
    assert (state(one, "acme"), state(two, "acme")) == ("moved", "active")


@pytest.mark.every_version
def test_moves_under_load_lose_and_double_nothing(fleet, shards):
    one, two = shards
    one.execute("""SELECT eventloom.append(eventloom.set_tenant('acme'), 'big', 'any', NULL,
        (SELECT jsonb_agg(jsonb_build_object('type', 'T', 'data', repeat('x', 3000)))
         FROM generate_series(1, 3000)))""")
    with writers(fleet) as acknowledged:
        for shard, server in (("two", None), ("one", None)):
            source, before = fleet.database_of("acme"), len(acknowledged)
            move(fleet, shard, server)
            assert len(acknowledged) > before
            assert state(source, "acme") == "moved"
    assert_stored(fleet, acknowledged, 3300)
    assert fleet.database_of("acme").name == one.name
    with raises_sqlstate("LM005", "moved"):
        fill(two, "acme", 100)


@pytest.mark.every_version
def test_everything_of_the_tenant_arrives(fleet, shards):
    one, two = shards
    fleet.router.execute("SELECT eventloom_router.migrate('mail', %s)",
                         ["SELECT eventloom.create_projection('mail', 1, mode => 'external')"])
    one.execute("""CREATE VIEW history AS SELECT n * 10 AS position, 'old' AS stream,
                       'T' AS type, '{}'::jsonb AS data FROM generate_series(1, 3) n;
                   SELECT eventloom.import_events('acme', 'history')""")
    conn = fleet.client("acme")
    awkward = {"text": "q'\" \\ \\\\ \n é 😀 {,}", "n": 1e-30}
    first = append(conn, "s", 0, "command", awkward)
    append(conn, "secret", data={"card": "4111"})
    for call in ("save_snapshot('s', 1, '{\"q\": \"\\\\ \\\"\"}')", "close_stream('old', 3)",
                 "save_snapshot('secret', 1, '4111')", "save_checkpoint('mail', 1, 0, 7)"):
        conn.execute(f"SELECT eventloom_router.{call}")

    # These happen after their rows were copied.
    step_to(fleet, "switching")
    conn.execute("SELECT eventloom_router.save_checkpoint('mail', 1, 7, 9)")
    fleet.admin.execute("SELECT eventloom_router.erase_stream('acme', 'secret', 'asked')")
    before = exported(one, "acme")
    move(fleet)

    assert exported(two, "acme") == before and '"card"' not in str(before)
    assert append(conn, "s", 0, "command", awkward) == first
    assert conn.execute("""
        SELECT eventloom_router.checkpoint('mail', 1), eventloom_router.imported_offset(20),
               count(*) FROM eventloom_router.read_log(tags => '{t7}')""").fetchone() == (9, 302, 3)
    with raises_sqlstate("LM006"):
        append(conn, "old")


def test_a_move_is_resumed_at_each_step(fleet, shards):
    one, two = shards
    conn = fleet.client("acme")
    for number, phase in enumerate(PHASES):
        step_to(fleet, phase)
        if phase in ("activating", "finishing"):
            with raises_sqlstate("LM009", "cannot be aborted"):
                fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
        else:
            assert append(conn) == 301 + number
    move(fleet)
    assert (state(one, "acme"), state(two, "acme")) == ("moved", "active")
    assert exported(two, "acme") and head(conn) == 307 and leftovers(one, two) == []


def test_a_move_is_aborted_at_each_step(fleet, shards):
    one, two = shards
    conn = fleet.client("acme")
    for number, phase in enumerate(PHASES[:PHASES.index("activating")]):
        step_to(fleet, phase)
        fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
        assert leftovers(one, two) == [] and state(two, "acme") in (None, "moved")
        assert append(conn) == 301 + number

    # An erasure does not reach the copy that the last one left.
    hints = []
    fleet.admin.add_notice_handler(lambda notice: hints.append(notice.message_hint))
    fleet.admin.execute("SELECT eventloom_router.erase_stream('acme', 'filled-1', 'asked')")
    assert "delete_old_copies" in hints[-1]
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert (two.execute("TABLE eventloom.events"), head(conn)) == ([], 308)


def test_old_copies_go_on_request_or_with_the_tenant_unless_it_is_on_hold(fleet, shards):
    move(fleet, server="west")
    own, idle = fleet.database_of("acme"), fleet.client("acme")
    assert append(idle) == 301
    move(fleet, "two")
    decide = "SELECT eventloom.decide_retention('acme', 'delete', 'left', now() + %s::interval)"
    fleet.admin.execute(decide, ["1 day"])
    with raises_sqlstate("LM009", "on hold"):
        fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert exists(own)

    fleet.admin.execute(decide, [None])
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    # The route that this session remembers leads to a database that is gone.
    assert not exists(own) and append(idle) == 302

    move(fleet, server="east")
    own = fleet.database_of("acme")
    fleet.admin.execute("SELECT eventloom_router.suspend_tenant('acme')")
    fleet.admin.execute("CALL eventloom_router.delete_tenant('acme')")
    assert not exists(own)
    assert [db.value("SELECT count(*) FROM eventloom.events") for db in shards] == [0, 0]


def test_a_hand_over_that_the_router_forgot_is_finished_and_not_aborted(fleet, shards):
    one, two = shards
    step_to(fleet, "switching")
    with fleet.admin.transaction(force_rollback=True):
        step(fleet)
    assert (state(one, "acme"), state(two, "acme")) == ("moved", "moved")
    with raises_sqlstate("LM009", "cannot be aborted"):
        fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
    # Either copy may be the only one, and neither can be built into a read model.
    two.execute("CREATE FUNCTION noop(e eventloom.envelope) RETURNS void LANGUAGE sql AS ''")
    with raises_sqlstate("LM009", "being switched"):
        two.execute("SELECT eventloom.create_projection('p', 1, 'noop', 'inline')")
    with raises_sqlstate("LM009", "being switched"):
        two.execute("SELECT eventloom._discard_batch('acme', true)")
    move(fleet)
    assert append(fleet.client("acme")) == 301 and leftovers(one, two) == []


def test_an_open_append_delays_the_fence_but_not_for_ever(fleet, shards):
    one, two = shards
    fleet.router.execute("SELECT eventloom_router.add_server('east', 20, 4, '2 s')")
    step_to(fleet, "switching")
    with one.connect() as slow, slow.transaction():
        slow.execute("""SELECT eventloom.append(eventloom.set_tenant('acme'), 's', 'any', NULL,
                                                '{"type": "T"}')""")
        with raises_sqlstate("55P03"):
            step(fleet)
    assert append(fleet.client("acme")) == 302
    move(fleet)
    assert exported(two, "acme") and head(fleet.client("acme")) == 302


def test_a_move_is_aborted_while_its_target_is_down(fleet, shards):
    one, two = shards
    with two.connect() as blocker:
        step_to(fleet, "subscribing")
        # The copy of this table stops with its own slot made.
        blocker.execute("""BEGIN; INSERT INTO eventloom.event_tags VALUES ('acme', 't1', 1)""")
        step(fleet)
        wait_until(lambda: two.execute("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert len(one.execute("TABLE eventloom._move_slots")) > 1
        two.server.kill()
        blocker.close()
    said = notices(fleet.admin)
    fleet.admin.execute("SELECT eventloom_router.abort_move('acme')")
    assert leftovers(one) == [] and "cannot be reached" in said[-1]
    assert append(fleet.client("acme")) == 301

    two.server.start()
    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert leftovers(one, two) == [] and two.execute("TABLE eventloom.events") == []


def test_a_move_that_has_lost_its_slot_or_its_subscription_starts_again(fleet, shards):
    one, two = shards
    said = notices(fleet.admin)
    step_to(fleet, "catching_up")
    for db, cause in ((one, "lost the replication slot"), (two, "subscription is gone")):
        db.execute("SELECT eventloom._drop_replication('acme')" if db is two else """
            SELECT pg_terminate_backend(active_pid, 60000), pg_drop_replication_slot(slot_name)
            FROM eventloom._move_slots WHERE slot_name ^@ 'eventloom'""")
        append(fleet.client("acme"))
        wait_until(lambda: step(fleet) and phase_of(fleet) == "preparing")
        assert cause in said[-1]
        step_to(fleet, "catching_up")
    before = exported(one, "acme")
    move(fleet)
    assert exported(two, "acme") == before and leftovers(one, two) == []


def test_two_sessions_that_make_one_move_both_finish(fleet, shards):
    with ThreadPoolExecutor(2) as pool, writers(fleet) as acknowledged:
        list(pool.map(lambda _: move(fleet, "two"), range(2)))
    assert_stored(fleet, acknowledged, 300)
    assert phase_of(fleet) is None and leftovers(*shards) == []


def test_a_move_within_the_router_s_own_server(servers):
    """A new slot waits for the server's open transactions, which must not be the router's."""
    east = servers[1]
    fleet = Fleet(east, east=east)
    one, two = two_shards(fleet, "east", "east")
    said = notices(fleet.admin)
    fleet.admin.execute("SET statement_timeout = '2 min'")
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'two')")
    assert not [line for line in said if "fence" in line]
    assert append(fleet.client("acme")) == 301 and leftovers(one, two) == []
    fleet.router.drop()


def test_without_logical_replication_the_pause_is_longer(fleet):
    with target_server(wal_level="replica") as plain:
        fleet.add_server("plain", plain)
        one, two = two_shards(fleet, "plain", "west")
        one.execute("""SELECT eventloom.append(eventloom.set_tenant('acme'), 'big', 'any', NULL,
            jsonb_build_object('type', 'T', 'data', repeat('x', 50000)))
            FROM generate_series(1, 100)""")
        said = notices(fleet.admin)
        with writers(fleet) as acknowledged:
            fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'two')")
        assert_stored(fleet, acknowledged, 400)
        assert "pause for the whole copy: the source's wal_level is not logical" in said[0]
        assert leftovers(one, two) == []


def test_the_state_grants_decisions_and_erasures_travel(fleet, shards):
    one, two = shards
    local = one.create_role("eventloom_reader")
    one.execute(f"""SELECT eventloom.grant_tenant('acme', 'schema_owner'),
                           eventloom.grant_tenant('acme', '{local}'),
                           eventloom.erase_stream('acme', 'filled-1', 'asked')""")
    step_to(fleet, "switching")
    one.execute("SELECT eventloom.decide_retention('acme', 'retain', 'law', '2999-01-01')")
    fleet.admin.execute("SELECT eventloom_router.suspend_tenant('acme')")
    said = notices(fleet.admin)
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme')")
    assert state(two, "acme") == "suspended" and [line for line in said if local in line]
    assert two.execute("SELECT role::text FROM eventloom.tenant_grants") == [("schema_owner",)]
    erasures = "SELECT * FROM eventloom.audit WHERE action = 'erase_stream'"
    for query in ("TABLE eventloom.retention_decisions", erasures):
        assert two.execute(query) == one.execute(query) != []

    two.execute("SELECT eventloom.revoke_tenant('acme', 'schema_owner')")
    move(fleet, "one")
    assert one.execute("TABLE eventloom.tenant_grants") == [] and len(one.execute(erasures)) == 1


def test_the_source_s_password_is_in_no_log_or_message(fleet, shards):
    one, two = shards
    two.execute(f"ALTER DATABASE {two.name} SET log_statement = 'all'")
    said = notices(fleet.admin)
    fleet.admin.execute("SET debug_print_plan = on; SET client_min_messages = log")
    fleet.admin.add_notice_handler(lambda notice: said.append(notice.message_detail or ""))
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'two')")
    log = two.server.log_text()
    assert "_get_ready" in log and "password=" not in log + "".join(said)
