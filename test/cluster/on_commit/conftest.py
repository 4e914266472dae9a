import pytest

from .shop import Shop


@pytest.fixture
def shop(db):
    return Shop(db)
