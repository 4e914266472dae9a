"""The validator, tenant_stats and shard_readiness on logs with archived and removed events."""

import pytest

FILL = """
    SELECT count(*) FROM generate_series(0, %(events)s - 1) n,
    eventloom.append(eventloom.set_tenant(%(tenant)s), 's' || n %% 4, 'any', NULL,
                     jsonb_build_object('type', 'T', 'data', n, 'tags', jsonb_build_array('t')))"""
STATS = """SELECT events, archived_events, removed_events, recent_events
           FROM eventloom.tenant_stats WHERE tenant = 'a'"""


class Store:
    """Tenant "a" has four streams that take turns. Nothing may be found in "b"."""

    def __init__(self, db):
        self.db, self.admin = db, db.connect(db.create_role("eventloom_admin"))
        self.admin.execute("""SELECT eventloom.enable_multi_tenancy(),
                                     eventloom.create_tenant('a'), eventloom.create_tenant('b')""")
        self.fill(20, "b")
        self.admin.execute("CALL eventloom.archive_log('b', 10)")

    def fill(self, events, tenant="a"):
        self.db.execute(FILL, {"events": events, "tenant": tenant})

    def archive(self, up_to):
        self.admin.execute("CALL eventloom.archive_log('a', %s)", [up_to])

    def truncate(self, before, *streams):
        for stream in streams:
            self.admin.execute("SELECT eventloom.truncate_stream('a', %s, %s, 'old')",
                               [stream, before])

    def row(self, query):
        return self.admin.execute(query).fetchone()

    def findings(self, *damage):
        """The rules that are broken after the damage, which is then undone."""
        with self.db.connect(autocommit=False) as conn:
            for statement in damage:
                assert conn.execute(statement.replace("@", "eventloom.")).rowcount, statement
            conn.execute(f"SET ROLE {self.admin.info.user}")
            found = conn.execute("SELECT rule, object FROM eventloom.validate_tenancy()").fetchall()
            assert len(conn.execute("TABLE eventloom.tenant_stats").fetchall()) > 0
            conn.rollback()
        assert {tenant for _, tenant in found} <= {'tenant "a"'}
        return {rule for rule, _ in found}


@pytest.fixture
def store(db):
    return Store(db)


def delete(table, condition="true"):
    return f"DELETE FROM @{table} WHERE tenant = 'a' AND {condition}"


def change_segment(change, last_offset):
    return (f"UPDATE @archive_segments SET {change} "
            f"WHERE tenant = 'a' AND last_offset = {last_offset}")


def test_a_log_validates_at_every_stage(store):
    store.fill(40)
    store.db.execute("""SELECT eventloom.set_tenant('a');
        SELECT eventloom.save_snapshot('s0', 10, '1'), eventloom.save_snapshot('s1', 2, '1')""")
    for stage in (lambda: store.archive(15), lambda: store.truncate(3, "s1"),
                  lambda: store.truncate(11, "s3"), lambda: store.archive(40),
                  lambda: store.truncate(11, "s0", "s1", "s2")):
        stage()
        assert store.findings() == set()
    store.db.execute("""SELECT eventloom.set_tenant('a');
                        SELECT eventloom.create_projection('mailer', 1, mode => 'external');
                        SELECT eventloom.save_checkpoint('mailer', 1, 0, 40)""")
    assert store.findings() == set()
    assert store.findings("UPDATE @checkpoints SET tenant_offset = 41 WHERE tenant = 'a'") == {
        "checkpoint_beyond_head"}
    assert store.findings("UPDATE @snapshots SET stream_version = 11") == {"snapshot_without_event"}
    assert store.findings(delete("tenants")) == {"tenant_missing"}
    assert "archive_damaged" in store.findings(delete("log_starts"))


def test_any_event_deleted_by_hand_from_a_short_log_is_found(store):
    store.fill(30)
    store.archive(8)
    store.truncate(6, "s1")
    for (offset,) in store.db.execute("""SELECT tenant_offset FROM eventloom.events
                                         WHERE tenant = 'a' AND tenant_offset < 30"""):
        assert store.findings(delete("events", f"tenant_offset = {offset}")) == {"events_missing"}
    assert store.findings(delete("event_tags", "tenant_offset < 18")) == {"tags_missing"}
    assert store.findings(delete("archive_segments")) == {"events_missing"}


def test_damage_to_a_long_log_is_found(store):
    store.fill(4000)
    store.archive(3000)
    assert store.findings() == set()
    for last in (1000, 2000, 3000):
        assert store.findings(delete("archive_segments", f"last_offset = {last}")) >= {
            "events_missing"}
        for change in ("body = set_byte(body, 20, get_byte(body, 20) # 1)", "format = 99"):
            assert store.findings(change_segment(change, last)) == {"archive_damaged"}
    for damage in (delete("archive_keys"), delete("archived_streams"),
                   "UPDATE @archive_keys SET entries = 'nonsense' WHERE tenant = 'a'"):
        assert store.findings(damage) == {"archive_damaged"}

    # Too many events are left among the removed ones to be counted.
    store.truncate(1001, "s1")
    assert store.findings() == set()
    assert store.findings(delete("events", "tenant_offset BETWEEN 3400 AND 3410")) == {
        "events_missing"}
    assert "events_missing" in store.findings(delete("archive_segments", "last_offset = 1000"))


def test_the_counts_follow_archiving_and_removal(store):
    store.fill(40)
    [(last,)] = store.db.execute("SELECT max(recorded_at) FROM eventloom.events")
    store.archive(16)
    assert store.row(STATS) == (40, 16, 0, 40)
    store.truncate(7, "s1")
    assert store.row(STATS) == (40, 12, 6, 40)
    store.archive(40)
    assert store.row(STATS) == (40, 34, 6, 40)
    sizes = "SELECT last_event_at, estimated_bytes, archive_bytes FROM eventloom.tenant_stats " \
            "WHERE tenant = 'a'"
    at, estimated, archived = store.row(sizes)
    assert at == last and estimated == archived > 0
    store.truncate(11, "s0", "s1", "s2", "s3")
    assert store.row(STATS) == (40, 0, 40, 0) and store.row(sizes)[1] < 200


@pytest.mark.parametrize("old", [0, 7, 20, 21, 33, 40])
def test_recent_events_are_counted_on_either_side_of_the_archive_s_end(store, old):
    store.fill(40)
    store.db.execute("""UPDATE eventloom.events SET recorded_at = recorded_at - interval '2 days'
                        WHERE tenant = 'a' AND tenant_offset <= %s""", [old])
    store.archive(20)
    assert store.row(STATS)[3] == 40 - old
    store.truncate(old // 4 + 1, "s0", "s1", "s2", "s3")
    assert store.row(STATS)[3] == 40 - old


def test_shard_readiness_weighs_what_is_stored(store):
    store.fill(2000)
    store.fill(2000, "b")
    shares = "SELECT data_share, write_share FROM eventloom.shard_plan WHERE tenant = 'a'"
    store.archive(2000)
    store.admin.execute("SELECT eventloom.shard_readiness(2)")
    data, writes = store.row(shares)
    assert 0 < data < 0.2 and writes == pytest.approx(0.5, abs=0.01)
