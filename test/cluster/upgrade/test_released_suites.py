"""The release's own tests pass with the new library: all before the update, the tours after it."""

import re
import subprocess

import pytest
from psycopg import sql

from harness import Server, release

from .old_store import add_and_drop_columns
from .versions import WIDENED, require_same_lines, update, version

pytestmark = pytest.mark.slow

ROLES = "SELECT rolname FROM pg_roles"


@pytest.fixture(scope="module")
def upgraded_server(git_history):
    """It has the new files, and its new databases are copies of one that the release made."""
    with Server(release.install_release()) as server:
        server.create_database().drop()
        release.install_checkout_over(server.installation)
        yield server
        assert server.take_faults() == []


@pytest.fixture
def old_schema(upgraded_server):
    db = upgraded_server.create_database()
    assert version(db) == release.VERSION
    yield db
    db.drop()


def run_driver(db, driver, inputdir, names, outputdir):
    """Run pg_regress or its isolation twin. Returns each test's output and expected output."""
    installation = db.server.installation
    report = db.server.run(
        installation.test_driver(driver), f"--bindir={installation.bindir}", "--use-existing",
        f"--dbname={db.name}", f"--inputdir={inputdir}", f"--outputdir={outputdir}", *names,
        cwd=outputdir, check=False, stderr=subprocess.STDOUT)
    assert report.returncode in (0, 1), report.stdout    # 1 is for output that differs
    return {name: [(directory / f"{name}.out").read_text().splitlines()
                   for directory in (outputdir / "results", inputdir / "expected")]
            for name in names}


@pytest.mark.parametrize("updated", [False, True], ids=["before the update", "after it"])
def test_the_tours(updated, old_schema, tmp_path):
    """They need an empty store. The list of signatures may have grown, but has lost nothing."""
    if updated:
        add_and_drop_columns(old_schema)
        update(old_schema)
    outputs = run_driver(old_schema, "regress/pg_regress", release.sources(),
                         ["errors", "orders", "signatures"], tmp_path)
    found, expected = outputs["errors"]
    # A hint lists the keys of an event, and there is one more.
    require_same_lines([line.replace('"tags", "event_id".', '"tags".') for line in found], expected)
    found, expected = outputs["orders"]
    # The tour registers its handler as a superuser, which now draws a warning.
    warning = ("WARNING:  handler public.track_order will run as a role that bypasses "
               "row-level security")
    assert (warning in found) == updated
    require_same_lines([line for line in found if line != warning], expected)
    found, expected = outputs["signatures"]
    remaining = iter(found)
    for line in expected:
        if updated and re.match(rf"function ({WIDENED})\(", line):
            line = re.sub(r" DEFAULT [^,)]+", "", line)    # the longer signature has them now
        assert line in remaining, f"missing or out of order: {line}"


def test_the_isolation_specs(old_schema, tmp_path):
    inputdir = release.sources() / "test/isolation"
    names = sorted(spec.stem for spec in inputdir.glob("specs/*.spec"))
    assert names
    for found, expected in run_driver(old_schema, "isolation/pg_isolation_regress", inputdir, names,
                                      tmp_path).values():
        require_same_lines(found, expected)


def pgtap_problems(server, file):
    """Run one file in a database of its own, and drop the roles that it has made."""
    roles, db = server.postgres.execute(ROLES), server.create_database()
    assert version(db) == release.VERSION
    db.execute("CREATE EXTENSION pgtap")
    result = server.run("psql", "-XqAt", "--set=ON_ERROR_STOP=1", "--file", file, db.name,
                        check=False)
    db.drop()
    for (role,) in set(server.postgres.execute(ROLES)) - set(roles):
        server.postgres.execute(sql.SQL("DROP ROLE {}").format(sql.Identifier(role)))

    lines = result.stdout.splitlines()
    passed = sum(bool(re.match(r"ok \d", line)) for line in lines)
    if result.returncode == 0 and passed and f"1..{passed}" in lines:
        return []
    return [f"{file.name}:", *(line for line in lines if re.match(r"\s*(not ok|#)", line)),
            result.stderr]


def test_the_pgtap_files(upgraded_server):
    files = sorted(release.sources().glob("test/pgtap/*.sql"))
    assert files
    if problems := [line for file in files for line in pgtap_problems(upgraded_server, file)]:
        pytest.fail("\n".join(problems), False)
