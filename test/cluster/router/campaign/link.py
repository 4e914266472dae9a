"""A connection that is made when it is needed, and made again after it was lost."""

import contextlib

import psycopg

from crossing.sessions import Refused, Session
from harness import Database

# The server is gone, is going, or has dropped the database.
LOST = {"08006", "57P01"}


class Link(Session):
    """Unlike the crossing campaign's sessions, it waits for locks."""

    def __init__(self, db, role="postgres"):
        self.db, self.role = Database(db.server, db.name), role
        self._conn = None

    def run(self, statements):
        try:
            if self._conn is None:
                super().__init__(self.db, self.role, self.role)
                super().run("SET lock_timeout = 0; SET plan_cache_mode = force_generic_plan")
            return super().run(statements)
        except psycopg.OperationalError as error:
            self.close()
            raise Refused("08006", error) from None
        except Refused:
            if self._conn.closed:
                self.close()
            raise

    def value(self, statements):
        [(value,)] = self.run(statements)
        return value

    def roll_back(self):
        if self._conn is not None:
            with contextlib.suppress(Refused):
                self.run("ROLLBACK")

    def close(self):
        if self._conn is not None:
            self._conn.close()
        self._conn = None


class Links:
    """One thread's links to the databases that hold tenants, which come and go."""

    def __init__(self, deployment):
        self._servers = [Link(server.postgres) for server in deployment.targets.values()]
        self._links = {}

    def __iter__(self):
        """Those that can be reached and have the application."""
        for server in self._servers:
            for (name,) in _ask(server, """SELECT datname FROM pg_database WHERE NOT datistemplate
                                           AND datname <> 'postgres' ORDER BY 1"""):
                link = self._links.setdefault(name, Link(Database(server.db.server, name)))
                if _ask(link, "SELECT 1 WHERE to_regclass('tickets') IS NOT NULL"):
                    yield link

    def close(self):
        for link in (*self._servers, *self._links.values()):
            link.close()


def _ask(link, query):
    """The first try may only find that the server has been restarted."""
    for _ in range(2):
        try:
            return link.run(query)
        except Refused as refusal:
            if refusal.sqlstate not in LOST:
                raise
    return []
