"""Random sequences of calls give the same results as the reference model in model/."""

import random
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from model.archive import EXPORTED, Archive, Crashes
from model.definitions import FUNCTIONS_SQL
from model.reads import Reads
from model.removals import Removals
from model.timers import Timers
from model.transactions import Transactions
from model.transfers import Transfers
from model.types import Types
from model.writes import Writes


class Store(Writes, Reads, Removals, Archive, Types, Timers, Transfers, Transactions):
    pass


class CrashingStore(Crashes, Store):
    pass


def compare_with_the_model(db, runs, steps, crashing=False):
    db.execute("SELECT eventloom.enable_multi_tenancy()")
    role = db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
    db.execute(FUNCTIONS_SQL)
    conn, seen, moments = db.connect(role), Counter(), random.Random(1)
    conn.execute(EXPORTED)
    run_state_machine_as_test(
        lambda: CrashingStore(db, role, seen, moments) if crashing else Store(conn, seen),
        settings=settings(max_examples=runs, stateful_step_count=steps, derandomize=True,
                          deadline=None, suppress_health_check=list(HealthCheck),
                          phases=[Phase.generate] if crashing else list(Phase)))
    return +seen


def test_the_store_agrees_with_the_model_in_a_few_runs(db):
    compare_with_the_model(db, runs=8, steps=30)


@pytest.mark.slow
def test_the_store_agrees_with_the_model(db, soak, report):
    runs, steps = (1000, 80) if soak else (40, 50)
    seen = compare_with_the_model(db, runs, steps)
    assert set(seen) == {"committed", "prepared", "stored early", "dropped", "queued again",
                         "retried", "refused at the call", "refused at the end", "upcast",
                         "refused by a definition", "retried after a redaction", "resumed",
                         "snapshot redacted", "timer redacted", "redaction repeated", "events",
                         "read in the archive", "retried in the archive", "unarchived",
                         "truncated in the archive", "expired", "expired in the archive",
                         "retried in part", "append id forgotten"}
    report(f"{runs} runs of up to {steps} steps, outcomes {dict(seen)}")


@pytest.mark.slow
def test_kills_during_maintenance_change_no_result(make_server, soak, report):
    runs = 60 if soak else 6
    seen = compare_with_the_model(make_server().create_database(), runs, 40, crashing=True)
    assert seen["killed in a call"]
    report(f"{runs} runs, {seen['killed']} kills, {seen['killed in a call']} in a running call")
