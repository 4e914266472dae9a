"""The run's temporary directory, and the programs and daemons started in it.

PostgreSQL refuses to run as root, so root's daemons run as `nobody`. All they read is in the
temporary directory, because the checkout may be closed to them.
"""

import atexit
import errno
import fcntl
import functools
import os
import pwd
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / ".build"

Argument = str | Path

# Names the temporary directory of the process that started this one, if they are to share it.
SHARED_WORKSPACE = "EVENTLOOM_WORKSPACE"

# libpq, in this process too, would follow PGHOST and its kin to somebody's real server.
for _name in [name for name in os.environ if name.startswith("PG") and name != "PG_CONFIG"]:
    del os.environ[_name]


class HarnessError(Exception):
    """A build, a program or a server failed; the message has its output."""


def run(*command: Argument, check: bool = True, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a program and capture its output. Options are those of subprocess.run."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    if options.get("input") is None:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(command, encoding="utf-8", errors="replace", **options)
    if check and result.returncode != 0:
        raise HarnessError(f"{shlex.join(map(str, command))} ended with status {result.returncode}"
                           f"\n{result.stdout or ''}{result.stderr or ''}")
    return result


def as_daemon_user() -> dict[str, Any]:
    """The subprocess options that run a program as the owner of the servers."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def give_to_daemons(path: Path) -> None:
    if owner := as_daemon_user():
        os.chown(path, owner["user"], owner["group"])


class Workspace:
    """The temporary directory, and the janitor process that clears it.

    The processes of a parallel run share the directory. Each has a janitor for its own daemons,
    and the one that made the directory removes it.
    """

    def __init__(self) -> None:
        os.umask(0o022)
        inherited = os.environ.get(SHARED_WORKSPACE)
        self.path = Path(inherited or tempfile.mkdtemp(prefix="eventloom-"))
        self.path.chmod(0o755)
        to_remove = [] if inherited else [self.path]
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("janitor.py"), *to_remove],
            stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        atexit.register(self._close)

    def share(self) -> None:
        """Let the processes that this one starts from now on work in the same directory."""
        os.environ[SHARED_WORKSPACE] = str(self.path)

    def made_once(self, name: str, fill: Callable[[Path], object]) -> Path:
        """The directory of this name. The first thread or process to ask for it fills it."""
        path, complete = self.path / name, self.path / f"{name}.complete"
        with (self.path / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(path, ignore_errors=True)
                path.mkdir()
                fill(path)
                complete.touch()
        return path

    def directory(self, prefix: str) -> Path:
        """A new directory that daemons can read."""
        path = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=self.path))
        path.chmod(0o755)
        return path

    def daemon_directory(self, prefix: str) -> Path:
        """A new directory that daemons own, closed to other users."""
        path = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=self.path))
        give_to_daemons(path)
        return path

    def start_daemon(self, command: Sequence[Argument], log: Path, stop_signal: signal.Signals,
                     environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start a program that Ctrl-C does not reach and that cannot outlive this run."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=log.parent,
                env={**os.environ, **environment}, start_new_session=True, **as_daemon_user())
        self._tell_janitor(f"watch {process.pid} {stop_signal.value}")
        return process

    def stop_daemon(self, process: subprocess.Popen[bytes], stop_signal: signal.Signals) -> None:
        """Signal a daemon, even a suspended one, and wait for its end."""
        process.send_signal(stop_signal)
        process.send_signal(signal.SIGCONT)
        process.wait(timeout=300)
        self._tell_janitor(f"forget {process.pid}")

    def _tell_janitor(self, line: str) -> None:
        assert self._janitor.stdin is not None
        self._janitor.stdin.write(f"{line}\n".encode())

    def _close(self) -> None:
        self._tell_janitor("end")
        self._janitor.wait()


@functools.cache
def workspace() -> Workspace:
    return Workspace()


def reserve_port() -> tuple[int, socket.socket]:
    """A free loopback port, and a token that keeps other runs off it until it is closed.

    The port is below the kernel's ephemeral range, so it stays free while its server is down.
    """
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        token = socket.socket(socket.AF_UNIX)
        try:
            token.bind(f"\0eventloom-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            return port, token
        except OSError as error:
            token.close()
            if error.errno != errno.EADDRINUSE:
                raise
