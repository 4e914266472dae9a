"""Losing a routing database and getting it back, as docs/router-recovery.md does."""

import re

from harness import ROOT, Database, wait_until
from harness.fleet import Fleet

from .calls import append, fill

MANUAL = (ROOT / "docs/router-recovery.md").read_text()
BACKUP, RESTORE = re.findall(r"^```sh\n(.*?)^```$", MANUAL, re.MULTILINE | re.DOTALL)

RECORDS = ["databases", "placements", "old_copies", "migrations"]
LEFTOVERS = """
    SELECT (SELECT count(*) FROM pg_replication_slots WHERE database = current_database())
         + (SELECT count(*) FROM pg_publication)
         + (SELECT count(*) FROM eventloom.widened_identities)
         + (SELECT count(*) FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
            WHERE d.datname = current_database())"""


def call(fleet, statement):
    """Run one routine of the router as an ordinary administrator."""
    verb, _, rest = statement.partition(" ")
    cursor = fleet.admin.execute(f"CALL eventloom_router.{rest}" if verb == "CALL"
                                 else f"SELECT * FROM eventloom_router.{statement}")
    return cursor.fetchall() if cursor.description is not None else []


def populate(fleet):
    """acme and its neighbour are on "one", on east. "two" is on west, and may be used."""
    one, two = fleet.add_shard("one", "east"), fleet.add_shard("two", "west")
    for tenant in ("acme", "other"):
        fleet.create_tenant(tenant)
        fill(one, tenant, 100)
    call(fleet, "shard_readiness('one', 2)")
    return one, two


def step_to(fleet, shard, wanted, server=None):
    """Begin to move acme, and stop at a phase."""
    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', %s, %s, false)",
                        [shard, server])
    wait_until(lambda: fleet.router.value("SELECT phase FROM eventloom_router.moves") == wanted
               or not call(fleet, "_move_step('acme')"))


def dump_file(fleet):
    return fleet.router.server.directory / f"{fleet.router.name}.dump"


def run_commands(fleet, block):
    """Run a shell block of the manual, with this fleet's names."""
    for line in block.splitlines():
        fleet.router.server.run(*[
            word.replace("router", fleet.router.name) if word.endswith("router")
            else word.replace("router.dump", str(dump_file(fleet))) for word in line.split()])


def dump(fleet):
    run_commands(fleet, BACKUP)
    return dump_file(fleet).read_bytes()


def lose(fleet):
    """Replace the routing database by a bare one of the same name."""
    fleet.router.drop()
    fleet.router = fleet.router.server.create_database(fleet.router.name, extension=False)
    fleet.admin = fleet.router.connect(fleet.admin_role)


def restore(fleet, dumped):
    fleet.router.drop()
    dump_file(fleet).write_bytes(dumped)
    run_commands(fleet, RESTORE)
    fleet.router = Database(fleet.router.server, fleet.router.name)
    fleet.admin = fleet.router.connect(fleet.admin_role)


def start_afresh(fleet):
    """The routing database is lost with its dumps. The new one has only the servers."""
    lose(fleet)
    fresh = Fleet(fleet.router.server, fleet.router, **fleet.targets)
    fleet.admin, fleet.admin_role = fresh.admin, fresh.admin_role


def reconcile(fleet, *adopt):
    """The findings as (kind, name, outcome)."""
    return set(fleet.admin.execute(
        "SELECT kind, name, outcome FROM eventloom_router.reconcile(%s)", [list(adopt)]))


def records(fleet):
    return {table: sorted(fleet.router.execute(f"TABLE eventloom_router.{table}"), key=str)
            for table in RECORDS}


def heads(fleet, *tenants):
    """Append to each; returns the offsets."""
    return [append(fleet.client(tenant)) for tenant in tenants]
