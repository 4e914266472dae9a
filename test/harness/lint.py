"""`make lint` and `make format`: the static checks of the code and of the examples."""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable

from .build import PgConfig, Variant
from .command import Tally, run_command
from .drivers import EXAMPLES, classpath, has_jdbc
from .installation import install
from .layout import check_layout
from .server import Server
from .workspace import ROOT, Argument, HarnessError, run, workspace

EXTENSIONS: dict[str, list[str]] = {"eventloom": [], "eventloom_router": ["dblink"]}

# A trigger function is checked against each table that it is attached to.
PLPGSQL_FINDINGS = """
SELECT format('%%s line %%s: %%s: %%s', p.oid::regprocedure, c.lineno, c.level, c.message)
FROM pg_proc p
JOIN pg_language l ON l.oid = p.prolang AND l.lanname = 'plpgsql'
JOIN pg_depend d ON d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e'
JOIN pg_extension e ON e.oid = d.refobjid AND e.extname = %s
LEFT JOIN pg_trigger t ON t.tgfoid = p.oid
CROSS JOIN LATERAL plpgsql_check_function_tb(p.oid::regprocedure, coalesce(t.tgrelid, 0),
    fatal_errors => false, oldtable => t.tgoldtable, newtable => t.tgnewtable) c
WHERE (p.prorettype <> 'trigger'::regtype OR t.oid IS NOT NULL)
  AND c.message <> 'name of parameter "table" is reserved keyword'    -- as the API names it
"""


def files(*patterns: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))


def c_files() -> list[Path]:
    return files("extension/**/*.[ch]", "test/**/*.[ch]")


def complaints(*command: Argument) -> str:
    """A checker's output if it failed."""
    result = run(*command, cwd=ROOT, check=False, stderr=subprocess.STDOUT)
    return "" if result.returncode == 0 else result.stdout or f"status {result.returncode}"


def compiler_warnings() -> str:
    try:
        install(Variant(cflags="-Werror"))
    except HarnessError as error:
        return str(error)
    return ""


def clang_tidy() -> str:
    flags = ["-D_GNU_SOURCE", "-iquote", "extension", '-DEVENTLOOM_VERSION="0"',
             "-isystem", PgConfig.find().value("includedir-server"),
             "-isystem", PgConfig.find().value("includedir")]

    def check(file: Path) -> str:
        return complaints("clang-tidy", "-quiet", file, "--", *flags)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(pool.map(check, files("extension/**/*.c")))


def mypy_examples() -> str:
    """The frameworks count as untyped, because only some of their versions have annotations."""
    return complaints(
        sys.executable, "-m", "mypy", "--no-site-packages", "--ignore-missing-imports",
        "--allow-subclassing-any", "--allow-untyped-decorators", "--no-warn-return-any",
        "--cache-dir=.build/mypy-examples",
        *files("docs/examples/*/**/*.py"))


def plpgsql_check(tally: Tally) -> None:
    installation = install(Variant(cflags="-Werror"))
    with Server(installation) as server:
        for extension, needs in EXTENSIONS.items():
            name = f"plpgsql_check {extension}"
            if missing := [needed for needed in ("plpgsql_check", extension, *needs)
                           if not installation.has_extension(needed)]:
                tally.skip(name, f"{missing[0]} is not installed")
                continue
            database = server.create_database(extension=False)
            database.execute("CREATE EXTENSION plpgsql_check")
            database.execute(f"CREATE EXTENSION {extension} CASCADE")
            findings = database.execute(PLPGSQL_FINDINGS, [extension])
            tally.record(name, "\n".join(finding for (finding,) in findings))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="store_true", help="reformat the C code instead")
    parser.add_argument("--only", default="", help="the checks to run, or the paths to reformat")
    options = parser.parse_args()
    if options.format:
        chosen = [file for file in c_files() if options.only in str(file)]
        run("clang-format", "-i", *chosen, cwd=ROOT)
        return 0

    python = (sys.executable, "-m")
    checks: dict[str, Callable[[], str]] = {
        "compiler warnings": compiler_warnings,
        "layout": lambda: check_layout(ROOT / "extension"),
        "clang-format": lambda: complaints("clang-format", "--dry-run", "--Werror", *c_files()),
        "clang-tidy": clang_tidy,
        "shellcheck": lambda: complaints(
            "shellcheck", *files(".ci/run", "docs/**/*.sh", "extension/**/*.sh", "test/**/*.sh")),
        "flake8": lambda: complaints(*python, "flake8", "docs", "extension", "test"),
        "mypy": lambda: complaints(
            *python, "mypy", *files("test/harness/**/*.py", "test/bench/**/*.py")),
        "mypy examples": mypy_examples,
        "javac": lambda: complaints(
            "javac", "-Xlint:all,-path", "-Werror", "-cp", classpath(),
            "-d", workspace().directory("classes"), *EXAMPLES.glob("*.java")),
        "node": lambda: "".join(
            complaints("node", "--check", file) for file in EXAMPLES.rglob("*.mjs")),
    }
    available = {"javac": has_jdbc(), "node": shutil.which("node") is not None}
    tally = Tally()
    for name, check in checks.items():
        if options.only not in name:
            continue
        if available.get(name, True):
            tally.record(name, check())
        else:
            tally.skip(name, "run test/harness/packages.sh drivers")
    if options.only in "plpgsql_check":
        try:
            plpgsql_check(tally)
        except HarnessError as error:
            tally.record("plpgsql_check", str(error))
    if tally == Tally():
        raise HarnessError(f"no check has {options.only!r} in its name")
    return tally.finish()


if __name__ == "__main__":
    run_command(main)
