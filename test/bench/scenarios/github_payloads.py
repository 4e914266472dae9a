"""One Python client appends the GitHub payloads of @octokit/webhooks-examples, one at a time.

The tenant is the repository's owner and the stream is the repository. A payload without one goes to
the stream "account" of its sender. What eventloom stored is read back and compared with the input.
"""

import json
import time
from collections import defaultdict
from functools import partial
from typing import Any, Iterator, NamedTuple

from harness import HarnessError
from harness.npm import npm_package

from ..figures import Figure
from ..pgbench import bind
from ..session import Bench
from ..stores import ALL_STORES, Eventloom, Store
from ..workloads import fresh, payload_variables

PACKAGE = "@octokit/webhooks-examples@7.6.1"
ROUNDS = 3


class Event(NamedTuple):
    tenant: str
    stream: str
    version: int
    type: str
    data: Any


def load_events(rounds: int) -> list[Event]:
    webhooks = json.loads((npm_package(PACKAGE) / "api.github.com/index.json").read_bytes())
    versions: dict[tuple[str, str], int] = defaultdict(int)
    events = []
    for webhook in webhooks * rounds:
        for payload in webhook["examples"]:
            if repository := payload.get("repository"):
                key = repository["owner"]["login"], repository["name"]
            else:
                key = payload.get("sender", {}).get("login", "github"), "account"
            versions[key] += 1
            events.append(Event(*key, versions[key], webhook["name"], payload))
    return events


def compare(store: Store, events: list[Event]) -> None:
    """Each tenant's log and each stream must hold exactly their events, in order."""
    fields = "tenant, stream, stream_version, type, data"
    with store.database.connect(store.user) as conn:
        for tenant in {event.tenant for event in events}:
            sent = [event for event in events if event.tenant == tenant]
            log = conn.execute(f"""SELECT {fields} FROM eventloom.read_log(
                max_count => %s, tenant => eventloom.set_tenant(%s))""", [len(events), tenant])
            if log.fetchall() != sent:
                raise HarnessError(f"the log of {tenant} differs from what was appended")
            for stream in {event.stream for event in sent}:
                rows = conn.execute(f"""SELECT {fields} FROM eventloom.read_stream(
                    %s, tenant => eventloom.set_tenant(%s))""", [stream, tenant])
                if rows.fetchall() != [event for event in sent if event.stream == stream]:
                    raise HarnessError(f"{tenant}/{stream} differs from what was appended")


def trial(bench: Bench, kind: type[Store], events: list[Event]) -> float:
    store = fresh(bench, kind)
    store.create_tenants({event.tenant for event in events})
    statement = store.append(1, tenant=":tenant::text", stream=":stream::text")
    calls = [bind(statement, {"tenant": event.tenant, "stream": event.stream, "id": 10**10 + number,
                              "expected": event.version - 1,
                              **payload_variables(event.type, event.data)})
             for number, event in enumerate(events)]
    before = store.count()
    with store.database.connect(store.user) as conn:
        started = time.perf_counter()
        for query, arguments in calls:
            conn.execute(query, arguments, prepare=True)
        elapsed = time.perf_counter() - started
    if store.count() - before != len(events):
        raise HarnessError(f"{store.name} did not store all {len(events)} payloads")
    if kind is Eventloom:
        compare(store, events)
    store.database.drop()
    return len(events) / elapsed


def run(bench: Bench) -> Iterator[Figure]:
    rounds = bench.scaled(ROUNDS)
    events = load_events(rounds)
    samples = bench.interleave({kind.name: partial(trial, bench, kind, events)
                                for kind in ALL_STORES})
    yield Figure("GitHub payloads", "appends/s", samples,
                 note=f"{rounds} x {len(events) // rounds} payloads in "
                      f"{len({event.tenant for event in events})} tenants; all read back equal.")
