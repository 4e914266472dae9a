-- Whether this database's tenants could be spread evenly over several.

-- Largest tenant first, each onto the shard where it adds least to the sum of the squared loads.
-- Data and writes count separately, so that an archive is paired with a busy tenant.
CREATE OR REPLACE FUNCTION eventloom._plan_shards(shards integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    data_loads float8[] := array_fill(0, ARRAY[shards]);
    write_loads float8[] := data_loads;
    members integer[] := array_fill(0, ARRAY[shards]);
    lightest integer;
    next record;
BEGIN
    DELETE FROM eventloom.shard_plan;
    FOR next IN
        SELECT * FROM (SELECT s.tenant, s.estimated_bytes / greatest(sum(s.estimated_bytes) OVER (), 1) AS data_share,
                              s.recent_events / greatest(sum(s.recent_events) OVER (), 1) AS write_share
                       FROM eventloom.tenant_stats s WHERE s.state = ANY (eventloom._states('write'))) shares
        ORDER BY data_share + write_share DESC, tenant
    LOOP
        SELECT s.shard INTO lightest
        FROM unnest(data_loads, write_loads, members) WITH ORDINALITY s (data, writes, tenants, shard)
        ORDER BY s.data * next.data_share + s.writes * next.write_share, s.tenants, s.shard LIMIT 1;
        data_loads[lightest] := data_loads[lightest] + next.data_share;
        write_loads[lightest] := write_loads[lightest] + next.write_share;
        members[lightest] := members[lightest] + 1;
        -- The conflict can only be with a plan that the snapshot hides, which this turns into 40001.
        INSERT INTO eventloom.shard_plan VALUES (next.tenant, lightest, next.data_share, next.write_share) ON CONFLICT DO NOTHING;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION eventloom.shard_readiness(shards integer) RETURNS eventloom.shard_report
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tolerance CONSTANT numeric := 1.25;  -- times an even share
    report eventloom.shard_report;
    heaviest numeric;
BEGIN
    PERFORM eventloom._check_given(shards, 'shards');
    IF shards NOT BETWEEN 1 AND 256 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "shards" must be from 1 to 256';
    END IF;
    LOCK eventloom.shard_report IN SHARE ROW EXCLUSIVE MODE;
    PERFORM eventloom._plan_shards(shards);

    report.shards := shards;
    report.reported_at := clock_timestamp();
    SELECT array_agg(round(s.data, 3) ORDER BY s.shard), array_agg(round(s.writes, 3) ORDER BY s.shard),
           max(greatest(s.data, s.writes)), sum(s.tenants)
    INTO report.data_shares, report.write_shares, heaviest, report.tenants
    FROM (SELECT n AS shard, count(p.tenant) AS tenants, coalesce(sum(p.data_share), 0)::numeric AS data,
                 coalesce(sum(p.write_share), 0)::numeric AS writes
          FROM generate_series(1, shards) n LEFT JOIN eventloom.shard_plan p ON p.shard = n GROUP BY n) s;
    SELECT p.tenant, round(greatest(p.data_share, p.write_share)::numeric, 3) INTO report.largest_tenant, report.largest_share
    FROM eventloom.shard_plan p ORDER BY greatest(p.data_share, p.write_share) DESC, p.tenant LIMIT 1;
    report.largest_share := coalesce(report.largest_share, 0);

    IF report.largest_share * least(shards, greatest(report.tenants, 2)) > tolerance THEN
        report.verdict := 'dominant_tenant';
        report.advice := format('Tenant "%s" has %s%% of the data or of the writes. No split by tenant can balance that: '
                                'give it its own database, then ask again.',
                                report.largest_tenant, round(100 * report.largest_share));
    ELSIF report.tenants < shards THEN
        report.verdict := 'too_few_tenants';
        report.advice := 'Some shards would stay empty. Use fewer, unless more tenants are coming.';
    ELSIF heaviest * shards > tolerance THEN
        report.verdict := 'uneven';
        report.advice := format('The heaviest shard would have %s times an even share. Try another number of shards.',
                                round(heaviest * shards, 2));
    ELSE
        report.verdict := 'ready';
        report.advice := 'The tenants spread evenly; eventloom.shard_plan says how.';
    END IF;

    DELETE FROM eventloom.shard_report;
    INSERT INTO eventloom.shard_report SELECT report.* ON CONFLICT DO NOTHING;
    PERFORM eventloom._audit('shard_readiness', NULL, jsonb_build_object('shards', shards, 'verdict', report.verdict));
    RETURN report;
END
$$;
COMMENT ON FUNCTION eventloom.shard_readiness IS
    'Reports how the tenants'' data and recent writes would spread over that many shards, and keeps the report.';
