"""A throwaway PgBouncer in transaction mode, in front of every database of one server."""

import os
import shutil
import signal
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from .checks import wait_until
from .database import Connection
from .installation import SUPERUSER
from .server import Server
from .workspace import HarnessError, reserve_port, workspace


class PgBouncer:
    """A running pooler for the login roles that exist when it starts.

    Keyword arguments are PgBouncer's settings, such as default_pool_size=2. It listens on
    127.0.0.1 as well as on a socket. The database "pgbouncer" is its console.
    """

    def __init__(self, server: Server, **settings: Any) -> None:
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            raise HarnessError("pgbouncer not found: run test/harness/packages.sh test")
        directory = workspace().daemon_directory("pgbouncer")
        self.host = str(directory)
        self.port, self._port_token = reserve_port()
        self._log = directory / "pgbouncer.log"

        roles = server.postgres.execute(
            """SELECT replace(rolname, '"', '""') FROM pg_roles WHERE rolcanlogin""")
        (directory / "users").write_text("".join(f'"{role}" ""\n' for (role,) in roles))
        settings = {
            "pool_mode": "transaction", "listen_addr": "127.0.0.1", "listen_port": self.port,
            "unix_socket_dir": directory, "auth_type": "trust", "auth_file": directory / "users",
            "admin_users": SUPERUSER, "ignore_startup_parameters": "extra_float_digits",
            "max_client_conn": 500, **settings}
        (directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={server.host} port={server.port}\n[pgbouncer]\n"
            + "".join(f"{name} = {value}\n" for name, value in settings.items()))
        self._process = workspace().start_daemon(
            [program, directory / "pgbouncer.ini"], self._log, signal.SIGKILL, {})
        wait_until(self._accepts_connections, "PgBouncer to start")

    def __enter__(self) -> "PgBouncer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def conninfo(self, dbname: str, user: str = SUPERUSER) -> str:
        return make_conninfo(host=self.host, port=self.port, dbname=dbname, user=user)

    def connect(self, dbname: str, user: str = SUPERUSER, **options: Any) -> Connection:
        """An autocommit connection that prepares no statements, as a transaction pool needs."""
        options = {"autocommit": True, "prepare_threshold": None, **options}
        conn: Connection = psycopg.connect(self.conninfo(dbname, user), **options)
        return conn

    def log_text(self) -> str:
        return self._log.read_text(errors="replace")

    def close(self) -> None:
        workspace().stop_daemon(self._process, signal.SIGKILL)
        self._port_token.close()

    def _accepts_connections(self) -> bool:
        if self._process.poll() is not None:
            raise HarnessError(f"PgBouncer did not start\n{self.log_text()}")
        try:
            self.connect("pgbouncer").close()
        except psycopg.OperationalError:
            return False
        return True
