"""Waiting for conditions and expecting errors."""

import contextlib
import time
from typing import Any, Callable, Iterator, TypeVar

import psycopg

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str = "the condition", timeout: float = 60) -> T:
    """Poll until the condition returns something true, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return result


def wait_until_blocked(conn: psycopg.Connection[Any], wait_event: str | None = None) -> None:
    """Wait until conn, in use by another thread, waits for a lock, or for the named wait event."""
    info = conn.info
    query = """SELECT FROM pg_stat_activity
               WHERE pid = %s AND coalesce(wait_event = %s, %s AND wait_event_type = 'Lock')"""
    arguments = (info.backend_pid, wait_event, wait_event is None)
    with psycopg.connect(host=info.host, port=info.port, dbname=info.dbname, user="postgres",
                         autocommit=True) as observer:
        wait_until(lambda: observer.execute(query, arguments).rowcount,
                   f"backend {info.backend_pid} to wait for {wait_event or 'a lock'}")


class Raised:
    """Holds the error once the block of raises_sqlstate() has ended."""

    error: psycopg.Error


@contextlib.contextmanager
def raises_sqlstate(sqlstate: str, containing: str = "") -> Iterator[Raised]:
    """Expect the block to fail with this SQLSTATE, and this text in message, detail or hint."""
    raised = Raised()
    try:
        yield raised
    except psycopg.Error as error:
        raised.error = error
        if error.sqlstate != sqlstate:
            raise AssertionError(f"expected {sqlstate}, got {error.sqlstate}: {error}") from error
        if containing not in str(error):
            raise AssertionError(f"expected {containing!r} in: {error}") from error
    else:
        raise AssertionError(f"expected {sqlstate}, but nothing failed")
