# Workers that compete for tenants never wait for each other's claims, and never share a tenant.

setup
{
    DO $$ BEGIN
        PERFORM eventloom.enable_multi_tenancy(), eventloom.create_tenant('x'), eventloom.create_tenant('y');
        PERFORM eventloom.create_projection('out', 1, mode => 'external');
        PERFORM eventloom.append(eventloom.set_tenant(tenant), 's', 'any', NULL, jsonb_build_object('type', 'A'))
        FROM unnest(ARRAY['x', 'x', 'y']) tenant;
    END $$;
}
teardown { DROP EXTENSION eventloom; CREATE EXTENSION eventloom; }

session a
setup { SET eventloom.tenant = x; }
step a_begin { BEGIN; }
step a_claim { SELECT tenant, checkpoint, token FROM eventloom.claim_tenant('out', 1, '1 h'); }
step a_claim_briefly { SELECT tenant, token, pg_sleep(0.002) FROM eventloom.claim_tenant('out', 1, '1 ms'); }
step a_save { SELECT eventloom.save_checkpoint('out', 1, 0, 1, token => 1); }
step a_save_unclaimed { SELECT eventloom.save_checkpoint('out', 1, 0, 1); }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

session b
setup { SET eventloom.tenant = x; }
step b_begin { BEGIN; }
step b_claim { SELECT tenant, checkpoint, token FROM eventloom.claim_tenant('out', 1, '1 h'); }
step b_save_unclaimed { SELECT eventloom.save_checkpoint('out', 1, 0, 2); }
step b_commit { COMMIT; }

# The first claim of a tenant, which has no checkpoint yet.
permutation a_begin a_claim b_claim b_claim a_commit b_claim
permutation a_begin a_claim b_claim a_rollback b_claim

# A takeover of an expired lease races with its old owner's save.
permutation a_claim_briefly b_claim b_begin b_claim a_save b_commit
permutation a_claim_briefly b_claim a_begin a_save b_claim a_commit

# Without claims, one of two saves from the same offset wins.
permutation a_begin a_save_unclaimed b_save_unclaimed a_commit
permutation a_begin a_save_unclaimed b_save_unclaimed a_rollback
