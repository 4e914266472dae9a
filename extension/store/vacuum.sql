-- Autovacuum for tables that mostly grow. By default it comes when a table has grown by a fifth, and freezes only rows
-- that are 50 million transactions old, so a large log gets rare, long passes that write each page a second time.
-- These bring short passes that freeze new pages at once, and reclaim soon what expiry and archiving leave.
-- A setting that the table has already is the user's, and stays.
DO $$
DECLARE
    change text;
BEGIN
    FOR change IN
        SELECT pg_catalog.format('ALTER TABLE %s SET (%s)', c.oid::pg_catalog.regclass,
                                 pg_catalog.string_agg(s.name || ' = ' || s.value, ', ' ORDER BY s.name))
        FROM pg_catalog.pg_class c,
             (VALUES ('autovacuum_vacuum_insert_threshold', '100000'), ('autovacuum_vacuum_insert_scale_factor', '0.01'),
                     ('autovacuum_vacuum_scale_factor', '0.02'), ('autovacuum_analyze_scale_factor', '0.02'),
                     ('autovacuum_freeze_min_age', '0')) s (name, value)
        WHERE c.oid = ANY ('{eventloom.events, eventloom.event_tags, eventloom.archive_segments}'::pg_catalog.regclass[])
          AND s.name NOT IN (SELECT o.option_name FROM pg_catalog.pg_options_to_table(c.reloptions) o)
        GROUP BY c.oid
    LOOP
        EXECUTE change;
    END LOOP;
END
$$;
