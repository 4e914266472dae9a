"""Several workers in one database."""

import pytest

from harness import wait_until
from read_model import Gate, install, put, wait_for_model

from .serving import PRELOADED, numbered, pass_through, put_in_each, workers

SETTING = "eventloom.workers_per_database"


def wait_for_workers(db, count):
    def found():
        pids = workers(db)
        return len(pids) == count and pids
    return wait_until(found, f"{count} workers", timeout=30)


def test_two_workers_run_two_tenants_at_once_and_share_the_rest(make_server):
    db = make_server(**PRELOADED, **{SETTING: 2}).create_database()
    install(db, ["a", "b", *numbered("t", 20)])
    gate = Gate(db)
    for tenant in "aab":
        put(db, tenant, 1, gate.data)
    wait_until(lambda: len(gate.waiting()) == 2, "both workers to reach the gate")
    assert set(gate.waiting()) == workers(db)
    gate.open()
    for _ in range(20):
        put_in_each(db, "t", 20)
    wait_for_model(db)


@pytest.mark.slow
def test_the_workers_follow_the_setting_and_outlive_each_other(make_server):
    db = make_server(**PRELOADED).create_database()
    install(db)
    pass_through(db, "a")
    [first] = wait_for_workers(db, 1)
    db.server.configure(**{SETTING: 3})
    further = wait_for_workers(db, 3) - {first}

    assert db.value("SELECT pg_terminate_backend(%s, 60000)", [min(further)])
    old = wait_for_workers(db, 3)
    assert first in old

    assert db.value("SELECT pg_terminate_backend(%s, 60000)", [first])
    wait_until(lambda: not workers(db) & old, "the first worker's crew to leave")
    wait_for_workers(db, 3)
    pass_through(db, "a")

    db.server.configure(**{SETTING: 1})
    wait_for_workers(db, 1)
    pass_through(db, "b")


@pytest.mark.slow
def test_all_workers_make_way_for_drop_database(make_server):
    db = make_server(**PRELOADED, **{SETTING: 3}).create_database()
    install(db)
    wait_for_workers(db, 3)
    db.server.postgres.execute(f"DROP DATABASE {db.name}")
    assert not workers(db)
