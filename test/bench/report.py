"""Keeps results in .build/bench: results.json, and from it results.md and chart.svg.

A run replaces the scenarios that it measured and keeps the others.
"""

import dataclasses
import datetime
import json
import os
import platform
import re
from pathlib import Path
from typing import Any, Sequence

from harness import BUILD
from harness.workspace import run

from . import chart
from .figures import Figure, Target, number
from .session import Bench

DIRECTORY = BUILD / "bench"


def conditions(bench: Bench) -> str:
    """The hardware, the software and the options of this run, in a sentence or two."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, shared with "
            f"the clients; {memory:.0f} GiB; {file_system(bench)}; "
            f"{bench.server.installation.source.value('version')}. "
            f"Medians of {bench.repeats} x {bench.seconds} s, scale {bench.scale:g}, "
            f"{datetime.date.today()}.")


def file_system(bench: Bench) -> str:
    return run("df", "--output=fstype", bench.server.directory).stdout.split()[-1]


def table(figures: Sequence[Figure]) -> str:
    """A Markdown table. A ratio is the figure's first contender divided by the one in that row."""
    rows = [["Figure", "Contender", "Median", "Range", "Ratio", "Target"], ["---"] * 6]
    for figure in figures:
        for contender, samples in figure.samples.items():
            is_subject = contender == figure.subject
            verdicts = [f"{target} {'met' if figure.meets(target) else '**missed**'}"
                        for target in figure.targets
                        if (target.against or figure.subject) == contender]
            rows.append([
                f"{figure.name} ({figure.unit})" if is_subject else "", contender,
                number(figure.median(contender)),
                f"{number(min(samples))} to {number(max(samples))}" if len(samples) > 1 else "",
                "" if is_subject else f"{figure.ratio(contender):.2f}x", ", ".join(verdicts)])
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    notes = [f"\n{figure.name}: {figure.note}" for figure in figures if figure.note]
    return "\n".join(lines + notes)


def save(bench: Bench, scenario: str, description: str, figures: Sequence[Figure]) -> None:
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = DIRECTORY / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results[scenario] = {"description": description, "conditions": conditions(bench),
                         "figures": [_to_json(figure) for figure in figures]}
    path.write_text(json.dumps(results, indent=1) + "\n")

    sections = ["# Benchmark results\n\n"
                "A ratio is a figure's first contender divided by the contender in that row."]
    charted: list[Figure] = []
    for name, result in sorted(results.items()):
        kept = [_from_json(figure) for figure in result["figures"]]
        sections += [f"## {name}", result["description"], table(kept), result["conditions"]]
        charted += [figure for figure in kept if figure.charted]
    (DIRECTORY / "results.md").write_text("\n\n".join(sections) + "\n")
    (DIRECTORY / "chart.svg").write_text(chart.draw(charted))


def _to_json(figure: Figure) -> dict[str, Any]:
    return {**dataclasses.asdict(figure),
            "medians": {name: figure.median(name) for name in figure.samples},
            "ratios": {name: figure.ratio(name) for name in list(figure.samples)[1:]},
            "met": [figure.meets(target) for target in figure.targets]}


def _from_json(saved: dict[str, Any]) -> Figure:
    return Figure(saved["name"], saved["unit"], saved["samples"],
                  [Target(**target) for target in saved["targets"]], saved["note"],
                  saved["charted"])
