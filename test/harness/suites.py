"""`make test` and `make soak`: runs the four test suites and adds up their results."""

import argparse
import difflib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from .command import Tally, run_command
from .installation import install
from .server import Server
from .workspace import BUILD, ROOT, HarnessError

TIMEOUT_SECONDS = 1800


def matching(pattern: str, only: str) -> list[Path]:
    return [path for path in sorted(ROOT.glob(pattern)) if only in label(path)]


def label(path: Path) -> str:
    return str(path.relative_to(ROOT))


def run_expected_output(tally: Tally, driver: str, inputdir: Path, files: list[Path],
                        accept: bool) -> None:
    """Run pg_regress or its isolation twin as `make installcheck` does: in order, in one database.

    A test passes if its output equals expected/NAME.out or an alternative, expected/NAME_1.out.
    """
    if not files:
        return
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


def difference(expected: Path, result: Path) -> str:
    if not expected.exists():
        return f"{label(expected)} is missing; ACCEPT=1 writes it from {label(result)}"
    candidates = [expected, *expected.parent.glob(f"{expected.stem}_[0-9].out")]
    if any(candidate.read_bytes() == result.read_bytes() for candidate in candidates):
        return ""
    old, new = (path.read_text(errors="replace").splitlines(True) for path in (expected, result))
    return "".join(difflib.unified_diff(old, new, label(expected), label(result))) or "bytes differ"


def run_pgtap(tally: Tally, file: Path) -> None:
    """Run one file on a server of its own, since roles outlive a database. Counts assertions."""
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
    print(f"{'FAILED' if problems else 'ok':8}{label(file)} ({len(outcomes)})", *problems, sep="\n")


def record_faults(tally: Tally, server: Server) -> None:
    if faults := server.take_faults():
        tally.record("the server's log", "\n".join(faults))


class PytestCounter:
    """A pytest plugin that adds pytest's own totals to a tally."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        stats = getattr(config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
        self.tally.passed += len(stats.get("passed", []))
        self.tally.failed += len(stats.get("failed", []) + stats.get("error", []))
        self.tally.skipped += len(stats.get("skipped", []) + stats.get("xfailed", []))


def run_pytest(tally: Tally, files: list[Path], soak: bool) -> None:
    if not files:
        return
    failed_before = tally.failed
    options = ["--soak", "--override-ini=faulthandler_timeout=3600"] if soak else []
    status = pytest.main([*map(str, files), *options], [PytestCounter(tally)])
    if status != pytest.ExitCode.OK and tally.failed == failed_before:
        tally.record("test/cluster", f"pytest ended with {status!r}")


def run_suites(only: str, accept: bool = False, soak: bool = False) -> int:
    regress, pgtap, isolation = (
        [] if soak else matching(pattern, only)
        for pattern in ("sql/*.sql", "test/pgtap/*.sql", "test/isolation/specs/*.spec"))
    cluster = matching("test/cluster/**/test_*.py", only)

    tally = Tally()
    try:
        if not (regress or pgtap or isolation or cluster):
            raise HarnessError(f"no test file has {only!r} in its path")
        print(f"Testing on {install().source.value('version')}")
        run_expected_output(tally, "regress/pg_regress", ROOT, regress, accept)
        for file in pgtap:
            run_pgtap(tally, file)
        run_expected_output(tally, "isolation/pg_isolation_regress", ROOT / "test/isolation",
                            isolation, accept)
        run_pytest(tally, cluster, soak)
    except (HarnessError, subprocess.TimeoutExpired) as error:
        tally.record("the test run", str(error))
    return tally.finish()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the files whose path contains this")
    parser.add_argument("--accept", action="store_true", help="make new output the expected output")
    parser.add_argument("--soak", action="store_true", help="run only the long forms")
    options = parser.parse_args()
    return run_suites(options.only, options.accept, options.soak)


if __name__ == "__main__":
    run_command(main)
