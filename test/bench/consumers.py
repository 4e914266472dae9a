"""Clients that drain a consumer group or a queue table, and the check of what they were given.

They are threads that call libpq directly and look at their rows only after the clock has stopped,
so that the server is measured and not Python.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Callable

from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from harness import HarnessError

from .stores import Store

ENVELOPE = """stream, stream_version, tenant_offset, tenant, event_id, type, data, metadata, tags,
              append_id, recorded_at"""
RECEIPT_COLUMN = 11
PATIENCE = 300    # seconds


@dataclass(frozen=True)
class Protocol:
    """How a client gets events and finishes them. Each statement is a transaction."""

    take: str             # returns the ENVELOPE of up to {batch} events, and in some row a receipt
    finish: str | None    # takes the receipt as $1
    finished: Callable[[PGresult], int | None] = lambda result: result.command_tuples
    keeps_order: bool = False


GROUP = Protocol(
    f"""SELECT {ENVELOPE}, token
        FROM eventloom.claim_events('outbox', 1, {{batch}}, wait => '50 ms')""",
    "SELECT eventloom.ack_events('outbox', 1, $1, tenant => eventloom.set_tenant('tenant0'))",
    finished=lambda result: int(result.get_value(0, 0) or 0), keeps_order=True)

FILL_QUEUE = f"""
    DROP TABLE IF EXISTS queue;
    CREATE TABLE queue AS SELECT {ENVELOPE}, '-infinity'::timestamptz AS lease_until
        FROM eventloom.events ORDER BY tenant_offset;
    ALTER TABLE queue ADD PRIMARY KEY (tenant_offset);
    GRANT ALL ON queue TO PUBLIC"""

LEASED_QUEUE = Protocol(
    f"""WITH picked AS MATERIALIZED (
            SELECT ARRAY(SELECT tenant_offset FROM queue WHERE lease_until < now()
                         ORDER BY tenant_offset LIMIT {{batch}} FOR UPDATE SKIP LOCKED) AS offsets)
        UPDATE queue SET lease_until = now() + '30 s' FROM picked
        WHERE tenant_offset = ANY (offsets)
        RETURNING {ENVELOPE}, CASE WHEN tenant_offset = offsets[1] THEN offsets END""",
    "DELETE FROM queue WHERE tenant_offset = ANY ($1::bigint[])")

DELETING_QUEUE = Protocol(
    f"""DELETE FROM queue WHERE tenant_offset = ANY (ARRAY(
            SELECT tenant_offset FROM queue
            ORDER BY tenant_offset LIMIT {{batch}} FOR UPDATE SKIP LOCKED))
        RETURNING {ENVELOPE}""", None)


def _checked(result: PGresult) -> PGresult:
    if result.status not in (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK):
        raise HarnessError(result.error_message.decode())
    return result


@dataclass(frozen=True)
class Drain:
    protocol: Protocol
    clients: int = 8
    batch: int = 100
    delay: float = 0    # seconds that the delivery of one event takes

    def run(self, store: Store, events: int, *, seconds: float | None = None) -> float:
        """Events a second, until all of them are finished or, if given, the time is up."""
        connections = [store.database.connect(store.user) for _ in range(self.clients)]
        for conn in connections:
            take = self.protocol.take.format(batch=self.batch)
            _checked(conn.pgconn.prepare(b"take", take.encode()))
            if self.protocol.finish:
                _checked(conn.pgconn.prepare(b"finish", self.protocol.finish.encode()))
        batches: list[PGresult] = []    # in the order of their arrival
        taken = [0] * self.clients
        start = time.perf_counter()
        deadline = start + (seconds or PATIENCE)

        def work(client: int) -> float:
            conn, last_finish = connections[client].pgconn, start
            while sum(taken) < events and time.perf_counter() < deadline:
                rows = _checked(conn.exec_prepared(b"take", []))
                if rows.ntuples:
                    batches.append(rows)
                    taken[client] += rows.ntuples
                    self._deliver(conn, rows)
                    last_finish = time.perf_counter()
                elif not self.protocol.keeps_order:    # the rest is with the other clients
                    break
            return last_finish

        with ThreadPoolExecutor(self.clients) as pool:
            end = max(pool.map(work, range(self.clients)))
        for conn in connections:
            conn.close()
        if not batches or seconds is None and sum(taken) != events:
            raise HarnessError(f"{sum(taken)} of {events} events were delivered")
        self._check(batches)
        return sum(taken) / (end - start)

    def _deliver(self, conn: PGconn, rows: PGresult) -> None:
        if self.delay:
            for _ in range(rows.ntuples):
                time.sleep(self.delay)
        if self.protocol.finish:
            receipt = next(value for row in range(rows.ntuples)
                           if (value := rows.get_value(row, RECEIPT_COLUMN)))
            result = _checked(conn.exec_prepared(b"finish", [receipt]))
            if self.protocol.finished(result) != rows.ntuples:
                raise HarnessError("a batch was not finished as a whole")

    def _check(self, batches: list[PGresult]) -> None:
        places = [(rows.get_value(row, 0), int(rows.get_value(row, 1) or 0))
                  for rows in batches for row in range(rows.ntuples)]
        if len(set(places)) != len(places):
            raise HarnessError("an event was delivered twice")
        if self.protocol.keeps_order:
            reached: Counter[bytes | None] = Counter()
            for stream, version in places:
                reached[stream] += 1
                if version != reached[stream]:
                    raise HarnessError(f"version {version} of {stream!r} came out of order")
