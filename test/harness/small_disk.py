"""A file system small enough to fill."""

import contextlib
import subprocess
from pathlib import Path
from typing import Iterator

from .workspace import workspace

# The shell unmounts when its input closes, so also if this process is killed.
MOUNT = 'mount -t tmpfs -o "size=$1m" tmpfs "$0" && echo mounted && { read -r _; umount -l "$0"; }'


@contextlib.contextmanager
def small_disk(megabytes: int) -> Iterator[Path | None]:
    """An empty tmpfs that anyone can write to, or None where this user may not mount one."""
    path = workspace().directory("disk")
    with subprocess.Popen(["sh", "-c", MOUNT, path, str(megabytes)], stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
                          start_new_session=True) as keeper:
        assert keeper.stdout is not None
        yield path if keeper.stdout.readline() else None
