"""What real events take on disk before and after archiving, with every table, index and TOAST.

The emptied tables of the live log are rewritten, as their space is free for new events. The
archive's tables get only a plain vacuum, so what archiving wastes in them counts.
"""

import json
from typing import Iterator, Sequence

from harness import HarnessError

from ..figures import Figure, Target, at_least
from ..flights import BY_AIRPORT, BY_ROUTE, CREDIT, Flights, flights, flown
from ..session import Bench
from .github_payloads import PACKAGE, load_events

SIZE = """SELECT sum(pg_total_relation_size(('eventloom.' || name)::regclass))
          FROM unnest('{events, event_tags, archive_segments, archive_keys, archived_streams,
                        removed_streams, log_starts}'::text[]) name"""
CONTENTS = """SELECT count(*), sum(hashtextextended(e::text, 0)) FROM eventloom.all_events e"""


def sizes(name: str, store: Flights, targets: Sequence[Target], note: str) -> Figure:
    [contents] = store.database.execute(CONTENTS)
    live = store.database.value(SIZE)
    store.archive()
    store.database.execute("VACUUM FULL eventloom.events, eventloom.event_tags")
    archived = store.database.value(SIZE)
    if store.database.execute(CONTENTS) != [contents]:
        raise HarnessError(f"{name}: the archive differs from the log")
    store.database.drop()
    return Figure(name, "bytes an event", {"live": [float(live / contents[0])],
                                           "archived": [float(archived / contents[0])]},
                  targets, note=f"{contents[0]:,} events. {note}")


def payloads(bench: Bench, tenants: int) -> Flights:
    """Each tenant has each payload once. No segment spans tenants, so the copies save nothing."""
    store = Flights(bench.server)
    store.create_tenants(f"tenant{number}" for number in range(tenants))
    events = json.dumps([{"stream": f"{event.tenant}/{event.stream}", "type": event.type,
                          "data": event.data} for event in load_events(1)])
    for number in range(tenants):
        store.database.execute("""
            SELECT count(*) FROM jsonb_array_elements(%s::jsonb) e,
                eventloom.append(eventloom.set_tenant(%s), e ->> 'stream', 'any', gen_random_uuid(),
                                 e - 'stream')""", [events, f"tenant{number}"])
    store.database.execute("VACUUM ANALYZE")
    return store


def run(bench: Bench) -> Iterator[Figure]:
    events = min(len(flights()), bench.scaled(len(flights()), minimum=1000))
    yield sizes("Flights, a stream for each airport", flown(bench, events, BY_AIRPORT),
                [at_least(3.5, "archived")], CREDIT)
    yield sizes("Flights, a stream for each route and two tags",
                flown(bench, events, BY_ROUTE,
                      "ARRAY['from:' || (data ->> 'origin'), 'to:' || (data ->> 'destination')]"),
                [at_least(3.5, "archived")], CREDIT)
    tenants = bench.scaled(20, minimum=2)
    yield sizes(f"GitHub payloads in each of {tenants} tenants", payloads(bench, tenants),
                [at_least(10, "archived")], f"From {PACKAGE}.")
    yield sizes("GitHub payloads in one tenant", payloads(bench, 1), [],
                "At this size, the first pages of each table and index weigh heavily.")
