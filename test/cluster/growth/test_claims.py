"""A worker's round of committed calls costs the same after much has been done, or beside much."""

import pytest

from harness import wait_until

from .cost import CONSTANT, SLACK, count, quiet_server
from .store import SESSIONS

pytestmark = pytest.mark.slow

SETUP = """
SET search_path = public, eventloom;
SELECT enable_multi_tenancy(), create_tenant('busy'),
       create_projection('couriers', 1, mode => 'group'),
       create_projection('mailer', 1, mode => 'external');

CREATE FUNCTION add(tenant text, stream text, size int) RETURNS bigint
RETURN (SELECT count(*) FROM append(set_tenant(tenant), stream, 'any', NULL, (
            SELECT jsonb_agg('{"type": "A"}'::jsonb) FROM generate_series(1, size))));

-- Each claims once and finishes the claim, and returns whether there was one.
CREATE FUNCTION couriers() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    claim record;
BEGIN
    SELECT tenant, token, min(tenant_offset) FILTER (WHERE stream = 'bad') AS failing INTO claim
    FROM claim_events('couriers', 1, 1000) GROUP BY 1, 2;
    IF FOUND THEN
        PERFORM set_tenant(claim.tenant);
        PERFORM nack_event('couriers', 1, claim.token, claim.failing, 'no') WHERE claim.failing > 0;
        PERFORM ack_events('couriers', 1, claim.token);
    END IF;
    RETURN claim.token IS NOT NULL;
END $$;
CREATE FUNCTION mailer() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    claim record;
BEGIN
    SELECT * INTO claim FROM claim_tenant('mailer', 1);
    IF FOUND THEN
        PERFORM set_tenant(claim.tenant);
        PERFORM save_checkpoint('mailer', 1, claim.checkpoint, head_offset(), claim.token);
        PERFORM release_claim('mailer', 1, claim.token);
    END IF;
    RETURN claim.token IS NOT NULL;
END $$"""

ROUNDS = 10


class Worker:
    """It may use every tenant."""

    def __init__(self, server, consumer):
        self.db, self._consumer = server.create_database(), consumer
        self.db.execute(SETUP)
        role = self.db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
        wait_until(lambda: not server.postgres.execute(SESSIONS, [self.db.name]), "no session")
        self.conn = self.db.connect(role, options="-c search_path=public,eventloom "
                                    "-c eventloom.projection_attempts=1 -c synchronous_commit=off")

    def drain(self):
        claims = 0
        while self.conn.execute(f"SELECT {self._consumer}()").fetchone()[0]:
            claims += 1
        return claims

    def add(self, stream="good", size=1):
        self.conn.execute("SELECT add('busy', %s, %s)", [stream, size])

    def cost(self):
        """Buffers and rows for an event's claim, its end, and a claim that finds nothing."""
        self.drain()
        costs = []
        for _ in range(ROUNDS):
            self.add()
            costs.append(count(self.conn, f"DO 'BEGIN ASSERT {self._consumer}(); END'",
                               f"DO 'BEGIN ASSERT NOT {self._consumer}(); END'"))
        return [sorted(each)[ROUNDS // 2] for each in zip(*costs)]


def add_log(worker, size):
    for n in range(size // 10):
        worker.add(f"stream-{n}", 100)


def add_claims(worker, size):
    for _ in range(size):
        worker.add()
        assert worker.drain() == 1


def add_behind_parked_stream(worker, size):
    worker.add("bad", 20 * size)
    worker.drain()
    assert worker.conn.execute("SELECT stream FROM parked_events").fetchall() == [("bad",)]


def add_idle_tenants(worker, size):
    worker.conn.execute("SELECT create_tenant(t), add(t, 's', 1) "
                        "FROM generate_series(1, %s) n, concat('idle-', %s::int, '-', n) t",
                        [size, size])
    assert worker.drain() == size


@pytest.fixture(scope="module")
def quiet():
    with quiet_server() as server:
        yield server
        assert server.take_faults() == []


@pytest.mark.parametrize("consumer, grow, old_snapshot", [
    ("couriers", add_log, False), ("couriers", add_claims, False), ("couriers", add_claims, True),
    ("couriers", add_behind_parked_stream, False), ("couriers", add_behind_parked_stream, True),
    ("couriers", add_idle_tenants, False), ("mailer", add_idle_tenants, False)])
def test_a_round_costs_the_same(quiet, consumer, grow, old_snapshot, soak, report):
    worker, size = Worker(quiet, consumer), 1000 if soak else 100
    if old_snapshot:
        worker.db.connect().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; "
                                    "SELECT pg_stat_force_next_flush()")
    grow(worker, size)
    small = worker.cost()
    grow(worker, 9 * size)
    large = worker.cost()
    report(f"buffers and rows: {small}, then {large}")
    for before, after, slack in zip(small, large, SLACK):
        assert after <= CONSTANT * before + slack, (small, large)
