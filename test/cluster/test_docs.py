"""Runs the SQL examples of the README and the manual, and checks their results and the links.

A page's `sql` blocks run in order through psql, in a database of their own. A page that does not
create the extension starts with the first block of docs/getting-started.md, which creates it and
the roles shop_owner and shop_api.

    ```sql
    -- as shop_api
    SELECT eventloom.head_offset(), now();
    ```

    ```output
     head_offset | now
    -------------+-----
               0 | ...
    (1 row)
    ```

- The first line names the role that logs in; `postgres` is the superuser. The connection is kept
  until a block names another role. No protected table or projection may belong to a superuser.
- The `output` block is all that psql prints, errors included, as in `ERROR:  LM001: ...`. Without
  one, the block must print nothing. Left out are command tags, notices, the places where errors
  arose, and results of one blank row, such as a void function's.
- Cells are compared without their padding, and a cell of `...` matches any value.
- A block inside an HTML comment runs too, so it can set a scene that readers need not see.
- After `<!-- tested in some/path -->` a block is not run, and the path must exist.
"""

import re
import subprocess
import textwrap
from typing import NamedTuple

import pytest
from psycopg import sql

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
GUIDE = ROOT / "docs/getting-started.md"

BLOCK = re.compile(r"(?:<!-- tested in (?P<path>\S+) -->\s*?)?"
                   r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
DIRECTIVE = re.compile(r"^ *<!--\s*tested\b", re.MULTILINE)
ROLE = re.compile(r"-- as (\w+)\n")
CREATES_EXTENSION = re.compile(r"CREATE EXTENSION (IF NOT EXISTS )?eventloom\b", re.IGNORECASE)
LEFT_OUT = re.compile(r"^LOCATION:  .*\n|^.*\n[-+]+\n[ |]*\n\(1 row\)\n\n", re.MULTILINE)
END_OF_BLOCK = "end-of-example"

OWNED_BY_SUPERUSERS = """
    SELECT 'protected table ' || c.relname
    FROM eventloom.protected_tables p JOIN pg_class c ON c.oid = p.relation
    JOIN pg_roles r ON r.oid = c.relowner WHERE r.rolsuper
    UNION ALL
    SELECT 'projection ' || p.name
    FROM eventloom.projections p JOIN pg_roles r ON r.oid = p.owner WHERE r.rolsuper"""


class Example(NamedTuple):
    line: int
    role: str
    code: str
    output: str = ""


class MalformedPage(Exception):
    pass


def examples(text):
    """The blocks to run, each with the output that the page states."""
    found, end_of_sql = [], None
    for block in BLOCK.finditer(text):
        line, code = text.count("\n", 0, block.start("code")), textwrap.dedent(block["code"])
        if block["language"] == "output":
            if end_of_sql is None or text[end_of_sql:block.start()].strip():
                raise MalformedPage(f"line {line}: the output follows no block that is run")
            found[-1] = found[-1]._replace(output=code)
        end_of_sql = None
        if block["language"] == "sql" and not block["path"]:
            if not (role := ROLE.match(code)):
                raise MalformedPage(f"line {line}: the block does not start with '-- as ROLE'")
            found.append(Example(line, role[1], code))
            end_of_sql = block.end()
    return found


def run_examples(blocks, database, directory):
    """What psql printed for each block that it finished, and then whatever it printed after."""
    script, role = "", None
    for block in blocks:
        if block.role != role:
            role = block.role
            script += f"\\connect - {role}\n"
        # The lone semicolon runs a last statement that lacks its own.
        script += f"{block.code};\n\\echo {END_OF_BLOCK}\n"
    printed = database.server.run(
        "psql", "-Xq", "--set=VERBOSITY=verbose", "--set=SHOW_CONTEXT=never", database.name,
        env={"LC_ALL": "C", "PGCLIENTENCODING": "UTF8",
             "PGOPTIONS": "-c client_min_messages=warning"},
        input=script, stderr=subprocess.STDOUT, cwd=directory, check=False, timeout=300).stdout
    return LEFT_OUT.sub("", printed).split(f"{END_OF_BLOCK}\n")


def cells(output):
    """Each line as a list of its cells, without blank lines and the rules under headings."""
    return [[cell.strip() for cell in line.split("|")]
            for line in output.splitlines() if not re.fullmatch(r"\s*(-{3}[-+]*)?\s*", line)]


def agrees(stated, printed):
    stated, printed = cells(stated), cells(printed)
    return list(map(len, stated)) == list(map(len, printed)) and all(
        cell in (value, "...") for rows in zip(stated, printed) for cell, value in zip(*rows))


def roles(server):
    """The cluster's roles, without the extension's own, which other databases share."""
    return {name for (name,) in server.postgres.execute(
        "SELECT rolname FROM pg_roles WHERE NOT starts_with(rolname, 'eventloom_')")}


def problems(text, server, directory):
    """Run a page's examples and describe each one that did not do what the page says."""
    blocks = examples(text)
    installs = any(CREATES_EXTENSION.search(block.code) for block in blocks)
    if not installs:
        blocks.insert(0, examples(GUIDE.read_text())[0])
    roles_before = roles(server)
    database = server.create_database(extension=not installs)
    try:
        *outputs, rest = run_examples(blocks, database, directory)
        found = [f"line {block.line}: the page says\n{block.output or '(nothing)'}\n"
                 f"but psql printed\n{output or '(nothing)'}"
                 for block, output in zip(blocks, outputs) if not agrees(block.output, output)]
        if len(outputs) < len(blocks):
            found.append(f"line {blocks[len(outputs)].line}: psql never finished the block\n{rest}")
        return found or [f"the {name} belongs to a superuser"
                         for (name,) in database.execute(OWNED_BY_SUPERUSERS)]
    finally:
        database.drop()
        for role in roles(server) - roles_before:
            server.postgres.execute(sql.SQL("DROP ROLE {}").format(sql.Identifier(role)))


def anchors(page):
    """The anchors that GitHub gives a page's headings. A repeated one gets -1, -2 and so on."""
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{name}-{names[:i].count(name)}" if name in names[:i] else name
            for i, name in enumerate(names)}


def links(page):
    """The page's links to files of the project, as written."""
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose)


def broken_links(page):
    def works(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(page) if not works(link)]


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if "```sql" in page.read_text()],
                         ids=page_name)
def test_examples(page, server, tmp_path):
    if found := problems(page.read_text(), server, tmp_path):
        pytest.fail("\n".join(f"{page_name(page)} {problem}" for problem in found), False)


def test_blocks_that_are_not_run_name_their_test():
    for page in PAGES:
        text = page.read_text()
        paths = [block["path"] for block in BLOCK.finditer(text) if block["path"]]
        assert len(paths) == len(DIRECTIVE.findall(text)), f"{page_name(page)}: stray directive"
        for path in paths:
            assert (ROOT / path).exists(), f"{page_name(page)} names {path}"


def test_links_and_anchors_exist():
    pages = [*PAGES, ROOT / "SECURITY.md", *ROOT.glob("extension/**/*.md")]
    assert {page_name(page): broken for page in pages if (broken := broken_links(page))} == {}


def test_the_readme_links_to_every_page():
    assert {page_name(page) for page in ROOT.glob("docs/*.md")} <= set(links(ROOT / "README.md"))


# The checker itself

def example(code, output=None, role="shop_api"):
    stated = "" if output is None else f"```output\n{output}\n```\n"
    return f"```sql\n-- as {role}\n{code}\n```\n\n{stated}"


def test_exactly_the_wrong_results_are_noticed(server, tmp_path):
    two_rows, error = "VALUES (1, 'a'), (2, 'b');", "ERROR:  22012: division by zero"
    table = " column1 | column2\n---------+---------\n 1 | a\n 2 | b\n(2 rows)"
    right = [
        example(two_rows, table),
        example(two_rows, table.replace("| b", "| ...")),
        example("SELECT 1 / 0;", error),
        example("SELECT pg_sleep(0);"),
        example("SELECT session_user;", "session_user\nshop_owner\n(1 row)", role="shop_owner"),
    ]
    wrong = [
        example(two_rows, table.replace("| b", "| c")),
        example(two_rows, table.replace("1 | a\n 2 | b", "2 | b\n 1 | a")),
        example(two_rows, table.replace(" 2 | b\n", "")),
        example(two_rows, table.replace("2 | b", "...")),
        example(two_rows),
        example("SELECT NULL AS n;", "n\n1\n(1 row)"),
        example("SELECT 1 / 0;"),
        example("SELECT 1 / 0;", error.replace("22012", "LM001")),
        example("SELECT pg_sleep(0);", error),
        example("SELECT eventloom.enable_multi_tenancy();"),    # shop_api may not
        example("\\no_such_command"),
        example("SELECT 'unterminated;"),
    ]
    text = "".join(right + wrong)
    assert [problem.partition(":")[0] for problem in problems(text, server, tmp_path)] == [
        f"line {block.line}" for block in examples(text)[len(right):]]


def test_what_belongs_to_a_superuser_is_noticed(server, tmp_path):
    text = example("""CREATE TABLE t (tenant text);
                      SELECT eventloom.protect_table('t');
                      CREATE FUNCTION f(eventloom.envelope) RETURNS void LANGUAGE sql AS '';
                      SET client_min_messages = error;
                      SELECT eventloom.create_projection('p', 1, 'f');""", role="postgres")
    assert problems(text, server, tmp_path) == ["the protected table t belongs to a superuser",
                                                "the projection p belongs to a superuser"]


@pytest.mark.parametrize("text", [
    "```sql\nSELECT 1;\n```\n",
    "```output\n1\n```\n",
    example("SELECT 1;") + "Prose.\n\n```output\n1\n```\n",
    "<!-- tested in Makefile -->\n" + example("SELECT 1;", "1"),
], ids=["no role", "output alone", "output after prose", "output of a block that is not run"])
def test_a_malformed_page_is_noticed(text):
    with pytest.raises(MalformedPage):
        examples(text)


def test_a_broken_link_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# A `title`, here\n\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text("# Top\n[a](other.md#a-title-here) [b](#top) [c](https://example.com)\n"
                    "[`d`](gone.md) [e](other.md#comment) [f](#bottom)\n")
    assert broken_links(page) == ["gone.md", "other.md#comment", "#bottom"]
