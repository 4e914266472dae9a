"""A reader sees each event exactly once, wherever maintenance is taking it."""

import pytest

from harness import Database

from .store import (APPEND, ARCHIVE, MAINTAIN, STREAMS, UNARCHIVE, Store, column, in_thread, rows,
                    value)

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
SOURCES = ["read_log(0, NULL)", "read_log(0, NULL, backward => true)", "read_stream('s1')",
           "read_stream('s1', backward => true)", """read_query('{"tags": ["k1"]}')""",
           """read_query('{"tags": ["k1"]}', backward => true)""",
           "all_events"]

# One statement, so one snapshot.
READ_ALL = "SELECT head_offset(), stream_version('s1'), " + ", ".join(
    f"ARRAY(SELECT tenant_offset FROM {source})" for source in SOURCES)


def check_reads(conn):
    """All ways to read agree, and each stream runs to its end. Returns the log's offsets."""
    [(head, version, log, back, stream, stream_back, tagged, tagged_back, viewed)] = rows(
        conn, READ_ALL)
    assert log == sorted(set(log)) == back[::-1] == sorted(viewed)
    assert stream == stream_back[::-1] == [n for n in log if n % STREAMS == 1]
    assert tagged == tagged_back[::-1] == [n for n in log if n % 3 == 1]
    assert version == len(range(1, head + 1, STREAMS))
    for rest in range(STREAMS):
        offsets = [n for n in log if n % STREAMS == rest]
        assert offsets == list(range(offsets[0], head + 1, STREAMS))
    return log


def churn(store, rounds):
    for turn in range(rounds):
        store.archive(700 + 900 * turn)
        store.admin.execute("CALL unarchive_log('a', %s)", [300 * turn])
    store.archive(1500)
    for count in (400, 250, 20):
        store.keep(count)
        store.admin.execute(MAINTAIN)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("call", [ARCHIVE, UNARCHIVE, MAINTAIN])
def test_before_during_and_after_a_step(store, level, call):
    store.fill(100)
    store.archive(40)
    store.keep(4)
    everything = list(range(1, 101))
    left = everything[80:] if call == MAINTAIN else everything
    with store.connect() as reader:
        reader.execute(f"BEGIN ISOLATION LEVEL {level}")
        assert check_reads(reader) == everything
        with store.stopped_in(call) as running:
            assert check_reads(reader) == check_reads(store.writer) == everything
        running.result(60)
        assert check_reads(reader) == (left if level == "READ COMMITTED" else everything)
        reader.execute("COMMIT")
        assert check_reads(reader) == left
    assert store.in_table() == {ARCHIVE: 0, UNARCHIVE: 100, MAINTAIN: 20}[call]


def read_during_churn(store, reader, level, rounds):
    running = in_thread(churn, store, rounds)
    last = set(range(1, 2501))
    while not running.done():
        reader.execute(f"BEGIN ISOLATION LEVEL {level}")
        first, second = check_reads(reader), check_reads(reader)
        reader.execute("COMMIT")
        assert set(second) <= set(first) <= last
        assert level == "READ COMMITTED" or first == second
        last = set(second)
    running.result()


@pytest.mark.parametrize("level", [LEVELS[0], *(pytest.param(level, marks=pytest.mark.slow)
                                                for level in LEVELS[1:])])
def test_while_maintenance_runs(store, level, soak):
    store.fill(2500)
    read_during_churn(store, store.writer, level, 100 if soak else 3)
    assert check_reads(store.writer) == list(range(2401, 2501))


@pytest.mark.slow
def test_on_a_standby(make_server):
    primary = make_server(max_standby_streaming_delay=-1)
    store = Store(primary.create_database())
    store.fill(2500)
    standby = primary.standby()
    with store.connect(db=Database(standby, store.db.name)) as reader:
        read_during_churn(store, reader, "REPEATABLE READ", 3)
        store.fill(1)  # a step's commit waits for no flush, and this one does
        primary.wait_for_replay(standby)
        assert check_reads(reader) == list(range(2401, 2502))


def test_pages_continue_across_steps(store):
    store.fill(90)
    seen = [0]
    for call in [ARCHIVE, UNARCHIVE, "CALL archive_log('a', 35)", "CALL unarchive_log('a', 33)",
                 "CALL archive_log('a', 60)", ARCHIVE, "CALL unarchive_log('a', 75)", UNARCHIVE]:
        store.admin.execute(call)
        seen += column(store.writer, "SELECT tenant_offset FROM read_log(%s, 12)", [seen[-1]])
    assert seen == list(range(91))


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("call", [ARCHIVE, MAINTAIN])
@pytest.mark.parametrize("archived", [0, 10])
def test_own_appends_after_unseen_ones_are_withheld(store, level, call, archived):
    """Even if the unseen events have left the table, and their rows are gone."""
    store.fill(10)
    store.archive(archived)
    store.keep(0)
    with store.connect() as reader:
        reader.execute(f"BEGIN ISOLATION LEVEL {level}")
        before = rows(reader, READ_ALL)
        store.fill(10)
        store.admin.execute(call)
        store.db.execute("VACUUM eventloom.events")
        assert rows(reader, APPEND, ["s1", None]) == [(5, 21, False)]
        assert rows(reader, READ_ALL)[0][:-1] == before[0][:-1]
        reader.execute("COMMIT")
    assert store.offsets() == (list(range(1, 22)) if call == ARCHIVE else [21])


@pytest.mark.parametrize("call", [ARCHIVE, MAINTAIN])
def test_own_appends_after_events_that_have_left_are_shown(store, call):
    store.fill(10)
    store.keep(0)
    with store.connect() as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        assert value(reader, "SELECT head_offset()") == 10
        store.admin.execute(call)
        assert rows(reader, APPEND, ["s1", None]) == [(3, 11, False)]
        assert column(reader, "SELECT tenant_offset FROM read_log()") == list(range(1, 12))
        assert column(reader, "SELECT tenant_offset FROM read_stream('s1')") == [1, 6, 11]


@pytest.mark.parametrize("call", [ARCHIVE, MAINTAIN])
@pytest.mark.parametrize("kept", [0, 1])
def test_a_long_tail_of_aborted_appends(store, call, kept):
    store.fill(50)
    store.keep(kept)
    for _ in range(2):
        with store.writer.transaction(force_rollback=True):
            store.writer.execute("""SELECT count(*) FROM generate_series(1, 3000) n,
                                    append('s' || n % 2, 'any', NULL, '{"type": "Lost"}')""")
        store.admin.execute(call)
    left = list(range(1 if call == ARCHIVE else 51 - STREAMS * kept, 51))
    assert store.offsets() == left
    assert column(store.writer, f"SELECT tenant_offset FROM {SOURCES[1]}") == left[::-1]
    assert rows(store.writer, "SELECT * FROM list_streams()") == [
        (f"s{n}", 10) for n in range(STREAMS)]
    assert rows(store.writer, APPEND, ["s1", None]) == [(11, 51, False)]
    assert store.offsets() == [*left, 51]
