-- The update of eventloom_router from 0.1.0. router.mk joins it from the files in this folder.

\echo Use "ALTER EXTENSION eventloom_router UPDATE" to load this file. \quit
