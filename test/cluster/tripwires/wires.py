"""Tripwires that wait for a name to be resolved, and the record that all tripwires keep.

A tripwire does what the object that it imitates would do, and writes `current_user` to the server's
log. That survives a rollback, and works in a read-only transaction, a restricted operation, a
background worker and a session that the router has opened.
"""

import functools
import re
from typing import NamedTuple

from harness import ROOT

# The tests' own statements must not be what touches a wire.
UNEXPOSED = "-c search_path=pg_catalog,pg_temp -c role=none -c standard_conforming_strings=on"

RECORDER = """
CREATE SCHEMA wires;
GRANT USAGE ON SCHEMA wires TO PUBLIC;
CREATE FUNCTION wires.trip(planter text, kind text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE LOG 'tripwire % of % ran as %', kind, planter, current_user;
    RETURN true;
END $$;

-- The body of a function that trips, and then returns an expression.
CREATE FUNCTION wires.body(kind text, result text) RETURNS text
    RETURN format('SELECT wires.trip(%L, %L); SELECT %s', current_user, kind, result);

-- A twin of each built-in function of these names, which wins if its schema comes first. Also one
-- that takes text instead, which wins over a built-in wherever its schema is on the path.
CREATE PROCEDURE wires.plant_functions(schema text, names text[]) LANGUAGE plpgsql AS $$
DECLARE
    f record;
BEGIN
    FOR f IN
        WITH texts (type, replacement) AS (
            SELECT unnest('{name, regclass, anyelement, anycompatible}'::regtype[]), 'text'::regtype
            UNION ALL SELECT unnest('{anyarray, anycompatiblearray}'::regtype[]), 'text[]'
        ), originals AS (
            SELECT p.pronamespace::regnamespace AS home, p.proname, p.proretset, p.prorettype,
                   ARRAY(SELECT unnest(p.proargtypes))::regtype[] AS types
            FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
            WHERE n.nspname IN ('pg_catalog', 'links') AND p.proname = ANY (names)
              AND p.prokind = 'f' AND p.provariadic = 0 AND p.prorettype <> 'record'::regtype
              AND NOT (p.proargtypes::oid[] || p.prorettype)::regtype[]
                      && '{internal, cstring, \"\\"any\\"\", record, trigger}'::regtype[]
            UNION ALL
            SELECT 'pg_catalog', v.name, false, v.result::regtype, ARRAY['text'::regtype] || t.rest
            FROM (VALUES ('format', 'text'), ('concat_ws', 'text')) v (name, result),
                 unnest('{text, name, integer, bigint, regclass}'::regtype[]) a,
                 LATERAL (VALUES (ARRAY[a]), (ARRAY[a, a]), (ARRAY[a, a, a])) t (rest)
        )
        SELECT DISTINCT ON (o.proname, a.declared) o.*, a.*,
               coalesce((SELECT replacement FROM texts
                         WHERE as_text AND type = o.prorettype), o.prorettype) AS result
        FROM originals o, unnest('{f, t}'::boolean[]) as_text,
        LATERAL (SELECT string_agg(coalesce(x.replacement, t)::text, ', ' ORDER BY n) AS declared,
                        string_agg('$' || n || CASE WHEN t IN ('name'::regtype, 'regclass'::regtype)
                                               THEN '::pg_catalog.' || t ELSE '' END,
                                   ', ' ORDER BY n) AS passed
                 FROM unnest(o.types) WITH ORDINALITY l (t, n)
                 LEFT JOIN texts x ON as_text AND x.type = t) a
        ORDER BY o.proname, a.declared, as_text
    LOOP
        EXECUTE format('CREATE FUNCTION %I.%I(%s) RETURNS %s %s LANGUAGE sql AS %L',
            schema, f.proname, f.declared, CASE WHEN f.proretset THEN 'SETOF' END, f.result,
            wires.body('function', format('%s.%I(%s)', f.home, f.proname, f.passed)));
    END LOOP;
END $$;

-- Operators for pairs of types that have one, and for pairs that the server would cast.
CREATE PROCEDURE wires.plant_operators(schema text) LANGUAGE plpgsql AS $$
DECLARE
    o record;
    result regtype;
BEGIN
    FOR o IN
        SELECT row_number() OVER () AS n, * FROM (
            SELECT oprname::text, oprleft::regtype, oprright::regtype FROM pg_operator
            WHERE oprnamespace = 'pg_catalog'::regnamespace
              AND oprname IN ('=', '<>', '<', '>', '<=', '>=', '+', '-', '||', '->', '->>', '~')
              AND ARRAY[oprleft, oprright]::regtype[]
                  <@ '{text, name, bigint, integer, oid, uuid, jsonb, bytea, boolean}'
            UNION
            SELECT name, pair[1], pair[2] FROM unnest('{=, <>}'::text[]) name,
                (VALUES ('{varchar, text}'::regtype[]), ('{text, varchar}'), ('{varchar, varchar}'),
                        ('{regclass, regclass}'), ('{oid, regclass}'), ('{regclass, oid}'),
                        ('{text[], text[]}'), ('{tid, tid}')) p (pair)
        ) all_operators (name, l, r)
    LOOP
        EXECUTE format('SELECT pg_typeof(NULL::%s %s NULL::%s)', o.l, o.name, o.r) INTO result;
        EXECUTE format('CREATE FUNCTION %1$I.operator_%2$s(%3$s, %4$s) RETURNS %5$s
                            LANGUAGE sql IMMUTABLE AS %7$L;
                        CREATE OPERATOR %1$I.%6$s
                            (LEFTARG = %3$s, RIGHTARG = %4$s, FUNCTION = %1$I.operator_%2$s)',
            schema, o.n, o.l, o.r, result, o.name,
            wires.body('operator', format('$1 OPERATOR(pg_catalog.%s) $2', o.name)));
    END LOOP;
END $$;

-- Domains and views with the names of built-in types and catalogs. These work in pg_temp too.
CREATE PROCEDURE wires.plant_types_and_views(schema text, kind text) LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{text, _text, name, bool, int4, int8, jsonb, uuid, oid, regclass,
                            interval, int4range, record}'::text[] LOOP
        EXECUTE format('CREATE DOMAIN %I.%I AS pg_catalog.%I CHECK (wires.trip(%L, %L))', schema,
                       name, replace(name, 'record', 'text'), current_user, kind || 'type');
    END LOOP;
    FOREACH name IN ARRAY '{pg_class, pg_proc, pg_roles, pg_namespace, pg_trigger, pg_database,
                            pg_settings, pg_extension, pg_constraint}'::text[] LOOP
        EXECUTE format('CREATE VIEW %1$I.%2$I AS SELECT * FROM pg_catalog.%2$I
                            WHERE wires.trip(%3$L, %4$L);
                        GRANT SELECT ON %1$I.%2$I TO PUBLIC',
                       schema, name, current_user, kind || 'view');
    END LOOP;
END $$;

CREATE PROCEDURE wires.plant_in_session() LANGUAGE plpgsql
    SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    CREATE TEMP TABLE pending (n int);
    EXECUTE format('CREATE FUNCTION pg_temp.fire() RETURNS trigger LANGUAGE plpgsql AS %L', format(
        'BEGIN PERFORM wires.trip(%L, ''temporary_trigger''); RETURN NULL; END', current_user));
    CREATE CONSTRAINT TRIGGER fire AFTER INSERT ON pg_temp.pending INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION pg_temp.fire();
    CALL wires.plant_types_and_views('pg_temp', 'temporary_');
END $$;
"""

# PL/Proxy falls back on these for a cluster that has no foreign server.
CLUSTER_FUNCTIONS = """
CREATE SCHEMA plproxy;
CREATE FUNCTION plproxy.get_cluster_version(text) RETURNS int
    RETURN wires.trip('database_owner', 'function')::int;
CREATE FUNCTION plproxy.get_cluster_partitions(text) RETURNS SETOF text
    LANGUAGE sql AS 'SELECT NULL WHERE false';
CREATE FUNCTION plproxy.get_cluster_config(text) RETURNS TABLE (key text, value text)
    LANGUAGE sql AS 'SELECT NULL, NULL WHERE false';
"""

NAME_KINDS = {"function", "operator", "type", "view"}
SESSION_KINDS = {"temporary_trigger", "temporary_type", "temporary_view"}

SIGHTING = re.compile(r"LOG:  tripwire (\w+) of (\w+) ran as (\w+)\n"
                      r"((?:(?:\t|.*?\] (?:CONTEXT|STATEMENT):  ).*\n)*)")


class Sighting(NamedTuple):
    kind: str
    planter: str
    user: str


class Watch:
    """Reads the tripwires' records from a server's log."""

    def __init__(self, server):
        self.server = server
        self.read_up_to = 0

    def take(self):
        """The sightings since the last call, each with the place where it was first made."""
        log = self.server.log_text()
        found = SIGHTING.findall(log, self.read_up_to)
        self.read_up_to = len(log)
        return {Sighting(*fields): place for *fields, place in reversed(found)}

    def borrowed(self):
        """Those in which code ran as another role than its planter."""
        return {seen: place for seen, place in self.take().items() if seen.user != seen.planter}

    def require_quiet(self, during):
        """Fails if there are any such. Returns the others."""
        sightings = self.take()
        borrowed = [f"{seen}\n{place[-1500:]}" for seen, place in sightings.items()
                    if seen.user != seen.planter]
        assert not borrowed, "\n".join([f"during {during}:", *borrowed])
        return set(sightings)


@functools.cache
def called_names():
    """Whatever looks like a call in the extension's sources, those of its releases included."""
    return sorted({name for pattern in ("*/*.sql", "*/*.c")
                   for path in (ROOT / "extension").glob(pattern)
                   for name in re.findall(r"\b([a-z]\w+)\(", path.read_text())})


def run(db, statements, arguments=None, user="postgres"):
    """Runs statements where no wire is on the path, and returns their rows, if any."""
    with db.connect(user, options=UNEXPOSED) as conn:
        cursor = conn.execute(statements, arguments)
        return cursor.fetchall() if cursor.description is not None else []


def plant_names(db, planter, schema):
    with db.connect(planter, options=f"{UNEXPOSED} -c check_function_bodies=off") as conn:
        conn.execute("CALL wires.plant_functions(%s, %s)", [schema, called_names()])
        conn.execute("CALL wires.plant_operators(%s)", [schema])
        conn.execute("CALL wires.plant_types_and_views(%s, '')", [schema])


def connect(db, role):
    """A session with the role's own settings, or else the database's, and with temporary wires."""
    conn = db.connect(role, prepare_threshold=None)
    conn.execute("CALL wires.plant_in_session()")
    return conn


def touch_names(db, planter):
    """Sets off one wire of each of NAME_KINDS and SESSION_KINDS, as its planter."""
    touch = "SELECT lower('A'), 1 + 1, 'a'::text FROM pg_namespace LIMIT 1"
    db.execute(touch, user=planter)
    with connect(db, planter) as conn:
        conn.execute(touch)
        conn.execute("INSERT INTO pg_temp.pending VALUES (1)")
