"""`make sanitize` and `make coverage`: both tiers of tests on an instrumented build."""

import argparse
import json
import os
import re
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

from .command import run_command
from .installation import install
from .suites import run_suites
from .workspace import BUILD, HarnessError, run, workspace

COVERAGE_TARGET = 90
SANITIZER_REPORT = re.compile(r"^.*(?:: runtime error: |ERROR: AddressSanitizer).*(?:\n.*){0,12}",
                              re.MULTILINE)


def add_to_variant(cflags: str, **environment: str) -> None:
    """Extend the variables that Variant.from_environment() reads."""
    pairs = shlex.join(f"{name}={value}" for name, value in environment.items())
    for name, addition in (("COPT", cflags), ("SERVER_ENV", pairs)):
        os.environ[name] = f"{os.environ.get(name, '')} {addition}".strip()


def sanitize(only: str) -> int:
    """A report in a server's log fails the test that caused it."""
    runtime = run("gcc", "-print-file-name=libasan.so").stdout.strip()
    if not Path(runtime).is_absolute():
        raise HarnessError("gcc has no AddressSanitizer library")
    starter = workspace().directory("asan") / "early_asan.so"
    run("gcc", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-z,initfirst", "-o", starter,
        Path(__file__).with_name("early_asan.c"))
    # PostgreSQL frees nothing at exit, and some tests measure how much a backend grows.
    add_to_variant("-fsanitize=address,undefined -fno-omit-frame-pointer",
                   LD_PRELOAD=f"{runtime} {starter}",
                   ASAN_OPTIONS="detect_leaks=0:quarantine_size_mb=1",
                   UBSAN_OPTIONS="print_stacktrace=1")
    try:
        status = run_suites("both", only)
    finally:
        reports = print_sanitizer_reports()
    return status or int(reports > 0)


def print_sanitizer_reports() -> int:
    """From all logs: some servers outlive their test, and a crash can end the run itself."""
    logs = list(workspace().path.glob("server-*/server.log"))
    reports = [report for log in logs
               for report in SANITIZER_REPORT.findall(log.read_text(errors="replace"))]
    print(*reports, f"{len(reports)} sanitizer reports in the logs of {len(logs)} servers",
          sep="\n")
    return len(reports)


def coverage(only: str) -> int:
    counts = workspace().daemon_directory("coverage")
    add_to_variant("--coverage -O0", GCOV_PREFIX=str(counts))
    status = run_suites("both", only)

    lines = executed_lines(install().build_directory, counts)
    missed = {name: [number for number, ran in sorted(file.items()) if not ran]
              for name, file in sorted(lines.items())}
    listing = BUILD / "uncovered.txt"
    listing.write_text("".join(f"{name}:{n}\n" for name in missed for n in missed[name]))
    for name in missed:
        print(f"{100 - 100 * len(missed[name]) / len(lines[name]):5.1f}%  {name}")
    total = sum(map(len, lines.values()))
    executed = total - sum(map(len, missed.values()))
    print(f"{100 * executed / total:5.1f}%  {executed} of {total} lines; see {listing}")
    return status or int(not only and 100 * executed <= COVERAGE_TARGET * total)


def executed_lines(build: Path, counts: Path) -> dict[str, dict[int, bool]]:
    """Whether each line of each source file ran. A header's lines count once."""
    lines: dict[str, dict[int, bool]] = defaultdict(dict)
    for compiled in build.glob("extension/**/*.o"):
        notes = counts / compiled.with_suffix(".gcno").relative_to("/")
        notes.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(compiled.with_suffix(".gcno"), notes)
        for file in json.loads(run("gcov", "--json-format", "--stdout", notes).stdout)["files"]:
            name = os.path.normpath(file["file"])
            for line in file["lines"] if name.startswith("extension/") else []:
                number = line["line_number"]
                lines[name][number] = lines[name].get(number, False) or line["count"] > 0
    return lines


def main() -> int:
    goals = {"sanitize": sanitize, "coverage": coverage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goal", choices=goals)
    parser.add_argument("--only", default="", help="run the files whose path contains this")
    options = parser.parse_args()
    return goals[options.goal](options.only)


if __name__ == "__main__":
    run_command(main)
