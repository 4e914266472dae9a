"""Stops a run's daemons and removes the directories given as arguments, even if it was killed.

Runs as a process of its own. Standard input brings "watch PID SIGNAL" for each daemon started and
"forget PID" for each one stopped. The run is over at "end" or when the pipe closes.
"""

import contextlib
import os
import select
import shutil
import signal
import sys


def main(directories: list[str]) -> None:
    # A descriptor, unlike a process id, can never come to mean another process.
    daemons: dict[str, tuple[int, int]] = {}
    for line in sys.stdin:
        verb, *arguments = line.split()
        if verb == "end":
            break
        if verb == "watch":
            with contextlib.suppress(ProcessLookupError):
                daemons[arguments[0]] = os.pidfd_open(int(arguments[0])), int(arguments[1])
        elif arguments[0] in daemons:
            os.close(daemons.pop(arguments[0])[0])

    for process, stop_signal in daemons.values():
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, stop_signal)
            signal.pidfd_send_signal(process, signal.SIGCONT)
    for process, _ in daemons.values():
        if not select.select([process], [], [], 20)[0]:
            signal.pidfd_send_signal(process, signal.SIGKILL)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1:])
