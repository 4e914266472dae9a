"""Rules that are applied without a call, and the size at which they keep a store."""

import time

import pytest

from harness import Server, wait_until

from .store import MAINTAIN, Store
from .test_procedures import HOLDS

INTERVAL = "eventloom.maintenance_interval"
TABLES = """SELECT c.oid FROM pg_class c
            WHERE c.relnamespace = 'eventloom'::regnamespace AND c.relkind = 'r'"""


@pytest.fixture(scope="module")
def serving():
    with Server(shared_preload_libraries="eventloom", **{INTERVAL: 1}) as shared:
        yield shared


@pytest.fixture
def served(serving):
    store = Store(serving.create_database())
    yield store
    store.db.drop()
    assert serving.take_faults() == []


def test_workers_apply_rules_again_and_again(served):
    served.keep(2)
    served.admin.execute("SELECT set_archiving('0', 'a')")
    for head in (1200, 2400):
        served.fill(1200)
        wait_until(lambda: served.in_table() == 0 and len(served.offsets()) == 10)
        assert served.offsets() == list(range(head - 9, head + 1))
    assert served.in_table("b") == 20


@pytest.mark.slow
@pytest.mark.parametrize("hold", HOLDS)
def test_an_open_transaction_holds_up_only_its_own_tenant(served, hold):
    served.fill(20)
    with served.writer.transaction(force_rollback=True):
        served.writer.execute(HOLDS[hold])
        served.keep(1, None)
        wait_until(lambda: served.in_table("b") == 5, timeout=30)
        assert served.in_table() == 20
    wait_until(lambda: served.in_table() == 5)


@pytest.mark.slow
def test_a_failure_is_logged_and_holds_up_no_other_tenant(served):
    served.fill(20)
    served.archive()
    served.db.execute("UPDATE eventloom.archive_segments SET checksum = checksum + 1")
    served.keep(1, None)
    wait_until(lambda: served.in_table("b") == 5)
    assert 'tenant "a" has failed with SQLSTATE XX001' in served.db.server.log_text()


@pytest.mark.slow
def test_a_rule_waits_for_one_interval(served):
    """The rule of b is made to look older. Tenants are taken in order, so a has been passed."""
    served.fill(20)
    served.db.execute(f"ALTER DATABASE {served.db.name} SET {INTERVAL} = '1h'")
    with served.db.connect() as conn, conn.transaction():
        conn.execute("""
            SELECT eventloom.set_expiry('s', max_count => 1, tenant => t)
            FROM unnest('{a, b}'::text[]) t;
            UPDATE eventloom.tenant_rules SET set_at = set_at - interval '2h' WHERE tenant = 'b'""")
    wait_until(lambda: served.in_table("b") == 5)
    assert served.in_table() == 20


@pytest.mark.slow
def test_an_interval_of_zero_leaves_it_to_the_call(served):
    served.fill(20)
    served.db.execute(f"ALTER DATABASE {served.db.name} SET {INTERVAL} = 0")
    served.keep(1)
    time.sleep(2)
    assert served.in_table() == 20
    served.admin.execute(MAINTAIN)
    assert served.in_table() == 5


@pytest.mark.slow
def test_a_restored_dump_waits_for_a_call(served, serving):
    served.fill(20)
    served.db.execute(f"ALTER DATABASE {served.db.name} SET {INTERVAL} = 0")
    served.keep(1, None)
    copy = serving.create_database(extension=False)
    copy.psql(serving.run("pg_dump", served.db.name).stdout)
    serving.restart()
    time.sleep(2)
    assert copy.value("SELECT count(*) FROM eventloom.events") == 40

    served.connect(served.admin_role, "", copy).execute(MAINTAIN)
    served.connect(db=copy).execute(HOLDS["append"])
    wait_until(lambda: copy.value("SELECT count(*) FROM eventloom.events") == 10)
    copy.drop()


@pytest.mark.slow
@pytest.mark.parametrize("archives", [False, True])
def test_a_steady_load_levels_off(store, archives, soak, report):
    """VACUUM stands in for autovacuum. Each round appends as many events as the rule keeps."""
    store.keep(200)
    if archives:
        store.admin.execute("SELECT set_archiving('0', 'a')")
    sizes = []
    for _ in range(300 if soak else 24):
        store.fill(1000)
        store.admin.execute(MAINTAIN)
        store.db.execute("VACUUM")
        sizes.append(store.db.value(f"SELECT sum(pg_total_relation_size(oid)) FROM ({TABLES}) t"))
    assert len(store.offsets()) == 1000
    half = len(sizes) // 2
    assert max(sizes[half:]) <= max(sizes[:half]) * 11 / 10, sizes
    report(f"at most {max(sizes[:half])} bytes in the first half, then {max(sizes[half:])}")
