"""Counts what a case costs, and judges how that has grown."""

import itertools
from typing import NamedTuple

import pytest

from harness import Server
from harness.memory import private_memory

# Nothing else may work in the database, whose totals are read.
QUIET = {"autovacuum": "off", "max_parallel_workers_per_gather": 0, "jit": "off",
         "eventloom.max_workers": 0}

# glibc then keeps what is freed, so a process's size is its peak.
KEEP_MEMORY = "glibc.malloc.trim_threshold=4000000000:glibc.malloc.mmap_max=0"

TOTALS = """SELECT pg_stat_get_db_blocks_fetched(oid), pg_stat_get_db_tuples_returned(oid)
            FROM pg_database WHERE datname = current_database()"""

_serial = itertools.count(1)


class Cost(NamedTuple):
    buffers: int
    rows: int       # read from tables and indexes; a scan of a narrow table takes few buffers
    memory: int     # bytes


# At ten times the size. An index gains a level, and small counts vary by a few.
CONSTANT, LINEAR = 1.6, 16
SLACK = Cost(buffers=20, rows=200, memory=512 * 1024)


def quiet_server(installation=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLIBC_TUNABLES", KEEP_MEMORY)
        return Server(installation, **QUIET)


def totals(conn):
    """The database's buffers and rows so far, with its catalogs' and this session's."""
    conn.execute("SELECT pg_stat_force_next_flush()")
    return conn.execute(TOTALS).fetchone()


def count(conn, *statements):
    start = totals(conn)
    for statement in statements:
        conn.execute(statement)
    return [new - old for new, old in zip(totals(conn), start)]


def run(conn, case):
    name = f"new-{next(_serial)}"
    before, statement = (text.replace("NEW", name) for text in (case.before, case.statement))
    if statement.startswith("CALL"):
        conn.execute(before)
        return count(conn, statement)
    ending = ["PREPARE TRANSACTION 'case'", "ROLLBACK PREPARED 'case'"] if case.prepared \
        else ["ROLLBACK"]
    both = count(conn, f"BEGIN; {before}; {statement}", *ending)
    if not before:
        return both
    return [total - part for total, part in zip(both, count(conn, f"BEGIN; {before}; ROLLBACK"))]


def measure(conn, case):
    """Memory is that of a first run, and is understated unless the session is new. The counts are
    those of a second run, with the session's caches filled.
    """
    start = private_memory(conn.info.backend_pid)
    run(conn, case)
    memory = private_memory(conn.info.backend_pid) - start
    return Cost(*run(conn, case), memory)


def excesses(case, dimension, small, large):
    """The names of the measures that have grown more than the case's job allows."""
    work, memory = (LINEAR if dimension in allowed.split() else CONSTANT
                    for allowed in (case.linear, case.holds))
    slacks = SLACK._replace(memory=SLACK.memory + case.batch_memory)
    return [name for name, factor, before, after, slack
            in zip(Cost._fields, (work, work, memory), small, large, slacks)
            if after > factor * max(before, 0) + slack]
