"""Servers whose extension files a test may change."""

import shutil

import pytest

from harness import Installation, Server, Variant, release
from harness.build import PgConfig


@pytest.fixture(scope="session")
def git_history():
    if not release.is_available():
        pytest.skip(release.MISSING)


@pytest.fixture
def old_server(git_history, make_server):
    """A server that has only the release's files."""
    return make_server(release.install_release())


@pytest.fixture(scope="module")
def own_server():
    """A server with a copy of this checkout's files."""
    installation = Installation(PgConfig.find(), Variant.from_environment())
    release.install_checkout_over(installation)
    with Server(installation) as server:
        yield server
        assert server.take_faults() == []


@pytest.fixture
def scripts(own_server, tmp_path):
    """That server's extension directory. Our scripts in it are put back after the test."""
    directory = own_server.installation.sharedir / "extension"
    for script in directory.glob("eventloom*.sql"):
        shutil.copy(script, tmp_path)
    yield directory
    for script in directory.glob("eventloom*.sql"):
        script.unlink()
    shutil.copytree(tmp_path, directory, dirs_exist_ok=True)
    directory.chmod(0o755)
