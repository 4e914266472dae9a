"""The private memory of a server process. Shared buffers, which any work touches, do not count."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Callable


def private_memory(pid: int) -> int:
    """In bytes."""
    [kilobytes] = re.findall(r"^RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)
    return int(kilobytes) * 1024


def memory_growth(pid: int, work: Callable[[], object]) -> int:
    """By how many bytes the process's private memory peaks above its start while work() runs."""
    start = peak = private_memory(pid)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while wait([running], timeout=0.01).not_done:
            peak = max(peak, private_memory(pid))
        running.result()
    return max(peak, private_memory(pid)) - start
