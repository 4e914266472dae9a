"""A consumer whose position is no longer in the log gets LM011, however the log was rewound."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Database, raises_sqlstate, wait_until, wait_until_blocked

USES = [
    "read_log(%(offset)s, after_event_id => %(id)s)",
    "read_log(%(offset)s, types => '{Absent}', after_event_id => %(id)s)",
    "read_log(%(offset)s, backward => true, after_event_id => %(id)s)",
    """read_query('{"tags": ["t"]}', %(offset)s, after_event_id => %(id)s)""",
    "wait_for_events(%(offset)s, '0 s', after_event_id => %(id)s)",
    "wait_for_projection('mailer', 1, %(offset)s, '0 s', after_event_id => %(id)s)",
]
WAITS = [use.replace("'0 s'", "'60 s'") for use in USES if use.startswith("wait")]


class Store:
    """acme and globex have two events each. `kept` is acme's position after those."""

    def __init__(self, db):
        self.db = db
        self.role = db.create_role("eventloom_writer", "eventloom_service")
        db.execute("""SELECT eventloom.enable_multi_tenancy();
                      SELECT eventloom.create_tenant('acme'), eventloom.create_tenant('globex'),
                             eventloom.create_projection('mailer', 1, mode => 'external')""")
        self.bystander, self.kept = self.append(2, "globex"), self.append(2)

    def connect(self, tenant="acme"):
        return self.db.connect(self.role, options=f"-c eventloom.tenant={tenant}")

    def append(self, count, tenant="acme"):
        """Returns the position of the last."""
        with self.connect(tenant) as conn:
            for _ in range(count):
                offset, event_id = conn.execute("""
                    SELECT tenant_offset, event_id
                    FROM eventloom.append('s', 'any', NULL, '{"type": "A", "tags": ["t"]}')
                    """).fetchone()
        return {"offset": offset, "id": event_id}

    def assert_good(self, position, tenant="acme"):
        with self.connect(tenant) as conn:
            for use in USES:
                conn.execute(f"SELECT * FROM eventloom.{use}", position)

    def assert_lost(self, position, head, containing):
        with self.connect() as conn:
            for use in USES + WAITS:
                with raises_sqlstate("LM011", containing) as raised:
                    conn.execute(f"SELECT * FROM eventloom.{use}", position)
                assert raised.error.diag.message_detail == (
                    f"offset={position['offset']} head={head}")

    def assert_rewound(self, lost):
        """The log ends at `kept`. Offset 4 is refused before and after it is given out again."""
        self.assert_lost(lost, 2, "has no event")
        self.append(3)
        self.assert_lost(lost, 5, "has another event")
        self.assert_good(self.kept)
        self.assert_good(self.bystander, "globex")

        def offsets(use, position):
            return self.connect().execute(
                f"SELECT array_agg(tenant_offset) FROM eventloom.{use}", position).fetchone()[0]

        assert offsets(USES[0], self.kept) == [3, 4, 5]
        # Without the id, the consumer would pass over two events and never know.
        assert offsets(USES[0], {**lost, "id": None}) == [5]


@pytest.mark.slow
def test_point_in_time_recovery(make_server):
    primary = make_server(wal_keep_size="1GB")
    store = Store(primary.create_database())
    # A stopped standby is a base backup.
    recovered = primary.standby()
    recovered.stop()
    store.db.execute("SELECT pg_create_restore_point('before')")
    lost = store.append(2)
    store.assert_good(lost)
    primary.stop()

    (recovered.data / "standby.signal").rename(recovered.data / "recovery.signal")
    recovered.restart(restore_command=f"cp {primary.data}/pg_wal/%f %p", primary_conninfo="",
                      recovery_target_name="before", recovery_target_action="promote")
    wait_until(lambda: not recovered.postgres.value("SELECT pg_is_in_recovery()"))
    assert 'recovery stopping at restore point "before"' in recovered.log_text()
    store.db = Database(recovered, store.db.name)
    store.assert_rewound(lost)


@pytest.mark.slow
def test_failover_to_a_standby_that_lags(make_server):
    primary = make_server()
    store = Store(primary.create_database())
    standby = primary.standby()
    standby.restart(primary_conninfo="")
    lost = store.append(2)
    primary.kill()

    store.db = Database(standby, store.db.name)
    store.assert_good(store.kept)
    store.assert_lost(lost, 2, "may just be behind")
    standby.promote()
    store.assert_lost(lost, 2, "Go back")
    store.assert_rewound(lost)


@pytest.fixture
def store(db):
    """It has an export of acme that ends at `kept`."""
    made = Store(db)
    made.keeper = db.connect(db.create_role("eventloom_admin"))
    made.keeper.execute("CREATE TEMP TABLE backup AS SELECT eventloom.export_tenant('acme') record")
    return made


def test_restore_tenant(store):
    lost = store.append(2)
    store.assert_good(lost)
    store.keeper.execute("CALL eventloom.restore_tenant('acme', 'backup')")
    store.assert_rewound(lost)


@pytest.mark.parametrize("wait", WAITS, ids=["events", "projection"])
def test_a_restore_ends_a_wait_that_had_begun(store, wait):
    lost, consumer = store.append(2), store.connect()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(consumer.execute, f"SELECT eventloom.{wait}", lost)
        wait_until_blocked(consumer, "Extension")
        store.keeper.execute("CALL eventloom.restore_tenant('acme', 'backup')")
        with raises_sqlstate("LM011"):
            waiting.result(timeout=30)


def test_erasure_and_redaction_rewind_nothing(store):
    store.keeper.execute("SELECT eventloom.redact_events('acme', NULL, NULL, 'asked', 's', '{t}')")
    store.assert_good(store.kept)
    store.keeper.execute("SELECT eventloom.erase_stream('acme', 's', 'asked')")
    store.assert_good(store.kept)


def test_another_tenant_s_position_is_none_of_this_log(store):
    store.assert_lost(store.bystander, 2, "has another event")
