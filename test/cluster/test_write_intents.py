"""A deletion waits for the open transactions that wrote to its tenant, and for no others."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until_blocked

DELETE = "CALL eventloom.delete_tenant('a')"
WRITE = "SELECT eventloom.set_tenant('{}'); INSERT INTO notes DEFAULT VALUES"


@pytest.fixture
def writer(db):
    app = db.create_role("eventloom_service")
    db.execute(f"""
        SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a');
        SELECT eventloom.suspend_tenant('a'), eventloom.decide_retention('a', 'delete', 'left');
        CREATE TABLE notes (tenant text); GRANT INSERT ON notes TO {app};
        SELECT eventloom.protect_table('notes')""")
    return db.connect(app, autocommit=False)


def test_a_tenant_that_hashes_alike_does_not_hold_it_up(db, writer):
    alike = db.value("""SELECT i::text FROM generate_series(1, 100000) i
                        WHERE hashtext(i::text) & 1023 = hashtext('a') & 1023 LIMIT 1""")
    db.execute("SELECT eventloom.create_tenant(%s)", [alike])
    writer.execute(WRITE.format(alike))
    db.connect(options="-c lock_timeout=5s").execute(DELETE)


@pytest.mark.parametrize("others", [0, 100], ids=["own lock", "shared lock"])
def test_a_writer_is_waited_for_and_shown(db, writer, others):
    db.execute("SELECT eventloom.create_tenant('t' || i) FROM generate_series(1, %s) i", [others])
    for tenant in [*(f"t{i + 1}" for i in range(others)), "a"]:
        writer.execute(WRITE.format(tenant))
    with raises_sqlstate("55P03", "eventloom.blockers"):
        db.connect(options="-c lock_timeout=20ms").execute(DELETE)

    deleter = db.connect()
    with ThreadPoolExecutor(1) as pool, writer:
        deletion = pool.submit(deleter.execute, DELETE)
        wait_until_blocked(deleter)
        assert db.execute("SELECT tenant, pid, waiting_pids FROM eventloom.blockers") == [
            ("a", writer.info.backend_pid, [deleter.info.backend_pid])]
    deletion.result()
    assert db.value("SELECT count(*) FROM notes WHERE tenant = 'a'") == 0


def test_a_prepared_writer_is_shown(db, writer):
    writer.execute(f"{WRITE.format('a')}; PREPARE TRANSACTION '{db.name}'")
    with raises_sqlstate("55P03"):
        db.connect(options="-c lock_timeout=20ms").execute(DELETE)
    assert db.execute("SELECT tenant, prepared_gid FROM eventloom.blockers") == [("a", db.name)]


def test_a_grant_in_flight_does_not_outlive_the_tenant(db, writer):
    granter, deleter = db.connect(autocommit=False), db.connect()
    granter.execute("SELECT eventloom.grant_tenant('a', 'pg_monitor')")
    with ThreadPoolExecutor(1) as pool, granter:
        deletion = pool.submit(deleter.execute, DELETE)
        wait_until_blocked(deleter)
    deletion.result()
    assert db.execute("TABLE eventloom.tenant_grants") == []
