"""The routing database goes back to a dump, and the administrator acts on what it says."""

import pytest

from crossing.sessions import Broken, Refused

from .campaign import running
from .deployment import SHARDS
from .moves import PHASES, Destination

pytestmark = pytest.mark.slow

# A gate, an unknown tenant, a tenant that exists, and no move to resume.
REFUSALS = {"LM009", "LM005", "23505", "22023"}

# The calls that once dropped a live database, and made a second, empty one.
BY_THE_MANUAL = [("SELECT", "abort_move"), ("CALL", "delete_old_copies"),
                 ("CALL", "provision_tenant", "west")]


def blind_calls(random, count):
    shard, server = random.choice(SHARDS), random.choice(SHARDS)
    return random.sample([
        ("SELECT", "abort_move"), ("CALL", "delete_old_copies"), ("CALL", "move_tenant"),
        ("CALL", "move_tenant", *random.choice([(shard, None), (None, server)])),
        ("CALL", "provision_tenant", server), ("CALL", "create_tenant", shard)], count)


def try_blindly(campaign, mover, calls, stale=False):
    """A stale router may also try a database that has been dropped since."""
    for blind in calls:
        try:
            mover.run(*blind)
        except Refused as refusal:
            campaign.note(refusal)
            dropped = stale and refusal.sqlstate == "08001" and "does not exist" in str(refusal)
            if refusal.sqlstate not in REFUSALS and not dropped:
                raise Broken(f"{blind[1]} gets {refusal.sqlstate}", refusal) from None
        campaign.check_during_move(mover)


def reconcile(campaign, mover):
    changes = mover.admin.run("SELECT * FROM eventloom_router.reconcile()")
    campaign.note(f"reconcile(): {changes}")
    campaign.check_during_move(mover)
    return changes


def recover(campaign, mover, name, dump, before, after):
    """Makes blind calls before and after reconcile(). Direct clients write all the while."""
    deployment = campaign.deployment
    with deployment.outage(deployment.home):
        campaign.note(f"restore the dump from {name}")
        deployment.restore_router(dump)
        mover.reconnect()
        try_blindly(campaign, mover, before, stale=True)
        reconcile(campaign, mover)
        try_blindly(campaign, mover, after)
        mover.finish()
    campaign.check_at_rest()
    campaign.delete_old_copies(mover)
    assert reconcile(campaign, mover) == []


def move_with_dumps(campaign, mover, destination):
    dumps = {}
    mover.begin(destination)
    while phase := mover.phase():
        dumps[f"{phase}, on the way to {mover.target.name}"] = campaign.deployment.dump_router()
        campaign.advance(mover)
    return dumps


def test_dumps_restored_after_the_move(soak, report):
    """The tenant is in a dedicated database, which the router then takes for an unfinished copy."""
    with running("replication", "after") as campaign:
        unplaced = campaign.deployment.dump_router()
        mover = campaign.add_mover("acme")
        dumps = move_with_dumps(campaign, mover, Destination(server="west"))
        assert len(dumps) == len(PHASES["replication"])
        chosen = campaign.random.sample(list(dumps.items()), len(dumps) if soak else 2)
        for name, dump in [*chosen, ("before the tenant", unplaced)]:
            recover(campaign, mover, name, dump, BY_THE_MANUAL, BY_THE_MANUAL)
            assert mover.place().name == mover.target.name
        campaign.check_at_end()
        report(f"{len(chosen) + 1} restores beside {campaign.writes()} writes")


@pytest.mark.parametrize("method, number", [
    pytest.param(method, number,
                 marks=[pytest.mark.soak] if number or method == "fence" else [])
    for method in PHASES for number in range(4)])
def test_dumps_restored_when_the_tenant_has_moved_on(method, number, soak, report):
    """Every other time, a later move is under way, and the restore forgets it."""
    with running(method, f"moved on {number}") as campaign:
        random, mover = campaign.random, campaign.add_mover("acme")
        dumps = move_with_dumps(campaign, mover, campaign.elsewhere(mover))
        chosen = random.sample(list(dumps.items()), len(dumps) if soak else 1)
        for turn, (name, dump) in enumerate(chosen):
            mover.begin(campaign.elsewhere(mover))
            stop = random.choice(PHASES[method]) if turn % 2 == 0 else None
            while mover.phase() not in (stop, None):
                campaign.advance(mover)
            calls = 6 if soak else 3
            recover(campaign, mover, name, dump, blind_calls(random, random.randint(0, calls)),
                    blind_calls(random, random.randint(0, calls)))
        campaign.check_at_end()
        report(f"{len(chosen)} restores beside {campaign.writes()} writes")
