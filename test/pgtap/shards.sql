-- tenant_stats and shard_readiness, on tenants whose data and recent writes differ.
SELECT no_plan();
SET search_path = eventloom, public;

SELECT is((verdict, tenants, largest_tenant, data_shares)::text, '(too_few_tenants,0,,"{0.000,0.000}")', 'an empty store')
FROM shard_readiness(2);
SELECT enable_multi_tenancy();

CREATE PROCEDURE public.fill(tenant text, old integer, recent integer, bytes integer) LANGUAGE plpgsql AS $$
BEGIN
    CREATE TEMP TABLE source AS
    SELECT i AS position, 's' AS stream, 'T' AS type, to_jsonb(repeat('x', bytes)) AS data,
           now() - CASE WHEN i <= old THEN interval '25 hours' ELSE interval '23 hours' END AS recorded_at
    FROM generate_series(1, old + recent) i;
    PERFORM create_tenant(tenant), import_events(tenant, 'source');
    DROP TABLE source;
END $$;

BEGIN;
DO $$ BEGIN
    FOR old IN 0..5 LOOP
        FOR recent IN 0..5 LOOP
            CALL fill(old || '+' || recent, old, recent, 1);
        END LOOP;
    END LOOP;
END $$;
SELECT is(count(*) FILTER (WHERE tenant = events - recent_events || '+' || recent_events), 36::bigint,
          'recent events are counted wherever the last 24 hours begin') FROM tenant_stats;
COMMIT;
SELECT count(_set_state(tenant, 'moved', 'move_tenant')) FROM tenants \gset

-- By the sum of their shares, these come in the order given, and both archives would land on one shard.
CALL fill('busy-1', 0, 550, 1);
CALL fill('archive-1', 1000, 0, 1000);
CALL fill('archive-2', 990, 0, 1000);
CALL fill('busy-2', 0, 420, 1);
SELECT is((verdict, tenants)::text, '(ready,4)', 'archives and busy tenants can be balanced; moved ones do not count')
FROM shard_readiness(2);
SELECT is(array_agg(members), '{"archive busy", "archive busy"}', 'each shard gets one of each')
FROM (SELECT string_agg(split_part(tenant, '-', 1), ' ' ORDER BY tenant) AS members FROM shard_plan GROUP BY shard) s;

CALL fill('storm', 0, 5000, 1);
SELECT is((verdict, largest_tenant, round(largest_share, 2))::text, '(dominant_tenant,storm,0.84)', 'writes alone can dominate')
FROM shard_readiness(2);
SELECT is(verdict, 'ready', 'one shard is always balanced') FROM shard_readiness(1);
SELECT finish();
