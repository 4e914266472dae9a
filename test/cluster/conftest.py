"""Fixtures for the cluster tests. test/harness/__init__.py shows what the objects can do.

A test fails if a server that it used logged a crash or a leak; see Server.take_faults().

An unmarked test runs in `make test`, one marked `slow` in `make test-all`, and one marked `soak` in
`make soak`. A test that takes the `soak` fixture runs in `make soak` as well as in its own tier,
and sizes its work by it.
"""

import os

import pytest

from harness import BUILD, Server
from harness.suites import TIERS

os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(BUILD / "hypothesis"))


def pytest_addoption(parser):
    parser.addoption("--tier", choices=TIERS, default="both",
                     help="the tests to run; both is quick and slow")


def tiers_of(item):
    if item.get_closest_marker("soak"):
        return {"soak"}
    tiers = {"both", "slow" if item.get_closest_marker("slow") else "quick"}
    return tiers | {"soak"} if "soak" in item.fixturenames else tiers


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        return config.option.tier in tiers_of(item)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session")
def soak(request):
    """True in `make soak`."""
    return request.config.option.tier == "soak"


@pytest.fixture
def report(request, soak):
    """Takes a line of figures, which `make soak` prints at its end."""
    return lambda line: request.node.user_properties.append(("figures", line)) if soak else None


def pytest_terminal_summary(terminalreporter):
    for result in terminalreporter.getreports("passed"):
        for _, line in result.user_properties:
            terminalreporter.write_line(f"{result.head_line}: {line}")


@pytest.fixture(scope="session")
def server():
    """The server that tests share. To stop or reconfigure a server, use make_server."""
    with Server() as shared:
        yield shared


@pytest.fixture
def db(server):
    """A fresh database with the extension, on the shared server."""
    database = server.create_database()
    yield database
    database.drop()


@pytest.fixture
def make_server():
    """Starts private servers for this test; takes the arguments of Server."""
    servers = []

    def make(*arguments, **settings):
        servers.append(Server(*arguments, **settings))
        return servers[-1]

    yield make
    for private in servers:
        private.close()
    fail_on_faults(servers)


@pytest.fixture(autouse=True)
def check_shared_server(request):
    shared = [request.getfixturevalue("server")] if "server" in request.fixturenames else []
    yield
    fail_on_faults(shared)


def fail_on_faults(servers):
    for checked in servers:
        if faults := checked.take_faults():
            pytest.fail("\n".join([*faults, "The log ends:", checked.log_text()[-3000:]]), False)
