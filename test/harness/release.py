"""The last release, built from the repository's history, and the way from it to this checkout.

    with Server(install_release()) as server:          # has the release's files only
        db = server.create_database()                  # the release's schema
        install_checkout_over(server.installation)     # new sessions load the new library
        db.execute("ALTER EXTENSION eventloom UPDATE")
"""

import fcntl
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Callable

from .build import PgConfig, Variant, build_directory
from .database import Connection
from .installation import Installation, install
from .workspace import BUILD, ROOT, HarnessError, run

VERSION = "0.1.0"
COMMIT = "7d478d6b53dbbf90d820b91d8a42902dafc1c8dd"
MISSING = f"release {VERSION} is built from commit {COMMIT[:7]}, and there is no such git history"

CACHE = BUILD / f"release-{COMMIT[:7]}"

# The release's own harness knows its layout. Nothing times its library, and -O0 compiles faster.
BUILD_PROGRAM = """
import sys
from harness.build import PgConfig, build
build(PgConfig.find(sys.argv[1]), "-O0", sys.argv[2])
"""


@functools.cache
def is_available() -> bool:
    """False in a source archive, even one unpacked inside a repository, and in a shallow clone."""
    return ((ROOT / ".git").exists() and shutil.which("git") is not None
            and run("git", "cat-file", "-e", COMMIT, cwd=ROOT, check=False).returncode == 0)


def sources() -> Path:
    """The release's source tree, with its tests."""
    if not is_available():
        raise HarnessError(MISSING)

    def unpack(directory: Path) -> None:
        archive = directory.with_suffix(".tar")
        run("git", "archive", f"--output={archive}", COMMIT, cwd=ROOT)
        shutil.unpack_archive(archive, directory)

    return _cached("source", unpack)


def install_release() -> Installation:
    """A new private PostgreSQL with the release's files."""
    config, tree = PgConfig.find(), sources()
    destdir = _cached(build_directory(config, "").name, lambda directory: run(
        sys.executable, "-c", BUILD_PROGRAM, config.program, directory, cwd=tree / "test"))
    return Installation(config, Variant.from_environment()).add_files(destdir)


def install_checkout_over(installation: Installation) -> None:
    """Replace the files by renaming, as a package manager does.

    A session that has loaded the old library keeps it, and no session finds half a file.
    """
    new = install()
    for source, target in ((new.pkglibdir, installation.pkglibdir),
                           (new.sharedir / "extension", installation.sharedir / "extension")):
        for file in source.glob("eventloom*"):
            Path(shutil.copy(file, target / "incoming")).replace(target / file.name)


def holds_replaced_library(conn: Connection) -> bool:
    """Whether the session runs a library that install_checkout_over() has since replaced."""
    return "/eventloom.so (deleted)" in Path(f"/proc/{conn.info.backend_pid}/maps").read_text()


def _cached(name: str, make: Callable[[Path], object]) -> Path:
    """A directory in the cache. One process makes it, and it gets its name only when complete."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                make(Path(scratch) / name)
                (Path(scratch) / name).rename(CACHE / name)
    return CACHE / name
