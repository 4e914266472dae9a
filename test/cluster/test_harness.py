"""The faults that other tests rely on really happen, and a crash does not go unnoticed."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import PgBouncer, raises_sqlstate, wait_until, wait_until_blocked


@pytest.mark.slow
def test_kill_is_followed_by_crash_recovery(make_server):
    server = make_server()
    server.postgres.execute("CREATE TABLE kept AS SELECT 1 AS n")
    server.postgres.execute("CREATE UNLOGGED TABLE lost AS SELECT 1 AS n")
    server.kill()
    server.start()
    assert server.postgres.value("SELECT count(*) FROM kept") == 1
    assert server.postgres.value("SELECT count(*) FROM lost") == 0


def test_a_crashed_backend_is_reported(make_server):
    server = make_server()
    with server.connect() as conn:
        os.kill(conn.info.backend_pid, signal.SIGKILL)
        assert "signal 9" in wait_until(server.take_faults)[0]
    wait_until(lambda: "reinitializing" in server.log_text())
    server.take_faults()


@pytest.mark.slow
def test_a_commit_waits_for_a_slow_flush(make_server):
    server = make_server(flush_delay=0)
    conn = server.connect()
    server.set_flush_delay(600)
    with ThreadPoolExecutor() as pool:
        commit = pool.submit(conn.execute, "CREATE TABLE t ()")
        wait_until(lambda: server.postgres.value(
            "SELECT count(*) FROM pg_stat_activity WHERE wait_event ILIKE 'walsync'"))
        server.kill()
        with pytest.raises(psycopg.OperationalError):
            commit.result()


@pytest.mark.slow
def test_a_commit_waits_for_a_synchronous_standby(make_server):
    primary = make_server()
    standby = primary.standby(synchronous=True)
    standby.stop()
    with primary.connect() as conn, ThreadPoolExecutor() as pool:
        commit = pool.submit(conn.execute, "CREATE TABLE t AS SELECT 1 AS n")
        wait_until_blocked(conn, "SyncRep")
        standby.start()
        commit.result()
    primary.wait_for_replay(standby)
    with raises_sqlstate("25006"):
        standby.postgres.execute("DELETE FROM t")
    standby.promote()
    assert standby.postgres.value("DELETE FROM t RETURNING n") == 1


def test_pgbouncer_shares_a_backend_between_clients(db):
    role = db.create_role("pg_monitor")
    with PgBouncer(db.server, default_pool_size=1) as pooler:
        with pooler.connect(db.name, role) as first, pooler.connect(db.name, role) as second:
            query = "SELECT pg_backend_pid(), current_user"
            assert first.execute(query).fetchone() == second.execute(query).fetchone()
