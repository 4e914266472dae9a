"""Places in the log are found without a scan. Large events are redacted and upcast in batches."""

import pytest

from harness import Variant
from harness.memory import memory_growth

from .cost import count, quiet_server

pytestmark = pytest.mark.slow

# One event a minute, after those of a neighbour.
STORE = """
CREATE VIEW history AS
SELECT n AS position, 's' || n % 10 AS stream, 'Old' AS type, ARRAY['all'] AS tags,
       jsonb_build_object('n', n, 'text', repeat('x', {size})) AS data,
       timestamptz '2001-01-01 00:00Z' + n * interval '1 min' AS recorded_at
FROM generate_series(1, {events}) n;
CREATE VIEW short_history AS TABLE history LIMIT 100;
CREATE FUNCTION same(data jsonb) RETURNS jsonb IMMUTABLE RETURN data || '{{}}';
CREATE FUNCTION number(data jsonb) RETURNS jsonb IMMUTABLE RETURN data -> 'n';
SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a'), eventloom.create_tenant('b');
SELECT eventloom.import_events('b', 'short_history'), eventloom.import_events('a', 'history');
SELECT eventloom.create_upcaster('Old', 'Newer', 'same'),
       eventloom.create_upcaster('Newer', 'Newest', 'number');
"""


@pytest.fixture(scope="module")
def quiet():
    with quiet_server() as server:
        yield server
        assert server.take_faults() == []


def store(server, events, size):
    """Returns a function that connects as an ordinary role."""
    db = server.create_database()
    role = db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {role}")
    db.execute(STORE.format(events=events, size=size), user=role)
    db.execute("VACUUM ANALYZE")
    return lambda: db.connect(role, options="-c search_path=eventloom -c eventloom.tenant=a")


def buffers_of_lookups(server, events):
    third = events // 3
    lookups = {
        f"offset_at(timestamptz '2001-01-01 00:00Z' + interval '{third} min')": third,
        "offset_at('-infinity')": 0,
        "offset_at('infinity')": events,
        "tenant_offset FROM read_log(max_count => 1, backward => true)": events,
        f"tenant_offset FROM read_log(0, 1, {third}, backward => true)": third,
        "tenant_offset FROM read_log(0, 1, tags => '{all}', backward => true)": events,
        """tenant_offset FROM read_query('{"tags": ["all"]}', 0, 1, backward => true)""": events,
    }
    with store(server, events, 10)() as conn:
        for lookup, offset in lookups.items():
            assert conn.execute(f"SELECT {lookup}").fetchall() == [(offset,)], lookup

        # The least of several, since a session that has ended may still report its counts.
        return [min(count(conn, f"SELECT {lookup}")[0] for _ in range(3)) for lookup in lookups]


def test_a_place_costs_at_most_twice_the_buffers_at_ten_times_the_events(quiet, report):
    small, large = (buffers_of_lookups(quiet, events) for events in (3000, 30_000))
    report(f"{small}, then {large}")
    assert all(0 < after <= 2 * before for before, after in zip(small, large)), (small, large)


@pytest.mark.skipif(Variant.from_environment() != Variant(), reason="memory is reused late")
def test_memory_does_not_follow_the_size_of_what_is_upcast_or_redacted(quiet, report):
    """The events hold 200 MB."""
    events = 2000
    connect = store(quiet, events, 100_000)
    for statement, megabytes in [
        ("SELECT count(*) FROM read_log(0, NULL) WHERE jsonb_typeof(data) = 'number'", 10),
        ("""SELECT count(*) FROM read_query('{"types": ["Newest"]}', backward => true)""", 10),
        ("""SELECT redact_events('a', '{"tags": ["all"]}', '{/data/n}', 'asked')""", 80),
    ]:
        with connect() as conn:
            cursor = conn.cursor()
            growth = memory_growth(conn.info.backend_pid, lambda: cursor.execute(statement))
            assert cursor.fetchone() == (events,)
        report(f"{growth / 2**20:.1f} MB for {statement}")
        assert growth < megabytes * 2**20, statement
