"""A damaged or missing row of the archive is an error that names it, and never a wrong answer."""

import psycopg
import pytest

from harness import raises_sqlstate

from .store import APPEND, UNARCHIVE, column, rows, value

SEGMENTS = "eventloom.archive_segments"
KEYS = "eventloom.archive_keys"
NAMES = {1000: 'offsets 1 to 1000 of tenant "a"', 2000: 'offsets 1001 to 2000 of tenant "a"',
         2100: 'offsets 2001 to 2100 of tenant "a"'}


@pytest.mark.parametrize("change", [
    "body = set_bit(body, 800, 1 - get_bit(body, 800))", "body = substr(body, 1, 50)", "body = ''",
    "body = set_byte(body, 1, 1 - get_byte(body, 1))", "events = events - 1", "bytes = bytes + 4",
    "checksum = checksum # 1", "format = 0"])
def test_a_damaged_segment(store, change):
    store.fill(30)
    before = store.log()
    store.archive(20)
    store.db.execute(f"CREATE TABLE saved AS TABLE {SEGMENTS}; UPDATE {SEGMENTS} SET {change}")
    for conn, query in [(store.writer, "SELECT read_log()"), (store.writer, "TABLE all_events"),
                        (store.writer, "SELECT read_stream('s1')"),
                        (store.writer, "SELECT read_append('id1')"),
                        (store.admin, "SELECT erase_stream('a', 's1', 'asked')"),
                        (store.admin, "SELECT export_tenant('a')"), (store.admin, UNARCHIVE)]:
        with raises_sqlstate("XX001", 'offsets 1 to 20 of tenant "a" is damaged'):
            conn.execute(query)
    assert rows(store.writer, APPEND, ["s1", "new"]) == [(7, 31, False)]
    assert value(store.writer, "SELECT count(*) FROM read_log(20)") == 11

    store.db.execute(f"DELETE FROM {SEGMENTS}; INSERT INTO {SEGMENTS} TABLE saved")
    assert store.log()[:30] == before


def test_a_later_format(store):
    store.fill(20)
    store.archive()
    store.db.execute(f"UPDATE {SEGMENTS} SET format = 2")
    with raises_sqlstate("0A000", 'offsets 1 to 20 of tenant "a" has format 2'):
        store.log()


@pytest.mark.parametrize("last", NAMES)
def test_a_missing_segment(store, last):
    store.fill(2100)
    store.archive()
    store.db.execute(f"DELETE FROM {SEGMENTS} WHERE last_offset = %s", [last])
    for query in ["SELECT read_log(0, NULL)", "SELECT read_log(0, NULL, backward => true)"]:
        with raises_sqlstate("XX001", f"{NAMES[last]} is missing"):
            store.writer.execute(query)
    for query in ["SELECT read_stream('s1')", f"SELECT read_append('id{last}')",
                  """SELECT read_query('{"tags": ["k1"]}')"""]:
        with raises_sqlstate("XX001", 'tenant "a"'):
            store.writer.execute(query)
    with raises_sqlstate("XX001", f"{NAMES[last]} is missing"):
        store.admin.execute(UNARCHIVE)
    with raises_sqlstate("XX001", f"{NAMES[last]} is missing"):
        store.log()


# Between them, these look at every key of a store of 300 events.
LOOK_UPS = [
    "SELECT e::text FROM generate_series(1, 300) n, read_append('id' || n) e",
    *(f"SELECT e::text FROM read_stream('s{n}', backward => {back}) e"
      for n in range(5) for back in (False, True)),
    *(f"""SELECT e::text FROM read_query('{{"tags": ["k{n}"]}}', backward => {back}) e"""
      for n in range(3) for back in (False, True))]


@pytest.mark.parametrize("change", [
    f"DELETE FROM {KEYS}", f"UPDATE {KEYS} SET entries = substr(entries, 2)",
    f"UPDATE {KEYS} SET entries = set_bit(entries, 9, 1 - get_bit(entries, 9))"],
    ids=["missing", "short", "flipped"])
def test_each_row_of_keys(store, change):
    store.fill(300)
    store.archive()
    answers = [column(store.writer, query) for query in LOOK_UPS]
    bounds = store.db.execute(f"SELECT bound FROM {KEYS}")
    assert len(bounds) > 10
    with store.connect("postgres") as conn:
        for bound, in bounds:
            with conn.transaction(force_rollback=True):
                conn.execute(f"{change} WHERE bound = %s", [bound])
                conn.execute(f"SET LOCAL ROLE {store.writer_role}")
                errors = []
                for query, answer in zip(LOOK_UPS, answers):
                    try:
                        with conn.transaction():
                            assert column(conn, query) == answer
                    except psycopg.errors.DataCorrupted as error:
                        errors.append(str(error))
                assert errors
                assert all('tenant "a"' in error and bound.hex() in error for error in errors)


@pytest.mark.parametrize("vacuumed", [False, True])
def test_a_retry_without_any_keys_is_not_stored_again(store, vacuumed):
    """Once vacuumed, the index leads straight to the keys of the next tenant."""
    store.writer.execute(APPEND, ["s", "once"])
    store.archive()
    store.admin.execute("CALL archive_log('b', 20)")
    store.db.execute(f"DELETE FROM {KEYS} WHERE tenant = 'a'")
    if vacuumed:
        store.db.execute(f"VACUUM FULL {KEYS}")
    with raises_sqlstate("XX001", 'keys of tenant "a"'):
        store.writer.execute(APPEND, ["s", "once"])
    store.writer.execute(APPEND, ["s", None])
    with raises_sqlstate("XX001", 'keys of tenant "a"'):
        store.archive()


def test_keys_stay_whole_while_rows_come_and_go(store):
    store.fill(300)
    answers = [column(store.writer, query) for query in LOOK_UPS]
    for up_to, after in [(300, 290), (300, 100), (120, 3), (300, 1), (50, 0)]:
        store.archive(up_to)
        store.admin.execute("CALL unarchive_log('a', %s)", [after])
        assert [column(store.writer, query) for query in LOOK_UPS] == answers
    assert store.db.value(f"SELECT count(*) FROM {KEYS}") == 0
