"""The update neither rewrites nor reads the events, so its cost does not follow their number."""

import pytest

from harness import release

from .old_store import add_and_drop_columns
from .versions import version

pytestmark = pytest.mark.slow

FILL = """
    SELECT count(*) FROM generate_series(1, %s / 100) s, eventloom.append('s' || s, 0, s,
        (SELECT jsonb_agg(jsonb_build_object('type', 'A', 'tags', jsonb_build_array('t' || n)))
         FROM generate_series(1, 100) n))"""

# The tables that grow with the events, their TOAST tables, and the indexes of both.
STORAGE = """
    WITH tables AS (SELECT unnest(ARRAY[oid, reltoastrelid]) AS oid FROM pg_class
                    WHERE oid IN ('eventloom.events'::regclass, 'eventloom.event_tags'::regclass))
    SELECT oid, relfilenode FROM pg_class
    WHERE oid IN (TABLE tables UNION SELECT indexrelid FROM pg_index JOIN tables ON indrelid = oid)
    ORDER BY 1"""

# What this transaction has read of anything but the system catalogs.
BUFFERS = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE oid >= 16384"


def filled(server, events):
    db = server.create_database()
    db.execute(FILL, [events])
    add_and_drop_columns(db)
    return db


def buffers_of_update(db):
    storage = db.execute(STORAGE)
    # Parallel workers would count their reads elsewhere.
    with db.connect(autocommit=False, options="-c max_parallel_workers=0") as conn:
        conn.execute("ALTER EXTENSION eventloom UPDATE")
        [(buffers,)] = conn.execute(BUFFERS)
        conn.execute("SELECT count(data) FROM eventloom.events")
        assert conn.execute(BUFFERS).fetchone()[0] > buffers, "a scan is counted"
    assert version(db) != release.VERSION
    assert db.execute(STORAGE) == storage
    return buffers


def test_the_update_touches_as_many_buffers_in_a_large_store(old_server):
    small, large = filled(old_server, 1000), filled(old_server, 30_000)
    release.install_checkout_over(old_server.installation)
    assert buffers_of_update(large) == buffers_of_update(small)
