"""Runs a pgbench script with prepared statements and reads its results."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from harness import Database, HarnessError

VARIABLE = re.compile(r"(?<!:):([a-z_]+)")


@dataclass(frozen=True)
class Run:
    transactions: int
    rate: float     # transactions a second
    p99: float      # milliseconds


def pgbench(database: Database, user: str, script: str, clients: int, *, seconds: int = 0,
            transactions: int = 0, variables: Mapping[str, object] | None = None) -> Run:
    """Run for a time, or for a number of transactions a client. Any SQL error fails the run."""
    threads = min(clients, max(2, (os.cpu_count() or 1) // 2))
    with tempfile.TemporaryDirectory() as directory:
        report = database.server.run(
            "pgbench", "--no-vacuum", "--protocol=prepared", "--file=-", "--log",
            "--random-seed=rand", f"--client={clients}", f"--jobs={threads}",
            f"--transactions={transactions}" if transactions else f"--time={seconds}",
            *(f"--define={name}={value}" for name, value in (variables or {}).items()),
            database.conninfo(user), input=script, cwd=directory).stdout
        if _field(report, "number of failed transactions:"):
            raise HarnessError(f"transactions failed\n{report}")
        microseconds = sorted(int(line.split()[2]) for log in Path(directory).iterdir()
                              for line in log.read_text().splitlines())
    return Run(transactions=int(_field(report, "number of transactions actually processed:")),
               rate=_field(report, "tps ="),
               p99=microseconds[len(microseconds) * 99 // 100] / 1000)


def rates(runs: Mapping[str, Sequence[Run]]) -> dict[str, list[float]]:
    return {name: [run.rate for run in trials] for name, trials in runs.items()}


def p99s(runs: Mapping[str, Sequence[Run]]) -> dict[str, list[float]]:
    return {name: [run.p99 for run in trials] for name, trials in runs.items()}


def bind(statement: str, variables: Mapping[str, object]) -> tuple[str, list[str]]:
    """A pgbench statement and its variables as a psycopg query and its arguments."""
    return (VARIABLE.sub("%s", statement),
            [str(variables[name]) for name in VARIABLE.findall(statement)])


def _field(report: str, label: str) -> float:
    found = re.search(rf"^{label} ([\d.]+)", report, re.MULTILINE)
    if found is None:
        raise HarnessError(f"pgbench did not report {label!r}\n{report}")
    return float(found[1])
