# Suspension and deletion against the writes in flight.

setup
{
    SET client_min_messages = warning;
    SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a'), eventloom.create_tenant('b');
    SELECT eventloom.decide_retention('a', 'delete', 'left');
    CREATE TABLE notes (tenant text);
    SELECT eventloom.protect_table('notes');
    CREATE ROLE regress_eventloom_app IN ROLE eventloom_writer, eventloom_service;
    GRANT ALL ON notes TO regress_eventloom_app;
}
teardown { DROP TABLE notes; DROP ROLE regress_eventloom_app; DROP EXTENSION eventloom; CREATE EXTENSION eventloom; }

session writer
setup { SET ROLE regress_eventloom_app; SET eventloom.tenant = a; }
step writer_begin { BEGIN; }
step writer_old_snapshot { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT eventloom.head_offset(); }
step append { SELECT tenant_offset FROM eventloom.append('s', 'any', NULL, jsonb_build_object('type', 'A')); }
step write_note { INSERT INTO notes DEFAULT VALUES; }
step save_snapshot { SELECT eventloom.save_snapshot('s', 1, '1'); }
step writer_commit { COMMIT; }
step read { SELECT eventloom.head_offset(); }
teardown { RESET ROLE; }

session admin
step admin_begin { BEGIN; }
step suspend { SELECT eventloom.suspend_tenant('a'); }
step delete { CALL eventloom.delete_tenant('a'); }
step admin_commit { COMMIT; }
step admin_rollback { ROLLBACK; }
step remains { SELECT (SELECT count(*) FROM notes) AS notes, (SELECT count(*) FROM eventloom.snapshots) AS snapshots; }

session other
step other_append { SELECT tenant_offset FROM eventloom.append(eventloom.set_tenant('b'), 's', 'any', NULL, jsonb_build_object('type', 'A')); }
step other_begin { BEGIN; }
step hold { SELECT eventloom.decide_retention('a', 'delete', 'lawsuit', 'infinity'); }
step other_commit { COMMIT; }

# Suspension waits for an append, holds up no other tenant, and leaves reads open.
permutation writer_begin append suspend other_append writer_commit append read

# An append that waits behind a suspension follows its outcome.
permutation admin_begin suspend append admin_commit
permutation admin_begin suspend append admin_rollback

# An old snapshot is no way round either.
permutation writer_old_snapshot suspend append writer_commit
permutation writer_old_snapshot suspend delete write_note writer_commit

# Deletion waits for the writes that take no tenant lock, and removes them too.
permutation append suspend writer_begin write_note delete other_append writer_commit remains
permutation append suspend writer_begin save_snapshot delete writer_commit remains

# It also waits for a hold that is being recorded.
permutation append suspend other_begin hold delete other_commit read
