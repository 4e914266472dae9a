"""The crossing campaign, with kill -9 of the server in each procedure of maintenance."""

import dataclasses
import os

import pytest

from history.archiving import choose_moment, kill_during

from . import closing
from .campaign import Campaign
from .invariants import Invariants
from .steps import STEPS
from .store import SERVER_SETTINGS

pytestmark = pytest.mark.slow

FAVOURED = ("archive_log", "unarchive_log", "run_maintenance")


class CrashingCampaign(Campaign):
    kills = kills_in_a_call = 0

    def call(self, turn, statement):
        """The invariants hold after the recovery, and a second call finishes the work."""
        self.transactions.commit_all(self.transactions.open)
        self.kills += 1
        self.kills_in_a_call += kill_during(self.db, turn.session.role, statement,
                                            choose_moment(self.random, self.kills_in_a_call))
        for session in (*self.sessions, self.inspector, self.transactions.manager,
                        self.bystander.session):
            session.reconnect()
        self.invariants = Invariants(self.inspector)
        self.sweep()
        super().call(turn, statement)


def test_kills_during_maintenance_change_no_result(make_server, soak, report):
    steps = [dataclasses.replace(step, weight=step.weight * 2, clears_way=1)
             if step.name in FAVOURED else step for step in STEPS]
    campaign = CrashingCampaign(make_server(**SERVER_SETTINGS), os.environ.get("SEED", "1"), steps)
    with campaign.explained():
        campaign.take(2500 if soak else 250)
        campaign.sweep()
        closing.check_validator(campaign.db)
    assert campaign.kills_in_a_call
    report(f"{campaign.taken} steps, {campaign.removed} events removed, {campaign.kills} kills, "
           f"{campaign.kills_in_a_call} in a running call")
