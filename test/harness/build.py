"""Compiles the extension under .build, incrementally, once for each PostgreSQL and set of flags.

The build runs in a copy of the sources. A VPATH build would pick up the objects that a plain
`make` left in the checkout, whatever version and flags they were compiled for.
"""

import fcntl
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .workspace import BUILD, ROOT, HarnessError, run

COPIED = ("Makefile", "eventloom.control", "extension")
LINKED = ("LICENSE", "README.md", "docs", "expected", "sql", "test")
PRODUCTS = ("*.o", "*.d", "*.bc", "*.so", "*.gcda", "*.gcno", "extension/eventloom--*.sql",
            "router/eventloom_router--*.sql", "router/eventloom_router.control")


@dataclass(frozen=True)
class Variant:
    """How to build the extension and start its servers. Each field is split as a shell would."""

    cflags: str = ""        # "-fsanitize=undefined"
    environment: str = ""   # "UBSAN_OPTIONS=print_stacktrace=1"
    wrapper: str = ""       # "valgrind --quiet"

    @staticmethod
    def from_environment() -> "Variant":
        return Variant(os.environ.get("COPT", ""), os.environ.get("SERVER_ENV", ""),
                       os.environ.get("SERVER_WRAPPER", ""))


@dataclass(frozen=True)
class PgConfig:
    """An existing PostgreSQL installation, as its pg_config describes it."""

    program: Path

    @staticmethod
    def find(program: str | Path | None = None) -> "PgConfig":
        program = program or os.environ.get("PG_CONFIG") or "pg_config"
        found = shutil.which(program)
        if found is None:
            raise HarnessError(f"{program} not found: run test/harness/packages.sh build, "
                               "or set PG_CONFIG")
        return PgConfig(Path(found).absolute())

    @functools.cache
    def value(self, name: str) -> str:
        return run(self.program, f"--{name}").stdout.strip()

    def path(self, name: str) -> Path:
        return Path(self.value(name))

    @property
    def major(self) -> int:
        version = self.value("version").split()[1]
        return int(version[:2])

    @property
    def conda_prefix(self) -> Path | None:
        prefix = self.path("bindir").parent
        return prefix if (prefix / "conda-meta").is_dir() else None


def build_directory(config: PgConfig, cflags: str) -> Path:
    key = f"{config.value('bindir')} {config.value('version')} {cflags}"
    return BUILD / f"pg{config.major}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def make_environment() -> dict[str, str]:
    """An environment in which make does not take itself for a part of the make that runs us."""
    return {name: value for name, value in os.environ.items()
            if name not in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL")}


def build(config: PgConfig, cflags: str, destdir: Path) -> None:
    """Bring the build up to date and run `make install DESTDIR=destdir`."""
    directory = build_directory(config, cflags)
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _copy_sources(directory)
        command = ["make", "--silent", f"--jobs={os.cpu_count()}", "--file=Makefile",
                   *(f"--file={rules}" for rules in directory.glob("extension/**/*.d")),
                   f"PG_CONFIG={config.program}", f"COPT=-MMD -MP {cflags}", "with_llvm=no",
                   *_conda_overrides(config, directory)]
        for goal in (["all"], ["install", f"DESTDIR={destdir}"]):
            made = run(*command, *goal, cwd=directory, env=make_environment(), check=False,
                       stderr=subprocess.STDOUT)
            if made.returncode != 0:
                raise HarnessError(f"the build failed in {directory}\n{made.stdout}")
            sys.stderr.write(made.stdout)


def _sources(root: Path) -> set[Path]:
    paths = [path for name in COPIED for path in (root / name, *root.glob(f"{name}/**/*"))]
    return {path.relative_to(root) for path in paths
            if path.is_file() and not any(path.match(pattern) for pattern in PRODUCTS)}


def _copy_sources(directory: Path) -> None:
    """Copy what changed. A new Makefile or a removed file invalidates everything."""
    wanted, present = _sources(ROOT), _sources(directory)
    changed = {name for name in wanted if name not in present
               or (ROOT / name).read_bytes() != (directory / name).read_bytes()}
    if present - wanted or changed & {Path("Makefile"), Path("eventloom.control")}:
        shutil.rmtree(directory / "extension", ignore_errors=True)
        changed = wanted
    for name in changed:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    for linked in LINKED:
        (directory / linked).unlink(missing_ok=True)
        (directory / linked).symlink_to(ROOT / linked)


def _conda_overrides(config: PgConfig, directory: Path) -> list[str]:
    """conda-forge's PGXS describes conda's own compiler and C library; adapt it to the system's."""
    if config.conda_prefix is None:
        return []
    header = directory / "include" / "xlocale.h"
    if not header.exists():
        header.parent.mkdir(exist_ok=True)
        header.write_text("#include <locale.h>\n")
    flags = [flag for flag in shlex.split(config.value("cflags"))
             if flag != "-Wmissing-variable-declarations"]
    # Setting CFLAGS here overrides PGXS's own additions to it, so they are repeated.
    return ["CC=gcc", f"CFLAGS={shlex.join(flags)} -idirafter include $(PG_CFLAGS) $(COPT)"]
