"""Each way to install, as a user goes about it: outside the checkout, into a bare PostgreSQL."""

import json
import re
import shutil
import zipfile

import pytest

from harness import ROOT, Installation, Variant, install
from harness.build import PgConfig, make_environment
from harness.marks import needs, runs_once
from harness.workspace import run
from test_docs import broken_links, problems

pytestmark = [pytest.mark.slow, runs_once, needs("git"),
              pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout"),
              pytest.mark.skipif(bool(Variant.from_environment().environment),
                                 reason="packages are built and run without instrumentation")]

VERSION = re.search(r"default_version = '(.*)'", (ROOT / "eventloom.control").read_text())[1]
HOMEPAGE = "https://example.com/eventloom"


def make(directory, *arguments, **options):
    options.setdefault("env", make_environment())
    return run("make", "--silent", *arguments, cwd=directory, **options)


def package(directory, *arguments):
    """Run `make dist` or `make deb` and return the file that it names."""
    return directory / make(directory, *arguments).stdout.strip()


def git(directory, *arguments):
    return run("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false",
               *arguments, cwd=directory).stdout


def meta_of(archive):
    with zipfile.ZipFile(archive) as opened:
        return json.loads(opened.read(f"{archive.stem}/META.json"))


def extension_files(installation):
    return sorted(path.name for directory in (installation.sharedir, installation.pkglibdir)
                  for path in directory.rglob("eventloom*"))


def check_installation(installation, readme, make_server, directory):
    assert extension_files(installation) == extension_files(install())
    assert "eventloom.append(" in readme.read_text()
    assert problems(readme.read_text(), make_server(installation), directory) == []


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository with one commit: this checkout as it is now."""
    directory = tmp_path_factory.mktemp("repository")
    names = git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    for name in names:
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git(directory, "init")
    git(directory, "add", ".")
    git(directory, "commit", "--message=Everything")
    return directory


@pytest.fixture
def clone(repository, tmp_path):
    git(tmp_path, "clone", repository.as_uri(), "clone")
    return tmp_path / "clone"


@pytest.fixture
def bare():
    installation = Installation(PgConfig.find())
    assert extension_files(installation) == []
    return installation


def test_from_a_clone(clone, bare, make_server, tmp_path):
    """The goals of any PGXS extension."""
    pg_config = f"PG_CONFIG={bare.pg_config}"
    make(clone, pg_config)
    assert (clone / "eventloom.so").exists() and extension_files(bare) == []
    make(clone, pg_config, "install")
    check_installation(bare, clone / "README.md", make_server, tmp_path)

    server = make_server(bare)
    environment = {name: value for name, value in server.client_environment().items()
                   if name in make_environment() or name.startswith("PG")}
    report = make(clone, pg_config, "installcheck", env=environment).stdout
    for test in [*clone.glob("sql/*.sql"), *clone.glob("test/isolation/specs/*.spec")]:
        assert re.search(rf"\b{test.stem} +\.\.\. ok|^ok \d+ +- {test.stem} ", report, re.MULTILINE)
    assert git(clone, "status", "--porcelain") == ""

    make(clone, pg_config, "uninstall")
    assert extension_files(bare) == []
    make(clone, pg_config, "clean")
    assert git(clone, "status", "--porcelain", "--ignored") == ""


@needs("unzip")
def test_from_the_archive(clone, bare, make_server, tmp_path):
    archive = package(clone, "dist")
    assert archive == clone / f".build/package/eventloom-{VERSION}.zip"
    run("unzip", "-q", archive, cwd=tmp_path)
    shutil.rmtree(clone)
    source = tmp_path / archive.stem
    make(source, f"PG_CONFIG={bare.pg_config}", "--jobs=2", "install")
    check_installation(bare, source / "README.md", make_server, tmp_path)

    meta = json.loads((source / "META.json").read_text())
    assert {"abstract", "license", "maintainer", "meta-spec", "name"} <= meta.keys()
    assert meta["resources"] == {}
    assert [name for name in re.findall(r"\w+\.md", meta["description"])
            if (source / name).exists()] == ["README.md", "SECURITY.md"]
    assert {f"{name}.control" for name in meta["provides"]} == {
        name for name in extension_files(bare) if name.endswith(".control")}
    for provided in meta["provides"].values():
        assert provided["version"] == meta["version"] == VERSION and provided["abstract"]
        assert (source / provided["file"]).exists() and (source / provided["docfile"]).exists()


def test_the_archive_follows_the_control_file_and_leaves_out_strays(clone):
    control = clone / "eventloom.control"
    control.write_text(control.read_text().replace(VERSION, "7.8.9"))
    (clone / "notes.txt").write_text("not tracked")
    maintainer = 'the "eventloom" team\'s \\ list'
    archive = package(clone, "dist", f"MAINTAINER={maintainer}", f"HOMEPAGE={HOMEPAGE}")
    meta = meta_of(archive)
    assert meta["resources"] == {"homepage": HOMEPAGE}
    assert (archive.name, meta["version"], meta["maintainer"]) == (
        "eventloom-7.8.9.zip", "7.8.9", maintainer)
    with zipfile.ZipFile(archive) as opened:
        assert b"7.8.9" in opened.read("eventloom-7.8.9/eventloom.control")
        assert "eventloom-7.8.9/notes.txt" not in opened.namelist()


@needs("dpkg-shlibdeps", "apt-get")
@pytest.mark.skipif(not PgConfig.find().path("bindir").is_relative_to("/usr/lib/postgresql"),
                    reason="this PostgreSQL is not from a Debian package")
def test_from_the_deb(clone, bare, make_server, tmp_path):
    deb = package(clone, "deb")
    name = f"postgresql-{bare.major}-eventloom"
    assert deb.name.startswith(f"{name}_{VERSION}-1_")
    assert git(clone, "status", "--porcelain", "--ignored") == "!! .build/\n"
    assert re.match(rf"postgresql-{bare.major}, libc6 \(>= ",
                    run("dpkg-deb", "--field", deb, "Depends").stdout)
    homepage = run("dpkg-deb", "--field", deb, "Homepage").stdout.strip()
    run("apt-get", "install", "--simulate", deb)    # fails if a dependency cannot be met

    root = tmp_path / "root"
    (root / "var/lib/dpkg/updates").mkdir(parents=True)
    dpkg = ("dpkg", f"--root={root}", f"--log={tmp_path}/dpkg.log", "--force-not-root",
            "--force-depends", "--force-bad-path", "--path-include=*")
    run(*dpkg, "--install", deb)
    shutil.rmtree(clone)
    assert run(*dpkg, "--verify", name).stdout == ""
    readme = root / "usr/share/doc" / name / "README.md"
    assert root / homepage.removeprefix("file:///") == readme
    assert broken_links(readme.with_name("SECURITY.md")) == []
    check_installation(bare.add_files(root), readme, make_server, tmp_path)
    run(*dpkg, "--purge", name)
    assert not (root / "usr").exists()


def test_a_frozen_script_is_never_replaced(clone):
    frozen = clone / f"extension/versions/eventloom--{VERSION}.sql"
    frozen.unlink(missing_ok=True)
    make(clone, "freeze")
    make(clone, "freeze")
    released = (install().sharedir / "extension" / frozen.name).read_text()
    assert frozen.read_text() == released

    tracked = [clone / name for name in git(clone, "ls-files", "extension/*.sql").splitlines()]
    part = next(path for path in tracked
                if "--" not in path.name and path.read_text() in released)
    with part.open("a") as source:
        source.write("GRANT SELECT ON eventloom.audit TO PUBLIC;\n")
    assert "raise the version" in make(clone, "freeze", check=False).stderr
    assert frozen.read_text() == released
