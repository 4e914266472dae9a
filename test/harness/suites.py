"""`make test`, `make test-all` and `make soak`: runs a tier in parallel and adds up the results.

The SQL suites belong to the quick tier. test/cluster/conftest.py sorts the cluster tests.
"""

import argparse
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from .command import Tally, run_command
from .installation import install
from .sql_suites import label, run_expected_output, run_pgtap
from .workspace import ROOT, HarnessError, workspace

TIERS = ("quick", "slow", "both", "soak")


def jobs() -> int:
    """How many files run at a time: more than there are cores, because tests often wait."""
    chosen = os.environ.get("JOBS") or str(min(2 * len(os.sched_getaffinity(0)), 12))
    if not chosen.isdecimal() or int(chosen) < 1:
        raise HarnessError(f"JOBS must be a positive number, not {chosen!r}")
    return int(chosen)


def matching(pattern: str, only: str) -> list[Path]:
    return [path for path in sorted(ROOT.glob(pattern)) if only in label(path)]


def run_sql(tally: Tally, regress: list[Path], isolation: list[Path], pgtap: list[Path],
            accept: bool) -> None:
    pool = ThreadPoolExecutor(jobs())
    try:
        for result in [
                pool.submit(run_expected_output, "isolation/pg_isolation_regress",
                            ROOT / "test/isolation", isolation, accept),
                pool.submit(run_expected_output, "regress/pg_regress", ROOT, regress, accept),
                *(pool.submit(run_pgtap, file) for file in pgtap)]:
            tally.add(result.result())
    finally:
        pool.shutdown(cancel_futures=True)


class PytestCounter:
    """A pytest plugin that adds pytest's own totals to a tally."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        stats = getattr(config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
        self.tally.passed += len(stats.get("passed", []))
        self.tally.failed += len(stats.get("failed", []) + stats.get("error", []))
        self.tally.skipped += len(stats.get("skipped", []) + stats.get("xfailed", []))


def run_pytest(tally: Tally, files: list[Path], tier: str) -> None:
    """A file's tests stay together and in order, so that its fixtures are made once."""
    if not files:
        return
    options = [f"--tier={tier}"]
    if tier == "soak":
        options.append("--override-ini=faulthandler_timeout=3600")
    # A long form's rounds are independent. Elsewhere a file's tests share their servers.
    spread = tier == "soak"
    if (processes := jobs() if spread else min(jobs(), len(files))) > 1:
        workspace().share()
        options += [f"--numprocesses={processes}", "--dist=load" if spread else "--dist=loadfile"]
    failed_before = tally.failed
    status = pytest.main([*map(str, files), *options], [PytestCounter(tally)])
    if status != pytest.ExitCode.OK and tally.failed == failed_before:
        tally.record("test/cluster", f"pytest ended with {status!r}")


def run_suites(tier: str, only: str, accept: bool = False) -> int:
    regress, isolation, pgtap = (
        matching(pattern, only) if tier in ("quick", "both") else []
        for pattern in ("sql/*.sql", "test/isolation/specs/*.spec", "test/pgtap/*.sql"))
    cluster = matching("test/cluster/**/test_*.py", only)

    tally = Tally()
    try:
        if not (regress or pgtap or isolation or cluster):
            raise HarnessError(f"no test file has {only!r} in its path")
        print(f"Testing on {install().source.value('version')}")
        run_sql(tally, regress, isolation, pgtap, accept)
        run_pytest(tally, cluster, tier)
    except (HarnessError, subprocess.TimeoutExpired) as error:
        tally.record("the test run", str(error))
    return tally.finish()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tier", choices=TIERS)
    parser.add_argument("--only", default="", help="run the files whose path contains this")
    parser.add_argument("--accept", action="store_true", help="make new output the expected output")
    options = parser.parse_args()
    return run_suites(options.tier, options.only, options.accept)


if __name__ == "__main__":
    run_command(main)
