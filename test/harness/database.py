"""One database of a throwaway server: its connections, roles and one-off queries."""

import itertools
from typing import TYPE_CHECKING, Any, Sequence

import psycopg
from psycopg import sql

from .installation import SUPERUSER

if TYPE_CHECKING:
    from .server import Server

Connection = psycopg.Connection[tuple[Any, ...]]

_serial = itertools.count(1)


def unique_name(prefix: str) -> str:
    return f"{prefix}_{next(_serial)}"


class Database:
    """Made by Server.create_database(), or by Database(server, name) for one that exists."""

    def __init__(self, server: "Server", name: str) -> None:
        self.server = server
        self.name = name
        self._connections: list[Connection] = []

    def conninfo(self, user: str = SUPERUSER) -> str:
        return self.server.conninfo(self.name, user)

    def connect(self, user: str = SUPERUSER, **options: Any) -> Connection:
        """An autocommit connection, closed at the latest when the database is dropped."""
        conn = self.server.connect(self.name, user, **options)
        self._connections = [*(kept for kept in self._connections if not kept.closed), conn]
        return conn

    def execute(self, query: str | sql.Composed, arguments: Sequence[Any] | None = None,
                user: str = SUPERUSER) -> list[tuple[Any, ...]]:
        """Run a query on a connection of its own and return its rows, if any."""
        with self.server.connect(self.name, user) as conn:
            cursor = conn.execute(query, arguments)
            return cursor.fetchall() if cursor.description is not None else []

    def value(self, query: str, arguments: Sequence[Any] | None = None,
              user: str = SUPERUSER) -> Any:
        """The single value that a query returns."""
        [(value,)] = self.execute(query, arguments, user)
        return value

    def psql(self, script: str, user: str = SUPERUSER) -> str:
        """Run a psql script, stopping at its first error; return bare, unaligned output."""
        return self.server.run("psql", "-XqAt", "--set=ON_ERROR_STOP=1", self.conninfo(user),
                               input=script).stdout

    def create_role(self, *member_of: str) -> str:
        """Create a login role that is a member of the given roles, and return its unique name."""
        name = unique_name("role")
        statement = sql.SQL("CREATE ROLE {} LOGIN").format(sql.Identifier(name))
        if member_of:
            statement += sql.SQL(" IN ROLE ") + sql.SQL(", ").join(map(sql.Identifier, member_of))
        self.execute(statement)
        return name

    def drop(self) -> None:
        for (gid,) in self.execute("SELECT gid FROM pg_prepared_xacts WHERE database = %s",
                                   [self.name]):
            self.execute(sql.SQL("ROLLBACK PREPARED {}").format(gid))
        self.server.postgres.execute(
            sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(self.name)))
        for conn in self._connections:
            conn.close()
