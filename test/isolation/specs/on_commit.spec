# Queued appends wait for nobody before the commit, and their commits do not deadlock on a tenant.

setup
{
    CREATE TABLE items (id int PRIMARY KEY, owner text);
    INSERT INTO items VALUES (1);
    CREATE FUNCTION queue(tenant text, stream text, expected eventloom.expected_version DEFAULT 'any') RETURNS void
        LANGUAGE sql AS $$
        SELECT eventloom.append_on_commit(stream, expected, NULL, jsonb_build_object('type', 'A'), eventloom.set_tenant(tenant))
    $$;
    DO $$ BEGIN PERFORM eventloom.enable_multi_tenancy(), eventloom.create_tenant('x'), eventloom.create_tenant('y'); END $$;
}
teardown { DROP TABLE items; DROP FUNCTION queue; DROP EXTENSION eventloom; CREATE EXTENSION eventloom; }

session a
setup { BEGIN; }
step a_x { SELECT FROM queue('x', 'a'); }
step a_y { SELECT FROM queue('y', 'a'); }
step a_new { SELECT FROM queue('x', 'new', 'no_stream'); }
step a_row { UPDATE items SET owner = 'a'; }
step a_commit { COMMIT; }

session b
setup { BEGIN; }
step b_x { SELECT FROM queue('x', 'b'); }
step b_y { SELECT FROM queue('y', 'b'); }
step b_new { SELECT FROM queue('x', 'new', 'no_stream'); }
step b_row { UPDATE items SET owner = 'b'; }
step b_commit { COMMIT; }

session holder
step hold_x { BEGIN; SELECT FROM eventloom.append(eventloom.set_tenant('x'), 'holder', 'any', NULL, jsonb_build_object('type', 'A')); }
step hold_y { SELECT FROM eventloom.append(eventloom.set_tenant('y'), 'holder', 'any', NULL, jsonb_build_object('type', 'A')); }
step release { COMMIT; }
step log { SELECT tenant, tenant_offset, stream FROM eventloom.events ORDER BY 1, 2; }
step count { SELECT tenant, stream, count(*) FROM eventloom.events GROUP BY 1, 2 ORDER BY 1, 2; }
step owner { SELECT owner FROM items; }

# Tenants in opposite orders, while x is locked. Only the commits wait, both for x, so y is still free.
permutation hold_x a_x b_y a_y b_x a_commit b_commit(a_commit) hold_y release count

# A row and a tenant in opposite orders, which with append would deadlock.
permutation a_x b_row a_row b_x b_commit a_commit log owner

# Both expect a new stream. The first to commit wins, and the other loses its row too.
permutation a_new a_row b_new b_commit a_commit log owner
