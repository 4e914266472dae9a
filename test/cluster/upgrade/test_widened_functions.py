"""What was written for the release's read_log, read_query and wait_for_events keeps working."""

import pytest

from harness import raises_sqlstate, release

from . import old_store
from .versions import update, version

pytestmark = pytest.mark.slow

SIGNATURES = ["read_log(bigint, bigint, bigint, text[], text[], text, text)",
              "read_query(jsonb, bigint, bigint, text)", "wait_for_events(bigint, interval, text)"]

STORE = """
    CREATE EXTENSION eventloom;
    CREATE ROLE clerk LOGIN IN ROLE eventloom_writer;
    CREATE ROLE chosen LOGIN IN ROLE eventloom_reader;
    SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('1'),
           eventloom.create_tenant('other');
    SELECT eventloom.grant_tenant('1', 'clerk'), eventloom.grant_tenant('1', 'chosen');
    SELECT eventloom.append(eventloom.set_tenant(t), 's', 0, NULL,
                            '[{"type": "A", "tags": ["t"]}, {"type": "B"}, {"type": "A"}]')
    FROM unnest('{1, other}'::text[]) t;
    CREATE DOMAIN tenant_name AS text;"""

# Each with the offsets that it gives.
SHORT_CALLS = {
    "read_log()": [1, 2, 3],
    "read_log(1, 1)": [2],
    "read_log(types => '{A}')": [1, 3],
    """read_query('{"tags": ["t"]}')""": [1],
    "read_query('[]', max_count => 2)": [1, 2],
    "wait_for_events(0)": [3],
    "wait_for_events(0, '1 s')": [3],
}
WITH_A_TENANT = {
    "read_log(1, 10, NULL, NULL, NULL, NULL, {})": [2, 3],
    "read_log(tenant => {})": [1, 2, 3],
    "read_query('[]', 1, NULL, {})": [2, 3],
    "read_query('[]', tenant => {})": [1, 2, 3],
    "wait_for_events(0, '1 s', {})": [3],
    "wait_for_events(0, tenant => {})": [3],
}
TENANTS = ["'1'", "NULL", "'1'::text", "'1'::varchar", "'1'::name", "'1'::char(3)",
           "'1'::public.tenant_name", "eventloom.current_tenant()"]
CALLS = {**SHORT_CALLS, **{call.format(tenant): offsets for call, offsets in WITH_A_TENANT.items()
                           for tenant in TENANTS}}
NEW_CALLS = ["read_log(backward => true)", "read_query('[]', backward => true)",
             "wait_for_events(0, after_event_id => NULL)"]


def select(call):
    return f"SELECT tenant_offset FROM eventloom.{call} " + "tenant_offset" * ("wait" in call)


def offsets(conn, query, values=None, **options):
    return [offset for (offset,) in conn.execute(query, values, **options)]


@pytest.fixture
def db(old_server):
    """It has the release's schema, and a view and a function for each call."""
    db = old_server.create_database(extension=False)
    db.execute(STORE)
    db.execute(";".join(f"""CREATE VIEW view_{n} WITH (security_invoker) AS {select(call)};
                            CREATE FUNCTION body_{n}() RETURNS SETOF bigint
                            BEGIN ATOMIC {select(call)}; END""" for n, call in enumerate(CALLS)))
    db.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC")
    assert version(db) == release.VERSION
    return db


def queries():
    return [(query, wanted) for n, (call, wanted) in enumerate(CALLS.items())
            for query in (select(call), f"TABLE view_{n}", f"SELECT body_{n}()")]


def check_calls(conn, prepare=False):
    for query, wanted in queries():
        assert offsets(conn, query, prepare=prepare) == wanted, query

    # The driver leaves a string's type open, and that of None.
    for call, wanted in WITH_A_TENANT.items():
        for tenant in ("1", None):
            assert offsets(conn, select(call.format("%s")), [tenant], prepare=prepare) == wanted
        with raises_sqlstate("LM004"):
            conn.execute(select(call.format("%s")), ["other"], prepare=prepare)


def copy_of(db, target, dump):
    old_store.sample().copy_roles(db.server, target)
    db.server.run("pg_dump", "--format=custom", "--no-sync", "--file", dump, db.name)
    copy = target.create_database(extension=False)
    target.run("pg_restore", "--exit-on-error", "--dbname", copy.name, dump)
    return copy


def choose_who_may_call(db):
    db.execute(";".join(f"""REVOKE EXECUTE ON FUNCTION eventloom.{signature} FROM eventloom_reader;
                            GRANT EXECUTE ON FUNCTION eventloom.{signature} TO chosen"""
                        for signature in SIGNATURES))


def test_calls_views_and_prepared_statements_outlast_the_update(db):
    check_calls(db.connect("clerk"))
    release.install_checkout_over(db.server.installation)
    session = db.connect("clerk")
    session.prepared_max = 1000
    check_calls(session, prepare=True)
    for n, call in enumerate(WITH_A_TENANT):
        session.execute(f"PREPARE untyped_{n} AS {select(call.format('$1'))}")

    update(db)
    check_calls(session, prepare=True)
    for n, wanted in enumerate(WITH_A_TENANT.values()):
        assert offsets(session, f"EXECUTE untyped_{n}('1')") == wanted
    check_calls(db.connect("clerk"))
    assert [offsets(session, select(call)) for call in NEW_CALLS] == [[3, 2, 1], [3, 2, 1], [3]]


@pytest.mark.parametrize("updated", [False, True], ids=["of the release", "after the update"])
def test_a_dump_that_names_them_is_restored(updated, db, make_server, tmp_path):
    choose_who_may_call(db)
    if updated:
        release.install_checkout_over(db.server.installation)
        update(db)
    check_calls(copy_of(db, make_server(), tmp_path / "dump").connect("chosen"))


def test_views_and_function_bodies_keep_their_grants_and_revokes(db):
    choose_who_may_call(db)
    release.install_checkout_over(db.server.installation)
    update(db)
    check_calls(db.connect("chosen"))
    refused = db.connect("clerk")
    for n in range(len(CALLS)):
        for query in (f"TABLE view_{n}", f"SELECT body_{n}()"):
            with raises_sqlstate("42501"):
                refused.execute(query)


@pytest.mark.parametrize("way", ["update", "dump", "update and dump"])
def test_a_revoke_still_refuses_every_call(way, db, make_server, tmp_path):
    choose_who_may_call(db)
    if "update" in way:
        release.install_checkout_over(db.server.installation)
        update(db)
    if "dump" in way:
        db = copy_of(db, make_server(), tmp_path / "dump")
    check_calls(db.connect("chosen"))
    refused = db.connect("clerk")
    for query in [*(query for query, _ in queries()), *map(select, NEW_CALLS)]:
        with raises_sqlstate("42501"):
            refused.execute(query)
