"""A streaming standby, its promotion, and logical replication of the extension's tables."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg import sql

import sample_store
from harness import Database, raises_sqlstate, wait_until, wait_until_blocked

EVENT = """'{"type": "A"}'"""
WRITES = [
    f"SELECT eventloom.append('s', 'any', NULL, {EVENT})",
    f"""SELECT eventloom.append_if('s', '{{"query": [{{"tags": ["t"]}}]}}', NULL, {EVENT})""",
    """SELECT eventloom.append_many(NULL,
           '[{"stream": "s", "expected": "any", "events": {"type": "A"}}]')""",
    "SELECT eventloom.close_stream('order-1', 'any')",
    "SELECT eventloom.erase_stream('acme', 'order-1', 'asked to')",
    "SELECT eventloom.import_events('globex', 'app.history')",
    "SELECT eventloom.create_tenant('late')",
    "SELECT eventloom.suspend_tenant('acme')",
    "SELECT eventloom.save_snapshot('order-1', 2, '{}')",
    "SELECT eventloom.save_checkpoint('mailer', 1, 2, 3)",
    "SELECT eventloom.claim_tenant('mailer', 1)",
    "SELECT eventloom.create_projection('late', 1, mode => 'external')",
    "CALL eventloom.run_projections()",
    "SELECT eventloom.truncate_stream('acme', 'order-1', 1, 'old')",
    "SELECT eventloom.set_expiry('order-', '1 day')",
    "SELECT eventloom.drop_expiry('session-')",
    "SELECT eventloom.set_archiving('1 day', 'acme')",
    "CALL eventloom.archive_log('acme', 1000)",
    "CALL eventloom.unarchive_log('acme')",
    "CALL eventloom.run_maintenance()",
]


def test_standby_and_promotion(make_server):
    primary = make_server()
    standby = primary.standby()
    db, copy = sample_store.create(primary), Database(standby, "store")
    primary.wait_for_replay(standby)
    sample_store.check_reads(copy, sample_store.Expected.of(db))

    survivor = copy.connect(options="-c eventloom.tenant=acme")
    for write in WRITES:
        with raises_sqlstate("25006"):
            survivor.execute(write)

    last = sample_store.append(db, "order-2")
    expected = sample_store.Expected.of(db)
    primary.wait_for_replay(standby)
    primary.kill()
    standby.promote()
    sample_store.check_reads(copy, expected)
    assert survivor.execute(
        f"SELECT tenant_offset FROM eventloom.append('s', 0, NULL, {EVENT})").fetchall() == [
            (last + 1,)]
    sample_store.check_writes(copy)


@pytest.mark.slow
def test_a_waiting_consumer_on_a_standby_sees_an_append(make_server):
    """No commit happens there to wake it."""
    primary = make_server()
    db = primary.create_database()
    consumer = primary.standby().connect(db.name)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(consumer.execute, "SELECT eventloom.wait_for_events(0, '60 s')")
        wait_until_blocked(consumer, "Extension")
        db.execute(WRITES[0])
        assert waiting.result(timeout=50).fetchall() == [(1,)]


@pytest.mark.slow
def test_workers_take_over_after_promotion(make_server):
    primary = make_server()
    db = sample_store.create(primary)
    head = db.value("SELECT eventloom.head_offset()", user="clerk")
    standby = primary.standby(shared_preload_libraries="eventloom")
    primary.wait_for_replay(standby)
    primary.kill()
    standby.promote()
    sample_store.check_projections(Database(standby, db.name), head)


def subscribe(source, target):
    """Set the target up as docs/operations.md does. Return a function that waits for it."""
    source.execute("CREATE PUBLICATION store FOR TABLES IN SCHEMA eventloom, app")
    target.execute(sql.SQL("CREATE SUBSCRIPTION store CONNECTION {} PUBLICATION store").format(
        source.conninfo()))
    wait_until(lambda: target.value("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"),
               "the first copy")

    def catch_up():
        written = source.value("SELECT pg_current_wal_lsn()::text")
        wait_until(lambda: source.execute(
            "SELECT 1 FROM pg_stat_replication WHERE replay_lsn >= %s::pg_lsn", [written]),
            "the subscriber")

    return catch_up


@pytest.fixture
def publisher_and_subscriber(make_server):
    """A store with the application's tables, and its schema on a server that has workers."""
    source = make_server(wal_level="logical", wal_writer_delay="10ms").create_database()
    sample_store.create_roles(source.server)
    sample_store.create_tables(source)
    subscriber = make_server(wal_writer_delay="10ms", wal_receiver_status_interval="1s",
                             shared_preload_libraries="eventloom")
    sample_store.copy_roles(source.server, subscriber)
    target = subscriber.create_database(extension=False)
    target.psql(source.server.run("pg_dump", "--schema-only", source.name).stdout)
    return source, target


@pytest.mark.slow
@pytest.mark.parametrize("filled", ["before", "after"])
def test_logical_replication_and_cut_over(filled, publisher_and_subscriber):
    source, target = publisher_and_subscriber
    if filled == "before":
        sample_store.fill(source)
    catch_up = subscribe(source, target)
    if filled == "after":
        sample_store.fill(source)
    sample_store.append(source, "order-2")
    catch_up()
    sample_store.check_reads(target, sample_store.Expected.of(source))

    target.execute("DROP SUBSCRIPTION store")
    sample_store.check_writes(target)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["streaming", "logical"])
def test_open_sessions_on_a_replica_follow_mode_and_grants(kind, make_server, request):
    """Sessions cache both, and no eventloom function runs on the replica to tell them."""
    if kind == "logical":
        source, target = request.getfixturevalue("publisher_and_subscriber")
        catch_up = subscribe(source, target)
    else:
        source = make_server().create_database()
        sample_store.create_roles(source.server)
        target = Database(source.server.standby(), source.name)

        def catch_up():
            source.server.wait_for_replay(target.server)

    session = target.connect("clerk")

    def tenant_after(change):
        source.execute(change)
        catch_up()
        return session.execute("SELECT eventloom.current_tenant()").fetchone()[0]

    assert tenant_after("SELECT") == "default"
    with raises_sqlstate("LM003"):
        tenant_after("SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('acme')")
    assert tenant_after("SELECT eventloom.grant_tenant('acme', 'clerk')") == "acme"
    session.execute("SET eventloom.tenant = acme")
    with raises_sqlstate("LM004"):
        tenant_after("SELECT eventloom.revoke_tenant('acme', 'clerk')")


@pytest.mark.slow
def test_how_an_erasure_looks_to_logical_decoding(make_server):
    db = make_server(wal_level="logical").create_database()
    db.execute("""SELECT eventloom.append('s', 0, NULL,
                                          '{"type": "A", "data": {"secret": 1}, "tags": ["t"]}');
                  SELECT eventloom.save_snapshot('s', 1, '{"secret": 1}')""")
    db.execute("SELECT pg_create_logical_replication_slot('cdc', 'test_decoding')")
    db.execute("SELECT eventloom.erase_stream('default', 's', 'asked to')",
               user=db.create_role("eventloom_admin"))
    changes = db.value(
        "SELECT string_agg(data, ' ') FROM pg_logical_slot_get_changes('cdc', NULL, NULL)")
    assert sorted(re.findall(r"table eventloom\.(\w+: \w+)", changes)) == [
        "audit: INSERT", "event_tags: DELETE", "events: INSERT", "events: UPDATE",
        "snapshots: DELETE"]
    assert "data[jsonb]:null" in changes and "'$erased'" in changes and "secret" not in changes
