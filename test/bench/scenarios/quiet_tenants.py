"""One healthy tenant beside 20,000 that have an event each and nothing to do now.

Each store has an async projection, an external one and a group. Idle tenants have nothing unread.
In retrying ones the handler and the group have failed, and try again in an hour; an external
consumer has no retries, and holds a lease of an hour instead. Others have a timer for tomorrow.

Processor time is the launcher's and the store's worker's, over 5 s a repeat. Latency is the median
from the start of an append until wait_for_projection returns. A claim's cost is the mean of a round
trip, with no flush to hide it. The first claims, one of which lists the tenants, are not counted.
"""

import statistics
import time
from functools import partial
from typing import Any, Iterator

from harness import Database, HarnessError, Server, wait_until
from harness.database import Connection

from ..figures import Figure, at_most
from ..session import SETTINGS, Bench, processor_seconds

IDLE, RETRYING, TIMERS = "idle", "retrying", "with timers"
KINDS = (IDLE, RETRYING, TIMERS)
ALONE = "no other tenants"
WORKER_SETTINGS: dict[str, Any] = {
    "shared_preload_libraries": "eventloom", "max_worker_processes": 16,
    "eventloom.max_workers": 10, "eventloom.projection_retry_delay": "1h"}

SETUP = """
    SELECT eventloom.enable_multi_tenancy();
    SELECT eventloom.create_tenant('healthy');
    CREATE FUNCTION handle(e eventloom.envelope) RETURNS int RETURN 1 / (e.type <> 'Bad')::int"""
PROJECTIONS = """
    SELECT eventloom.create_projection('async', 1, 'handle');
    SELECT eventloom.create_projection('external', 1, mode => 'external', start => '{start}');
    SELECT eventloom.create_projection('group', 1, mode => 'group', start => '{start}')"""

# The steps of for_each_tenant().
CREATE = """
    PERFORM eventloom.create_tenant(n::text);
    PERFORM eventloom.append(eventloom.set_tenant(n::text), 's', 0, NULL, '{{"type": "{type}"}}')"""
SCHEDULE = """
    PERFORM eventloom.schedule_append('k', now() + '1 day', 's', 1, '{"type": "Late"}',
                                      eventloom.set_tenant(n::text))"""
FAIL_CONSUMERS = """
    PERFORM FROM eventloom.claim_tenant('external', 1, '1 hour');
    SELECT * INTO STRICT e FROM eventloom.claim_events('group', 1);
    PERFORM eventloom.set_tenant(e.tenant);
    PERFORM eventloom.nack_event('group', 1, e.token, e.tenant_offset, 'down', '1 hour');
    PERFORM eventloom.ack_events('group', 1, e.token)"""

# Each count must be the number of quiet tenants.
PROJECTED = """SELECT count(*) FROM eventloom.checkpoints
               WHERE name = 'async' AND tenant <> 'healthy' AND tenant_offset = 1"""
STATES = {
    IDLE: [PROJECTED],
    TIMERS: [PROJECTED, "SELECT count(*) FROM eventloom.pending_timers"],
    RETRYING: ["SELECT count(*) FROM eventloom.checkpoints WHERE attempts = 1 AND retry_at > now()",
               "SELECT count(*) FROM eventloom.checkpoints WHERE lease_until > now()",
               "SELECT count(*) FROM eventloom.held_streams WHERE retry_at > now()"],
}
PROCESSES = """SELECT pid FROM pg_stat_activity WHERE backend_type = 'eventloom launcher'
               OR backend_type = 'eventloom worker' AND datname = current_database() ORDER BY 1"""

APPEND = """SELECT tenant_offset FROM eventloom.append(eventloom.set_tenant('healthy'),
                gen_random_uuid()::text, 0, NULL, '{"type": "Good"}')"""
AWAIT = """SELECT eventloom.wait_for_projection('async', 1, %s, '30 s',
                                                tenant => eventloom.set_tenant('healthy'))"""
# For each function: a claim, and what finishes its last row.
CLAIMS = {
    "claim_tenant": (
        "SELECT tenant, checkpoint, token FROM eventloom.claim_tenant('external', 1)",
        """SELECT eventloom.save_checkpoint('external', 1, %(offset)s, eventloom.head_offset(),
                                            token => %(token)s),
                  eventloom.release_claim('external', 1, %(token)s)"""),
    "claim_events": (
        "SELECT tenant, tenant_offset, token FROM eventloom.claim_events('group', 1, 100)",
        "SELECT eventloom.ack_events('group', 1, %(token)s)"),
}
FINDS, EMPTY = "that finds work", "that finds none"
WARM_UP = 10    # rounds in which a new connection compiles and plans


class QuietStore:
    def __init__(self, server: Server, kind: str, tenants: int) -> None:
        self.kind, self.tenants = kind, tenants
        self.database: Database = server.create_database()
        self.user = self.database.create_role("eventloom_writer", "eventloom_service")
        fails = kind == RETRYING
        self.database.execute(SETUP)
        self.for_each_tenant(CREATE.format(type="Bad" if fails else "Good"))
        self.database.execute(PROJECTIONS.format(start="beginning" if fails else "now"))
        if fails:
            self.for_each_tenant(FAIL_CONSUMERS)
        elif kind == TIMERS:
            self.for_each_tenant(SCHEDULE)

    def for_each_tenant(self, step: str) -> None:
        """A transaction each: one for all would hold a lock for every tenant."""
        self.database.execute(f"""DO $$ DECLARE e record; BEGIN
            FOR n IN 1..{self.tenants} LOOP {step}; COMMIT; END LOOP; END $$""")

    def is_quiet(self) -> bool:
        return all(self.database.value(query) == self.tenants for query in STATES[self.kind])

    def processes(self) -> list[int]:
        return [pid for (pid,) in self.database.execute(PROCESSES)]

    def settle(self) -> None:
        wait_until(lambda: self.database.execute("SELECT pg_sleep(0.1)") and self.is_quiet()
                   and len(self.processes()) == 2, f"the tenants to be {self.kind}", timeout=900)
        self.database.execute("VACUUM ANALYZE")

    def latency(self, seconds: float) -> float:
        samples: list[float] = []
        with self.database.connect(self.user) as conn:
            deadline = time.perf_counter() + seconds
            while not samples or time.perf_counter() < deadline:
                time.sleep(0.02)    # or the worker's rest between rounds would be measured
                start = time.perf_counter()
                [(offset,)] = conn.execute(APPEND).fetchall()
                conn.execute(AWAIT, [offset])
                samples.append(time.perf_counter() - start)
                [(checkpoint,)] = conn.execute("""SELECT eventloom.checkpoint('async', 1,
                                                  eventloom.set_tenant('healthy'))""").fetchall()
                if checkpoint != offset:
                    raise HarnessError("the event was not projected")
        return 1000 * statistics.median(samples)

    def claim_costs(self, rounds: int) -> dict[tuple[str, str], float]:
        """Milliseconds, by function and outcome."""
        costs: dict[tuple[str, str], list[float]] = {}
        with self.database.connect(self.user) as conn, self.database.connect(self.user) as writer:
            conn.execute("SET synchronous_commit = off")
            for function in CLAIMS:
                while consume(conn, function)[0]:
                    pass
            for _ in range(WARM_UP + rounds):
                # The claim must wait neither for the append's flush nor for the worker's core.
                writer.execute(AWAIT, writer.execute(APPEND).fetchone())
                for function in CLAIMS:
                    for outcome, expected in ((FINDS, 1), (EMPTY, 0)):
                        rows, seconds = consume(conn, function)
                        if rows != expected:
                            raise HarnessError(f"{function} returned {rows} rows, not {expected}")
                        costs.setdefault((function, outcome), []).append(1000 * seconds)
        return {key: statistics.mean(samples[WARM_UP:]) for key, samples in costs.items()}


def consume(conn: Connection, function: str) -> tuple[int, float]:
    """Claim, and finish what was claimed. Returns the claim's rows and seconds."""
    claim, finish = CLAIMS[function]
    start = time.perf_counter()
    rows = conn.execute(claim, prepare=True).fetchall()
    seconds = time.perf_counter() - start
    if rows:
        tenant, offset, token = rows[-1]
        if tenant != "healthy":
            raise HarnessError(f"{function} claimed the quiet tenant {tenant}")
        with conn.transaction():
            conn.execute("SELECT eventloom.set_tenant('healthy')")
            conn.execute(finish, {"offset": offset, "token": token})
    return len(rows), seconds


def processor_shares(bench: Bench, stores: dict[str, QuietStore]) -> dict[str, list[float]]:
    """Percent of a core. Every store has its own worker, so all are watched at once."""
    seconds = bench.scaled(5)
    pids = {kind: store.processes() for kind, store in stores.items()}
    shares: dict[str, list[float]] = {kind: [] for kind in stores}
    for _ in range(bench.repeats):
        before = {kind: processor_seconds(pids[kind]) for kind in stores}
        time.sleep(seconds)
        for kind in stores:
            shares[kind].append(100 * (processor_seconds(pids[kind]) - before[kind]) / seconds)
    if any(len(pids[kind]) != 2 or store.processes() != pids[kind]
           for kind, store in stores.items()):
        raise HarnessError("the launcher and one worker did not run throughout")
    return shares


def run(bench: Bench) -> Iterator[Figure]:
    many, few = bench.scaled(20_000, minimum=20), bench.scaled(2000, minimum=2)
    with Server(**SETTINGS, **WORKER_SETTINGS, synchronous_commit="off") as server:
        large = {kind: QuietStore(server, kind, many) for kind in KINDS}
        small = {kind: QuietStore(server, kind, few) for kind in KINDS}
        alone = QuietStore(server, IDLE, 0)
        stores = [*large.values(), *small.values(), alone]
        for store in stores:
            store.settle()
        server.configure(synchronous_commit="on")
        server.postgres.execute("CHECKPOINT")

        shares = processor_shares(bench, large)
        latencies = bench.interleave({name: partial(store.latency, bench.seconds / 2)
                                      for name, store in {**large, ALONE: alone}.items()})
        costs = {kind: bench.interleave({
            f"{store.tenants:,} tenants": partial(store.claim_costs, bench.scaled(150, minimum=10))
            for store in (large[kind], small[kind])}) for kind in KINDS}
        if not all(store.is_quiet() for store in stores):
            raise HarnessError("the quiet tenants did not stay as they were")

    for kind in KINDS:
        beside = f"{many:,} tenants {kind}"
        yield Figure(beside, "% of a core", {"launcher and worker": shares[kind]}, [at_most(2)])
        yield Figure(f"Append to projected, tenants {kind}", "ms",
                     {beside: latencies[kind], ALONE: latencies[ALONE]}, [at_most(2, ALONE)])
        for function in CLAIMS:
            for outcome in (FINDS, EMPTY):
                yield Figure(f"{function} {outcome}, tenants {kind}", "ms",
                             {size: [trial[function, outcome] for trial in trials]
                              for size, trials in costs[kind].items()},
                             [at_most(2, f"{few:,} tenants")])
