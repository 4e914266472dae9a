"""The recipes of docs/router-recovery.md: failover, adoption, and shards that were restored."""

import re

import pytest

from harness import Database, raises_sqlstate
from harness.fleet import SERVICE, Fleet, target_server

from .calls import append, notices, state
from .recovery import LEFTOVERS, MANUAL, call, heads, populate, reconcile, start_afresh, step_to

pytestmark = pytest.mark.slow

BLOCKS = re.findall(r"^```sql\n-- as shop_owner\n(.*?)^```$", MANUAL, re.MULTILINE | re.DOTALL)


def recipe(words):
    [block] = [block for block in BLOCKS if words in block]
    return block


def back_up(db):
    """Returns a function that puts the database back as it is now."""
    path = db.server.directory / f"{db.name}.dump"
    db.server.run("pg_dump", "-Fc", "-f", path, db.name)

    def put_back():
        db.drop()
        db.server.run("pg_restore", "--exit-on-error", "--create", "-d", "postgres", path)
    return put_back


def test_a_standby_that_lags_is_promoted(fleet, make_server):
    primary = make_server()
    routed = Fleet(primary, **fleet.targets)
    one, two = populate(routed)
    step_to(routed, "two", "catching_up")
    standby = primary.standby()
    primary.wait_for_replay(standby)
    standby.stop()
    call(routed, "CALL move_tenant('acme')")
    own = routed.provision_tenant("late", "west")
    routed.admin.execute(recipe("decide_retention"))
    assert heads(routed, "acme", "late") == [101, 1]
    primary.kill()

    standby.start()
    standby.promote()
    routed.router = Database(standby, routed.router.name)
    routed.admin = routed.router.connect(routed.admin_role)
    routed.router.execute("SELECT eventloom_router.add_server('east', 20, 4, '2 s')")
    assert heads(routed, "other") == [101]
    for tenant in ("acme", "late"):
        with raises_sqlstate("LM005"):
            heads(routed, tenant)
    with raises_sqlstate("LM009"):
        call(routed, "abort_move('acme')")
    with raises_sqlstate("23505"):
        routed.create_tenant("late")
    fleet.targets["west"].stop()
    with raises_sqlstate("08001"):
        routed.create_tenant("late")
    fleet.targets["west"].start()

    assert {row[:3] for row in routed.admin.execute(recipe("reconcile()"))} == {
        ("database", own.name, "added"), ("placement", "late", "added"),
        ("placement", "acme", "changed"), ("move", "acme", "removed"),
        ("old copy", "acme", "added"), ("decision", "acme", "changed")}
    assert reconcile(routed) == set()
    assert heads(routed, "acme", "late") == [102, 2]
    with raises_sqlstate("LM009", "retain"):
        call(routed, "CALL delete_old_copies('acme')")
    assert [shard.value(LEFTOVERS) for shard in (one, two)] == [0, 0]


def test_a_server_that_holds_tenants_fails_over(fleet):
    with target_server() as north:
        fleet.add_server("north", north)
        fleet.add_shard("one", "north")
        fleet.create_tenant("other")
        fleet.provision_tenant("acme", "north")
        client = fleet.client("acme")
        assert (append(client), heads(fleet, "other")) == (1, [1])
        standby = north.standby()
        north.wait_for_replay(standby)
        north.kill()
        standby.promote()
        assert reconcile(fleet) == {("server", "north", "unreachable")}

        fleet.router.execute(f"""ALTER SERVER north OPTIONS (SET port '{standby.port}');
                                 SELECT eventloom_router.add_server('north', 20, 4)""")
        assert (append(client), heads(fleet, "other"), reconcile(fleet)) == (2, [2], set())


def test_a_router_of_another_name_is_told_its_fleet(fleet):
    fleet.provision_tenant("acme", "east")
    name = fleet.router.value("SELECT id::text FROM eventloom_router.fleet")
    heir = Fleet(fleet.router.server, **fleet.targets)
    assert ("fleet", name, "unclaimed") in reconcile(heir)
    for bad, sqlstate in (("east/postgres", "42704"), (None, "22004")):
        with raises_sqlstate(sqlstate):
            reconcile(heir, bad)
    adopt = re.sub(r"[-0-9a-f]{36}", name, recipe("adopt"))
    assert ("placement", "acme", "added") in [row[:3] for row in heir.admin.execute(adopt)]
    assert heads(heir, "acme") == [1]
    heir.router.drop()


def test_a_source_is_restored_in_the_middle_of_the_switch(fleet):
    one, two = populate(fleet)
    put_back = back_up(one)
    heads(fleet, "acme")
    step_to(fleet, "two", "activating")
    one.execute("SELECT eventloom._drop_replication('acme')")
    put_back()
    with raises_sqlstate("LM009", "out of date"):
        call(fleet, "CALL move_tenant('acme')")
    assert reconcile(fleet) == {("placement", "acme", "conflict")}

    fleet.admin.execute(recipe("keep_copy"))
    assert (state(one, "acme"), state(two, "acme")) == ("moved", "suspended")
    call(fleet, "activate_tenant('acme')")
    assert (reconcile(fleet), heads(fleet, "acme", "other")) == (set(), [102, 101])
    assert [shard.value(LEFTOVERS) for shard in (one, two)] == [0, 0]


def test_an_old_copy_with_more_events_is_kept_until_the_operator_chooses(fleet):
    one, two = populate(fleet)
    put_back = back_up(one)
    call(fleet, "CALL move_tenant('acme', 'two')")
    heads(fleet, "acme")
    call(fleet, "CALL move_tenant('acme', 'one')")
    put_back()
    with raises_sqlstate("LM009", "more events"):
        call(fleet, "CALL delete_old_copies('acme')")
    assert reconcile(fleet) == {("placement", "acme", "conflict")}

    call(fleet, "keep_copy('acme', 'one')")
    assert reconcile(fleet) == set()
    call(fleet, "_discard_step('acme')")
    assert two.value("SELECT count(*) FROM eventloom.events") == 101
    with raises_sqlstate("LM009", "no whole copy"):
        call(fleet, "keep_copy('acme', 'two')")
    call(fleet, "CALL delete_old_copies('acme')")
    assert two.value("SELECT count(*) FROM eventloom.events") == 0

    warnings = notices(fleet.admin)
    fleet.targets["east"].stop()
    fleet.admin.execute(recipe("decide_retention"))
    assert warnings == ['the decision has not reached the live copy of tenant "acme"']
    fleet.targets["east"].start()
    assert reconcile(fleet) == {("decision", "acme", "changed")}
    assert one.value("SELECT decision FROM eventloom.retention_decisions") == "retain"


def test_a_restored_database_gets_its_rights_back(fleet):
    own = fleet.provision_tenant("acme", "east")
    rights = """SELECT has_database_privilege('public', oid, 'CONNECT'), datconnlimit
                FROM pg_database WHERE datname = current_database()"""
    lose_rights = f"""REVOKE ALL ON DATABASE {own.name} FROM {SERVICE};
                      GRANT CONNECT ON DATABASE {own.name} TO PUBLIC;
                      ALTER DATABASE {own.name} CONNECTION LIMIT -1"""
    own.execute(lose_rights)
    assert reconcile(fleet) == {("database", own.name, "changed")}
    assert own.execute(rights) == [(False, 4)]

    own.execute(lose_rights)
    start_afresh(fleet)
    reconcile(fleet)
    assert (reconcile(fleet), heads(fleet, "acme")) == (set(), [1])
    assert own.execute(rights) == [(False, 4)]


def test_a_restored_shard_has_what_was_erased_and_deleted_since(fleet):
    one, _ = populate(fleet)
    put_back = back_up(one)
    erase = "erase_stream('acme', 'filled-1', 'asked to')"
    for statement in (erase, "suspend_tenant('other')", "decide_retention('other', 'delete', 'x')",
                      "CALL delete_tenant('other')"):
        call(fleet, statement)
    assert reconcile(fleet) == set()
    put_back()
    assert reconcile(fleet) == {("erasure", "acme", "unfinished"),
                                ("placement", "other", "conflict")}
    with raises_sqlstate("LM005"):
        heads(fleet, "other")

    call(fleet, erase)
    call(fleet, "keep_copy('other', 'one')")
    assert (reconcile(fleet), heads(fleet, "other")) == (set(), [101])


def test_a_restored_shard_has_what_was_redacted_since(fleet):
    def redact(tenant, query, paths="{/metadata/ip}"):
        fleet.admin.execute("SELECT eventloom_router.redact_events(%s, %s, %s, 'asked to', "
                            "remove_tags => '{t1}')", [tenant, query, paths])

    one, _ = populate(fleet)
    tagged = '{"tags": ["t1"]}'
    redact("other", tagged)
    redact("acme", tagged)
    fleet.client("acme").execute("""SELECT eventloom_router.append('s', 0, NULL,
        '{"type": "A", "tags": ["t1", "t2"], "metadata": {"ip": "secret"}}')""")
    put_back = back_up(one)
    redact("acme", tagged)
    redact("acme", tagged)
    assert reconcile(fleet) == set()

    put_back()
    [detail] = [detail for kind, _, _, detail in call(fleet, "reconcile()") if kind == "redaction"]
    assert "/metadata/ip" in detail and "sha256:" in detail and '"t1"' not in detail

    # A narrower query does not make up for it, and more paths do no harm.
    redact("acme", '{"tags": ["t1", "t3"]}')
    assert reconcile(fleet) == {("redaction", "acme", "unfinished")}
    redact("acme", tagged, "{/data/name, /metadata/ip}")
    assert reconcile(fleet) == set()
    assert one.execute("SELECT metadata FROM eventloom.events WHERE stream = 's'") == [
        ({"ip": None},)]


def test_a_lost_tenant_is_not_created_over_its_old_copy(fleet):
    _, two = populate(fleet)
    call(fleet, "CALL move_tenant('acme', 'two')")
    two.drop()
    call(fleet, "remove_shard('two', lost => true)")
    with raises_sqlstate("LM009", "old copy"):
        fleet.create_tenant("acme", "one")
    warnings = notices(fleet.admin)
    fleet.provision_tenant("acme", "west")
    assert 'tenant "acme" starts empty, although it has old copies' in warnings
