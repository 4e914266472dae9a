"""Three servers on loopback: the router's, "east" and "west"."""

import pytest

from harness import Server
from harness.fleet import Fleet, router_is_available, target_server


@pytest.fixture(scope="package")
def servers():
    if not router_is_available():
        pytest.skip("PL/Proxy or dblink is not installed")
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
