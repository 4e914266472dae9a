-- Rules of expiry, and what maintenance does with them.
SELECT no_plan();
\ir support/two_tenants.sql
\ir support/past.sql

-- Four events each, recorded 40, 30, 20 and 10 days ago.
CREATE VIEW public.history AS
SELECT row_number() OVER (ORDER BY n, stream) AS position, stream, 'T' || n AS type, to_jsonb(n) AS data, ARRAY[stream] AS tags,
       now() - (50 - 10 * n) * interval '1 day' AS recorded_at
FROM unnest('{log-1, log-long-1, order-1}'::text[]) stream, generate_series(1, 4) n;
SELECT import_events(t, 'history') FROM unnest('{a, b}'::text[]) t;

CREATE FUNCTION public.rules() RETURNS text LANGUAGE sql AS $$
    SELECT admin($q$string_agg(concat_ws(' ', tenant, action, nullif(stream_prefix, ''), max_age, max_count), ', '
                               ORDER BY tenant NULLS FIRST, action, stream_prefix) FROM maintenance_rules$q$)
$$;
CREATE FUNCTION public.status(tenant text) RETURNS text LANGUAGE sql AS $$
    SELECT admin(format($q$string_agg(concat_ws(' ', stream_prefix, removable_events || '/' || due_events, kept_by), '; ' ORDER BY stream_prefix)
                           FROM expiry_status WHERE tenant = %L$q$, tenant))
$$;

SELECT is(admin(call), wanted, call) FROM (VALUES
    ($$set_expiry('s')$$, '22023'), ($$set_expiry(NULL, '1 day')$$, '22004'), ($$set_expiry('s', '-1 s')$$, '22023'),
    ($$set_expiry('s', '5001 years')$$, '22023'), ($$set_expiry('s', max_count => -1)$$, '22023'),
    ($$set_expiry(repeat('s', 513), '1 day')$$, '54000'), ($$set_expiry('s', '1 day', tenant => 'absent')$$, 'LM005'),
    ($$drop_expiry(NULL)$$, '22004'), ($$drop_expiry('s')$$, 'false'), ($$drop_expiry('s', 'absent')$$, 'LM005'),
    ($$set_archiving('-1 s')$$, '22023'), ($$set_archiving('1 day', 'absent')$$, 'LM005'), ($$set_archiving(NULL)$$, '')) v (call, wanted);
SELECT is(outcome('app', 'a', statement), '42501', 'only for administrators: ' || statement) FROM unnest(ARRAY[
    $$SELECT set_expiry('s', '1 day', tenant => 'a')$$, $$SELECT drop_expiry('s', 'a')$$, $$SELECT set_archiving('1 day', 'a')$$,
    'CALL run_maintenance()', 'TABLE maintenance_rules', 'TABLE expiry_status', 'TABLE tenant_rules', 'TABLE default_rules']) statement;
SELECT is(rules(), NULL, 'none of that has left a rule');

-- Which rule a stream follows
SELECT admin($$set_expiry('log-', '25 days'), set_expiry('log-long-', max_count => 3), set_expiry('log-', '15 days', tenant => 'a')$$);
SELECT is(rules(), 'expire log- 25 days, expire log-long- 3, a expire log- 15 days', 'the rules are listed');
SELECT admin($$set_expiry('log-', '25 days')$$);
SELECT is(count(*), 3::bigint, 'each change is audited, and a repetition is none') FROM audit WHERE action = 'set_expiry';
SELECT is(status('a'), 'log- 3/3; log-long- 1/1', 'the tenant''s own rule wins, but not over a longer prefix');
SELECT is(status('b'), 'log- 2/2; log-long- 1/1', 'another tenant has those for all');
SELECT is(versions('a'), 'log-1 1-4, log-long-1 1-4, order-1 1-4', 'a rule removes nothing by itself');
CREATE TEMP TABLE audited AS SELECT count(*) FROM audit;
CALL run_maintenance();
SELECT is(versions('a'), 'log-1 4-4, log-long-1 2-4, order-1 1-4', 'maintenance removes what the view has said');
SELECT is(versions('b'), 'log-1 3-4, log-long-1 2-4, order-1 1-4', 'in each tenant');
SELECT is(status('a'), 'log- 0/0; log-long- 0/0', 'and then nothing is due');
SELECT is(outcome('alice', NULL, 'SELECT string_agg(tenant || removed_events, '' '') FROM log_starts'), 'a4', 'a reader sees its own count');
SELECT results_eq('SELECT count(*) FROM audit', 'TABLE audited', 'expiry is not audited');
SELECT set_eq('SELECT tenant, tag, tenant_offset FROM event_tags', 'SELECT tenant, unnest(tags), tenant_offset FROM events', 'tags go with their events');

SELECT is(admin($$drop_expiry('log-long-', 'a')$$), 'false', 'a rule for all is not dropped for one tenant');
SELECT is(admin($$drop_expiry('log-long-') AND drop_expiry('log-') AND drop_expiry('log-', 'a')$$), 'true', 'each is dropped as it was set');
SELECT is(rules(), NULL, 'none is left');

-- Either limit
SELECT admin($$set_expiry('order-', '35 days', 2, 'a'), set_expiry('order-', '15 days', 2, 'b')$$);
CALL run_maintenance();
SELECT is(first_version('order-1', set_tenant('a')), 3::bigint, 'the count may be the stricter limit');
SELECT is(first_version('order-1', set_tenant('b')), 4::bigint, 'or the age');
SELECT admin($$drop_expiry('order-', 'a'), drop_expiry('order-', 'b')$$);

-- A prefix is no pattern
CALL put('a', 'x%1', 'A');
CALL put('a', 'xy1', 'A');
CALL put('a', 'X%1', 'A');
SELECT admin($$set_expiry('x%', max_count => 0, tenant => 'a')$$);
CALL run_maintenance();
SELECT is(versions('a'), 'X%1 1-1, log-1 4-4, log-long-1 2-4, order-1 3-4, xy1 1-1', 'a prefix is compared byte for byte');

-- What keeps events
SELECT admin($$create_projection('mailer', 1, mode => 'external', types => '{Other}'), set_expiry('', max_count => 0, tenant => 'a')$$);
SELECT is(status('a'), ' 0/8 projection "mailer" version 1; x% 0/0', 'a consumer keeps events, whatever its types');
CALL run_maintenance();
SELECT is(status('a'), ' 0/8 projection "mailer" version 1; x% 0/0', 'from maintenance too');
SELECT outcome('alice', NULL, $$SELECT save_checkpoint('mailer', 1, 0, 10)$$);
SELECT is(status('a'), ' 4/8 projection "mailer" version 1; x% 0/0', 'but only those after its checkpoint');
SELECT admin($$decide_retention('a', 'retain', 'a lawsuit', '2999-01-01')$$);
CALL run_maintenance();
SELECT matches(status('a'), '^ 0/8 a hold until 2999-01-01 [^,]*, projection "mailer" version 1;', 'a hold keeps all');
SELECT admin($$decide_retention('a', 'retain', 'settled', '2001-01-01')$$);
CALL run_maintenance();
SELECT is(versions('a'), 'X%1 1-1, log-long-1 4-4, order-1 4-4, xy1 1-1', 'until it has passed');

-- Everything, from the archive too
SELECT admin($$drop_projection('mailer', 1)$$);
SELECT admin($$redact_events('a', NULL, '{/data}', 'asked', 'order-1')$$);
CALL archive_log('a', 12);
SELECT admin($$suspend_tenant('a')$$);
CALL run_maintenance();
SELECT is(versions('a'), '$redactions 1-1', 'all but the record of redactions goes, in a suspended tenant too');
SELECT is_empty('SELECT tenant FROM archive_segments UNION SELECT tenant FROM archive_keys UNION SELECT tenant FROM archived_streams',
                'an emptied archive leaves no row');
SELECT is(versions('b'), 'log-1 3-4, log-long-1 2-4, order-1 4-4', 'the other tenant has lost no more');
SELECT admin($$activate_tenant('a')$$);
SELECT is(outcome('alice', NULL, $$SELECT stream_version || ' ' || tenant_offset FROM append('order-1', 4, NULL, '{"type": "A"}')$$), '5 17',
          'versions and offsets go on');

-- The rule for archiving
SELECT admin($$set_archiving('15 days'), set_archiving('100 years', 'a')$$);
CALL run_maintenance();
SELECT results_eq($$SELECT tenant_offset FROM events WHERE tenant = 'b' ORDER BY 1$$, '{10, 11, 12}'::bigint[], 'old events leave the table');
SELECT is(versions('b'), 'log-1 3-4, log-long-1 2-4, order-1 4-4', 'and are not lost');
SELECT admin($$set_archiving(NULL), suspend_tenant('a'), decide_retention('a', 'delete', 'left')$$);
CALL delete_tenant('a');
SELECT is(rules(), NULL, 'NULL removes that rule, and a tenant''s rules go with it');
SELECT finish();
