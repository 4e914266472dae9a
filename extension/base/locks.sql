-- For update scripts: takes the exclusive locks that they will need, all at once.
--
-- A script that took them one by one could deadlock with a client, and while it waited for one, clients would
-- queue behind it. This waits only for moments, and lets go of everything between its tries. It locks every view in
-- the schema, as those are all replaced, and stops writes to `tables` and all use of `altered`.
-- The caller's lock_timeout bounds it.
CREATE OR REPLACE FUNCTION eventloom._lock_for_update(
    schema regnamespace, tables regclass[] DEFAULT '{}', altered regclass[] DEFAULT '{}'
) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    patience text := current_setting('lock_timeout');
    deadline timestamptz := clock_timestamp() + nullif(patience::interval, '0');
    statement text;
    blockers text;
    reported text;
BEGIN
    LOOP
        BEGIN
            SET LOCAL lock_timeout = '40ms';
            FOR statement IN
                -- LOCK on a view would lock the tables below it too.
                SELECT format('ALTER VIEW %s OWNER TO %s', c.oid::regclass, c.relowner::regrole)
                FROM pg_class c WHERE c.relnamespace = schema AND c.relkind = 'v'
                UNION ALL
                SELECT format('LOCK %s IN SHARE ROW EXCLUSIVE MODE', t) FROM unnest(tables) t
                UNION ALL
                SELECT format('LOCK %s', t) FROM unnest(altered) t
            LOOP
                EXECUTE statement;
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > deadline THEN
                RAISE;
            END IF;
            SELECT string_agg(DISTINCT coalesce('process ' || l.pid, 'a prepared transaction'), ', ') INTO blockers
            FROM pg_locks l JOIN pg_class c ON c.oid = l.relation JOIN pg_database d ON d.oid = l.database
            LEFT JOIN pg_stat_activity a ON a.pid = l.pid
            WHERE d.datname = current_database()
              AND (c.relnamespace = schema AND c.relkind = 'v' OR c.oid = ANY (tables || altered))
              AND l.pid IS DISTINCT FROM pg_backend_pid() AND (a.xact_start > clock_timestamp() - interval '1 s') IS NOT TRUE;
            IF blockers <> coalesce(reported, '') THEN
                -- The server shows nothing below a warning while a script runs.
                RAISE WARNING 'the update is waiting for %', blockers
                    USING DETAIL = format('An open transaction has used a view or table in schema %s.', schema);
                reported := blockers;
            END IF;
            PERFORM pg_stat_clear_snapshot(), pg_sleep(0.1 + random() * 0.2);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', patience, true);
END
$$;
