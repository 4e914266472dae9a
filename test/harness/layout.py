"""The rule of extension/: a folder uses only itself and the folders above it in the map.

A use is an #include, or the name of an SQL object, in an SQL source or in a string in C.
The order is read from the map in extension/README.md, so that the two cannot disagree.
"""

import re
from pathlib import Path
from typing import Iterator

INCLUDE = re.compile(r'^#include "(\w+)/', re.MULTILINE)
SQL_NAME = re.compile(r"\beventloom(?:_router)?\.\w+")
DEFINITION = re.compile(
    r"^CREATE (?:OR REPLACE )?(?:FUNCTION|PROCEDURE|VIEW|TABLE|TYPE|DOMAIN) (\S+?)[\s(;]",
    re.MULTILINE)
ENTRY_POINT = re.compile(r"PG_FUNCTION_INFO_V1\((\w+)\)")
BINDING = re.compile(r"'MODULE_PATHNAME',\s+'(\w+)'")

# Prose may name anything: comments, and the messages that tell users what to call.
SQL_PROSE = re.compile(
    r"--[^\n]*|(?:\b(?:HINT|MESSAGE|DETAIL) =|^COMMENT ON)(?:'[^']*'|[^';])*",
    re.MULTILINE)
C_PROSE = re.compile(
    r'/\*.*?\*/|\berr(?:msg|hint|detail|context)\w*\((?:\s*"(?:\\.|[^"\\])*")+', re.DOTALL)

# Their scripts are frozen, or change what any folder made.
UNORDERED = ("versions", "package")


def folders(extension: Path) -> list[str]:
    return re.findall(r"^\| `(\w+)/` \|", (extension / "README.md").read_text(), re.MULTILINE)


def _code(file: Path) -> str:
    return (SQL_PROSE if file.suffix == ".sql" else C_PROSE).sub("", file.read_text())


def _violations(extension: Path) -> Iterator[str]:
    order = folders(extension)
    sources = {file: _code(file) for file in sorted(extension.glob("*/**/*"))
               if file.suffix in (".c", ".h", ".sql") and "--" not in file.name
               and file.relative_to(extension).parts[0] not in UNORDERED}
    folder_of = {file: file.relative_to(extension).parts[0] for file in sources}
    if unmapped := set(folder_of.values()) - set(order):
        yield from (f"{folder}/ is missing from the map in README.md" for folder in unmapped)
        return

    home = {name: folder_of[file] for file, code in sources.items()
            for name in DEFINITION.findall(code) + ENTRY_POINT.findall(code)}
    for file, code in sources.items():
        uses = {(f"{folder}/", folder) for folder in INCLUDE.findall(code) if folder in order}
        uses |= {(name, home[name]) for name in SQL_NAME.findall(code) + BINDING.findall(code)
                 if name in home}
        for name, folder in sorted(uses):
            if order.index(folder) > order.index(folder_of[file]):
                yield f"{file.relative_to(extension)} uses {name}, which is below it, in {folder}/"


def check_layout(extension: Path) -> str:
    """A line for each use that points the wrong way."""
    return "\n".join(_violations(extension))
