"""A hold stops the router's deletions at their next batch."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness import raises_sqlstate, wait_until, wait_until_blocked

from .moving import move
from .recovery import call, populate

HOLD = "SELECT {}.decide_retention('acme', 'retain', 'lawsuit')"
WAITING = """SELECT FROM pg_stat_activity
             WHERE datname = current_database() AND wait_event_type = 'Lock'"""


def prepare(fleet, procedure):
    """Returns the database that loses acme's rows: in one batch its snapshot, later its events."""
    one, _ = populate(fleet)
    fleet.client("acme").execute("SELECT eventloom_router.save_snapshot('filled-1', 1, '{}')")
    if procedure == "delete_old_copies":
        move(fleet, "two")
    else:
        call(fleet, "suspend_tenant('acme')")
    call(fleet, "decide_retention('acme', 'delete', 'left')")
    return one


def events(db):
    return db.value("SELECT count(*) FROM eventloom.events WHERE tenant = 'acme'")


@pytest.mark.parametrize("procedure, schema", [
    ("delete_tenant", "eventloom_router"), ("delete_tenant", "eventloom"),
    pytest.param("delete_old_copies", "eventloom_router", marks=pytest.mark.slow)])
def test_no_batch_overtakes_a_hold_that_waits(fleet, procedure, schema):
    shard = prepare(fleet, procedure)
    obstacle, lawyer = shard.connect(autocommit=False), fleet.router.connect(fleet.admin_role)
    obstacle.execute("SELECT FROM eventloom.snapshots WHERE tenant = 'acme' FOR SHARE")
    pids = lawyer.info.backend_pid, fleet.admin.info.backend_pid
    with ThreadPoolExecutor(2) as pool, closing(obstacle):
        deletion = pool.submit(call, fleet, f"CALL {procedure}('acme')")
        wait_until(lambda: shard.execute(WAITING), "the batch to wait")
        hold = pool.submit(lawyer.execute, HOLD.format(schema))
        wait_until_blocked(lawyer)
        os.kill(pids[0], signal.SIGSTOP)    # however slowly the hold wakes up
        try:
            obstacle.close()
            wait_until(lambda: deletion.done() or fleet.router.value(
                "SELECT %s = ANY (pg_blocking_pids(%s))", pids), "the deletion to stop")
        finally:
            os.kill(pids[0], signal.SIGCONT)
        hold.result()
        with raises_sqlstate("LM009", "retain"):
            deletion.result()
    assert events(shard) == 100


def test_a_hold_of_another_tenant_or_one_that_is_rolled_back_stops_nothing(fleet):
    shard = prepare(fleet, "delete_tenant")
    fleet.admin.execute("SET lock_timeout = '20s'")
    with fleet.router.connect(fleet.admin_role) as lawyer, lawyer.transaction():
        lawyer.execute(HOLD.format("eventloom_router").replace("acme", "other"))
        with lawyer.transaction(force_rollback=True):
            lawyer.execute(HOLD.format("eventloom"))
        call(fleet, "CALL delete_tenant('acme')")
    assert events(shard) == 0


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_deletion_waits_for_a_prepared_hold(fleet, level):
    shard = prepare(fleet, "delete_tenant")
    fleet.admin.execute("SET lock_timeout = '200ms'")
    with fleet.router.connect(fleet.admin_role) as lawyer:
        lawyer.execute(f"BEGIN ISOLATION LEVEL {level}; {HOLD.format('eventloom')};"
                       "PREPARE TRANSACTION 'hold'")
        try:
            with raises_sqlstate("55P03"):
                call(fleet, "CALL delete_tenant('acme')")
        finally:
            lawyer.execute("COMMIT PREPARED 'hold'")
    fleet.admin.execute("RESET lock_timeout")
    with raises_sqlstate("LM009", "retain"):
        call(fleet, "CALL delete_tenant('acme')")
    assert events(shard) == 100
