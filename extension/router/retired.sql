-- What 0.1.0 had and nothing uses any more. Users' grants, and so their dumps, may name these functions.
-- They passed a connection string with its password through SQL.

CREATE OR REPLACE FUNCTION eventloom_router._refuse_retired() RETURNS text
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = 'this internal function of eventloom_router is no longer in use';
END
$$;

CREATE OR REPLACE FUNCTION eventloom_router._administrator(server text, dbname text) RETURNS text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

CREATE OR REPLACE FUNCTION eventloom_router._connect(connection text) RETURNS text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

CREATE OR REPLACE FUNCTION eventloom_router._converse(connection text, commands text[], query text) RETURNS SETOF text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

CREATE OR REPLACE FUNCTION eventloom_router._remote(connection text, commands text[], query text) RETURNS SETOF text
    LANGUAGE sql RETURN eventloom_router._refuse_retired();

-- The copier of events in chunks.
CREATE OR REPLACE FUNCTION eventloom_router._check_protected_rows(tenant text, source text) RETURNS void
    LANGUAGE sql BEGIN ATOMIC SELECT eventloom_router._refuse_retired(); END;

CREATE OR REPLACE FUNCTION eventloom_router._copy_chunk(INOUT move eventloom_router.moves, final boolean)
    LANGUAGE sql RETURN eventloom_router._refuse_retired()::eventloom_router.moves;
