"""Real events for the archive's scenarios: 20,000 flights of 2001.

The data is the on-time reporting of the U.S. Bureau of Transportation Statistics, as flights-20k in
npm's vega-datasets. It is fetched when needed, and is no part of this repository.
"""

import functools
import json
from typing import Any

from harness import HarnessError
from harness.npm import npm_package

from .session import Bench
from .stores import STREAM, TENANT, Eventloom

PACKAGE = "vega-datasets@3.3.1"
CREDIT = f"Flights: U.S. Bureau of Transportation Statistics, from {PACKAGE}."
FLOWN = "FlightFlown"

# Names of streams, from a flight's `data` and the `round` in which it is used.
BY_AIRPORT = "concat(data ->> 'origin', '-', round)"
BY_ROUTE = "concat(data ->> 'origin', '-', data ->> 'destination', '-', round)"
BY_AIRPORT_AND_DAY = "concat(data ->> 'origin', '-', left(data ->> 'date', 10), '-', round)"


@functools.cache
def flights() -> list[Any]:
    return list(json.loads((npm_package(PACKAGE) / "data/flights-20k.json").read_bytes()))


class Flights(Eventloom):
    """Its append ids are scattered UUIDs, which are the hardest for the archive's keys."""

    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        return f"""SELECT stream_version FROM eventloom.append(eventloom.set_tenant({tenant}),
                       {stream}, :expected::bigint, md5(:id::text)::uuid, :events::jsonb)"""

    def count(self) -> int:
        """The first tenant's head, which maintenance does not change."""
        return int(self.database.value(
            "SELECT eventloom.head_offset(eventloom.set_tenant('tenant0'))"))

    def define_history(self, events: int, stream: str, tags: str = "'{}'") -> None:
        """Create the view `history`. It repeats the flights in new streams, with new append ids."""
        self.database.execute("CREATE TABLE flights (number bigint PRIMARY KEY, data jsonb)")
        self.database.execute("""INSERT INTO flights SELECT number, data
            FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY f (data, number)""",
                              [json.dumps(flights())])
        self.database.execute(f"""ANALYZE flights; CREATE VIEW history AS
            SELECT position, {stream} AS stream, '{FLOWN}' AS type, data, {tags}::text[] AS tags,
                md5('flight' || position)::uuid AS append_id
            FROM generate_series(0, {(events - 1) // len(flights())}) round, flights,
                LATERAL (SELECT round * {len(flights())} + number) p (position)
            WHERE position <= {events}""")

    def archive(self, share: float = 1) -> None:
        """Archive this share of each tenant's log."""
        for tenant, head in self.database.execute(
                "SELECT tenant, max(tenant_offset) FROM eventloom.events GROUP BY tenant"):
            self.database.execute("CALL eventloom.archive_log(%s, %s)", [tenant, int(head * share)])
            if self.database.value("SELECT count(*) FROM eventloom.events WHERE tenant = %s",
                                   [tenant]) != head - int(head * share):
                raise HarnessError(f"{tenant} was not archived as far as was asked")
        self.database.execute("VACUUM ANALYZE")


def flown(bench: Bench, events: int, stream: str = BY_AIRPORT_AND_DAY, tags: str = "'{}'",
          tenants: int = 1) -> Flights:
    """A new store with this many flights, appended one at a time to the tenants in turn."""
    store = Flights(bench.server)
    store.create_tenants(f"tenant{number}" for number in range(tenants))
    store.define_history(events, stream, tags)
    store.database.execute(f"""DO $$ DECLARE h record; BEGIN
        FOR h IN SELECT * FROM history ORDER BY position LOOP
            PERFORM eventloom.append(eventloom.set_tenant('tenant' || h.position % {tenants}),
                h.stream, 'any', h.append_id,
                jsonb_build_object('type', h.type, 'data', h.data, 'tags', h.tags));
            IF h.position % 1000 = 0 THEN COMMIT; END IF;
        END LOOP; END $$""")
    store.database.execute("VACUUM ANALYZE")
    return store
