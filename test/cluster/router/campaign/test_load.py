"""Whole moves under load, with no fault: no routed call and no bystander may get an error."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from .campaign import running
from .moves import PHASES, Destination

pytestmark = pytest.mark.slow

# From the shard on east: every pair of kinds, both between the servers and within one.
TOUR = [Destination(shard="west"), Destination(server="west"), Destination(server="east"),
        Destination(shard="east"), Destination(server="west"), Destination(shard="east")]


@pytest.mark.parametrize("method", PHASES)
def test_a_tour(method, soak, report):
    with running(method, "tour") as campaign:
        mover = campaign.add_mover("acme")
        tour = TOUR * 4 if soak else TOUR[:2 if method == "replication" else 1]
        for destination in tour:
            source = mover.place()
            mover.run("CALL", "move_tenant", *destination)
            assert mover.place().name != source.name
            campaign.check_at_rest()
            if campaign.random.random() < 0.5:
                campaign.delete_old_copies(mover)
        campaign.check_at_end()
        report(f"{len(tour)} moves beside {campaign.writes()} writes")


@pytest.mark.parametrize("method", ["replication", pytest.param("fence", marks=pytest.mark.soak)])
def test_two_tenants_move_at_once(method, soak, report):
    """The same way, sharing the source's replica identities, and then past each other."""
    with running(method, "two") as campaign, ThreadPoolExecutor(2) as pool:
        first, second = campaign.add_mover("acme"), campaign.add_mover("zenith")
        rounds = 10 if soak else 1
        for _ in range(rounds):
            first.begin(Destination("west"))
            while first.phase() != "switching":
                campaign.advance(first)
            second.run("CALL", "move_tenant", "west")
            campaign.load.wait_for_writes(*campaign.bystanders, second.tenant)
            first.run("SELECT", "abort_move")
            campaign.check_at_rest()

            for moving in [pool.submit(first.run, "CALL", "move_tenant", "west"),
                           pool.submit(second.run, "CALL", "move_tenant", "east")]:
                moving.result()
            campaign.check_at_rest()
            if soak:
                first.run("CALL", "move_tenant", "east")
        campaign.check_at_end()
        report(f"{rounds} rounds beside {campaign.writes()} writes")
