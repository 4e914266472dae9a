"""The crossing campaign. SEED=n gives other sequences."""

import os

import pytest

from .campaign import Campaign
from .store import SERVER_SETTINGS

SEED = os.environ.get("SEED", "1")

# Each round has a server of its own. Together they take 100,000 steps.
ROUNDS = 40
STEPS_IN_A_ROUND = 2500


@pytest.mark.parametrize("number", [
    pytest.param(number, marks=pytest.mark.soak if number else pytest.mark.slow)
    for number in range(ROUNDS)])
def test_round(number, make_server, soak, report):
    campaign = Campaign(make_server(**SERVER_SETTINGS), f"{SEED} {number}")
    campaign.run(STEPS_IN_A_ROUND if soak else 1500)
    succeeded = sum(count for (_, outcome), count in campaign.outcomes.items() if outcome == "ok")
    assert campaign.removed
    report(f"{campaign.taken} steps, of which {succeeded} succeeded; "
           f"{campaign.removed} events removed")
