"""A throwaway PostgreSQL server: its life cycle, its faults, its standbys and its log."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import struct
import subprocess
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from .checks import wait_until
from .database import Connection, Database, unique_name
from .installation import SUPERUSER, Installation, install
from .workspace import Argument, HarnessError, as_daemon_user, reserve_port, run, workspace

DEFAULT_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "fsync": "off",                         # kill -9 loses nothing that reached the kernel
    "shared_buffers": "32MB",
    "max_prepared_transactions": 10,
    "dynamic_shared_memory_type": "mmap",   # so that kill -9 leaves nothing in /dev/shm
    "wal_keep_size": "128MB",
    "wal_retrieve_retry_interval": "100ms",
    "timezone": "UTC",
    "log_line_prefix": "%m [%p] ",
}

STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}

# Crashes, sanitizer reports, and the server's warnings about resources that C code left open.
FAULT = re.compile(
    r"^.*(?:\] LOG:  .* was terminated by (?:signal|exception)|\] PANIC:  |^TRAP: "
    r"|\] LOG:  terminating any other active server processes"
    r"|: runtime error: |ERROR: AddressSanitizer"
    r"|\] WARNING:  .*(?:reference leak|refcount leak|resource was not closed|still active)).*$",
    re.MULTILINE)


class Server:
    """A running server. Keyword arguments are its settings.

    With flush_delay (seconds; 0 is allowed) fsync is on and each WAL flush takes that much longer.
    With start=False it is only initialised.
    """

    def __init__(self, installation: Installation | None = None, *,
                 flush_delay: float | None = None, start: bool = True, **settings: Any) -> None:
        self.installation = installation or install()
        self.directory = workspace().daemon_directory("server")    # holds the socket too
        self.data = self.directory / "data"
        self.host = str(self.directory)
        self.port, self._port_token = reserve_port()
        self.settings: dict[str, Any] = dict(DEFAULT_SETTINGS)
        self.postgres = Database(self, "postgres")
        self._log = self.directory / "server.log"
        self._log.touch()
        self._log_checked = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._standbys: list[Server] = []
        self._template: Database | None = None
        self._delay_file = self.directory / "flush_delay"

        if flush_delay is not None:
            self._delay_file.write_bytes(bytes(4))
            self.set_flush_delay(flush_delay)
            self.settings.update(fsync="on", wal_sync_method="fdatasync")
        self.settings.update(settings)
        self._run_as_owner("cp", "-a", self.installation.empty_cluster, self.data)
        if start:
            self.start()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Life cycle

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        assert self._process is not None, "the server is not running"
        return self._process.pid

    def start(self) -> None:
        """Start, and wait until recovery is over and connections are accepted."""
        assert not self.running, "the server is running"
        self._write_settings()
        environment = self.installation.server_environment
        if self._delay_file.exists():
            preload = f"{environment.get('LD_PRELOAD', '')} {self.installation.slow_flush_library}"
            environment.update(LD_PRELOAD=preload.strip(), SLOW_FLUSH_FILE=str(self._delay_file))
        self._process = workspace().start_daemon(
            [*shlex.split(self.installation.variant.wrapper), self.installation.bindir / "postgres",
             "-D", self.data, "-c", f"config_file={self.directory}/settings.conf"],
            self._log, signal.SIGQUIT, environment)
        wait_until(self._accepts_connections, "the server to start", timeout=600)

    def stop(self, mode: str = "fast") -> None:
        """Shut down in one of pg_ctl's modes."""
        if self._process is not None:
            workspace().stop_daemon(self._process, STOP_SIGNALS[mode])
            self._process = None

    def restart(self, **settings: Any) -> None:
        self.stop()
        self.settings.update(settings)
        self.start()

    def configure(self, **settings: Any) -> None:
        """Change settings that need no restart. New connections see them on return."""
        loaded = "SELECT pg_conf_load_time()"
        before = self.postgres.value(loaded)
        self.settings.update(settings)
        self._write_settings()
        os.kill(self.pid, signal.SIGHUP)
        wait_until(lambda: bool(self.postgres.value(loaded) != before), "the settings to load")

    def processes(self) -> list[int]:
        """The ids of the postmaster and its children."""
        pids = [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]
        return [self.pid, *(pid for pid in pids if _live_parent(pid) == self.pid)]

    def kill(self) -> None:
        """kill -9 every process of the server. All are suspended first, so none can react."""
        assert self._process is not None, "the server is not running"
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        pids = self.processes()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        workspace().stop_daemon(self._process, signal.SIGKILL)
        self._process = None
        wait_until(lambda: all(_live_parent(pid) is None for pid in pids), "the processes to end")

    def set_flush_delay(self, seconds: float) -> None:
        """Change the delay of a server made with flush_delay, from its next flush on."""
        with self._delay_file.open("r+b") as file:
            file.write(struct.pack("I", round(seconds * 1e6)))

    def close(self) -> None:
        """Stop the server and its standbys and delete their data. The log stays readable."""
        for standby in self._standbys:
            standby.close()
        # Only a process that exits in the ordinary way writes its coverage counts.
        self.stop("fast" if "--coverage" in self.installation.variant.cflags else "immediate")
        with contextlib.suppress(FileNotFoundError, IndexError):
            # Left by kill(): the seventh line names a System V shared memory segment.
            segment = (self.data / "postmaster.pid").read_text().splitlines()[6].split()[1]
            run("ipcrm", "--shmem-id", segment, check=False)
        shutil.rmtree(self.data, ignore_errors=True)
        self._port_token.close()

    # Replication

    def standby(self, synchronous: bool = False, **settings: Any) -> "Server":
        """A streaming hot standby. If synchronous, commits here wait for it from now on."""
        name = unique_name("standby")
        settings = {**self.settings, "synchronous_standby_names": "", "cluster_name": name,
                    "primary_conninfo": self.conninfo(), **settings}
        standby = Server(self.installation, start=False, **settings)
        self._standbys.append(standby)
        shutil.rmtree(standby.data)
        self._run_as_owner(self.installation.bindir / "pg_basebackup", "--checkpoint=fast",
                           "--no-sync", "--dbname", self.conninfo(), "--pgdata", standby.data)
        self._run_as_owner("touch", standby.data / "standby.signal")
        standby.start()
        if synchronous:
            self.configure(synchronous_standby_names=name)
        wait_until(lambda: self.postgres.execute(
            """SELECT 1 FROM pg_stat_replication
               WHERE application_name = %s AND state = 'streaming' AND sync_state = %s""",
            [name, "sync" if synchronous else "async"]), "the standby to stream")
        return standby

    def wait_for_replay(self, standby: "Server") -> None:
        """Wait until the standby has replayed all that this server has flushed."""
        flushed = self.postgres.value("SELECT pg_current_wal_flush_lsn()::text")
        wait_until(lambda: standby.postgres.execute(
            "SELECT 1 WHERE pg_last_wal_replay_lsn() >= %s::pg_lsn", [flushed]), "the replay")

    def promote(self) -> None:
        if not self.postgres.value("SELECT pg_promote(wait_seconds => 300)"):
            raise HarnessError(f"the standby was not promoted\n{self.log_text()}")

    # Clients

    def conninfo(self, dbname: str = "postgres", user: str = SUPERUSER) -> str:
        return make_conninfo(host=self.host, port=self.port, dbname=dbname, user=user)

    def connect(self, dbname: str = "postgres", user: str = SUPERUSER,
                **options: Any) -> Connection:
        """An autocommit connection. Options are those of psycopg.connect."""
        options.setdefault("autocommit", True)
        conn: Connection = psycopg.connect(self.conninfo(dbname, user), **options)
        return conn

    def client_environment(self) -> dict[str, str]:
        """An environment in which client programs are this server's and connect to it."""
        return {**os.environ, "PGHOST": self.host, "PGPORT": str(self.port), "PGUSER": SUPERUSER,
                "PATH": f"{self.installation.bindir}:{os.environ['PATH']}"}

    def run(self, program: Argument, *arguments: Argument,
            **options: Any) -> subprocess.CompletedProcess[str]:
        """Run psql, pg_dump or any other client against this server; raise unless check=False."""
        environment = {**self.client_environment(), **options.pop("env", {})}
        return run(program, *arguments, env=environment, **options)

    def create_database(self, name: str | None = None, extension: bool = True) -> Database:
        """A new database, by default with eventloom created in it."""
        if extension and self._template is None:
            template = self.create_database(unique_name("template"), extension=False)
            template.execute("CREATE EXTENSION eventloom")
            # Nothing may be connected to a database while it is copied, not even a worker.
            self.postgres.execute(sql.SQL("ALTER DATABASE {} ALLOW_CONNECTIONS false").format(
                sql.Identifier(template.name)))
            self._template = template
        database = Database(self, name or unique_name("db"))
        source = self._template.name if extension and self._template else "template0"
        # Copying the files takes half as long, as long as its two checkpoints flush nothing.
        strategy = "file_copy" if self.settings["fsync"] == "off" else "wal_log"
        self.postgres.execute(sql.SQL("CREATE DATABASE {} TEMPLATE {} STRATEGY {}").format(
            sql.Identifier(database.name), sql.Identifier(source), sql.Identifier(strategy)))
        return database

    # The log

    def log_text(self) -> str:
        return self._log.read_text(errors="replace")

    def take_faults(self) -> list[str]:
        """Crashes and leaks logged here or on a standby since the last call.

        kill() logs none. A test that crashes one backend on purpose calls this to claim the crash.
        """
        with self._log.open("rb") as log:
            log.seek(self._log_checked)
            faults = FAULT.findall(log.read().decode(errors="replace"))
            self._log_checked = log.tell()
        return faults + [fault for standby in self._standbys for fault in standby.take_faults()]

    def _accepts_connections(self) -> bool:
        if not self.running:
            raise HarnessError(f"the server did not start\n{self.log_text()[-4000:]}")
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def _write_settings(self) -> None:
        settings = {**self.settings, "port": self.port, "unix_socket_directories": self.host}
        lines = [f"include '{self.data}/postgresql.conf'"]
        for name, value in settings.items():
            quoted = str(value).replace("\\", "\\\\").replace("'", "''")
            lines.append(f"{name} = '{quoted}'")
        (self.directory / "settings.conf").write_text("\n".join(lines) + "\n")

    def _run_as_owner(self, *command: Argument) -> None:
        run(*command, cwd=self.directory, **as_daemon_user())


def _live_parent(pid: int) -> int | None:
    """The id of a process's parent, or None if the process has ended."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else int(parent)
