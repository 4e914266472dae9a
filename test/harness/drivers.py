"""Where the client libraries are that the programs in docs/examples need."""

import shutil
from pathlib import Path

from .workspace import ROOT

EXAMPLES = ROOT / "docs/examples"

# Debian's libpostgresql-jdbc-java and libhikaricp-java.
JARS = [Path("/usr/share/java", f"{name}.jar")
        for name in ("postgresql", "HikariCP", "slf4j-api", "slf4j-nop")]


def has_jdbc() -> bool:
    return shutil.which("javac") is not None and all(jar.exists() for jar in JARS)


def classpath(*more: Path) -> str:
    return ":".join(map(str, (*JARS, *more)))
