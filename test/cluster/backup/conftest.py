import pytest

from .shop import Shop, contents


@pytest.fixture
def shop(db):
    """Whatever a test does to acme, globex stays as it was."""
    made = Shop(db)
    before = contents(db, "globex")
    yield made
    after = contents(db, "globex")
    assert {table: after[table] for table in before} == before
