"""kill -9 of the router, the source or the target in each step of a move under load."""

from typing import NamedTuple

import pytest

from crossing.sessions import Refused

from .campaign import running
from .moves import PHASES, WITHIN_SWITCHING

pytestmark = pytest.mark.slow

VICTIMS = ("router", "source", "target")
ENDINGS = ("resume", "abort")


class Kill(NamedTuple):
    moment: str     # a phase, or a record within "switching"
    victim: str
    ending: str

    @property
    def phase(self):
        return "switching" if self.moment in WITHIN_SWITCHING else self.moment


def moments(method):
    """In the order in which one move can meet most of them."""
    phases = PHASES[method]
    switching = phases.index("switching")
    return [*phases[:switching], *WITHIN_SWITCHING, *phases[switching:]]


def strike(campaign, mover, kill):
    deployment = campaign.deployment
    server = {"router": deployment.home, "source": mover.source.server,
              "target": mover.target.server}[kill.victim]
    if kill.moment in WITHIN_SWITCHING:
        moment = mover.within_switching(kill.moment)
    else:
        # At the step's start, somewhere in it, or when only the router's commit is missing.
        moment = mover.in_a_step(campaign.random.choice([0, campaign.random.random() / 5, 60]))

    with deployment.outage(server):
        with moment as step:
            campaign.note(f"kill -9: {kill}")
            server.kill()
        if error := step.exception():
            campaign.note(error)
            assert isinstance(error, Refused) and error.sqlstate.startswith("08"), error
        campaign.check_during_move(mover)
        needs_no_restart = (kill.ending, kill.victim) == ("abort", "target")
        aborted = needs_no_restart and abort(mover)
        server.start()
        mover.reconnect()
    campaign.check_during_move(mover)

    if aborted:
        # What the move had made in the target goes with the copy there.
        campaign.delete_old_copies(mover)
    elif kill.ending == "resume" or not abort(mover):
        mover.resume()


def abort(mover):
    """It must work until the source has handed over, and from then on must leave the move alone."""
    phase = mover.phase()
    if phase is None:
        return False
    # In the first phase, the record may be that of an earlier move.
    if phase == "preparing" or mover.recorded(mover.source) != "handed_over":
        mover.run("SELECT", "abort_move")
        assert (mover.phase(), mover.place().name) == (None, mover.source.name)
        mover.target = mover.source
        return True
    with pytest.raises(Refused, match="^LM009"):
        mover.run("SELECT", "abort_move")
    return False


def survive(campaign, kills):
    """Moves the tenant to and fro. Each move takes all the kills that it comes by."""
    mover, pending = campaign.add_mover("acme"), list(kills)
    while pending:
        before = len(pending)
        mover.begin(campaign.elsewhere(mover))
        while phase := mover.phase():
            if kill := next((kill for kill in pending if kill.phase == phase), None):
                pending.remove(kill)
                strike(campaign, mover, kill)
            else:
                campaign.advance(mover)
        assert len(pending) < before, f"a move came by none of {pending}"
        assert mover.place().name == mover.target.name
        campaign.check_at_rest()
        if campaign.random.random() < 0.5 or len(campaign.deployment.databases()) > 4:
            campaign.delete_old_copies(mover)
    campaign.check_at_end()


@pytest.mark.parametrize("method", PHASES)
def test_a_sample_of_kills(method):
    """Each server dies once, and two of them within the switch. The seed picks who and when."""
    with running(method, "kills") as campaign:
        random = campaign.random
        others = [moment for moment in moments(method) if moment not in WITHIN_SWITCHING]
        chosen = [random.choice(others), *random.sample(WITHIN_SWITCHING, 2)]
        survive(campaign, map(Kill, sorted(chosen, key=moments(method).index),
                              random.sample(VICTIMS, 3), ["resume", *random.sample(ENDINGS, 2)]))


@pytest.mark.soak
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize("method", PHASES)
def test_every_kill(method, victim, ending, report):
    with running(method, f"{victim} {ending}") as campaign:
        kills = [Kill(moment, victim, ending) for moment in moments(method)]
        survive(campaign, kills)
        report(f"{len(kills)} kills beside {campaign.writes()} writes")
