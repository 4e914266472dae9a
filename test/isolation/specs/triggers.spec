# A updates row 1, B updates row 3, A updates row 3, and each change appends.
# The deferred trigger of capture_table takes the tenant's lock after the row locks, so nobody
# deadlocks. An immediate trigger takes it between them: a plain deadlock, after which a retry works.

setup
{
    CREATE TABLE items (id int PRIMARY KEY, owner text);
    INSERT INTO items VALUES (1), (3);
    CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM eventloom.append('item-' || NEW.id, 'any', NULL,
            jsonb_build_object('type', 'Changed', 'data', jsonb_build_object('new', NEW)));
        RETURN NULL;
    END $$;
    SELECT count(*) FROM eventloom.append('first', 0, NULL, jsonb_build_object('type', 'A'));
}
teardown { DROP TABLE items; DROP FUNCTION note_change; DROP EXTENSION eventloom; CREATE EXTENSION eventloom; }

session a
setup { SET deadlock_timeout = '10ms'; }
step capture { SELECT FROM eventloom.capture_table('items', 'item-'); }
step immediate { CREATE TRIGGER note AFTER UPDATE ON items FOR EACH ROW EXECUTE FUNCTION note_change(); }
step a_begin { BEGIN; }
step a_1 { UPDATE items SET owner = 'a' WHERE id = 1; }
step a_3 { UPDATE items SET owner = 'a' WHERE id = 3; }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }
step log { SELECT tenant_offset, stream, data -> 'new' ->> 'owner' AS owner FROM eventloom.read_log(1); }

session b
setup { SET deadlock_timeout = '10min'; }
step b_begin { BEGIN; }
step b_3 { UPDATE items SET owner = 'b' WHERE id = 3; }
step b_commit { COMMIT; }

permutation capture a_begin b_begin a_1 b_3 a_3 b_commit a_commit log
permutation immediate a_begin b_begin a_1 b_3(a_3) a_3(*) a_rollback b_commit a_begin a_1 a_3 a_commit log
