"""Connections, their open transactions, and the transcript of what they ran."""

import json
from dataclasses import dataclass, field

from psycopg import pq

READ_COMMITTED = "read committed"
LEVELS = (READ_COMMITTED, "repeatable read", "serializable")

# In a set of tenants, it stands for all of them.
EVERY_TENANT = "*"

# With one thread, whoever has to wait would wait for ever, so the shortest timeout will do.
SETTINGS = ("-c lock_timeout=1ms -c statement_timeout=2min -c client_min_messages=error "
            "-c eventloom.projection_attempts=1")


class Refused(Exception):
    """A statement failed."""

    def __init__(self, sqlstate, message):
        super().__init__(f"{sqlstate}: {message}")
        self.sqlstate = sqlstate


class Broken(AssertionError):
    """An invariant does not hold."""

    def __init__(self, invariant, evidence):
        super().__init__(f"{invariant}: {evidence}")
        self.invariant = invariant


def literal(value):
    """Dictionaries and lists become JSON."""
    if value is None:
        return "NULL"
    if isinstance(value, int):
        return str(value)
    text = value if isinstance(value, str) else json.dumps(value)
    return "'" + text.replace("'", "''") + "'"


def call(routine, *arguments, **named):
    listed = [*map(literal, arguments), *(f"{name} => {literal(v)}" for name, v in named.items())]
    return f"eventloom.{routine}({', '.join(listed)})"


@dataclass(eq=False)
class Transaction:
    """An open or prepared transaction, and what it may have locked or changed."""

    session: "Session"
    level: str
    guards_each_step: bool      # with a savepoint, as psql's ON_ERROR_ROLLBACK does
    savepoints: int = 0
    gid: str | None = None
    tenants: set[str] = field(default_factory=set)
    stops_runners: bool = False
    stops_everyone: bool = False
    late_errors: set[str] = field(default_factory=set)      # what storing its queue may raise
    queued: set[tuple[str, str]] = field(default_factory=set)   # see queued.py
    kept: set[str] = field(default_factory=set)


class Session:
    """Uses libpq directly, since psycopg's cursors would cost more than the statements do."""

    def __init__(self, db, name, role, transcript=None, level=READ_COMMITTED):
        self.name, self.role, self.default_level = name, role, level
        self.transaction = None
        self._transcript = transcript
        isolation = level.replace(" ", r"\ ")
        self._connect = lambda: db.connect(
            role, options=f"{SETTINGS} -c default_transaction_isolation={isolation}")
        self._conn = self._connect()
        self._setup = []

    def set_up(self, statements):
        """Runs them now, and again in each new connection."""
        self._setup.append(statements)
        self.run(statements)

    def reconnect(self):
        self._conn.close()
        self._conn = self._connect()
        for statements in self._setup:
            self.run(statements)

    @property
    def level(self):
        return self.transaction.level if self.transaction else self.default_level

    def run(self, statements):
        """The rows of the last statement, as text. Several statements are one transaction."""
        result = self._conn.pgconn.exec_(statements.encode())
        refusal = None
        if result.status == pq.ExecStatus.FATAL_ERROR:
            sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE) or b"08006"
            refusal = Refused(sqlstate.decode(), result.error_message.decode().strip())
        if self._transcript is not None:
            self._transcript.append((self, statements, refusal and str(refusal)))
        if refusal:
            raise refusal
        columns = range(result.nfields)
        return [tuple(_text(result.get_value(row, column)) for column in columns)
                for row in range(result.ntuples)]


def _text(value):
    return None if value is None else value.decode()


def as_sql(transcript):
    """Each statement under the name of its connection, with the error that it got."""
    lines = []
    for session, statements, error in transcript:
        lines += [f"-- {session.name}, by default {session.default_level}", f"{statements};"]
        if error:
            lines.append(f"--   {error.splitlines()[0]}")
    return "\n".join(lines)
