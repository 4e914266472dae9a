-- The type of an append's expectation, and the casts into it.

CREATE TYPE eventloom.expected_version;

CREATE FUNCTION eventloom._expected_in(cstring) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_in';
CREATE FUNCTION eventloom._expected_out(eventloom.expected_version) RETURNS cstring
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_out';
CREATE FUNCTION eventloom._expected_recv(internal) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_recv';
CREATE FUNCTION eventloom._expected_send(eventloom.expected_version) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_send';

CREATE TYPE eventloom.expected_version (
    INPUT = eventloom._expected_in,
    OUTPUT = eventloom._expected_out,
    RECEIVE = eventloom._expected_recv,
    SEND = eventloom._expected_send,
    LIKE = bigint
);
COMMENT ON TYPE eventloom.expected_version IS
    'What a writer expects of a stream: no_stream, stream_exists, any, or an exact version.';

CREATE FUNCTION eventloom._expected_from(smallint) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_int2';
CREATE FUNCTION eventloom._expected_from(integer) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_int4';
CREATE FUNCTION eventloom._expected_from(bigint) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_int8';
CREATE FUNCTION eventloom._expected_from(numeric) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_numeric';
CREATE FUNCTION eventloom._expected_from(text) RETURNS eventloom.expected_version
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'eventloom_expected_from_text';

-- Implicit, because function lookup ignores assignment casts.
CREATE CAST (smallint AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(smallint) AS IMPLICIT;
CREATE CAST (integer AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(integer) AS IMPLICIT;
CREATE CAST (bigint AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(bigint) AS IMPLICIT;
CREATE CAST (numeric AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(numeric) AS IMPLICIT;
CREATE CAST (text AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(text) AS IMPLICIT;
CREATE CAST (varchar AS eventloom.expected_version) WITH FUNCTION eventloom._expected_from(text) AS IMPLICIT;
