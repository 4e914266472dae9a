"""A consumer group delivers one tenant's log, in which 100 streams of 20 events are open at a time.

With a delay, workers claim 10 events at a time. Without one, 8 clients take 100 at a time, from the
group or from a freshly vacuumed queue table with the same columns, by FOR UPDATE SKIP LOCKED. The
queue's clients commit a lease and then a delete, and so deliver at least once, as the group does.
A lone DELETE ... RETURNING loses the events of a client that dies. Neither keeps a stream's order.
The group also drains a log in which every event has its own stream, so that none waits for another.

The old snapshot is held from before 10,000 claims of one event, and through all the trials. The
parked stream's events come first in the log. The group reads past them once, which is timed apart.
"""

import time
from functools import partial
from typing import Iterator

from harness import HarnessError

from ..consumers import DELETING_QUEUE, FILL_QUEUE, GROUP, LEASED_QUEUE, Drain, Protocol
from ..figures import Figure, at_least
from ..session import Bench
from ..stores import Eventloom
from ..workloads import history_view

PLAIN, SNAPSHOT, PARKED = "group", "old snapshot", "parked stream"
SEPARATE = "group, a stream for each event"
LEASED, DELETING = "queue table", "queue table, DELETE alone"

SOURCE = """CREATE VIEW source AS
    SELECT position, type, data, event_id, recorded_at,
        CASE WHEN position <= {stuck} THEN 'stuck' ELSE {stream} END AS stream FROM history"""
PARK_FIRST = """SELECT eventloom.nack_event('outbox', 1, token, tenant_offset, 'refused',
                    tenant => eventloom.set_tenant(tenant))
                FROM eventloom.claim_events('outbox', 1, 1)"""


def with_group(bench: Bench, events: int, stuck: int = 0, stream: str = "stream") -> Eventloom:
    """A store whose log has `stuck` events of one stream, and then `events` of the others."""
    store = Eventloom(bench.server)
    store.create_tenants(["tenant0"])
    store.database.execute(history_view(stuck + events))
    store.database.execute(SOURCE.format(stuck=stuck, stream=stream))
    store.database.execute("SELECT eventloom.import_events('tenant0', 'source')")
    store.database.execute("SELECT eventloom.create_projection('outbox', 1, mode => 'group')")
    store.database.execute("VACUUM ANALYZE")
    return store


def replay(store: Eventloom) -> None:
    store.database.execute("SELECT eventloom.replay_projection('tenant0', 'outbox', 1)")
    store.database.execute("CHECKPOINT")


def group_trial(store: Eventloom, events: int, drain: Drain, seconds: int | None = None) -> float:
    replay(store)
    return drain.run(store, events, seconds=seconds)


def queue_trial(store: Eventloom, events: int, protocol: Protocol) -> float:
    store.database.execute(FILL_QUEUE)
    store.database.execute("VACUUM ANALYZE queue")
    store.database.execute("CHECKPOINT")
    rate = Drain(protocol).run(store, events)
    if store.database.value("SELECT count(*) FROM queue"):
        raise HarnessError("the queue is not empty")
    store.database.execute("DROP TABLE queue")    # or autovacuum would run in another's trial
    return rate


def parked_trial(store: Eventloom, events: int, passes: list[float]) -> float:
    replay(store)
    with store.database.connect(store.user) as conn:
        conn.execute("SET eventloom.projection_attempts = 1")
        conn.execute(PARK_FIRST)
        conn.execute("RESET eventloom.projection_attempts")
        # The claim that passes the stream expires at once, and leaves its event to the drain.
        start = time.perf_counter()
        conn.execute("SELECT FROM eventloom.claim_events('outbox', 1, 1, lease => '1 ms')")
        passes.append(time.perf_counter() - start)
    rate = Drain(GROUP).run(store, events)
    if store.database.execute("SELECT stream FROM eventloom.parked_events") != [("stuck",)]:
        raise HarnessError("the stream is not parked")
    return rate


def run(bench: Bench) -> Iterator[Figure]:
    events = bench.scaled(200_000, minimum=4000)
    stuck = bench.scaled(1_000_000)
    plain, parked = with_group(bench, events), with_group(bench, events, stuck)
    separate = with_group(bench, events, stream="'old-' || hashint8extended(position, 0)")
    held = plain.clone()

    def delayed(workers: int) -> float:
        return group_trial(plain, events, Drain(GROUP, workers, 10, delay=0.005), bench.seconds)

    yield Figure("Group, 5 ms a delivery", "events/s",
                 bench.interleave({"8 workers": partial(delayed, 8),
                                   "1 worker": partial(delayed, 1)}), [at_least(6, "1 worker")])

    passes: list[float] = []
    with held.database.connect() as holder:
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        holder.execute("SELECT count(*) FROM eventloom.events")
        held.configure("synchronous_commit", "off")
        Drain(GROUP, clients=1, batch=1).run(held, bench.scaled(10_000))
        held.configure("synchronous_commit", "on")
        rates = bench.interleave({
            PLAIN: partial(group_trial, plain, events, Drain(GROUP)),
            SEPARATE: partial(group_trial, separate, events, Drain(GROUP)),
            SNAPSHOT: partial(group_trial, held, events, Drain(GROUP)),
            PARKED: partial(parked_trial, parked, events, passes),
            LEASED: partial(queue_trial, plain, events, LEASED_QUEUE),
            DELETING: partial(queue_trial, plain, events, DELETING_QUEUE)})
    for store in (plain, separate, held, parked):
        store.database.drop()

    yield Figure("Group, no delay", "events/s",
                 {name: rates[name] for name in (PLAIN, LEASED, DELETING)}, [at_least(1.5, LEASED)])
    yield Figure("Group, no delay, streams of one event", "events/s",
                 {PLAIN: rates[SEPARATE], LEASED: rates[LEASED]}, [at_least(1.5, LEASED)])
    for name, title in ((SNAPSHOT, "an old snapshot held"),
                        (PARKED, f"{stuck:,} events behind a parked one")):
        yield Figure(f"Group, {title}", "events/s", {name: rates[name], PLAIN: rates[PLAIN]},
                     [at_least(1, PLAIN)])
    yield Figure(f"Reading past the {stuck:,} events, once", "s", {PARKED: passes})
