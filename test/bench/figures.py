"""What a scenario reports: measurements, their ratios and the targets for them."""

import statistics
from dataclasses import dataclass
from typing import Mapping, Sequence


@dataclass(frozen=True)
class Target:
    """A bound on the ratio to the contender named `against`; without one, on the value itself."""

    bound: float
    against: str | None
    is_minimum: bool

    def __str__(self) -> str:
        return f"{'≥' if self.is_minimum else '≤'} {self.bound:g}{'x' if self.against else ''}"


def at_least(bound: float, against: str | None = None) -> Target:
    return Target(bound, against, is_minimum=True)


def at_most(bound: float, against: str | None = None) -> Target:
    return Target(bound, against, is_minimum=False)


@dataclass(frozen=True)
class Figure:
    """One quantity, measured repeatedly for each contender. The first contender is the subject."""

    name: str
    unit: str
    samples: Mapping[str, Sequence[float]]
    targets: Sequence[Target] = ()
    note: str = ""
    charted: bool = False

    def __post_init__(self) -> None:
        for target in self.targets:
            if target.against not in (None, *list(self.samples)[1:]):
                raise ValueError(f"{self.name}: nothing was measured for {target.against}")

    @property
    def subject(self) -> str:
        return next(iter(self.samples))

    def median(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    def ratio(self, against: str) -> float:
        other = self.median(against)
        return self.median(self.subject) / other if other else float("inf")

    def meets(self, target: Target) -> bool:
        value = self.ratio(target.against) if target.against else self.median(self.subject)
        return value >= target.bound if target.is_minimum else value <= target.bound


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
