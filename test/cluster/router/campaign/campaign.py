"""A deployment under load, with a bystander on each shard, and the checks between its moves."""

import contextlib
import os
import random

import pytest

from crossing.sessions import Broken, Refused, call
from harness.fleet import router_is_available

from . import checks
from .clients import Bystander, Direct, Prober, Routed, Runner
from .deployment import SHARDS, Deployment
from .link import Link, Links
from .load import Load
from .moves import Destination, Mover
from .steps import CROSSING, ROWS

SEED = os.environ.get("SEED", "1")
LINES_SHOWN = 60


class Campaign:
    def __init__(self, deployment, seed):
        self.deployment, self.seed, self.random = deployment, seed, random.Random(seed)
        self.load, self.links = Load(), Links(deployment)
        self.transcript, self.movers = [], []
        self.bystanders = [f"stays_{shard}" for shard in SHARDS]
        self.identities = checks.identities(Link(deployment.shards[SHARDS[0]]))
        for tenant, shard in zip(self.bystanders, SHARDS):
            self._create(tenant, shard)
            self.load.add(Bystander(deployment, self._random(tenant), tenant, CROSSING + ROWS))
        self.load.add(Runner(deployment))

    def add_mover(self, tenant, shard=SHARDS[0]):
        self._create(tenant, shard)
        for number, part in enumerate((CROSSING, ROWS)):
            self.load.add(Direct(self.deployment, self._random(f"{tenant} {number}"), tenant, part))
        self.load.add(Routed(self.deployment, tenant))
        self.load.add(Prober(self.deployment, tenant))
        self.load.wait_for_writes(tenant)
        self.movers.append(Mover(self.deployment, tenant, self.transcript))
        return self.movers[-1]

    def note(self, what):
        self.transcript.append(f"-- {what}")

    def elsewhere(self, mover):
        """The shard, or a dedicated database, on the server where the tenant is not."""
        server = mover.place().server
        [other] = [name for name, each in self.deployment.targets.items() if each is not server]
        return self.random.choice([Destination(shard=other), Destination(shard=other),
                                   Destination(server=other)])

    def advance(self, mover):
        """To the next phase. Clients write in each one that lets them."""
        mover.leave_phase()
        if self.check_during_move(mover) and mover.phase() not in ("switching", "activating"):
            self.load.wait_for_writes(mover.tenant)

    def check_during_move(self, mover):
        """Returns whether a copy is writable."""
        self.load.raise_failure()
        return bool(checks.writable_copies(self.links, mover.tenant))

    def check_tenant(self, tenant):
        db = self.deployment.fleet.database_of(tenant)
        checks.check_placed_copy_is_open(self.links, tenant, db)
        self.load.wait_for_writes(tenant)
        for client in self.load.of(tenant):
            with self.load.paused(client):
                client.check(db)
        checks.check_invariants(tenant, db)

    def check_at_rest(self):
        """When no move is under way."""
        for mover in self.movers:
            self.check_tenant(mover.tenant)
        checks.check_no_replication(self.links, self.identities)

    def delete_old_copies(self, mover):
        mover.run("CALL", "delete_old_copies")
        checks.check_no_old_copy(self.deployment, self.links, mover.tenant, mover.place())

    def check_at_end(self):
        for mover in self.movers:
            self.delete_old_copies(mover)
        self.check_at_rest()
        for tenant in self.bystanders:
            self.check_tenant(tenant)
        if faults := [each for server in self.deployment.servers for each in server.take_faults()]:
            raise Broken("no_server_crashes", faults)

    def writes(self):
        return sum(client.successes for client in self.load.clients)

    def _create(self, tenant, shard):
        self.deployment.fleet.create_tenant(tenant, shard)
        self.deployment.shards[shard].execute(f"SELECT {call('grant_tenant', tenant, 'clerk')}")

    def _random(self, name):
        return random.Random(f"{self.seed} {name}")


@contextlib.contextmanager
def running(method, name):
    """A new campaign, whose moves use this method. A failure shows what the administrator did."""
    if not router_is_available():
        pytest.skip("dblink is not installed")
    with contextlib.ExitStack() as clients, contextlib.ExitStack() as servers:
        campaign = Campaign(Deployment(servers, method), f"{SEED} {method} {name}")
        # The servers stop in between, since a client may be waiting for a move that has failed.
        servers.callback(campaign.load.stop)
        clients.callback(campaign.load.join)
        try:
            yield campaign
        except (AssertionError, Refused, TimeoutError) as failure:
            raise AssertionError("\n".join([
                f"{failure}\n\nSeed \"{campaign.seed}\". The administrator's last statements:\n",
                *campaign.transcript[-LINES_SHOWN:]])) from failure
