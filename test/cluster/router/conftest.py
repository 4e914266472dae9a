"""Three servers on loopback: the router's, "east" and "west".

Most of the slow tests here run on the system's PostgreSQL only, for lack of time.
"""

from pathlib import Path

import pytest

from harness import Server
from harness.fleet import Fleet, router_is_available, target_server
from harness.marks import runs_once


def pytest_collection_modifyitems(items):
    for item in items:
        if (item.path.is_relative_to(Path(__file__).parent) and item.get_closest_marker("slow")
                and not item.get_closest_marker("every_version")):
            item.add_marker(runs_once)


@pytest.fixture(scope="package")
def servers():
    if not router_is_available():
        pytest.skip("dblink is not installed")
    with Server() as home, target_server() as east, target_server() as west:
        yield home, east, west


@pytest.fixture
def fleet(servers):
    """A fresh routing database. A test may stop the targets; they are started again."""
    home, east, west = servers
    made = Fleet(home, east=east, west=west)
    yield made
    for server in servers:
        if not server.running:
            server.start()
    made.router.drop()
    assert not [fault for server in servers for fault in server.take_faults()]
