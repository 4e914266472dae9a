"""run_projections builds a protected read model with one upsert an event.

The bare loop is PL/pgSQL over read_log, in one transaction, with the same handler and role.
"""

import time
from functools import partial
from typing import Iterator

from harness import HarnessError

from ..figures import Figure, at_least
from ..session import Bench
from ..stores import Eventloom
from ..workloads import filled

READ_MODEL = """
    CREATE TABLE totals (tenant text, stream text, quantity bigint, PRIMARY KEY (tenant, stream));
    SELECT eventloom.protect_table('totals');
    GRANT ALL ON totals TO PUBLIC;
    CREATE FUNCTION add_up(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO totals VALUES (e.tenant, e.stream, (e.data ->> 'quantity')::int)
        ON CONFLICT (tenant, stream) DO UPDATE SET quantity = totals.quantity + excluded.quantity;
    END $$"""

RUNNER, LOOP = "run_projections", "bare loop"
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


def trial(template: Eventloom, role: str, statement: str) -> float:
    store = template.clone()
    conn = store.database.connect(role)
    start = time.perf_counter()
    conn.execute(statement)
    seconds = time.perf_counter() - start
    if not store.database.value("""SELECT (SELECT sum(quantity) FROM totals)
            = sum((data ->> 'quantity')::int) FROM eventloom.events"""):
        raise HarnessError("the read model differs from the log")
    events = store.count()
    store.database.drop()
    return events / seconds


def run(bench: Bench) -> Iterator[Figure]:
    store = filled(bench, Eventloom, bench.scaled(200_000, minimum=1000), batch=4)
    role = store.database.create_role("eventloom_admin", "eventloom_reader", "eventloom_service")
    store.database.execute(READ_MODEL)
    store.database.execute("SELECT eventloom.create_projection('totals', 1, 'add_up')", user=role)
    yield Figure("Projection catch-up", "events/s",
                 bench.interleave({name: partial(trial, store, role, statement)
                                   for name, statement in STATEMENTS.items()}),
                 [at_least(0.7, LOOP)])
    store.database.drop()
