"""Work on archived events costs by what it touches. A tenant without a past never looks for one."""

import pytest

from harness import wait_until

from .cases import Case, call, rows_of
from .cost import excesses, measure, quiet_server
from .store import SESSIONS

pytestmark = pytest.mark.slow

# The tenant `old` has the history, in streams of ten events. Both have appends with ids.
STORE = """
SET search_path = public, eventloom;
CREATE VIEW history AS
SELECT n AS position, 's' || n / 10 AS stream, 'Old' AS type, to_jsonb(n) AS data,
       ARRAY['common', 'tag-' || n] AS tags
FROM generate_series(1, {events}) n;
SELECT enable_multi_tenancy(), create_tenant('old'), create_tenant('young');
SELECT import_events(set_tenant('old'), 'history');
SELECT count(*) FROM unnest('{{old, young}}'::text[]) t, generate_series(1, {events} / 10) n,
                     append(set_tenant(t), 'a' || n, 0, 'id-' || n, '{{"type": "A"}}');
SELECT count(*) FROM append(set_tenant('old'), 'trimmed', 0, NULL, '[{{"type": "A"}}]');
SELECT truncate_stream('old', 'trimmed', 2, 'old');
"""

EVENT = """'{"type": "A"}'"""

# Those that either tenant can answer.
ORDINARY = [
    rows_of(f"append('a7', 0, 'id-7', {EVENT})"),
    rows_of(f"append('a7', 1, 'unused', {EVENT})"),
    rows_of(f"append('new', 0, 'unused', {EVENT})"),
    rows_of(f"""append_if('new', '{{"query": [{{"tags": ["absent"]}}]}}', NULL, {EVENT})"""),
    rows_of("read_stream('a7')"),
    rows_of("read_stream('absent')"),
    rows_of("load_stream('a7')"),
    rows_of("read_append('id-7')"),
    rows_of("read_append('absent')"),
    rows_of("read_log(100, 10)"),
    rows_of("read_log(max_count => 1, backward => true)"),
    rows_of("list_streams(max_count => 3)"),
    call("stream_version('a7'), first_version('a7'), head_offset()"),
]

ARCHIVED = ORDINARY + [
    rows_of("read_stream('s70')"),
    rows_of("""read_query('{"tags": ["tag-700"]}')"""),
    rows_of("""read_query('{"tags": ["common"]}', max_count => 10)"""),
    rows_of("""read_query('{"tags": ["common", "tag-700"]}')"""),
    rows_of("load_stream('trimmed')"),
    call("truncate_stream('old', 's70', 5, 'old')"),
    call("erase_stream('old', 's70', 'asked')"),
    call("""redact_events('old', '{"tags": ["tag-700"]}', '{/data}', 'asked')"""),
    Case("CALL archive_log('old', 1000000)", before=f"SELECT append('NEW', 0, NULL, {EVENT})"),
]

SCANS = """SELECT relname, seq_scan + idx_scan FROM pg_stat_user_tables
           WHERE relname IN ('archive_segments', 'archive_keys', 'archived_streams',
                             'removed_streams')"""


@pytest.fixture(scope="module")
def quiet():
    with quiet_server() as server:
        yield server
        assert server.take_faults() == []


def store(server, events, tenant):
    """A connection of an ordinary role, in the tenant. All that `old` has is archived."""
    db = server.create_database()
    role = db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {role}")
    db.execute(STORE.format(events=events), user=role)
    db.execute("CALL eventloom.archive_log('old', 1000000)", user=role)
    assert db.execute("SELECT DISTINCT tenant FROM eventloom.events") == [("young",)]
    db.execute("VACUUM ANALYZE")
    wait_until(lambda: not server.postgres.execute(SESSIONS, [db.name]), "the sessions to end")
    return db.connect(role, options=f"-c search_path=eventloom -c eventloom.tenant={tenant}")


def costs(server, events):
    """Without memory, since the cases share a session."""
    with store(server, events, "old") as conn:
        return {case: measure(conn, case)._replace(memory=0) for case in ARCHIVED}


def test_ten_times_the_archive(quiet, report):
    small, large = costs(quiet, 2000), costs(quiet, 20_000)
    report(", ".join(f"{small[case].buffers} then {large[case].buffers}" for case in ARCHIVED))
    assert all(cost.buffers > 0 for cost in small.values())
    assert [(case.statement, small[case], large[case]) for case in ARCHIVED
            if excesses(case, "events", small[case], large[case])] == []


def test_a_tenant_without_a_past_does_not_touch_its_neighbours(quiet):
    with store(quiet, 1000, "young") as conn:
        def scanned():
            before = dict(conn.execute(SCANS).fetchall())
            for case in ORDINARY:
                measure(conn, case)
            return {table for table, scans in conn.execute(SCANS) if scans > before[table]}

        assert scanned() == set()
        conn.execute("SET eventloom.tenant = 'old'")
        assert len(scanned()) == 4
