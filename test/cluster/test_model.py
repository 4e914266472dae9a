"""Random sequences of calls give the same results as the reference model in model/."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test

from model.definitions import FUNCTIONS_SQL
from model.reads import Reads
from model.removals import Removals
from model.timers import Timers
from model.transactions import Transactions
from model.transfers import Transfers
from model.types import Types
from model.writes import Writes


class Store(Writes, Reads, Removals, Types, Timers, Transfers, Transactions):
    pass


def compare_with_the_model(db, runs, steps):
    db.execute("SELECT eventloom.enable_multi_tenancy()")
    role = db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
    db.execute(FUNCTIONS_SQL)
    conn, seen = db.connect(role), Counter()
    conn.execute("CREATE TEMP TABLE exported (record jsonb)")
    run_state_machine_as_test(lambda: Store(conn, seen), settings=settings(
        max_examples=runs, stateful_step_count=steps, derandomize=True, deadline=None,
        suppress_health_check=list(HealthCheck)))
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
                         "snapshot redacted", "timer redacted", "redaction repeated"}
    report(f"{runs} runs of up to {steps} steps, "
           f"{db.value('SELECT count(*) FROM eventloom.events')} events, "
           f"outcomes {dict(seen)}")
