"""A private PostgreSQL installation with this checkout's extension in it.

The installation that PG_CONFIG names is only read. PostgreSQL finds its libraries and extensions
relative to its executable, so a copy of that among symbolic links is a new installation.
conda-forge's builds have fixed paths instead, and are installed again in a new prefix.
"""

import functools
import secrets
import shlex
import shutil
from pathlib import Path

from .build import PgConfig, Variant, build, build_directory
from .workspace import ROOT, HarnessError, as_daemon_user, give_to_daemons, run, workspace

SUPERUSER = "postgres"

# These resolve symbolic links to find the server or its files, so they must be real copies.
LOCATING_PROGRAMS = ("postgres", "initdb", "pg_ctl", "pg_config", "pg_upgrade")


class Installation:
    """A PostgreSQL without eventloom, until add_checkout() or add_files() puts it there.

    Tests share the one that install() returns. A test that changes its files makes its own.
    Installations with the same name are the same files, in all the processes of a run.
    """

    def __init__(self, source: PgConfig, variant: Variant = Variant(),
                 name: str | None = None) -> None:
        self.source = source
        self.variant = variant
        self.major = source.major
        self.build_directory = build_directory(source, variant.cflags)
        self._name = name or f"pg{self.major}-{secrets.token_hex(4)}"

        copy = _clone_conda if source.conda_prefix else _link
        root = workspace().made_once(self._name, lambda path: copy(source, path / "root")) / "root"
        self.bindir = root / "bin" if source.conda_prefix else _below(root, source.path("bindir"))
        self.pg_config = self.bindir / "pg_config"
        private = PgConfig(self.pg_config)
        self.sharedir, self.pkglibdir = private.path("sharedir"), private.path("pkglibdir")
        for directory in (self.sharedir, self.pkglibdir):
            if not directory.is_relative_to(root.resolve()):
                raise HarnessError(f"a copy of {source.program} still points at {directory}, "
                                   "so this PostgreSQL cannot be installed privately")
        workspace().made_once(f"{self._name}-pgtap", lambda _: self._borrow_pgtap())

    def add_checkout(self) -> "Installation":
        """Build this checkout and install it here."""
        destdir = workspace().directory("destdir")
        build(self.source, self.variant.cflags, destdir)
        return self.add_files(destdir)

    def add_files(self, destdir: Path) -> "Installation":
        """Install a tree that was laid out for the original PostgreSQL, as DESTDIR is."""
        for name, private in (("sharedir", self.sharedir), ("pkglibdir", self.pkglibdir)):
            shutil.copytree(_below(destdir, self.source.path(name)), private,
                            copy_function=_replace, dirs_exist_ok=True)
        return self

    def has_extension(self, name: str) -> bool:
        return (self.sharedir / "extension" / f"{name}.control").exists()

    def test_driver(self, name: str) -> Path:
        """The path of regress/pg_regress or isolation/pg_isolation_regress."""
        return self.source.path("pgxs").parents[1] / "test" / name

    @property
    def server_environment(self) -> dict[str, str]:
        pairs = (word.partition("=") for word in shlex.split(self.variant.environment))
        return {name: value for name, _, value in pairs}

    @functools.cached_property
    def empty_cluster(self) -> Path:
        """A data directory fresh from initdb, for servers to copy."""
        def initdb(parent: Path) -> None:
            give_to_daemons(parent)
            run(self.bindir / "initdb", "--no-sync", "--auth=trust", "--encoding=UTF8",
                "--locale=C.UTF-8", f"--username={SUPERUSER}", parent / "data", cwd=parent,
                **as_daemon_user())

        # A cluster does not record where its programs are, so it serves every copy of them.
        name = f"initdb-{build_directory(self.source, '').name}"
        return workspace().made_once(name, initdb) / "data"

    @functools.cached_property
    def slow_flush_library(self) -> Path:
        return workspace().made_once("slow_flush", lambda directory: run(
            "cc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-o", directory / "slow_flush.so",
            Path(__file__).with_name("slow_flush.c"))) / "slow_flush.so"

    def _borrow_pgtap(self) -> None:
        """pgTAP is plain SQL, so Debian's copy serves a PostgreSQL that has none."""
        controls = sorted(Path("/usr/share/postgresql").glob("*/extension/pgtap.control"))
        if controls and not self.has_extension("pgtap"):
            for path in controls[-1].parent.glob("pgtap*"):
                shutil.copy(path, self.sharedir / "extension")


def install(variant: Variant | None = None, pg_config: str | Path | None = None) -> Installation:
    """Build and install privately. The defaults come from PG_CONFIG and Variant's variables."""
    return _install_once(PgConfig.find(pg_config), variant or Variant.from_environment())


def conda_pg_config(major: int) -> Path | None:
    """The pg_config of conda-forge's PostgreSQL, fetched if need be; None without micromamba."""
    if shutil.which("micromamba") is None:
        return None
    return Path(run(ROOT / "test/harness/conda_postgres.sh", str(major)).stdout.strip())


@functools.cache
def _install_once(source: PgConfig, variant: Variant) -> Installation:
    name = build_directory(source, variant.cflags).name
    installation = Installation(source, variant, name)
    workspace().made_once(f"{name}-checkout", lambda _: installation.add_checkout())
    return installation


def _below(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def _replace(source: str, target: str) -> None:
    """Copy without writing through a link into the original installation."""
    Path(target).unlink(missing_ok=True)
    shutil.copy(source, target)


def _link(source: PgConfig, root: Path) -> None:
    for name in ("bindir", "pkglibdir", "sharedir"):
        shutil.copytree(source.path(name), _below(root, source.path(name)), dirs_exist_ok=True,
                        copy_function=lambda original, link: Path(link).symlink_to(original),
                        ignore=shutil.ignore_patterns("bitcode", "man", "eventloom*"),
                        ignore_dangling_symlinks=True)
    headers = _below(root, source.path("pkgincludedir"))
    headers.parent.mkdir(parents=True, exist_ok=True)
    headers.symlink_to(source.path("pkgincludedir"))
    bindir = _below(root, source.path("bindir"))
    for program in LOCATING_PROGRAMS:
        _replace(str(source.path("bindir") / program), str(bindir / program))


def _clone_conda(source: PgConfig, root: Path) -> None:
    if shutil.which("micromamba") is None:
        raise HarnessError(f"a private copy of {source.conda_prefix} needs micromamba")
    packages = root.with_name("packages.txt")
    packages.write_text(run("micromamba", "env", "export", "--explicit",
                            f"--prefix={source.conda_prefix}").stdout)
    run("micromamba", "create", "--yes", "--quiet", f"--prefix={root}", f"--file={packages}")
