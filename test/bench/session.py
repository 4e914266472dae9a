"""One run of the benchmark: its server, its options and the order of its trials."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, TypeVar

from harness import Server

T = TypeVar("T")

# Durability is as shipped. Checkpoints fall between trials, not in them.
SETTINGS: dict[str, Any] = {
    "flush_delay": 0,
    "fsync": "on",
    "listen_addresses": "",
    "shared_buffers": "1GB",
    "max_connections": 220,
    "min_wal_size": "1GB",
    "max_wal_size": "8GB",
    "wal_keep_size": 0,
    "checkpoint_timeout": "1h",
    "dynamic_shared_memory_type": "posix",
}


def processor_seconds(pids: list[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


@dataclass(frozen=True)
class Bench:
    """A scenario that needs a server of its own starts Server(**SETTINGS)."""

    server: Server
    seconds: int    # the length of one trial
    repeats: int    # trials for each contender
    scale: float    # the factor for amounts of data

    def warm_up(self) -> None:
        """Leave WAL files to recycle, so that the first contender does not pay for making them."""
        for _ in range(16):
            self.server.postgres.execute("SELECT pg_logical_emit_message(true, '', '')")
            self.server.postgres.execute("SELECT pg_switch_wal()")
        self.server.postgres.execute("CHECKPOINT")

    def scaled(self, amount: int, minimum: int = 1) -> int:
        return max(minimum, round(amount * self.scale))

    def interleave(self, trials: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
        """Run every trial once in each repeat, each repeat starting with another of them."""
        names = list(trials)
        results: dict[str, list[T]] = {name: [] for name in names}
        for repeat in range(self.repeats):
            first = repeat % len(names)
            for name in names[first:] + names[:first]:
                results[name].append(trials[name]())
        return results

    @contextlib.contextmanager
    def slow_flushes(self, seconds: float) -> Iterator[None]:
        self.server.set_flush_delay(seconds)
        try:
            yield
        finally:
            self.server.set_flush_delay(0)
