"""What the harness's commands share: the closing line of totals and the way they exit."""

import sys
from dataclasses import dataclass
from typing import Callable, NoReturn

from .workspace import HarnessError


@dataclass
class Tally:
    passed: int = 0
    failed: int = 0
    skipped: int = 0

    def record(self, name: str, problem: str) -> None:
        """Count and print one result, which passed if there is no problem to show."""
        print(f"FAILED  {name}\n{problem.rstrip()}" if problem else f"ok      {name}")
        self.failed += bool(problem)
        self.passed += not problem

    def skip(self, name: str, reason: str) -> None:
        print(f"skipped {name}: {reason}")
        self.skipped += 1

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
