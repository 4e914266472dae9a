"""eventloom behind its router, as a contender."""

import contextlib
from typing import Any, Iterable, Iterator

from harness.fleet import Fleet, target_server

from .session import SETTINGS, Bench
from .stores import STREAM, TENANT, Eventloom


@contextlib.contextmanager
def new_fleet(bench: Bench, **settings: Any) -> Iterator[Fleet]:
    """A routing database on the benchmark's server, and a new server "target"."""
    with target_server(**{**SETTINGS, **settings}) as target:
        fleet = Fleet(bench.server, target=target)
        yield fleet
        fleet.router.drop()


class Routed(Eventloom):
    """Its tenants are on the fleet's shard, or each in a dedicated database."""

    name = "routed"

    def __init__(self, fleet: Fleet, dedicated: bool = False) -> None:
        self.fleet, self.dedicated = fleet, dedicated
        self.database, self.user, self.loads = fleet.router, fleet.app_role, 0

    def create_tenants(self, names: Iterable[str]) -> None:
        for name in names:
            if self.dedicated:
                self.fleet.provision_tenant(name, "target")
            else:
                self.fleet.create_tenant(name)

    def count(self) -> int:
        return int(self.database.value("""
            SELECT sum(eventloom_router.head_offset(eventloom.set_tenant(tenant)))
            FROM eventloom_router.placements"""))

    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        return super().append(batch, tenant, stream).replace("eventloom.append",
                                                             "eventloom_router.append")
