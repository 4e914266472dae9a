# Offsets follow commit order without gaps, and only a tenant's own open append holds anyone up.

setup
{
    SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a'), eventloom.create_tenant('b');
    CREATE TABLE unrelated (id int);
}
teardown { DROP TABLE unrelated; DROP EXTENSION eventloom; CREATE EXTENSION eventloom; }

session first
setup { SET eventloom.tenant = 'a'; BEGIN; }
step first_append { SELECT tenant_offset FROM eventloom.append('x', 0, NULL, jsonb_build_object('type', 'First')); }
step first_savepoint { SAVEPOINT p; }
step first_undo { ROLLBACK TO p; }
step first_other_table { INSERT INTO unrelated VALUES (1); }
step first_other_tenant
{
    SELECT tenant_offset
    FROM eventloom.append(eventloom.set_tenant('b'), 'x', 0, NULL, jsonb_build_object('type', 'B'));
}
step first_commit { COMMIT; }
step first_rollback { ROLLBACK; }

session second
setup { SET eventloom.tenant = 'a'; }
step second_append { SELECT tenant_offset FROM eventloom.append('y', 0, NULL, jsonb_build_object('type', 'Second')); }

session reader
setup { SET eventloom.tenant = 'a'; }
step read { SELECT tenant_offset, type FROM eventloom.read_log(); }

permutation first_append read second_append read first_commit read
permutation first_append second_append first_rollback read
permutation first_savepoint first_append second_append first_undo read first_commit
permutation first_other_table first_other_tenant second_append read first_commit
