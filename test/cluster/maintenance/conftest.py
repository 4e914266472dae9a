import pytest

from .store import Store


@pytest.fixture
def store(db):
    """Tenant b must come through each test unchanged."""
    store = Store(db)
    before = store.log("b")
    yield store
    assert store.log("b") == before
