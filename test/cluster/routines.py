"""The routines that the catalog lists, and a store in which each has something to act on."""

from dataclasses import dataclass

from psycopg import sql

import bad_values

SETUP = """
CREATE TABLE orders (tenant text NOT NULL, id int, code text UNIQUE, PRIMARY KEY (tenant, id));
CREATE TABLE parted (tenant uuid, id int, PRIMARY KEY (tenant, id)) PARTITION BY HASH (id);
CREATE TABLE parted_1 PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE TABLE "odd ""%s name" (tenant varchar(3) PRIMARY KEY, "%I" int);
CREATE TABLE no_columns ();
CREATE TABLE odd_types AS SELECT 1.5 AS position, 1 AS stream, now() AS type, point(1, 1) AS data;
CREATE SEQUENCE counter;
CREATE VIEW failing AS SELECT 1 / (random() * 0)::int AS position, 's' AS stream, 'A' AS type,
                              '{}'::jsonb AS data;
CREATE MATERIALIZED VIEW frozen AS SELECT * FROM failing WITH NO DATA;
CREATE TABLE old_events (position bigint, stream text, type text, data text, metadata jsonb,
                         tags text[], event_id text, recorded_at timestamptz);
CREATE FUNCTION handle(eventloom.envelope) RETURNS void LANGUAGE sql AS '';
CREATE FUNCTION reshape(data jsonb) RETURNS jsonb IMMUTABLE RETURN jsonb_build_object('was', data);
CREATE FUNCTION lose(jsonb) RETURNS jsonb IMMUTABLE RETURN NULL::jsonb;
CREATE TABLE model (tenant text PRIMARY KEY);
CREATE FUNCTION fail(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS
    $$ BEGIN RAISE 'cannot handle %', e.data; END $$;

SELECT eventloom.enable_multi_tenancy(), eventloom.protect_table('model');
SELECT eventloom.create_tenant(t) FROM unnest('{acme, globex, resting, leaving, gone}'::text[]) t;
SELECT eventloom.append(eventloom.set_tenant('acme'), 's', 0, 'first',
                        '[{"type": "A", "tags": ["t"]}, {"type": "B", "tags": ["t", "u"]}]');
SELECT eventloom.save_snapshot('s', 1, '{}');
SELECT eventloom.append('trimmed', 0, NULL, '[{"type": "Gone"}, {"type": "C"}]');
SELECT eventloom.truncate_stream('acme', 'trimmed', 2, 'old');
SELECT eventloom.set_expiry('s', max_count => 1, tenant => 'acme'),
       eventloom.set_archiving('100 years');
SELECT eventloom.define_event_type('Older', 'exists($)'),
       eventloom.create_upcaster('B', 'Newer', 'public.reshape');
SELECT eventloom.create_projection('outbox', 1, mode => 'external'),
       eventloom.create_projection('copy', 1, 'public.handle', tables => '{model}'),
       eventloom.create_projection('parking', 1, 'public.fail', on_error => 'park'),
       eventloom.create_projection('couriers', 1, mode => 'group'),
       eventloom.create_projection('stuck', 1, 'public.fail'),
       eventloom.create_projection('inline', 1, 'public.handle', 'inline');
SELECT eventloom.save_checkpoint('outbox', 1, 0, 0);
SELECT eventloom.claim_events('couriers', 1, lease => '1 day');
SELECT eventloom.append('unclaimed', 0, NULL, '{"type": "C"}');
SELECT eventloom.schedule_append('orders_code_key', '3001-01-01', 's', 'any', '{"type": "A"}');
SELECT eventloom.suspend_tenant(t) FROM unnest('{resting, leaving, gone}'::text[]) t;
SELECT eventloom.decide_retention(t, 'delete', 'left') FROM unnest('{leaving, gone}'::text[]) t;
CREATE TABLE exported (record jsonb);
"""

# A token is a time, which no list of arguments could have. There must be a single claim.
MAKE_TOKEN_ONE = """UPDATE eventloom.group_claims SET token = 1;
                    UPDATE eventloom.group_states SET claims = '{1}'"""

# The routines that a role can call, internal ones too, and if asked for all public ones.
ROUTINES = """
SELECT proname, prokind = 'p', pronargdefaults,
       coalesce(proargnames[:pronargs], array_fill(''::text, ARRAY[pronargs])),
       ARRAY(SELECT format_type(t, NULL) FROM unnest(proargtypes) t)
FROM pg_proc
WHERE pronamespace = %(schema)s::regnamespace AND NOT 'internal'::regtype = ANY (proargtypes)
  AND (proname !~ '^_' AND %(public)s OR has_function_privilege(%(role)s, oid, 'EXECUTE'))
ORDER BY 1, 5
"""

# The other types have a schema already, or are keywords.
BY_SEARCH_PATH = {"text", "text[]", "name", "jsonb", "regclass", "regrole", "uuid", "oid", "xid",
                  "jsonb[]", "name[]", "regclass[]", "oid[]", "jsonpath"}


@dataclass
class Routine:
    name: str
    is_procedure: bool
    defaults: int
    names: list[str]
    types: list[str]
    schema: str

    def call(self, arguments):
        """A statement with a placeholder for each (name, type). It ignores search_path."""
        return sql.SQL("{} {}({})").format(
            sql.SQL("CALL" if self.is_procedure else "SELECT"),
            sql.Identifier(self.schema, self.name),
            sql.SQL(", ").join(
                sql.SQL("{0} => %s::{1}" if name else "%s::{1}").format(
                    sql.Identifier(name),
                    sql.SQL(f"pg_catalog.{sql_type}" if sql_type in BY_SEARCH_PATH else sql_type))
                for name, sql_type in arguments))

    def plausible_call(self, random, **choices):
        """A statement and its values. Keywords give the choices for arguments of that name."""
        types = ["text" if name.startswith("any") else name for name in self.types]
        arguments = list(zip(self.names, types))
        if random.random() < 0.5 and "timeout" not in self.names:
            del arguments[len(arguments) - self.defaults:]
        return self.call(arguments), [
            random.choice(choices[name]) if name in choices
            else bad_values.plausible(random, name, sql_type, self.name)
            for name, sql_type in arguments]


def all_routines(db, schema="eventloom"):
    return [Routine(*row, schema) for row in db.execute(
        ROUTINES, {"schema": schema, "public": True, "role": "eventloom_writer"})]


def callable_routines(conn, schema, role):
    """Internal ones too. For the superuser: the public ones, and those of administrators."""
    superuser = role == "postgres"
    return [Routine(*row, schema) for row in conn.execute(ROUTINES, {
        "schema": schema, "public": superuser, "role": "eventloom_admin" if superuser else role})]


def furnish(db):
    """Returns the role that owns the tables, and may call everything."""
    owner = db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
    db.execute("GRANT CREATE ON SCHEMA public TO eventloom_reader")
    db.execute(SETUP, user=owner)
    db.execute(MAKE_TOKEN_ONE)
    db.execute("CALL eventloom.delete_tenant('gone')", user=owner)
    db.execute("CALL eventloom.archive_log('acme', 1)", user=owner)
    run_projections(db)
    return owner


def run_projections(db):
    """The projection `stuck` pauses at each tenant's first event, and `parking` parks it."""
    with db.connect(options="-c eventloom.projection_attempts=1") as conn:
        conn.execute("CALL eventloom.run_projections()")
