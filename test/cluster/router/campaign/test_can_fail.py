"""The campaign notices each kind of damage that a faulty move could do."""

import contextlib

import pytest

from crossing.sessions import Broken

from . import checks
from .campaign import running
from .clients import Bystander, Routed
from .link import Link
from .steps import ROWS

pytestmark = pytest.mark.slow

ACME = "tenant = 'acme'"
NEWEST_ROUTED = ("tenant_offset = (SELECT max(tenant_offset) FROM eventloom.events "
                 f"WHERE {ACME} AND stream ~ '^routed')")

# The invariant, the shard, and the table with the statement that damages it. acme lives on west,
# and east has its old copy.
CORRUPTIONS = [
    ("direct_writes_are_kept", "west", "tickets", f"DELETE FROM {{}} WHERE {ACME}"),
    ("direct_writes_are_kept", "west", "scribbles", "INSERT INTO {} VALUES ('acme')"),
    ("direct_writes_are_kept", "west", "tickets", "DELETE FROM {} WHERE tenant = 'stays_west'"),
    ("direct_writes_are_kept", "west", "eventloom.tenant_grants", "DELETE FROM {}"),
    ("direct_writes_are_kept", "west", "eventloom.events",
     "UPDATE {} SET metadata = '{{\"a\": 1}}' WHERE stream ~ '^s'"),
    ("routed_writes_are_kept", "west", "eventloom.events",
     f"DELETE FROM {{}} WHERE {ACME} AND {NEWEST_ROUTED}"),
    ("routed_writes_are_kept", "west", "eventloom.snapshots",
     "DELETE FROM {} WHERE stream = 'routed-0'"),
    ("routed_writes_are_kept", "west", "eventloom.checkpoints",
     "UPDATE {} SET tenant_offset = 0 WHERE name = 'courier'"),
    ("inline_models_fold_log", "west", "tallies", f"DELETE FROM {{}} WHERE {ACME} AND version = 1"),
    ("async_models_fold_log", "west", "tallies",
     f"INSERT INTO {{}} SELECT tenant, 2, 'twice', offsets FROM tallies WHERE {ACME} LIMIT 1"),
    ("one_copy_is_writable", "east", "eventloom.tenants", "UPDATE {} SET state = 'active'"),
    ("one_copy_is_writable", "east", "eventloom.tenants",
     f"UPDATE {{}} SET state = 'suspended' WHERE {ACME}"),
    ("placed_copy_is_open", "west", "eventloom.tenants",
     f"UPDATE {{}} SET state = 'moved' WHERE {ACME}"),
    ("no_old_copy_is_left", "east", "scribbles", "INSERT INTO {} VALUES ('acme')"),
]

# The invariant, what leaves something behind on east, and what removes it.
LEFTOVERS = [
    ("no_replication_is_left", "SELECT pg_create_physical_replication_slot('forgotten')",
     "SELECT pg_drop_replication_slot('forgotten')"),
    ("no_replication_is_left", "CREATE PUBLICATION forgotten", "DROP PUBLICATION forgotten"),
    ("no_replication_is_left",
     "CREATE SUBSCRIPTION forgotten CONNECTION '' PUBLICATION p "
     "WITH (connect = false, slot_name = NONE)", "DROP SUBSCRIPTION forgotten"),
    ("identities_are_restored", "ALTER TABLE scribbles REPLICA IDENTITY FULL",
     "ALTER TABLE scribbles REPLICA IDENTITY DEFAULT"),
    ("no_old_copy_is_left", "CREATE DATABASE tenant_acme_0",
     "DROP DATABASE tenant_acme_0 WITH (FORCE)"),
]


@pytest.fixture(scope="module")
def campaign():
    """One that has moved its tenant, and whose clients have then stopped."""
    with running("replication", "damage") as made:
        mover = made.add_mover("acme")
        mover.run("CALL", "move_tenant", "west")
        made.check_at_end()
        made.load.stop()
        made.load.join()
        # Clients delete too, so only now is it certain what there is to damage.
        while not mover.place().value("""
                SELECT count(DISTINCT tenant) = 2 FROM tickets
                WHERE EXISTS (SELECT FROM eventloom.events WHERE stream ~ '^s')"""):
            for client in made.load.of("acme") + made.load.of("stays_west"):
                client.act()
        yield made


def check(campaign):
    deployment = campaign.deployment
    west = deployment.shards["west"]
    for tenant in ("acme", "stays_west"):
        checks.check_placed_copy_is_open(campaign.links, tenant, west)
        for client in campaign.load.of(tenant):
            client.check(west)
        checks.check_invariants(tenant, west)
    checks.check_no_replication(campaign.links, campaign.identities)
    checks.check_no_old_copy(deployment, campaign.links, "acme", west)


def broken(invariant):
    return pytest.raises(Broken, match=f"^{invariant}:")


@contextlib.contextmanager
def damaged(db, table, statement):
    with contextlib.closing(Link(db)) as link:
        link.run(f"""SET session_replication_role = replica;
                     CREATE TEMP TABLE sound AS SELECT saved FROM {table} saved;
                     {statement.format(table)}""")
        try:
            yield
        finally:
            link.run(f"DELETE FROM {table}; INSERT INTO {table} SELECT (saved).* FROM sound")


@pytest.mark.parametrize("invariant, shard, table, statement", CORRUPTIONS)
def test_damage_is_found(campaign, invariant, shard, table, statement):
    with damaged(campaign.deployment.shards[shard], table, statement), broken(invariant):
        check(campaign)


@pytest.mark.parametrize("invariant, leave, remove", LEFTOVERS)
def test_a_leftover_is_found(campaign, invariant, leave, remove):
    east = campaign.deployment.shards["east"]
    east.execute(leave)
    try:
        with broken(invariant):
            check(campaign)
    finally:
        east.execute(remove)


def test_nothing_else_was_found(campaign):
    check(campaign)


def test_a_publication_that_fails_the_bystander(campaign):
    """Its filter's column is not in the table's replica identity."""
    east = campaign.deployment.shards["east"]
    east.execute(f"CREATE PUBLICATION careless FOR TABLE tickets WHERE ({ACME})")
    bystander = Bystander(campaign.deployment, campaign.random, "stays_east", ROWS)
    try:
        with broken("bystander_never_fails"):
            for _ in range(200):
                bystander.act()
    finally:
        east.execute("DROP PUBLICATION careless")


def test_a_routed_call_that_fails_without_an_outage(campaign):
    with broken("routed_calls_succeed"):
        Routed(campaign.deployment, "nowhere").act()
