"""Rules, upcasters, redaction and positions in the log, through the router and across moves."""

import json

import pytest

from harness import raises_sqlstate, release
from harness.fleet import OWNER, Fleet, old_router_is_available, target_server

from .calls import append, notices
from .moving import leftovers, move, phase_of, step_to
from .recipes import recipe
from .recovery import call, reconcile
from .test_backups import RESTORE, delete, export

SIGN_UP = json.dumps({"type": "SignedUp", "data": {"email": "ann@example.com", "plan": 1},
                      "tags": ["user:ann@example.com", "web"]})
REDACT = """SELECT eventloom_router.redact_events('acme', '{"tags": ["user:ann@example.com"]}',
                '{/data/email}', 'asked', remove_tags => '{user:ann@example.com}')"""
REDACTED = [({"email": None, "plan": 1}, ["web"])]


def rows(conn, query, *arguments):
    return conn.execute(query.replace("@.", "eventloom_router."), arguments).fetchall()


def write(conn, stream, type, data):
    return rows(conn, "SELECT type, data FROM @.append(%s, 'any', NULL, %s)",
                stream, json.dumps({"type": type, "data": data}))


def sign_up(fleet, tenant="acme", event=SIGN_UP):
    """Returns whether it was a retry."""
    [(retried,)] = rows(fleet.client(tenant), "SELECT was_idempotent_replay "
                        "FROM @.append('ann', 0, 'sign-up', %s)", event)
    return retried


def ann(fleet, tenant="acme"):
    return rows(fleet.client(tenant), "SELECT data, tags FROM @.read_stream('ann')")


def define_payments(fleet):
    fleet.router.execute("SELECT eventloom_router.migrate('schema', %s)",
                         [f"GRANT CREATE ON SCHEMA public TO {OWNER}"])
    done = fleet.router.execute(recipe("'payments'"))
    assert {row[2] for row in done} == {"applied"}


@pytest.fixture
def shard(fleet):
    shard = fleet.add_shard("one", "east")
    for tenant in ("acme", "globex"):
        fleet.create_tenant(tenant)
        sign_up(fleet, tenant)
    return shard


@pytest.fixture
def target(fleet, shard):
    target = fleet.add_shard("two", "west")
    call(fleet, "shard_readiness('one', 2)")
    return target


def test_backward_reads_and_moments(fleet, shard):
    client = fleet.client("acme")
    for _ in range(4):
        append(client)

    def offsets(read):
        return [offset for (offset,) in rows(client, f"SELECT tenant_offset FROM @.{read}")]

    assert offsets("read_log(backward => true)") == [5, 4, 3, 2, 1]
    assert offsets("read_log(1, 2, 4, backward => true)") == [4, 3]
    assert offsets("read_log(3, backward => false)") == [4, 5]
    assert offsets("""read_query('{"types": ["T"]}', backward => true, up_to => 3)""") == [3, 2]
    assert offsets("""read_query('{"types": ["T"]}', up_to => 3)""") == [2, 3]
    assert offsets("read_log(4, 9, NULL, NULL, NULL, NULL, 'acme')") == [5]
    assert offsets("_read_log_0_1(4)") == [5]

    client.execute("SET TimeZone = 'Asia/Kathmandu'")
    assert rows(client, "SELECT @.offset_at(recorded_at), @.offset_at(recorded_at - interval "
                        "'1 microsecond') FROM @.read_log()") == [(n + 1, n) for n in range(5)]
    assert rows(fleet.client("globex"), "SELECT @.offset_at('infinity')") == [(1,)]
    for other in ("offset_at(now(), 'globex')", "read_log(tenant => 'globex', backward => true)"):
        with raises_sqlstate("LM004"):
            rows(client, f"SELECT @.{other}")


def test_a_position_that_a_restore_took_away(fleet, shard):
    shard.execute("SELECT eventloom.create_projection('mailer', 1, mode => 'external')")
    client = fleet.client("acme")
    export(fleet)
    append(client)
    [(kept,), (lost,)] = rows(client, "SELECT event_id FROM @.read_log()")
    fleet.admin.execute(RESTORE)
    for _ in range(2):
        append(client)
    for use in ("read_log({}, after_event_id => %s)",
                """read_query('{{"types": ["T"]}}', {}, after_event_id => %s)""",
                "wait_for_events({}, '0 s', after_event_id => %s)",
                "wait_for_projection('mailer', 1, {}, '0 s', after_event_id => %s)"):
        assert rows(client, f"SELECT @.{use.format(1)}", kept)
        with raises_sqlstate("LM011") as raised:
            rows(client, f"SELECT @.{use.format(2)}", lost)
        assert raised.error.diag.message_detail == "offset=2 head=3"


def test_a_migration_spreads_rules_and_upcasters(fleet, shard):
    define_payments(fleet)
    fleet.provision_tenant("late", "west")
    for tenant in ("acme", "late"):
        client = fleet.client(tenant)
        with raises_sqlstate("LM010", "PaidInCents"):
            write(client, "till", "PaidInCents", {"cents": 0})
        with raises_sqlstate("LM010"):
            rows(client, "SELECT @.schedule_append('k', now(), 'till', 'any', %s)",
                 json.dumps({"type": "PaidInCents", "data": {"cents": 0}}))
        assert write(client, "till", "Paid", {"amount": 2}) == [("Paid", {"amount": 2})]
        for read in ("read_stream('till')", "load_stream('till')",
                     "read_log(types => '{PaidInCents}', backward => true)",
                     """read_query('{"types": ["PaidInCents"]}')"""):
            assert rows(client, f"SELECT type, data FROM @.{read}") == [
                ("PaidInCents", {"cents": 200})]

    fleet.admin.execute("SELECT eventloom.require_event_types(true)")
    assert write(client, "till", "Undefined", {})


def test_a_redaction_and_its_audits(fleet, shard):
    with raises_sqlstate("42501"):
        fleet.client("acme").execute(REDACT)
    with raises_sqlstate("22023", "restricts nothing"):
        call(fleet, "redact_events('acme', '{}', '{/data/email}', 'asked')")
    with raises_sqlstate("LM005"):
        fleet.admin.execute(REDACT.replace("acme", "nobody"))
    assert [rows(fleet.admin, REDACT) for _ in range(2)] == [[(1,)], [(0,)]]
    assert ann(fleet) == REDACTED != ann(fleet, "globex")
    assert fleet.router.execute("""
        SELECT actor, detail -> 'events' FROM eventloom.audit WHERE action = 'redact_events'
        ORDER BY acted_at""") == [(fleet.admin_role, 1), (fleet.admin_role, 0)]
    assert shard.execute("""SELECT DISTINCT detail ->> 'actor' FROM eventloom.audit
                            WHERE detail ->> 'action' = 'redact_events'""") == [(fleet.admin_role,)]
    for db in (fleet.router, shard):
        assert db.execute("SELECT a::text FROM eventloom.audit a WHERE a::text ~ 'ann@'") == []


@pytest.mark.slow
def test_a_deleted_tenant_comes_back_without_what_was_redacted(fleet, shard):
    export(fleet)
    fleet.admin.execute(REDACT)
    delete(fleet)
    # As if its database had been dropped: only the router remembers the redaction.
    shard.execute("SET session_replication_role = replica; DELETE FROM eventloom.audit")
    fleet.admin.execute(RESTORE)
    call(fleet, "activate_tenant('acme')")
    assert (ann(fleet), reconcile(fleet)) == (REDACTED, set())


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_redaction_moves_with_its_tenant(fleet, shard, target, when):
    export(fleet)
    if when == "during":
        step_to(fleet, "switching")
    # Directly, so that the target can learn of it only from the move.
    shard.execute(REDACT.replace("eventloom_router", "eventloom"))
    [(event_id,)] = rows(fleet.client("acme"), "SELECT event_id FROM @.read_stream('ann')")
    move(fleet, "two")

    assert fleet.database_of("acme").name == target.name and ann(fleet) == REDACTED
    assert target.execute("SELECT tag FROM eventloom.event_tags") == [("web",)]
    assert rows(fleet.client("acme"), "SELECT type FROM @.read_log(1, after_event_id => %s)",
                event_id) == [("$redacted",)]
    assert sign_up(fleet) is True
    with raises_sqlstate("LM002"):
        sign_up(fleet, event=SIGN_UP.replace('"plan": 1', '"plan": 2'))
    fleet.admin.execute(RESTORE)
    assert ann(fleet) == REDACTED != ann(fleet, "globex")


@pytest.mark.slow
def test_an_old_copy_keeps_the_values(fleet, shard, target):
    call(fleet, "redact_events('acme', NULL, '{/data/plan}', 'asked', 'ann')")
    step_to(fleet, "activating")
    assert "redaction" not in {kind for kind, _, _ in reconcile(fleet)}
    move(fleet)
    said = notices(fleet.admin)
    fleet.admin.execute(REDACT)
    assert said == ['old copies of tenant "acme" may still have the values']
    assert reconcile(fleet) == set()
    call(fleet, "keep_copy('acme', 'one')")
    assert [detail.count("/data/email") for kind, _, _, detail in call(fleet, "reconcile()")
            if kind == "redaction"] == [1]


@pytest.mark.slow
def test_a_move_is_refused_while_the_definitions_differ(fleet, shard, target):
    for change, named in (("define_event_type('A')", '"A"'),
                          ("define_event_type('A', '$.n > 0')", "rule"),
                          ("create_upcaster('Old', 'A')", '"Old"'),
                          ("require_event_types(true)", "defined types")):
        shard.execute(f"SELECT eventloom.{change}")
        with raises_sqlstate("LM009", named):
            move(fleet, "two")
        assert (phase_of(fleet), leftovers(shard, target)) == (None, [])
        target.execute(f"SELECT eventloom.{change}")
    # Its event has no defined type, and moves all the same.
    move(fleet, "two")
    assert fleet.database_of("acme").name == target.name and sign_up(fleet) is True


@pytest.mark.slow
@pytest.mark.skipif(not release.is_available(), reason=release.MISSING)
def test_a_shard_of_the_release_takes_the_old_calls_and_names_the_cure(make_server):
    with target_server(installation=release.install_release()) as behind:
        fleet = Fleet(make_server(), behind=behind)
        shard = fleet.add_shard("one", "behind")
        shard.execute("SELECT eventloom.create_projection('mailer', 1, mode => 'external')")
        fleet.create_tenant("acme")
        sign_up(fleet)
        client = fleet.client("acme")
        old = ["read_log()", "read_log(0, 9, NULL, NULL, NULL, NULL, 'acme')", "_read_log_0_1()",
               "read_log(tenant => 'acme')", "read_log(backward => false, after_event_id => NULL)",
               """read_query('{"tags": ["web"]}')""", """read_query('{}', 0, 9, 'acme')""",
               "wait_for_events(0)", "wait_for_events(0, '1 s', 'acme')",
               "wait_for_projection('mailer', 1, 1, '0 s')",
               "wait_for_projection('mailer', 1, 1, '0 s', after_event_id => NULL)"]
        answers = [rows(client, f"SELECT * FROM @.{use}") for use in old]
        assert [len(answer) for answer in answers] == [1] * len(old)
        [(event_id,)] = rows(client, "SELECT event_id FROM @.read_log()")
        checked = f"after_event_id => '{event_id}'"
        new = ["offset_at(now())", "read_log(backward => true)", "read_query('{}', up_to => 1)",
               f"read_log(1, {checked})", f"wait_for_events(1, '0 s', {checked})",
               f"wait_for_projection('mailer', 1, 1, '0 s', {checked})"]
        for use in new:
            with raises_sqlstate("55000", "UPDATE"):
                rows(client, f"SELECT @.{use}")
        with raises_sqlstate("55000", "UPDATE"):
            fleet.admin.execute(REDACT)

        release.install_checkout_over(behind.installation)
        assert fleet.router.execute("""SELECT outcome FROM eventloom_router.migrate(
            'update', 'ALTER EXTENSION eventloom UPDATE')""") == [("applied",)]
        client = fleet.client("acme")
        assert [rows(client, f"SELECT * FROM @.{use}") for use in old] == answers
        for use in new:
            rows(client, f"SELECT @.{use}")
        assert rows(fleet.admin, REDACT) == [(1,)]
        assert behind.take_faults() == []


@pytest.mark.slow
@pytest.mark.skipif(not release.is_available(), reason=release.MISSING)
def test_views_on_routed_reads_outlast_the_router_s_update(make_server, request):
    if not old_router_is_available():
        pytest.skip("PL/Proxy is not installed")
    home = make_server(release.install_release())
    # A server of its own: to later tests, this router's unmarked shard would be unclaimed.
    east = target_server()
    request.addfinalizer(east.close)
    fleet = Fleet(home, east=east)
    fleet.add_shard("one", "east")
    fleet.create_tenant("acme")
    sign_up(fleet)
    fleet.router.execute(f"""
        CREATE VIEW ends AS SELECT l.tenant_offset, q.type, eventloom_router.wait_for_events(0)
        FROM eventloom_router.read_log() l, eventloom_router.read_query('{{"tags": ["web"]}}') q;
        GRANT SELECT ON ends TO {fleet.app_role}""")
    release.install_checkout_over(home.installation)
    for extension in ("eventloom", "eventloom_router"):
        assert rows(fleet.client("acme"), "TABLE ends") == [(1, "SignedUp", 1)]
        fleet.router.execute(f"ALTER EXTENSION {extension} UPDATE")
    client = fleet.client("acme")
    assert rows(client, "TABLE ends") == [(1, "SignedUp", 1)]
    assert rows(client, "SELECT @.offset_at(now()) FROM @.read_log(backward => true)") == [(1,)]
    assert fleet.router.value(REDACT, user=fleet.admin_role) == 1
