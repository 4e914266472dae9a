"""Packages from npm that tests and benchmarks use, installed under .build when first needed."""

import fcntl
from pathlib import Path

from .workspace import BUILD, run

MESSAGE_DB_PACKAGE = "@eventide/message-db@1.3.1"
NODE_POSTGRES_PACKAGE = "pg@8.23.1"
KNEX_PACKAGE = "knex@3.3.0"
EMMETT_PACKAGE = "@event-driven-io/emmett-postgresql@0.42.0"


def npm_package(specification: str, *peers: str) -> Path:
    """The directory of the package name@version. Node.js can import it from there.

    Peers are installed beside it, for a package that loads one without depending on it.
    """
    prefix = BUILD / "npm" / "+".join([specification, *peers]).replace("/", "+")
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", prefix,
                specification, *peers)
            (prefix / "complete").touch()
    return prefix / "node_modules" / specification.rpartition("@")[0]
