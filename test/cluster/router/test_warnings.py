"""What a tenant's database warns of reaches the administrator who called through the router."""

import pytest

from harness import raises_sqlstate
from harness.fleet import OWNER, as_owner

from .calls import append
from .moving import move
from .recovery import call, populate

MISSPELT = "redact_events('acme', NULL, '{/data/emial}', 'asked', 'ann')"

CHATTY = """
CREATE FUNCTION public.chatty(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE NOTICE 'passing';
    RAISE WARNING USING ERRCODE = '01X01', DETAIL = e.tenant, MESSAGE = format(
        'event %s of %s', e.tenant_offset, $text$ '%s" \\ $text$);
END $$;
SELECT eventloom.create_projection('chatty', 1, 'public.chatty', 'inline', '{F}')"""


@pytest.fixture
def shards(fleet):
    made = populate(fleet)
    append(fleet.client("acme"), "ann", data={"email": "ann@example.com"})
    yield made
    for db in made:
        db.execute("SELECT eventloom._drop_replication('acme')")


def heard(conn, statement):
    told = []

    def keep(notice):
        told.append((notice.severity_nonlocalized, notice.sqlstate, notice.message_primary,
                     notice.message_detail, notice.message_hint))

    conn.add_notice_handler(keep)
    try:
        [(answer,)] = conn.execute(f"SELECT {statement}")
        return None if answer == "" else answer, told    # a void is either
    finally:
        conn.remove_notice_handler(keep)


def routed(fleet, statement):
    return heard(fleet.admin, f"eventloom_router.{statement}")


def assert_as_direct(fleet, statement, warning):
    """The same answer and messages as in the tenant's database; the warning is among them."""
    with fleet.database_of("acme").connect() as conn, conn.transaction(force_rollback=True):
        direct = heard(conn, f"eventloom.{statement}")
    assert routed(fleet, statement) == direct
    assert any(warning in told[2] for told in direct[1])


def migrate(fleet, statements):
    assert {result for (result,) in fleet.router.execute(
        "SELECT result FROM eventloom_router.migrate('change', %s) m (a, b, result)",
        [f"GRANT CREATE ON SCHEMA public TO {OWNER}; {as_owner(statements)}"])} == {"applied"}


def test_a_misspelt_path(fleet, shards):
    assert_as_direct(fleet, MISSPELT, '"/data/emial"')
    assert routed(fleet, MISSPELT.replace("emial", "email")) == (1, [])


def test_a_value_that_an_upcaster_still_shows(fleet, shards):
    stored = shards[0].value("SELECT type FROM eventloom.events WHERE stream = 'ann'")
    migrate(fleet, f"""
        CREATE FUNCTION public.rename(data jsonb) RETURNS jsonb IMMUTABLE
        RETURN jsonb_build_object('mail', data -> 'email');
        SELECT eventloom.create_upcaster('{stored}', 'Newer', 'public.rename')""")
    assert_as_direct(fleet, MISSPELT.replace("emial", "mail"), "an upcaster still gives a value")


@pytest.mark.parametrize("moved", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_removals_leave(fleet, shards, moved):
    migrate(fleet, "SELECT eventloom.create_projection('outbox', 1, mode => 'external')")
    fleet.client("acme").execute("""SELECT eventloom_router.save_snapshot('filled-1', 50, '{}'),
                                           eventloom_router.save_checkpoint('outbox', 1, 0, 101)""")
    call(fleet, "truncate_stream('acme', 'filled-1', 51, 'old')")
    call(fleet, "set_expiry('f', '1 day', tenant => 'acme')")
    for tenant in ("acme", "other"):
        call(fleet, f"set_expiry('filled', '9 years', tenant => '{tenant}')")
    if moved:
        move(fleet, "two")
        call(fleet, "CALL delete_old_copies('acme')")

    for statement, warning in (
            ("redact_events('acme', NULL, '{/data}', 'asked', 'filled-1')", 'stream "filled-1"'),
            ("drop_expiry('filled', 'acme')", 'the rule for "f"'),
            ("replay_projection('acme', 'outbox', 1)", "history is missing")):
        assert_as_direct(fleet, statement, warning)
        assert routed(fleet, statement.replace("acme", "other"))[1] == []
    assert routed(fleet, "drop_expiry('filled', 'acme')") == (False, [])


def test_a_handler_s_warnings_are_passed_on_up_to_a_limit(fleet, shards):
    migrate(fleet, CHATTY)
    _, told = routed(fleet, "replay_projection('acme', 'chatty', 1)")
    assert told[:-1] == [("WARNING", "01X01", f"event {n} of  '%s\" \\ ", "acme", None)
                         for n in range(1, 21)]
    assert told[-1][2] == "80 more warnings were left out"


def test_a_failed_redaction_leaves_no_tag_in_a_log(fleet, shards):
    with raises_sqlstate("22023"):
        fleet.admin.execute("SELECT eventloom_router.redact_events('acme', NULL, '{no}', 'asked', "
                            "'ann', %s)", [["user:bea@example.com"]])
    for db in (fleet.router, shards[0]):
        assert "bea@" not in db.server.log_text()


def test_in_a_savepoint_and_with_the_caller_s_own_operator(fleet, shards):
    fleet.router.execute(f"GRANT CREATE ON SCHEMA public TO {fleet.admin_role}")
    fleet.admin.execute("""
        CREATE FUNCTION public.never(jsonb, jsonb) RETURNS boolean RETURN false;
        CREATE OPERATOR public.<> (LEFTARG = jsonb, RIGHTARG = jsonb, FUNCTION = public.never);
        SET search_path = public, pg_catalog""")
    with fleet.admin.transaction(), fleet.admin.transaction(force_rollback=True):
        answer, told = routed(fleet, MISSPELT)
    assert (answer, [each[1] for each in told]) == (0, ["25001", "01000"])
    assert '"/data/emial"' in told[1][2]
