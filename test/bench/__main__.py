"""`make bench`: runs the scenarios on one server and reports their figures.

A missed target is reported; only a scenario that fails makes the exit status non-zero.
"""

import argparse
import importlib
import inspect
import pkgutil
import time
import traceback

from harness import HarnessError, Server
from harness.command import run_command

from . import report, scenarios
from .figures import Figure
from .session import SETTINGS, Bench


def run_scenario(bench: Bench, name: str) -> list[Figure]:
    module = importlib.import_module(f"{scenarios.__name__}.{name}")
    started = time.monotonic()
    figures = list(module.run(bench))
    if faults := bench.server.take_faults():
        raise HarnessError("\n".join(faults))
    print(f"{report.table(figures)}\n\n({time.monotonic() - started:.0f} s)")
    report.save(bench, name, inspect.getdoc(module) or "", figures)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="parts of scenario names, separated by commas")
    parser.add_argument("--seconds", type=int, default=3, help="the length of one trial")
    parser.add_argument("--repeats", type=int, default=3, help="trials for each contender")
    parser.add_argument("--scale", type=float, default=1, help="a factor for amounts of data")
    options = parser.parse_args()
    if min(options.seconds, options.repeats, options.scale) <= 0:
        parser.error("seconds, repeats and scale must be positive")

    known = [module.name for module in pkgutil.iter_modules(scenarios.__path__)]
    parts = [part.strip() for part in options.only.split(",")]
    for part in parts:
        if not any(part in name for name in known):
            parser.error(f"no scenario has {part!r} in its name; there are: {', '.join(known)}")

    figures: list[Figure] = []
    failed = []
    with Server(**SETTINGS) as server:
        bench = Bench(server, options.seconds, options.repeats, options.scale)
        if report.file_system(bench) == "tmpfs":
            raise HarnessError(f"{server.directory} is in memory, where a flush costs nothing; "
                               "set TMPDIR to a directory on a disk")
        print(report.conditions(bench))
        bench.warm_up()
        for name in (name for name in known if any(part in name for part in parts)):
            print(f"\n## {name}\n")
            try:
                figures += run_scenario(bench, name)
            except Exception:    # one broken scenario must not cost the others' results
                traceback.print_exc()
                failed.append(name)

    verdicts = [figure.meets(target) for figure in figures for target in figure.targets]
    print(f"\nResults are in {report.DIRECTORY}\n"
          f"{verdicts.count(True)} targets met, {verdicts.count(False)} missed"
          + (f"; failed to run: {', '.join(failed)}" if failed else ""))
    return 1 if failed else 0


run_command(main)
