"""The update gives way to transactions that are open when it starts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Database, Server, raises_sqlstate, release, wait_until
from harness.database import unique_name

from . import old_store
from .versions import update

pytestmark = pytest.mark.slow

STEPS = {
    "append": """SELECT eventloom.append('s', 'any', NULL, '{"type": "A", "tags": ["t"]}')""",
    "protected table": "UPDATE app.totals SET events = events",
    "snapshot": "SELECT eventloom.save_snapshot('order-1', 2, '{}')",
    "checkpoint": "SELECT eventloom.checkpoint('mailer', 1)",
    "views": "TABLE own.operations; TABLE own.status",
    "a new tenant": "SELECT eventloom.create_tenant(gen_random_uuid()::text)",
    "audit": "TABLE eventloom.audit",
    "administration": "SELECT eventloom.decide_retention('acme', 'delete', 'asked to')",
}

WAITING = """SELECT 1 FROM pg_stat_activity
             WHERE query ^@ 'ALTER EXTENSION' AND wait_event_type IN ('Lock', 'Timeout')"""


@pytest.fixture(scope="module")
def template(git_history):
    with Server(release.install_release()) as server:
        db = old_store.create(server)
        release.install_checkout_over(server.installation)
        yield db
        assert server.take_faults() == []


@pytest.fixture
def store(template):
    copy = Database(template.server, unique_name("copy"))
    template.server.postgres.execute(f"CREATE DATABASE {copy.name} TEMPLATE {template.name}")
    yield copy
    copy.drop()


@pytest.mark.parametrize("first", STEPS)
def test_an_open_transaction_and_the_update_do_not_deadlock(first, store):
    """The transaction holds one step's locks when the update starts, and then takes the others'."""
    client = store.connect(autocommit=False, options="-c eventloom.tenant=acme")
    client.execute(STEPS[first])
    with ThreadPoolExecutor(1) as pool, client:
        updating = pool.submit(update, store)
        wait_until(lambda: updating.done() or store.execute(WAITING), "the update to wait or end")
        for step in STEPS.values():
            client.execute(step)
    updating.result()
    assert store.value("SELECT eventloom.stream_version('s')", user="clerk") == (
        2 if first == "append" else 1)


def test_the_update_names_whom_it_waits_for_and_obeys_lock_timeout(store):
    client = store.connect(autocommit=False)
    client.execute("TABLE eventloom.projection_status")
    operator, warnings = store.connect(options="-c lock_timeout=2s"), []
    operator.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    with raises_sqlstate("55P03"):
        operator.execute("ALTER EXTENSION eventloom UPDATE")
    assert warnings == [f"the update is waiting for process {client.info.backend_pid}"]
