"""CALL rebuild_projection()."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until
from read_model import (FROM_THE_LOG, RUN, Gate, install, matches_log, put, running, status,
                        wait_for_model)

from .serving import notices_of

REBUILD = "CALL eventloom.rebuild_projection('totals', 1)"
MODES = ["async", "inline"]


def install_model(db, mode="async"):
    owner = install(db)
    db.execute("""
        SELECT eventloom.drop_projection('totals', 1), eventloom.protect_table('totals')""",
               user=owner)
    db.execute("SELECT eventloom.create_projection('totals', 1, 'total', %s, tables => '{totals}')",
               [mode], user=owner)
    put(db, "a", 3)
    put(db, "b", 4)
    db.execute(RUN, user=owner)
    return owner


def spoil(db):
    db.execute("UPDATE totals SET weighted = -1")


def spoiled(db):
    return [tenant for tenant, in db.execute("SELECT tenant FROM totals WHERE weighted < 0")]


@pytest.mark.parametrize("mode", MODES)
def test_one_tenant_and_then_all(db, mode):
    admin = db.connect(install_model(db, mode))
    notices = notices_of(admin)
    spoil(db)
    admin.execute("CALL eventloom.rebuild_projection('totals', 1, 'b')")
    assert spoiled(db) == ["a"] and notices[-1] == "rebuilt 1 of 1 tenants, 4 of 4 events"
    admin.execute(REBUILD)
    assert matches_log(db) and notices[-1] == "rebuilt 2 of 2 tenants, 7 of 7 events"


@pytest.mark.slow
def test_a_long_one_reports_on_the_way(db):
    admin = db.connect(install_model(db))
    notices = notices_of(admin)
    put(db, "a", 50000, '{"sleep": 0.02}')
    with running(admin, REBUILD):
        wait_until(lambda: notices)
    words = notices[0].split()
    assert words[:5] == "rebuilt 0 of 2 tenants,".split() and 0 < int(words[5]) < int(words[7])


@pytest.mark.parametrize("mode", MODES)
def test_appends_and_workers_go_on_meanwhile(served, mode):
    admin = served.connect(install_model(served, mode))
    done = False

    def write(tenant):
        with served.connect() as conn:
            while not done:
                put(conn, tenant)

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, tenant) for tenant in "ab"]
        try:
            for _ in range(4):
                [head] = status(served, "a", "head")
                wait_until(lambda: status(served, "a", "head")[0] > head + 5)
                admin.execute(REBUILD)
        finally:
            done = True
        for writer in writers:
            writer.result()
    wait_for_model(served)


@pytest.mark.parametrize("mode", MODES)
def test_an_interruption_leaves_no_tenant_half_built(db, mode):
    owner = install_model(db, mode)
    put(db, "a", 1, '{"gate": 1}')
    db.execute(RUN, user=owner)
    spoil(db)
    gate = Gate(db)
    admin = db.connect(owner)
    with running(admin, REBUILD) as rebuild, raises_sqlstate("57014"):
        gate.wait_for_runner()
        admin.cancel()
        rebuild.result(60)
    gate.open()
    admin.execute(RUN)
    if mode == "inline":
        assert sorted(spoiled(db)) == ["a", "b"]
    else:
        assert spoiled(db) == ["b"]
        assert db.execute("SELECT tenant, events, weighted FROM totals WHERE tenant = 'a'") \
            == db.execute(FROM_THE_LOG)[:1]


def test_a_failure_in_one_tenant_is_reported_and_spares_the_other(db):
    admin = db.connect(install_model(db), options="-c eventloom.projection_attempts=1")
    notices = notices_of(admin)
    put(db, "a", 1, '{"fault": "f"}')
    admin.execute("INSERT INTO faults VALUES ('f')")
    spoil(db)
    admin.execute(REBUILD)
    assert notices[-1] == "the rebuild has left events out in 1 tenant"
    assert (status(db, "a"), status(db, "b"), spoiled(db)) == ((3, "paused"), (4, "current"), [])

    admin.execute("DELETE FROM faults")
    admin.execute(REBUILD)
    assert matches_log(db)


@pytest.mark.parametrize("sqlstate, before, arguments", [
    ("42704", "", "'totals', 2"),
    ("LM005", "", "'totals', 1, 'nobody'"),
    ("55000", "SELECT eventloom.alter_projection('totals', 1, tables => '{}')", "'totals', 1"),
    ("55000", "SELECT eventloom.alter_projection('totals', 1, tables => '{totals, faults}')",
     "'totals', 1"),
    ("LM009", "SELECT eventloom.create_projection('totals', 2, 'total', tables => '{totals}')",
     "'totals', 1"),
    ("42883", "DROP FUNCTION total", "'totals', 1"),
    ("2D000", "BEGIN", "'totals', 1"),
    ("42501", "SET ROLE eventloom_reader", "'totals', 1"),
])
def test_a_refusal_deletes_nothing(db, sqlstate, before, arguments):
    owner = install_model(db)
    db.execute(f"GRANT eventloom_reader TO {owner}")
    with db.connect(owner) as admin:
        admin.execute(before)
        with raises_sqlstate(sqlstate):
            admin.execute(f"CALL eventloom.rebuild_projection({arguments})")
    assert matches_log(db)
