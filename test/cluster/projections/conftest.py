import pytest

from harness import Server

from .serving import PRELOADED


@pytest.fixture(scope="module")
def serving():
    with Server(**PRELOADED) as shared:
        yield shared


@pytest.fixture
def served(serving):
    """A fresh database on a server with background workers."""
    database = serving.create_database()
    yield database
    database.drop()
    assert serving.take_faults() == []
