"""Runs the SQL examples of the README and the manual.

A page's ```sql blocks run in order, in one psql session, as a superuser, on a fresh server. The
extension is there already unless the page creates it. A comment before a block changes that:

    <!-- fails LM001 -->         the block must fail with this SQLSTATE
    <!-- tested in some/path --> the block is not run; the path must exist
"""

import re
import textwrap
from typing import NamedTuple

import pytest

from harness import ROOT

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]

BLOCK = re.compile(
    r"(?:<!-- (?:fails (?P<fails>\w{5})|tested in (?P<path>\S+)) -->\s*?)?"
    r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
DIRECTIVE = re.compile(r"^ *<!--\s*(?:fails|tested)\b", re.MULTILINE)
CREATES_EXTENSION = re.compile(r"CREATE EXTENSION (IF NOT EXISTS )?eventloom\b", re.IGNORECASE)
ERROR = re.compile(r"^(?:psql:\S+ )?(?:(?:ERROR|FATAL):  (\w{5}):|error: )", re.MULTILINE)
END_OF_BLOCK = "end-of-example"
IN_FAILED_TRANSACTION = "25P02"


class Example(NamedTuple):
    line: int
    code: str
    fails: str | None


def examples(text):
    return [Example(text.count("\n", 0, block.start("code")), textwrap.dedent(block["code"]),
                    block["fails"])
            for block in BLOCK.finditer(text) if block["language"] == "sql" and not block["path"]]


def problems(text, server, directory):
    """Run a page's examples and describe each one that did not do what the page says."""
    blocks = examples(text)
    database = server.create_database(
        extension=not any(CREATES_EXTENSION.search(block.code) for block in blocks))
    # The lone semicolon runs a last statement that lacks its own.
    script = "".join(f"{block.code};\n\\warn {END_OF_BLOCK}\n" for block in blocks)
    result = server.run("psql", "-Xq", "--set=VERBOSITY=verbose", "--file=-", database.name,
                        input=script, cwd=directory, check=False, timeout=300)
    *outputs, rest = result.stderr.split(f"{END_OF_BLOCK}\n")
    found = []
    for block, output in zip(blocks, outputs):
        states = set(ERROR.findall(output))
        if block.fails and states - {IN_FAILED_TRANSACTION} != {block.fails}:
            found.append(f"line {block.line}: expected {block.fails}, got\n{output or 'no error'}")
        elif states and not block.fails:
            found.append(f"line {block.line}:\n{output}")
    if len(outputs) < len(blocks):
        found.append(f"line {blocks[len(outputs)].line}: psql never finished this block\n{rest}")
    return found


def page_name(page):
    return str(page.relative_to(ROOT))


def test_there_are_examples():
    assert any(examples(page.read_text()) for page in PAGES)


@pytest.mark.parametrize("page", [pytest.param(page, id=page_name(page))
                                  for page in PAGES if examples(page.read_text())])
def test_examples(page, make_server, tmp_path):
    if found := problems(page.read_text(), make_server(), tmp_path):
        pytest.fail("\n".join(f"{page_name(page)} {problem}" for problem in found), False)


def test_directives_are_well_formed():
    for page in PAGES:
        text = page.read_text()
        blocks = [block for block in BLOCK.finditer(text) if block["fails"] or block["path"]]
        assert len(blocks) == len(DIRECTIVE.findall(text)), f"{page_name(page)}: stray directive"
        for path in filter(None, (block["path"] for block in blocks)):
            assert (ROOT / path).exists(), f"{page_name(page)} names {path}"


@pytest.mark.parametrize("text", [
    "```sql\nSELECT 1 / 0;\n```",
    "```sql\nSELECT 'unterminated;\n```",
    "```sql\n\\no_such_command\n```",
    "<!-- fails 22012 -->\n```sql\nSELECT 1;\n```",
    "<!-- fails LM001 -->\n```sql\nSELECT 1 / 0;\n```",
])
def test_a_wrong_example_is_noticed(text, server, tmp_path):
    assert problems(text, server, tmp_path)
