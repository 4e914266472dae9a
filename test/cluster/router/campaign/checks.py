"""What must hold of the databases, whatever the router believes."""

import contextlib

from crossing.invariants import Invariants
from crossing.sessions import Broken, Refused, call
from crossing.store import tables_with_a_tenant

from .link import LOST, Link

PROBES = {
    "append": f"SELECT {call('append', 'probe', 'any', None, {'type': 'Probed'})}",
    "row": "INSERT INTO scribbles (line) VALUES ('probe')",
    "checkpoint": "SELECT eventloom.save_checkpoint('probe', 1, 0, 1)",
}

IDENTITIES = """
    SELECT c.oid::regclass::text, c.relreplident,
           (SELECT indexrelid::regclass FROM pg_index WHERE indrelid = c.oid AND indisreplident)
    FROM pg_class c
    WHERE c.relkind = 'r' AND c.relnamespace::regnamespace::text IN ('public', 'eventloom')"""

REPLICATION = """
    SELECT 'slot ' || slot_name FROM pg_replication_slots
    UNION ALL SELECT 'publication ' || pubname FROM pg_publication
    UNION ALL SELECT 'subscription ' || subname FROM pg_subscription
    UNION ALL SELECT 'origin ' || roname FROM pg_replication_origin"""

# With its grant, a client that comes to the old place is told that the tenant has moved.
OUTLIVE_A_COPY = {"eventloom.tenants", "eventloom.tenant_moves", "eventloom.tenant_grants",
                  "eventloom.audit", "eventloom.retention_decisions", "eventloom.shard_plan"}


def writable_copies(links, tenant):
    """The probes that succeed in each database where any does. Fails if there are two such.

    The writes stay open until all are tried. A fence waits for them, so no move can come between.
    """
    written = {}
    with contextlib.ExitStack() as stack:
        for link in links:
            stack.callback(link.roll_back)
            with _unless_lost():
                if accepted := _probe(link, tenant):
                    written[link] = accepted
                else:
                    link.roll_back()
        still_open = {}
        for link, accepted in written.items():
            with _unless_lost():
                link.run("SELECT")
                still_open[link.db.name] = accepted
    if len(still_open) > 1:
        raise Broken("one_copy_is_writable", f"tenant {tenant} took writes in {still_open}")
    return still_open


def _probe(link, tenant):
    if not link.run(f"SELECT 1 FROM eventloom.tenants WHERE tenant = '{tenant}'"):
        return []
    link.run("BEGIN; SET LOCAL SESSION AUTHORIZATION api; SET CONSTRAINTS ALL IMMEDIATE")
    accepted = []
    for name, probe in PROBES.items():
        try:
            link.run(f"SAVEPOINT probe; SELECT {call('set_tenant', tenant)}; {probe}")
            accepted.append(name)
        except Refused as refusal:
            if refusal.sqlstate == "LM008":     # past the fence, in a copy whose log is empty
                accepted.append(name)
            elif refusal.sqlstate != "LM005":
                raise
            link.run("ROLLBACK TO probe")
    return accepted


@contextlib.contextmanager
def _unless_lost():
    try:
        yield
    except Refused as refusal:
        if refusal.sqlstate not in LOST:
            raise


def check_placed_copy_is_open(links, tenant, db):
    if (writable := writable_copies(links, tenant)) != {db.name: list(PROBES)}:
        raise Broken("placed_copy_is_open", f"tenant {tenant} is placed in {db.name}, "
                                            f"and took writes in {writable}")


def check_invariants(tenant, db):
    """The crossing campaign's: the log has no gap, the read models fold it, and so on."""
    with contextlib.closing(Link(db)) as inspector:
        for broken in Invariants(inspector).check(tenant, "active"):
            raise broken


def identities(link):
    return set(link.run(IDENTITIES))


def check_no_replication(links, original_identities):
    for link in links:
        if left := link.run(REPLICATION):
            raise Broken("no_replication_is_left", f"{link.db.name} sees {left}")
        if changed := identities(link) - original_identities:
            raise Broken("identities_are_restored", f"{link.db.name} has {changed}")


def check_no_old_copy(deployment, links, tenant, db):
    kept = {db.name, *(shard.name for shard in deployment.shards.values())}
    if others := [each.name for each in deployment.databases()
                  if each.name not in kept and tenant in each.name]:
        raise Broken("no_old_copy_is_left", f"tenant {tenant} is in {db.name}, not in {others}")
    for link in links:
        if link.db.name != db.name and (left := link.run(" UNION ".join(
                f"SELECT '{table}' FROM {table} WHERE tenant = '{tenant}'"
                for table in tables_with_a_tenant(link) if table not in OUTLIVE_A_COPY))):
            raise Broken("no_old_copy_is_left", f"tenant {tenant} is in {left} of {link.db.name}")
