"""How soon wait_for_events returns, and what waiters cost the writers.

Wake-up runs from the append's commit timestamp to clock_timestamp() in the waiter, with one writer
and one waiter. Then 16 clients append to one tenant while 16 connections wait on other tenants.
"""

import contextlib
import json
import statistics
import time
from typing import Iterator

from harness import HarnessError, Server, wait_until

from ..figures import Figure, at_least, at_most
from ..pgbench import Run, rates
from ..session import SETTINGS, Bench
from ..stores import Eventloom
from ..workloads import CLIENTS, EVENT_TYPE, PAYLOAD, Appends, append_trial, fresh

WAKE_UP, APPEND = "commit to wake-up", "the append"
WAIT = b"""SELECT extract(epoch FROM clock_timestamp()) FROM eventloom.wait_for_events($1) head
           WHERE head > $1"""
COMMITS = """SELECT extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8
             FROM eventloom.events ORDER BY tenant_offset"""


def p99_milliseconds(seconds: list[float]) -> float:
    return 1000 * statistics.quantiles(seconds, n=100)[-1]


def wake_ups(server: Server, count: int) -> dict[str, float]:
    """Uses libpq's own calls, so that little of Python's time is counted as the append's."""
    database = server.create_database()
    role = database.create_role("eventloom_writer")
    writer, waiter = database.connect(role).pgconn, database.connect(role).pgconn
    writer.prepare(b"", b"SELECT tenant_offset FROM eventloom.append('s', $1::bigint, $1, $2)")
    event = json.dumps({"type": EVENT_TYPE, "data": PAYLOAD}).encode()
    latencies, woken = [], []
    for head in (b"%d" % number for number in range(count)):
        waiter.send_query_params(WAIT, [head])
        waiter.flush()
        time.sleep(0.001)
        start = time.perf_counter()
        writer.exec_prepared(b"", [head, event])
        latencies.append(time.perf_counter() - start)
        [result] = iter(waiter.get_result, None)
        if result.ntuples != 1:
            raise HarnessError(f"the waiter was not woken: {result.error_message!r}")
        woken.append(float(result.get_value(0, 0) or 0))
    delays = [at - committed for at, (committed,) in zip(woken, database.execute(COMMITS))]
    database.drop()
    return {WAKE_UP: p99_milliseconds(delays), APPEND: p99_milliseconds(latencies)}


def appends_beside_waiters(bench: Bench) -> Run:
    store = fresh(bench)
    others = [f"waiting{number}" for number in range(CLIENTS)]
    store.create_tenants(others)
    waiting = """SELECT count(*) FROM pg_stat_activity
                 WHERE wait_event_type = 'Extension' AND datname = current_database()"""
    with contextlib.closing(store.database.connect()) as observer:
        for tenant in others:
            waiter = store.database.connect(store.user).pgconn
            waiter.send_query_params(
                b"SELECT eventloom.wait_for_events(0, '5 min', eventloom.set_tenant($1))",
                [tenant.encode()])
            waiter.flush()
        wait_until(lambda: observer.execute(waiting).fetchall() == [(CLIENTS,)], "the waiters")
    result = Appends().run(store, seconds=bench.seconds)
    store.database.drop()
    return result


def run(bench: Bench) -> Iterator[Figure]:
    with Server(**SETTINGS, track_commit_timestamp="on") as server:
        trials = [wake_ups(server, bench.scaled(2000, minimum=100)) for _ in range(bench.repeats)]
    yield Figure("Wake-up, p99", "ms",
                 {name: [trial[name] for trial in trials] for name in (WAKE_UP, APPEND)},
                 [at_most(3, APPEND)])
    runs = bench.interleave({f"{CLIENTS} waiters": lambda: appends_beside_waiters(bench),
                             "no waiters": append_trial(bench, Eventloom, Appends())})
    yield Figure("Append beside waiters", "appends/s", rates(runs), [at_least(0.9, "no waiters")])
