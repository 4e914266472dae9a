-- When work that has failed is tried again. attempts.c has the two settings.

-- Whether a failure is likely to pass by itself: a conflict, a lack of resources, a missing table, a stopped tenant.
CREATE OR REPLACE FUNCTION eventloom._passes(failure text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN coalesce(failure IN ('40001', '40P01', '55P03', '42P01', 'LM005') OR starts_with(failure, '53'), false);

-- The attempts made, counting one more that has failed. Those that failed in passing use up none of the others.
CREATE OR REPLACE FUNCTION eventloom._count_attempt(made integer, last_failure text, failure text) RETURNS integer
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN eventloom._passes(last_failure) = eventloom._passes(failure) THEN least(made, 1000000000) + 1 ELSE 1 END;

CREATE OR REPLACE FUNCTION eventloom._max_attempts() RETURNS integer
    LANGUAGE sql STABLE PARALLEL SAFE RETURN current_setting('eventloom.projection_attempts')::integer;

-- When to try again after that many attempts; NULL after the last.
CREATE OR REPLACE FUNCTION eventloom._retry_time(made integer, failure text) RETURNS timestamptz
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    first interval := current_setting('eventloom.projection_retry_delay')::interval;
    delay interval := first * 2 ^ least(made - 1, 22);
BEGIN
    IF eventloom._passes(failure) THEN
        RETURN clock_timestamp() + least(delay, greatest(first, '30 s'));
    END IF;
    RETURN CASE WHEN made < eventloom._max_attempts() THEN clock_timestamp() + least(delay, '1 hour') END;
END
$$;

-- What is kept of an error's text.
CREATE OR REPLACE FUNCTION eventloom._error_text(error text) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN left(error, 4096);
