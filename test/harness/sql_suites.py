"""The suites that are written in SQL: pg_regress, pgTAP and the isolation specs."""

import difflib
import re
import shutil
import subprocess
from pathlib import Path

from .command import Tally, show
from .installation import install
from .server import Server
from .workspace import BUILD, ROOT

TIMEOUT_SECONDS = 1800


def label(path: Path) -> str:
    return str(path.relative_to(ROOT))


def run_expected_output(driver: str, inputdir: Path, files: list[Path], accept: bool) -> Tally:
    """Run pg_regress or its isolation twin as `make installcheck` does: in order, in one database.

    A test passes if its output equals expected/NAME.out or an alternative, expected/NAME_1.out.
    """
    tally = Tally()
    if not files:
        return tally
    outputdir = BUILD / "results" / f"pg{install().major}" / Path(driver).parent
    shutil.rmtree(outputdir, ignore_errors=True)
    outputdir.mkdir(parents=True)
    with Server() as server:
        for file in files if accept else []:
            # The driver gives up at a test that has no expected file.
            (inputdir / "expected").mkdir(exist_ok=True)
            (inputdir / "expected" / f"{file.stem}.out").touch()
        report = server.run(
            install().test_driver(driver), f"--bindir={install().bindir}", f"--inputdir={inputdir}",
            f"--outputdir={outputdir}", "--load-extension=eventloom",
            "--dbname=contrib_regression", *(file.stem for file in files), cwd=ROOT, check=False,
            stderr=subprocess.STDOUT, timeout=TIMEOUT_SECONDS).stdout
        for file in files:
            result = outputdir / "results" / f"{file.stem}.out"
            expected = inputdir / "expected" / result.name
            if not result.exists():
                tally.record(label(file), report)
                continue
            problem = difference(expected, result)
            if problem and accept:
                shutil.copy(result, expected)
                print(f"wrote   {label(expected)}")
                problem = ""
            tally.record(label(file), problem)
        record_faults(tally, server)
    return tally


def difference(expected: Path, result: Path) -> str:
    if not expected.exists():
        return f"{label(expected)} is missing; ACCEPT=1 writes it from {label(result)}"
    candidates = [expected, *expected.parent.glob(f"{expected.stem}_[0-9].out")]
    if any(candidate.read_bytes() == result.read_bytes() for candidate in candidates):
        return ""
    old, new = (path.read_text(errors="replace").splitlines(True) for path in (expected, result))
    return "".join(difflib.unified_diff(old, new, label(expected), label(result))) or "bytes differ"


def run_pgtap(file: Path) -> Tally:
    """Run one file on a server of its own, since roles outlive a database. Counts assertions."""
    tally = Tally()
    with Server() as server:
        database = server.create_database(extension=False)
        database.execute("CREATE EXTENSION eventloom; CREATE EXTENSION pgtap")
        result = server.run("psql", "-XqAt", "--set=ON_ERROR_STOP=1", "--file", label(file),
                            database.name, cwd=ROOT, check=False, timeout=TIMEOUT_SECONDS)
        record_faults(tally, server)

    lines = result.stdout.splitlines()
    outcomes = [line for line in lines if re.match(r"(not )?ok \d", line)]
    failed = sum(line.startswith("not") for line in outcomes)
    skipped = sum(bool(re.match(r"ok .*# SKIP", line)) for line in outcomes)
    problems = [line for line in lines if re.match(r"\s*(not ok|#)", line)] if failed else []
    plans = re.findall(r"^1\.\.(\d+)", result.stdout, re.MULTILINE)
    if result.returncode != 0:
        problems.append(f"after {len(outcomes)} assertions: {result.stderr}")
    elif plans != [str(len(outcomes))] or not outcomes:
        problems.append(f"planned {' and '.join(plans) or 'nothing'}, ran {len(outcomes)}")

    tally.passed += len(outcomes) - failed - skipped
    tally.skipped += skipped
    tally.failed += failed or bool(problems)
    show(f"{'FAILED' if problems else 'ok':8}{label(file)} ({len(outcomes)})", *problems)
    return tally


def record_faults(tally: Tally, server: Server) -> None:
    if faults := server.take_faults():
        tally.record("the server's log", "\n".join(faults))
