"""docs/examples/outbox.py, against a receiver on loopback that fails as each test tells it to."""

import contextlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import wait_until
from harness.drivers import EXAMPLES
from harness.marks import runs_once

pytestmark = runs_once

TENANTS = ("acme", "globex")
HANG_UP = None


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.receive(self.headers["Idempotency-Key"], event)
        if status is not HANG_UP:
            self.send_response(status)
            self.end_headers()

    def log_message(self, *arguments):
        pass


class Outbox:
    """A group in two tenants, and what the receiver has been sent and has accepted."""

    def __init__(self, db, receiver):
        self.db = db
        self.url = f"http://127.0.0.1:{receiver.server_port}/"
        self.role = db.create_role("eventloom_reader", "eventloom_service")
        self.admin = db.create_role("eventloom_admin", self.role)
        self.answer = lambda event, attempt: 204
        self.keys = []
        self.accepted = {}
        receiver.receive = self.receive
        db.execute(f"ALTER ROLE {self.role} SET eventloom.projection_retry_delay = '1ms'")
        db.execute("SELECT eventloom.enable_multi_tenancy()")
        db.execute("SELECT eventloom.create_tenant(unnest(%s::text[]))", [list(TENANTS)])
        db.execute("SELECT eventloom.create_projection('webhooks', 1, mode => 'group', "
                   "run_as => %s)", [self.role], self.admin)

    def receive(self, key, event):
        self.keys.append(key)
        status = self.answer(event, self.keys.count(key))
        if status == 204:
            self.accepted.setdefault((event["tenant"], event["stream"]), []).append(
                event["stream_version"])
        return status

    def append(self, tenant, stream, count):
        self.db.execute("SELECT eventloom.append(eventloom.set_tenant(%s), %s, 'any', NULL, %s)",
                        [tenant, stream, json.dumps([{"type": "OrderPaid"}] * count)])

    @contextlib.contextmanager
    def worker(self):
        environment = {**self.db.server.client_environment(), "PGDATABASE": self.db.name,
                       "PGUSER": self.role, "no_proxy": "127.0.0.1"}
        with subprocess.Popen([sys.executable, EXAMPLES / "outbox.py", self.url],
                              env=environment) as process:
            try:
                yield
                assert process.poll() is None
            finally:
                process.kill()

    def wait_for(self, *states):
        wait_until(lambda: self.db.value(
            "SELECT array_agg(state ORDER BY tenant) FROM eventloom.projection_status",
            user=self.admin) == list(states), f"the states {states}")


@pytest.fixture
def outbox(db):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield Outbox(db, receiver)
        finally:
            receiver.shutdown()


def test_a_flaky_receiver_gets_each_stream_in_order(outbox):
    failures = {(1, 1): 503, (3, 1): HANG_UP, (3, 2): 500}
    outbox.answer = lambda event, attempt: failures.get((event["stream_version"], attempt), 204)
    streams = [(tenant, f"order-{n}") for tenant in TENANTS for n in range(3)]
    for stream in streams:
        outbox.append(*stream, 4)
    with outbox.worker(), outbox.worker():
        outbox.wait_for("current", "current")
    assert outbox.accepted == dict.fromkeys(streams, [1, 2, 3, 4])
    assert len(outbox.keys) == len(streams) * (4 + len(failures))
    assert set(outbox.keys) == set(
        outbox.db.value("SELECT array_agg(event_id::text) FROM eventloom.events"))


@pytest.mark.slow
def test_a_refused_event_is_parked_until_it_is_retried(outbox):
    outbox.answer = lambda event, attempt: 422 if event["stream"] == "bad" and attempt <= 5 and (
        event["stream_version"] == 1) else 204
    outbox.append("acme", "bad", 2)
    outbox.append("acme", "good", 2)
    with outbox.worker():
        outbox.wait_for("parked", "current")
        assert outbox.accepted == {("acme", "good"): [1, 2]}
        assert outbox.db.execute("SELECT stream, attempts, left(error, 14) "
                                 "FROM eventloom.parked_events", user=outbox.admin) == [
            ("bad", 5, "HTTP Error 422")]
        outbox.db.execute("SELECT eventloom.retry_parked('acme', 'webhooks', 1)", user=outbox.admin)
        outbox.wait_for("current", "current")
    assert outbox.accepted["acme", "bad"] == [1, 2]


@pytest.mark.slow
def test_a_worker_that_loses_its_claim_goes_on(outbox):
    def replay_once(event, attempt):
        if attempt == 1:
            outbox.db.execute("SELECT eventloom.replay_projection('acme', 'webhooks', 1)")
        return 204

    outbox.answer = replay_once
    outbox.append("acme", "order-1", 1)
    with outbox.worker():
        outbox.wait_for("current", "current")
    assert outbox.accepted == {("acme", "order-1"): [1, 1]}
    assert len(set(outbox.keys)) == 1
