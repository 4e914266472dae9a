-- The update of eventloom from 0.1.0. The Makefile joins it from this folder's files, and from
-- every source that only replaces routines and views or adds what 0.1.0 lacks.

\echo Use "ALTER EXTENSION eventloom UPDATE" to load this file. \quit
