"""run_projections builds a protected read model with one upsert an event.

The bare loop is PL/pgSQL over read_log, in one transaction, with the same handler and role. The
array handler builds the same table with one upsert for each stream in its batch.
"""

import time
from functools import partial
from typing import Iterator

from ..figures import Figure, at_least
from ..read_model import check_read_model, install_read_model
from ..session import Bench
from ..stores import Eventloom
from ..workloads import filled

RUNNER, LOOP, ARRAYS = "run_projections", "bare loop", "array handler"
STATEMENTS = {
    RUNNER: "CALL eventloom.run_projections()",
    LOOP: """DO $$
             DECLARE e eventloom.envelope;
             BEGIN
                 PERFORM eventloom.set_tenant('tenant0');
                 FOR e IN SELECT * FROM eventloom.read_log(0, eventloom.head_offset()) LOOP
                     PERFORM add_up(e);
                 END LOOP;
             END $$""",
}


def trial(template: Eventloom, role: str, handler: str, statement: str) -> float:
    store = template.clone()
    conn = store.database.connect(role)
    conn.execute("SELECT eventloom.create_projection('totals', 1, %s)", [handler])
    start = time.perf_counter()
    conn.execute(statement)
    seconds = time.perf_counter() - start
    check_read_model(store)
    events = store.count()
    store.database.drop()
    return events / seconds


def run(bench: Bench) -> Iterator[Figure]:
    store = filled(bench, Eventloom, bench.scaled(200_000, minimum=1000), batch=4)
    role = install_read_model(store)
    rates = bench.interleave({
        RUNNER: partial(trial, store, role, "add_up", STATEMENTS[RUNNER]),
        LOOP: partial(trial, store, role, "add_up", STATEMENTS[LOOP]),
        ARRAYS: partial(trial, store, role, "add_up_all", STATEMENTS[RUNNER])})
    store.database.drop()
    yield Figure("Projection catch-up", "events/s", {RUNNER: rates[RUNNER], LOOP: rates[LOOP]},
                 [at_least(0.7, LOOP)])
    yield Figure("Catch-up by arrays", "events/s",
                 {ARRAYS: rates[ARRAYS], "per-event handler": rates[RUNNER]},
                 [at_least(3, "per-event handler")])
