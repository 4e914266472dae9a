# Of two racing writers one wins, at every isolation level, and the loser never gets 40001.
# That holds for a race on an append condition too, and a retry that races its original is stored once.

teardown { DROP EXTENSION eventloom; CREATE EXTENSION eventloom; }

session first
setup { BEGIN; }
step first_append
{
    SELECT stream_version FROM eventloom.append('x', 'any', 'id', jsonb_build_object('type', 'A', 'tags', ARRAY['t']));
}
step first_commit { COMMIT; }
step first_rollback { ROLLBACK; }

session second
step committed { BEGIN ISOLATION LEVEL READ COMMITTED; SELECT eventloom.head_offset(); }
step repeatable { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT eventloom.head_offset(); }
step serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT eventloom.head_offset(); }
step expect_none { SELECT stream_version FROM eventloom.append('x', 0, NULL, jsonb_build_object('type', 'B')); }
step expect_one
{
    SELECT stream_version, tenant_offset FROM eventloom.append('x', 1, NULL, jsonb_build_object('type', 'B'));
}
step retry
{
    SELECT stream_version, was_idempotent_replay
    FROM eventloom.append('x', 0, 'id', jsonb_build_object('type', 'A', 'tags', ARRAY['t']));
}
step same_tag
{
    SELECT tenant_offset
    FROM eventloom.append_if('y', jsonb_build_object('query', jsonb_build_object('tags', ARRAY['t'])), NULL, jsonb_build_object('type', 'B'));
}
step other_tag
{
    SELECT tenant_offset
    FROM eventloom.append_if('y', jsonb_build_object('query', jsonb_build_object('tags', ARRAY['u'])), NULL, jsonb_build_object('type', 'B'));
}
step second_commit { COMMIT; }

# In each, the two also race to create the tenant "default".
permutation committed first_append expect_none first_commit second_commit
permutation committed first_append expect_none first_rollback second_commit
permutation repeatable first_append expect_none first_commit second_commit
permutation repeatable first_append expect_one first_commit second_commit
permutation serializable first_append expect_one first_commit second_commit
permutation repeatable first_append retry first_commit second_commit
permutation committed first_append retry first_rollback second_commit
permutation repeatable first_append same_tag first_commit second_commit
permutation serializable first_append other_tag first_commit second_commit
