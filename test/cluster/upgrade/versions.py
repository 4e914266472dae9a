"""Installing and updating versions of the extensions, and comparing their definitions."""

import difflib
import itertools
import re

import pytest

from harness import release

# What differs between two databases whatever they hold: OIDs, transaction ids, a random key.
INCIDENTAL = re.compile(
    r"^(--|\\(un)?restrict |SELECT pg_catalog\.binary_upgrade_(set_next|create_empty_extension)"
    r"|SET relfrozenxid = |WHERE oid = '[0-9]|UPDATE pg_catalog\.pg_class$|$)")

# These have gained arguments. The update renames the release's function to _NAME_0_1.
WIDENED = "read_log|read_query|wait_for_events"

DUMPED_TABLES = """
    SELECT format('%s %s dumps %s %s', extname, extversion, c.oid::regclass, c.condition)
    FROM pg_extension LEFT JOIN unnest(extconfig, extcondition) AS c (oid, condition) ON true
    ORDER BY 1"""


def version(db, extension="eventloom"):
    return db.value("SELECT extversion FROM pg_extension WHERE extname = %s", [extension])


def update(db, extension="eventloom"):
    """Update from the release, in a new session."""
    assert version(db, extension) == release.VERSION
    db.execute(f"ALTER EXTENSION {extension} UPDATE")
    assert version(db, extension) != release.VERSION


def install_version(server, extensions, wanted=None):
    db = server.create_database(extension=False)
    clause = f"VERSION '{wanted}'" if wanted else ""
    for extension in extensions:
        db.execute(f"CREATE EXTENSION {extension} {clause} CASCADE")
    return db


def add_next_version(server, scripts, change, upgrade):
    """Add the version "next": today's schema and a change. Return a database at today's."""
    today = install_version(server, ["eventloom"])
    script = (scripts / f"eventloom--{version(today)}.sql").read_text()
    (scripts / "eventloom--next.sql").write_text(f"{script}\n{change}")
    (scripts / f"eventloom--{version(today)}--next.sql").write_text(upgrade)
    return today


def dumped_schema(db, *options):
    dump = db.server.run("pg_dump", "--schema-only", *options, db.name).stdout
    return sort_privileges(line for line in dump.splitlines() if not INCIDENTAL.match(line))


def sort_privileges(lines):
    """They are dumped in the order they were given, which means nothing."""
    runs = itertools.groupby(lines, lambda line: line.startswith(("GRANT ", "REVOKE ")))
    return [line for privileges, run in runs for line in (sorted(run) if privileges else run)]


def with_old_names(lines):
    """A dumped schema as it would be had the update renamed no function."""
    return sort_privileges(re.sub(rf"\b_({WIDENED})_0_1\(", r"\1(", line) for line in lines)


def catalog(db):
    """The definition of every object. Only --binary-upgrade looks inside an extension."""
    return [*dumped_schema(db, "--binary-upgrade"),
            *(line for (line,) in db.execute(DUMPED_TABLES))]


def require_same_lines(found, expected):
    if found != expected:
        pytest.fail("\n".join(difflib.unified_diff(expected, found, "expected", "found",
                                                   lineterm="")), False)
