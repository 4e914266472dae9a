-- The install script of eventloom_router. router.mk joins it from the files in this folder.

\echo Use "CREATE EXTENSION eventloom_router CASCADE" to load this file. \quit

SELECT eventloom._check_schema('eventloom_router'::pg_catalog.text);
COMMENT ON SCHEMA eventloom_router IS 'Routes eventloom''s calls to other databases. Names that start with "_" are internal.';
