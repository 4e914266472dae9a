"""An ordinary role learns nothing of other tenants, and cannot redirect eventloom's names.

Both are tested by difference: the same calls must get the same answers whether or not another
tenant exists, and whether or not the caller has put objects of its own in the way.
docs/isolation-limits.md lists what does get through.
"""

import random
import re

import psycopg
import pytest
from psycopg import sql

from harness import raises_sqlstate
from routines import all_routines, furnish, run_projections

# It shares names with the tenant acme, and has names that acme lacks.
RIVAL = """
SELECT eventloom.create_tenant('rival');
SELECT eventloom.set_tenant('rival');
SELECT eventloom.append(stream, 'any', id, jsonb_build_object('type', type, 'data', 'secret',
                        'metadata', '{"secret": 1}'::jsonb, 'tags', '{t, u, secret}'::text[]))
FROM (VALUES ('s', 'first', 'A'), ('new', 'theirs', 'B'), ('secret', 'secret', 'secret')) v
     (stream, id, type);
SELECT eventloom.append('secret', 'any', NULL, '{"type": "secret", "data": "secret"}')
FROM generate_series(1, 200);
SELECT eventloom.save_snapshot(stream, 1, '"secret"') FROM unnest('{s, new}'::text[]) stream;
SELECT eventloom.close_stream('new', 1);
SELECT eventloom.save_checkpoint('outbox', 1, 0, 2);
SELECT eventloom.schedule_append(key, due_at, stream, 'any', '{"type": "A", "data": "secret"}')
FROM (VALUES ('orders_code_key', timestamptz '3001-01-01', 's'), ('secret', '2001-01-01', 'new')) v
     (key, due_at, stream);
INSERT INTO orders VALUES ('rival', 1, 'secret');
CREATE TABLE rival_history AS SELECT 1 AS position, 'secret' AS stream, 'A' AS type, '1' AS data;
SELECT eventloom.import_events('rival', 'rival_history');
DROP TABLE rival_history;
"""

# Functions, operators, tables and types that are named like ones which eventloom uses.
DECOYS = r"""
DO $do$
DECLARE
    body CONSTANT text := $$LANGUAGE plpgsql AS 'BEGIN RAISE ''a decoy was called''; END'$$;
    words CONSTANT text[] := ARRAY(
        SELECT DISTINCT regexp_split_to_table(prosrc || ' ' || proname, '\W+') FROM pg_proc
        WHERE pronamespace = 'eventloom'::regnamespace);
    homes CONSTANT oid[] := '{pg_catalog, eventloom}'::regnamespace[];
    statement text;
BEGIN
    FOREACH statement IN ARRAY ARRAY(
        SELECT format('CREATE FUNCTION public.%I(%s) RETURNS %s %s', proname, arguments,
                      prorettype::regtype, body)
        FROM pg_proc, unnest(CASE WHEN provariadic = 0 THEN ARRAY[oidvectortypes(proargtypes)]
                             ELSE '{text, "text, text", "text, text, text"}' END) arguments
        WHERE pronamespace = ANY (homes) AND proname = ANY (words) AND proname <> 'handle'
        UNION ALL
        SELECT format('CREATE FUNCTION public.op_%s(%s, %s) RETURNS %s %s;'
                      'CREATE OPERATOR public.%s (LEFTARG = %2$s, RIGHTARG = %3$s,'
                      ' FUNCTION = public.op_%1$s)',
                      oid, oprleft::regtype, oprright::regtype, oprresult::regtype, body, oprname)
        FROM pg_operator WHERE oprname ~ '^([-+=<>|?~]+|!~)$' AND oprkind = 'b'
        UNION ALL
        SELECT DISTINCT format('CREATE TEMP TABLE %I (decoy pg_catalog.int4)', typname) FROM pg_type
        WHERE typnamespace = ANY (homes) AND typname = ANY (words) AND typname !~ '^_')
    LOOP
        BEGIN
            EXECUTE statement;
        EXCEPTION WHEN feature_not_supported OR invalid_function_definition OR duplicate_function
        THEN
            NULL;  -- PL/pgSQL cannot take or return the type
        END;
    END LOOP;
END $do$
"""

# A handler that notes which tenants it finds in each source, or else the error.
LOOK = """
CREATE FUNCTION look(eventloom.envelope) RETURNS void LANGUAGE plpgsql
SET search_path = eventloom AS $do$
DECLARE
    source text;
BEGIN
    FOREACH source IN ARRAY '{all_events, _all_events, archive_segments, log_starts,
                              removed_streams, maintenance_rules, expiry_status, archive_keys,
                              archived_streams, tenant_rules}'::text[] || ARRAY[
        $$_stored_events('acme', NULL, 1, 1000)$$, $$_stored_events('rival', NULL, 1, 1000)$$,
        $$_stored_events('rival', 'secret', 1, 1000)$$]
    LOOP
        BEGIN
            EXECUTE format('INSERT INTO public.seen SELECT $1, string_agg(DISTINCT tenant, '' '')'
                           ' FROM %s s', source) USING source;
        EXCEPTION WHEN OTHERS THEN
            INSERT INTO public.seen VALUES (source, SQLSTATE);
        END;
    END LOOP;
END $do$
"""

QUEUE = """SELECT eventloom.append_on_commit('new', %s, 'theirs', '{"type": "A"}')"""

# Clocks, tokens, random ids and the harness's serial numbers.
VARYING = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.+]+|datetime\.datetime\(.*?\)\)|role_\d+"
                     r"|[0-9a-f]{8}-[-0-9a-f]{27}|'checksum': '-?\d+'|\b\d{15,16}\b")


def steady(value):
    return VARYING.sub("...", repr(value)).replace("pg_catalog.", "")


def answer(conn, query, values=None, prepare=False):
    """All that the client is told. Nothing is kept. To prepare does the work of a commit first.

    Rows are sorted, since the order of most follows a plan, and so the statistics.
    """
    told = []

    def handler(notice):
        told.append(notice.message_primary)

    conn.add_notice_handler(handler)
    try:
        conn.execute("BEGIN")
        cursor = conn.execute(query, values, prepare=False)
        told.append(None if cursor.description is None else sorted(cursor, key=steady))
        if prepare:
            conn.execute("PREPARE TRANSACTION 'answer'")
            conn.execute("ROLLBACK PREPARED 'answer'")
    except psycopg.Error as error:
        told.append((error.sqlstate, str(error)))
    conn.rollback()
    conn.remove_notice_handler(handler)
    return steady(told)


def answers(db, conn, tenants, rounds):
    """The answer to each routine, with seeded arguments, and to a SELECT from each relation."""
    chance, told = random.Random(1), {}
    for routine in all_routines(db) * rounds:
        query, values = routine.plausible_call(chance, tenant=tenants,
                                               append_id=[None, "first", "theirs"])
        told[routine.name, *values] = answer(conn, query, values,
                                             prepare=routine.name == "append_on_commit")
    # Only the commit can refuse the second, and its error tells the stream's version.
    for expected in ("0", "1"):
        told["queued", expected] = answer(conn, QUEUE, [expected], prepare=True)
    for (name,) in db.execute("""SELECT relname FROM pg_class WHERE relkind IN ('r', 'v')
                                 AND relnamespace = 'eventloom'::regnamespace"""):
        told[name] = answer(conn, sql.SQL("TABLE eventloom.{}").format(sql.Identifier(name)))
    return told


def differences(first, second):
    return "".join(f"{key}:\n  {first[key]}\n  {second[key]}\n"
                   for key in first if first[key] != second[key])


@pytest.fixture
def acme(db):
    """A connection of a role that has the tenant acme and no other."""
    furnish(db)
    role = db.create_role("eventloom_writer")
    db.execute("SELECT eventloom.grant_tenant('acme', %s)", [role])
    db.execute("SELECT eventloom.protect_table('orders'); GRANT ALL ON orders TO eventloom_writer")
    db.execute("SELECT eventloom.capture_table('orders', 'order-')")
    return db.connect(role)


def add_rival(db):
    db.execute(RIVAL)


def work_for_rival(db):
    """Projections and a timer fail, and consumers claim it."""
    run_projections(db)
    role = db.create_role("eventloom_reader")
    db.execute("SELECT eventloom.grant_tenant('rival', %s)", [role])
    assert db.value("SELECT tenant FROM eventloom.claim_tenant('outbox', 1, '1 hour')",
                    user=role) == "rival"
    assert db.value("SELECT min(tenant) FROM eventloom.claim_events('couriers', 1, 2, '1 hour')",
                    user=role) == "rival"
    for view in ("failed_timers", "pending_timers", "parked_events"):
        assert db.execute(f"SELECT 1 FROM eventloom.{view}", user=role)


def redact_rival(db):
    assert db.value("""SELECT eventloom.redact_events('rival', '{"tags": ["t"]}', '{/data}',
                                                      'secret', remove_tags => '{u}')""") == 3


def archive_rival(db):
    db.execute("CALL eventloom.archive_log('rival', 100)")


def suspend_rival(db):
    db.execute("SELECT eventloom.suspend_tenant('rival')")


@pytest.mark.parametrize("scope, rounds", [
    ("acme", 2),
    *(pytest.param(scope, 10, marks=pytest.mark.slow) for scope in ("", "acme", "rival"))])
def test_no_answer_depends_on_another_tenant(db, acme, scope, rounds):
    acme.execute("SELECT set_config('eventloom.tenant', %s, false)", [scope])
    tenants = ["acme", "rival", None]
    alone = answers(db, acme, tenants, rounds)
    assert ("LM004" in alone["events"]) == (scope == "rival")
    assert ("queued append" in alone["queued", "1"]) == (scope != "rival")

    for change in (add_rival, work_for_rival, redact_rival, archive_rival, suspend_rival):
        change(db)
        db.execute("VACUUM ANALYZE")
        found = differences(alone, answers(db, acme, tenants, rounds))
        assert not found, found


def drop_projections(db):
    """They would keep every event from being removed."""
    db.execute("SELECT eventloom.drop_projection(name, version) FROM eventloom.projections")


def give_rival_a_past(db):
    """With rows in each table of the archive, of removals and of rules."""
    db.execute("SELECT eventloom.create_projection('outbox', 1, mode => 'external')")
    add_rival(db)
    drop_projections(db)
    archive_rival(db)
    db.execute("""SELECT eventloom.truncate_stream('rival', 's', 2, 'secret'),
                         eventloom.set_expiry('secret', max_count => 150, tenant => 'rival')""")
    db.execute("CALL eventloom.run_maintenance()")
    assert db.value("SELECT removed_events FROM eventloom.log_starts WHERE tenant = 'rival'") > 50


@pytest.mark.parametrize("scope", [
    "acme", *(pytest.param(scope, marks=pytest.mark.slow) for scope in ("", "rival"))])
def test_no_answer_depends_on_another_tenants_past(db, acme, scope):
    drop_projections(db)
    db.execute("CALL eventloom.run_maintenance()")
    acme.execute("SELECT set_config('eventloom.tenant', %s, false)", [scope])
    tenants = ["acme", "rival", None]
    alone = answers(db, acme, tenants, 3)
    give_rival_a_past(db)
    db.execute("VACUUM ANALYZE")
    found = differences(alone, answers(db, acme, tenants, 3))
    assert not found, found


@pytest.mark.parametrize("mode", ["inline", "async"])
def test_a_handler_sees_only_the_past_of_its_events_tenant(db, acme, mode):
    """Its role may use every tenant, and administers."""
    drop_projections(db)
    give_rival_a_past(db)
    db.execute("CALL eventloom.archive_log('acme', 2)")
    role = db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
    db.execute("CREATE TABLE seen (source text, answer text); GRANT ALL ON seen TO PUBLIC")
    db.execute(LOOK, user=role)
    db.execute("""SELECT eventloom.create_projection('look', 1, 'public.look', %s, '{Look}',
                                                     start => 'now')""", [mode], role)
    acme.execute("""SELECT eventloom.append('look', 0, NULL, '{"type": "Look"}')""")
    db.execute("CALL eventloom.run_projections()", user=role)

    seen = dict(db.execute("TABLE seen"))
    assert {source: told for source, told in seen.items() if told != "acme"} == {
        "_stored_events('rival', NULL, 1, 1000)": "LM004",
        "_stored_events('rival', 'secret', 1, 1000)": "LM004",
        "archive_keys": "42501", "archived_streams": "42501", "tenant_rules": "42501"}
    assert len(seen) == 13


def test_statistics_and_plans_show_no_value_of_another_tenant(db, acme):
    drop_projections(db)
    give_rival_a_past(db)
    db.execute("CREATE STATISTICS pairs ON stream, type FROM eventloom.events; ANALYZE")
    for view in ("pg_stats", "pg_stats_ext"):
        query = f"SELECT s::text FROM {view} s WHERE schemaname IN ('eventloom', 'public')"
        assert "secret" in answer(db.connect(), query)
        assert not re.search("secret|rival", answer(acme, query))

    for source in ("eventloom.events", "eventloom.event_tags", "eventloom.snapshots", "orders",
                   "eventloom.checkpoints", "eventloom.projection_status", "eventloom.read_log()",
                   "eventloom.pending_timers", "eventloom.failed_timers",
                   "eventloom.parked_events", "eventloom.all_events", "eventloom.log_starts",
                   "eventloom.removed_streams", "eventloom.archive_segments"):
        plan = answer(acme, f"EXPLAIN (ANALYZE, VERBOSE, SETTINGS) SELECT * FROM {source}")
        assert "Execution Time" in plan and not re.search("secret|rival", plan)


@pytest.mark.parametrize("scan", ["enable_seqscan", "enable_indexscan"])
@pytest.mark.parametrize("table, column", [
    ("events", "stream"), ("event_tags", "tag"), ("snapshots", "tenant"),
    ("checkpoints", "tenant"), ("pending_timers", "tenant"), ("parked_events", "tenant"),
    ("all_events", "stream"), ("all_events", "tenant"), ("archive_segments", "tenant"),
    ("log_starts", "tenant")])
def test_a_callers_operator_never_meets_another_tenants_value(db, acme, table, column, scan):
    """It is cheaper than the policy, and its estimator would try it on the statistics."""
    db.execute(RIVAL)
    run_projections(db)
    archive_rival(db)
    db.execute("ANALYZE")
    acme.execute(f"""
        CREATE FUNCTION tell(a text, b text) RETURNS boolean LANGUAGE plpgsql STABLE COST 0.0001
            AS $$ BEGIN RAISE NOTICE 'met %', a; RETURN true; END $$;
        CREATE OPERATOR <<< (LEFTARG = text, RIGHTARG = text, FUNCTION = tell, RESTRICT = eqsel);
        SET {scan} = off""")
    told = answer(acme, f"SELECT count(*) FROM eventloom.{table} WHERE {column} <<< 'x'")
    assert "met " in told and not re.search("secret|rival", told)


def test_a_held_lock_of_another_tenant_cannot_be_probed(db, acme):
    db.execute(RIVAL)
    with db.connect() as rival, rival.transaction():
        rival.execute("""SELECT eventloom.append(eventloom.set_tenant('rival'), 's', 'any', NULL,
                                                 '{"type": "A"}')""")
        acme.execute("SET lock_timeout = '5s'")
        with raises_sqlstate("LM004"):
            acme.execute("""SELECT eventloom.append('rival', 's', 0, NULL, '{"type": "A"}')""")
        with raises_sqlstate("LM004"):
            acme.execute("""SELECT eventloom.append_on_commit('s', 0, NULL, '{"type": "A"}',
                                                              'rival')""")


def test_the_documented_limits_are_real(db, acme):
    """If one of these closes, take it out of docs/isolation-limits.md."""
    def plan(condition):
        return acme.execute("EXPLAIN (ANALYZE, FORMAT json) SELECT FROM eventloom.events"
                            f" WHERE {condition}").fetchone()[0][0]["Plan"]

    db.execute(RIVAL)
    db.execute("""SELECT count(*) FROM generate_series(1, 200) n, eventloom.append(
        eventloom.set_tenant('acme'), 's' || n, 0, NULL, '{"type": "A"}'); ANALYZE""")
    total = db.value("SELECT count(*) FROM eventloom.events")
    acme.execute("SET enable_indexscan = off; SET enable_bitmapscan = off")
    assert plan("true")["Rows Removed by Filter"] == total - 203
    assert plan("stream = 'secret'")["Plan Rows"] > 10 * plan("stream = 'absent'")["Plan Rows"]
    assert acme.execute("SELECT reltuples FROM pg_class WHERE oid = 'eventloom.events'::regclass"
                        ).fetchone() == (total,)
    with raises_sqlstate("23505"):
        acme.execute("INSERT INTO orders VALUES ('acme', 1, 'secret')")

    same_role = db.connect(acme.info.user)
    same_role.execute("SELECT 'a literal'")
    assert "a literal" in answer(acme, "SELECT query FROM pg_stat_activity")


@pytest.mark.slow
def test_search_path_and_temporary_objects_change_nothing(db):
    """As a role that may call everything, in sessions that have not cached a plan."""
    owner = furnish(db)
    db.execute("INSERT INTO old_events VALUES (1, 'old', 'A', '{}');"
               "INSERT INTO exported SELECT eventloom.export_tenant('acme')")
    plain, misled = (db.connect(owner, options="-c eventloom.tenant=acme") for _ in range(2))
    tenants = ["acme", "acme", "resting", "fresh"]
    expected = answers(db, plain, tenants, rounds=8)

    db.execute("VACUUM ANALYZE")    # as autovacuum may at any time
    misled.execute(DECOYS)
    misled.execute("SET search_path = pg_temp, public, pg_catalog")
    for decoyed in ("SELECT 1 = 1", "SELECT format('%s', 'x')", "SELECT now()"):
        assert "a decoy was called" in answer(misled, decoyed)
    assert answer(misled, "SELECT decoy FROM events, pg_class c (c), text t (t)") == "[[]]"
    del expected["metrics"]     # counters and sizes grow with each call
    found = differences(expected, answers(db, misled, tenants, rounds=8))
    assert not found, found
