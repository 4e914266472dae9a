-- The install script of eventloom. The Makefile joins it from the files under extension/.

\echo Use "CREATE EXTENSION eventloom" to load this file. \quit
