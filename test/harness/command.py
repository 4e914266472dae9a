"""What the harness's commands share: the closing line of totals and the way they exit."""

import sys
from dataclasses import dataclass
from typing import Callable, NoReturn

from .workspace import HarnessError


def show(*lines: str) -> None:
    """Print in one write, which another thread's output cannot split."""
    sys.stdout.write("".join(f"{line}\n" for line in lines))


@dataclass
class Tally:
    passed: int = 0
    failed: int = 0
    skipped: int = 0

    def record(self, name: str, problem: str) -> None:
        """Count and print one result, which passed if there is no problem to show."""
        show(f"FAILED  {name}\n{problem.rstrip()}" if problem else f"ok      {name}")
        self.failed += bool(problem)
        self.passed += not problem

    def skip(self, name: str, reason: str) -> None:
        show(f"skipped {name}: {reason}")
        self.skipped += 1

    def add(self, other: "Tally") -> None:
        self.passed += other.passed
        self.failed += other.failed
        self.skipped += other.skipped

    def finish(self) -> int:
        """Print the totals and return the exit status."""
        if self.skipped:
            print(f"{self.skipped} skipped")
        print(f"{self.passed} passed, {self.failed} failed")
        return 1 if self.failed else 0


def run_command(main: Callable[[], int]) -> NoReturn:
    """Exit with main's status, and without a traceback for a failed build or Ctrl-C."""
    try:
        sys.exit(main())
    except HarnessError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
