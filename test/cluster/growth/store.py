"""A store whose size can be chosen in each dimension separately. On 0.1.0 it lacks NEWER.

The tenant `big` has the events. The tenant `small` is the same in every store, but for its one row
in each table. The tenants `asleep-1` and so on have an event, a grant and checkpoints each. They
sort first: many keys just after those being added would change how index pages split.
"""

from dataclasses import asdict, dataclass, fields, replace

from harness import wait_until

OWNER = "growth_owner"
CONSUMER = "growth_consumer"


@dataclass(frozen=True)
class Size:
    tenants: int
    events: int
    tables: int         # protected, and every other one captured
    tags: int           # distinct ones, on the same number of events
    rolled_back: int    # events in an append to `big` that was rolled back and not vacuumed
    timers: int         # of `big`, none of them due

    def times_ten(self, dimension):
        return replace(self, **{dimension: 10 * getattr(self, dimension)})


DIMENSIONS = [field.name for field in fields(Size)]

# Ten times these must fit: 100 events share the tags, at most 64 each, and an append takes 100,000.
SHORT = Size(tenants=100, events=300, tables=6, tags=100, rolled_back=2000, timers=200)
LONG = Size(tenants=2000, events=10_000, tables=30, tags=600, rolled_back=10_000, timers=10_000)

ROLES = f"""
CREATE ROLE {OWNER} LOGIN IN ROLE eventloom_writer, eventloom_service, eventloom_admin;
CREATE ROLE {CONSUMER} LOGIN IN ROLE eventloom_reader"""

SCHEMA = """
SET search_path = public, eventloom;
CREATE FUNCTION batch(size int, type text, VARIADIC tags text[]) RETURNS jsonb
RETURN (SELECT jsonb_agg(jsonb_build_object('type', type, 'data', n, 'tags', tags))
        FROM generate_series(1, size) n);
CREATE FUNCTION ignore(envelope) RETURNS void LANGUAGE sql AS '';
CREATE FUNCTION wrap(data jsonb) RETURNS jsonb IMMUTABLE RETURN jsonb_build_object('was', data);
CREATE FUNCTION fail(envelope) RETURNS void LANGUAGE plpgsql AS 'BEGIN RAISE ''poison''; END';

CREATE TABLE totals (tenant text PRIMARY KEY, events int);
CREATE FUNCTION count_event(envelope) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO totals VALUES (DEFAULT, 1)
    ON CONFLICT (tenant) DO UPDATE SET events = totals.events + 1;
END $$;

CREATE TABLE plain (tenant text, id int UNIQUE, PRIMARY KEY (tenant, id));
CREATE TABLE history AS
SELECT n AS position, 'stream-' || n / 10 AS stream, 'Common' AS type, to_jsonb(n) AS data,
       ARRAY['common'] AS tags
FROM generate_series(1, {events}) n;
CREATE TABLE short_history AS TABLE history LIMIT 20;

SELECT enable_multi_tenancy(), protect_table('totals');
DO $$ BEGIN
    FOR n IN 1..{tables} LOOP
        EXECUTE format('CREATE TABLE table_%s (tenant text, id int, PRIMARY KEY (tenant, id))', n);
        PERFORM protect_table(('table_' || n)::regclass);
    END LOOP;
END $$;

CREATE PROCEDURE add_rows(tenant text) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_tenant(tenant);
    FOR n IN 1..{tables} BY 2 LOOP
        EXECUTE format('INSERT INTO table_%s (id) VALUES (1)', n);
    END LOOP;
END $$;
SELECT capture_table(('table_' || n)::regclass, n || '-') FROM generate_series(2, {tables}, 2) n;
"""

CONTENTS = """
SET search_path = public, eventloom;
SELECT create_tenant(t), grant_tenant(t, '{consumer}'),
       (SELECT count(*) FROM append(set_tenant(t), 's', 0, NULL, batch(1, 'Common', 'common')))
FROM generate_series(1, {tenants}) n, concat('asleep-', n) t;

SELECT create_tenant('big'), import_events(set_tenant('big'), 'history');
SELECT count(*) FROM append('long', 0, NULL, batch({events}, 'Common', 'common'));
SELECT save_snapshot('long', {events} - 5, '1');
SELECT count(*) FROM append('short', 0, 'first', batch(10, 'Rare', 'common', 'rare'));
SELECT count(*) FROM append('tagged', 0, NULL, (
    SELECT jsonb_agg(jsonb_build_object('type', 'Tagged', 'tags', tags))
    FROM (SELECT array_agg('tag-' || n) AS tags FROM generate_series(1, {tags}) n
          GROUP BY n % 100) events));

SELECT create_tenant('small');
SELECT count(*) FROM append(set_tenant('small'), 's', 0, NULL, batch(20, 'Poison', 'x'));
CALL add_rows('small');
SELECT create_tenant('resting'), suspend_tenant('resting');

SELECT create_projection('copy', 1, 'ignore'),
       create_projection('stuck', 1, 'fail', types => ARRAY['Poison']),
       create_projection('at_once', 1, 'ignore', 'inline'),
       create_projection('mailer', 1, mode => 'external');
CREATE TABLE big_export AS SELECT export_tenant('big');
CREATE TABLE small_export AS SELECT export_tenant('small');
"""

# The groups have caught up, but `blocked` has parked the stream `long`, with all its events behind
# it. Each tenant that is asleep has a timer.
NEWER = """
SET search_path = public, eventloom;
CREATE TABLE copied (tenant text PRIMARY KEY);
CREATE FUNCTION ignore_all(envelope[]) RETURNS void LANGUAGE sql AS '';
SELECT protect_table('copied'),
       create_projection('in_bulk', 1, 'ignore_all', tables => ARRAY['copied'::regclass]),
       create_projection('parking', 1, 'fail', types => ARRAY['Poison'], on_error => 'park'),
       create_projection('couriers', 1, mode => 'group'),
       create_projection('blocked', 1, mode => 'group'),
       create_projection('latest', 1, mode => 'external', start => 'now');

CREATE PROCEDURE drain(name text, parked text DEFAULT NULL) LANGUAGE plpgsql AS $$
DECLARE
    claim record;
BEGIN
    LOOP
        SELECT tenant, token, min(tenant_offset) FILTER (WHERE stream = parked) AS failing
        INTO claim FROM claim_events(name, 1, 1000) GROUP BY 1, 2;
        EXIT WHEN NOT FOUND;
        PERFORM set_tenant(claim.tenant);
        PERFORM nack_event(name, 1, claim.token, claim.failing, 'no') WHERE claim.failing > 0;
        PERFORM ack_events(name, 1, claim.token);
        COMMIT;
    END LOOP;
END $$;

CREATE FUNCTION claim_one(name text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    claim record;
BEGIN
    SELECT * INTO STRICT claim FROM claim_events(name, 1);
    PERFORM set_config('claimed.offset', claim.tenant_offset::text, true);
    RETURN set_config('claimed.token', claim.token::text, true);
END $$;

SELECT schedule_append('later', '3000-01-01', 's', 'any', batch(1, 'Common', 'x'), set_tenant(t))
FROM generate_series(1, {tenants}) n, concat('asleep-', n) t;
SELECT set_tenant('big');
SELECT schedule_append('timer-' || n, '3000-01-01', 'timed-' || n, 0, batch(1, 'Common', 'x'))
FROM generate_series(1, {timers}) n;
"""

ROLLED_BACK = """
BEGIN;
SELECT count(*) FROM append('short', 'any', NULL, batch({rolled_back}, 'Common', 'common'));
ROLLBACK"""

SESSIONS = "SELECT pid FROM pg_stat_activity WHERE datname = %s"


def connect(db):
    """As an ordinary role. With little work_mem, a large result goes to disk at small sizes too."""
    return db.connect(OWNER, options="-c search_path=public,eventloom -c eventloom.tenant=big"
                                     " -c work_mem=64kB -c eventloom.projection_attempts=1")


def build(server, size):
    db = server.create_database()
    if not db.value("SELECT to_regrole(%s)::text", [OWNER]):
        db.execute(ROLES)
    db.execute(f"GRANT CREATE ON SCHEMA public TO {OWNER}")
    for script in SCHEMA, CONTENTS:
        db.execute(script.format(**asdict(size), consumer=CONSUMER), user=OWNER)
    if db.value("SELECT to_regproc('eventloom.claim_events')::text"):
        db.execute(NEWER.format(**asdict(size)), user=OWNER)
        with connect(db) as conn:
            conn.execute("SET eventloom.tenant = ''")
            conn.execute("CALL drain('couriers')")
            conn.execute("CALL drain('blocked', 'long')")
    with connect(db) as conn:
        conn.execute("CALL run_projections()")
        db.execute("VACUUM ANALYZE")
        conn.execute(ROLLED_BACK.format(**asdict(size)))
    # A session reports its last counts as it ends, and they must not be taken for a case's.
    wait_until(lambda: not server.postgres.execute(SESSIONS, [db.name]), "the sessions to end")
    return db
