"""Clients keep working, and see no error, while the files are replaced and the schema updated."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import release, wait_until

from . import old_store
from .old_store import Original
from .versions import update

pytestmark = pytest.mark.slow

BUSY = ("busy-1", "busy-2")
ROUNDS_IN_A_PHASE = 8    # the driver prepares a statement after five uses

APPEND = """SELECT tenant_offset, event_id
            FROM eventloom.append(%s, %s::bigint, %s::text, '{"type": "A", "tags": ["t"]}')"""


class Client:
    """Repeats work(), in one tenant's scope and as an ordinary role."""

    role = "service"

    def __init__(self, db, tenant):
        self.db, self.tenant = db, tenant
        self.rounds = 0
        self.events = {}    # the ids of the events that it was told of, by offset
        self.recycle = threading.Event()
        self.connect()

    def connect(self):
        self.conn = self.db.connect(self.role, options=f"-c eventloom.tenant={self.tenant}")

    def run(self, stop):
        while not stop.wait(0.005):
            if self.recycle.is_set():
                self.conn.close()
                self.connect()
                self.recycle.clear()
            self.work()
            self.rounds += 1

    def query(self, statement, *arguments):
        return self.conn.execute(statement, arguments).fetchall()

    def append(self):
        stream = type(self).__name__
        self.events.update(self.query(APPEND, stream, self.rounds, f"{stream}-{self.rounds}"))


class Appender(Client):
    def work(self):
        self.append()


class Transaction(Client):
    """Reads, writes a protected and captured table, appends and saves a snapshot, in one."""

    def work(self):
        with self.conn.transaction():
            assert self.query("SELECT count(*) FROM app.customers") == [(self.rounds,)]
            self.query("SELECT count(*) FROM eventloom.event_tags")
            self.conn.execute("INSERT INTO app.customers (id) VALUES (%s)", [self.rounds])
            self.append()
            self.query("SELECT eventloom.save_snapshot('Transaction', %s, '{}')", self.rounds + 1)


class Consumer(Client):
    """Follows the log with a checkpoint, and must meet every offset."""

    def work(self):
        [(start,)] = self.query("SELECT eventloom.checkpoint('mailer', 1)")
        assert start == len(self.events)
        page = self.query("SELECT tenant_offset, event_id FROM eventloom.read_log(%s)", start)
        assert [offset for offset, _ in page] == list(range(start + 1, start + len(page) + 1))
        self.query("SELECT eventloom.save_checkpoint('mailer', 1, %s, %s)", start,
                   start + len(page))
        self.events.update(page)


class Reader(Client):
    def work(self):
        [(events, head)] = self.query("SELECT count(*), eventloom.head_offset() FROM own.events")
        assert events == head
        self.query("SELECT name FROM eventloom.projection_status")


class Operator(Client):
    role = "operator"

    def work(self):
        self.conn.execute("CALL eventloom.run_projections()")
        self.query("TABLE own.operations")


@pytest.fixture
def store(old_server):
    db = old_store.create(old_server)
    db.execute("""CREATE ROLE service LOGIN IN ROLE eventloom_writer, eventloom_service, clerk;
                  SELECT eventloom.create_tenant('busy-1'), eventloom.create_tenant('busy-2')""")
    db.execute("CALL eventloom.run_projections()")
    return db


def check_nothing_is_lost(db, tenant, clients):
    stored = dict(db.execute(
        "SELECT tenant_offset, event_id FROM eventloom.events WHERE tenant = %s", [tenant]))
    rounds = {type(client): client.rounds for client in clients}
    total = rounds[Appender] + 2 * rounds[Transaction]
    assert sorted(stored) == list(range(1, total + 1))
    for client in clients:
        assert client.events.items() <= stored.items()
    assert db.execute("SELECT projection, events FROM app.totals WHERE tenant = %s ORDER BY 1",
                      [tenant]) == [("async", total), ("inline", total)]


def test_no_client_notices_the_upgrade(store):
    original = Original.of(store)
    clients = [kind(store, tenant) for kind in (Appender, Transaction, Consumer, Reader)
               for tenant in BUSY] + [Operator(store, BUSY[0])]
    stop = threading.Event()

    def let_all_work(recycled=()):
        for client in recycled:
            client.recycle.set()
        goals = [client.rounds + ROUNDS_IN_A_PHASE for client in clients]
        wait_until(lambda: any(each.done() for each in running) or all(
            client.rounds >= goal for client, goal in zip(clients, goals)), "the clients' work")
        for failed in (each for each in running if each.done()):
            failed.result()
        return [client for client in clients if release.holds_replaced_library(client.conn)]

    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(client.run, stop) for client in clients]
        try:
            let_all_work()
            release.install_checkout_over(store.server.installation)
            assert let_all_work() == clients
            # Each tenant now has clients with either library.
            assert let_all_work(clients[:3]) == clients[3:]
            assert let_all_work(clients[3:]) == []
            update(store)
            let_all_work()
        finally:
            stop.set()
    for each in running:
        each.result()

    store.execute("CALL eventloom.run_projections()")
    for tenant in BUSY:
        check_nothing_is_lost(store, tenant, [each for each in clients if each.tenant == tenant])
    original.check_reads(store, BUSY)
    old_store.check_writes(store)
