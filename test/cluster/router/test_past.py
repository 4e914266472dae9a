"""Archived and removed events: routed administration, what the router finds, and moves."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate

from .calls import append, exported, head, state
from .moving import leftovers, move, phase_of, step_to, writers
from .recovery import call, populate, reconcile
from .test_backups import RESTORE, delete, export

RULES = "SELECT tenant, action, max_age::text, max_count FROM eventloom.maintenance_rules"
PAST = ["log_starts", "removed_streams", "archived_streams", "archive_segments", "archive_keys",
        "tenant_rules", "events"]


@pytest.fixture
def shards(fleet):
    """acme and "other" have 100 events each in the stream filled-1, on the first."""
    made = populate(fleet)
    yield made
    for db in made:
        db.execute("SELECT eventloom._drop_replication('acme')")


def archive(db, up_to=10**9):
    db.execute("CALL eventloom.archive_log('acme', least(%s, eventloom._head('acme')))", [up_to])


def empty_the_table(fleet, db, how):
    if how == "archived":
        archive(db)
    else:
        call(fleet, "truncate_stream('acme', 'filled-1', 101, 'old')")
    assert db.execute("SELECT FROM eventloom.events WHERE tenant = 'acme'") == []


def past(db):
    return {table: db.execute(f"SELECT t::text FROM eventloom.{table} t WHERE tenant = 'acme' "
                              "ORDER BY 1") for table in PAST}


def offsets(fleet, tenant="acme"):
    return [offset for (offset,) in fleet.client(tenant).execute(
        "SELECT tenant_offset FROM eventloom_router.read_log(0, 1000000)")]


def test_routed_administration(fleet, shards):
    one, _ = shards
    fleet.admin.execute("SET IntervalStyle = sql_standard")
    assert call(fleet, "truncate_stream('acme', 'filled-1', 11, 'it''s old')") == [(10,)]
    call(fleet, "set_expiry('filled', max_count => 50, tenant => 'acme')")
    call(fleet, "set_archiving('-1 day +25 hours', 'acme')")
    assert sorted(one.execute(RULES)) == [
        ("acme", "archive", "-1 days +25:00:00", None), ("acme", "expire", None, 50)]
    one.execute("CALL eventloom.run_maintenance()")
    assert (offsets(fleet), len(offsets(fleet, "other"))) == (list(range(51, 101)), 100)
    assert [call(fleet, "drop_expiry('filled', 'acme')") for _ in "12"] == [[(True,)], [(False,)]]
    call(fleet, "set_archiving(NULL, 'acme')")
    assert one.execute(RULES) == [] == fleet.router.execute(RULES)
    assert fleet.router.execute("""SELECT actor, detail FROM eventloom.audit
                                   WHERE action = 'set_expiry'""") == [
        (fleet.admin_role, {"database": "one", "max_count": 50, "stream_prefix": "filled"})]

    for sqlstate, bad in (("22004", "set_expiry('filled', max_count => 1)"),
                          ("22004", "set_archiving('1 day', NULL)"),
                          ("22023", "set_expiry('filled', tenant => 'acme')"),
                          ("22023", "truncate_stream('acme', 'filled-1', 999, 'x')"),
                          ("LM005", "drop_expiry('filled', 'nobody')")):
        with raises_sqlstate(sqlstate):
            call(fleet, bad)
    with raises_sqlstate("42501"):
        fleet.client("acme").execute("SELECT eventloom_router.drop_expiry('', 'acme')")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["archived", "removed"])
def test_a_copy_with_no_event_in_the_table_has_its_head_and_its_data(fleet, shards, how):
    one, two = shards
    empty_the_table(fleet, one, how)
    move(fleet, "two")
    copies = "SELECT database, head, has_data FROM eventloom_router._copies('acme') ORDER BY 1"
    assert fleet.router.execute(copies) == [("one", 100, True), ("two", 100, True)]
    assert reconcile(fleet) == set()
    assert fleet.router.execute("SELECT database FROM eventloom_router.old_copies") == [("one",)]
    assert append(fleet.client("acme"), "filled-1", 100) == 101

    # A reservation that a stale router has kept must not open the old copy.
    fleet.router.execute("UPDATE eventloom_router.placements SET state = 'provisioning', "
                         "database = 'one' WHERE tenant = 'acme'")
    with raises_sqlstate("LM005", "moved"):
        call(fleet, "_finish_tenant('acme')")
    assert state(one, "acme") == "moved"
    fleet.router.execute("UPDATE eventloom_router.placements SET state = 'placed', "
                         "database = 'two' WHERE tenant = 'acme'")
    call(fleet, "CALL delete_old_copies('acme')")
    assert not any(past(one).values())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["archived", "truncated"])
def test_erasures_and_redactions_that_an_old_copy_lacks_are_found(fleet, shards, how):
    one, _ = shards
    append(fleet.client("acme"), "ann", data={"email": "ann@example.com"})
    if how == "archived":
        archive(one)
    else:
        call(fleet, "truncate_stream('acme', 'filled-1', 9, 'old')")
    move(fleet, "two")
    call(fleet, "erase_stream('acme', 'filled-1', 'asked')")
    call(fleet, "redact_events('acme', NULL, '{/data/email}', 'asked', 'ann')")
    assert reconcile(fleet) == set()
    call(fleet, "keep_copy('acme', 'one')")
    assert {kind for kind, _, _ in reconcile(fleet)} >= {"erasure", "redaction"}
    call(fleet, "erase_stream('acme', 'filled-1', 'asked')")
    call(fleet, "redact_events('acme', NULL, '{/data/email}', 'asked', 'ann')")
    assert not {kind for kind, _, _ in reconcile(fleet)} & {"erasure", "redaction"}


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "copying", "switching"])
def test_the_past_and_the_rules_move(fleet, shards, when):
    one, two = shards
    append(fleet.client("acme"), "ann", 0, "first")
    archive(one, 30)
    if when != "before":
        step_to(fleet, when)
    one.execute("SELECT eventloom.set_expiry('filled', max_count => 80, tenant => 'acme')")
    archive(one)
    one.execute("CALL eventloom.run_maintenance()")
    before, log = past(one), exported(one, "acme")
    assert all(rows for table, rows in before.items() if table != "events")
    move(fleet, "two")
    assert (past(two), exported(two, "acme"), leftovers(one, two)) == (before, log, [])
    assert append(fleet.client("acme"), "ann", 0, "first") == 101
    assert offsets(fleet) == list(range(21, 102))
    assert two.execute("SELECT * FROM eventloom.validate_tenancy()") == []

    # The old copy is left alone, and makes way for a move back.
    append(fleet.client("acme"), "filled-1", 100)
    for db in shards:
        db.execute("CALL eventloom.run_maintenance()")
    assert past(one) == before != past(two)
    move(fleet, "one")
    assert past(one) == past(two)


@pytest.mark.slow
def test_maintenance_runs_on_both_sides_throughout_a_move(fleet, shards):
    for db in shards:
        db.execute("SELECT eventloom.set_archiving('0 s'), eventloom.set_expiry('w0', NULL, 3)")
    stop = threading.Event()

    def maintain(db):
        with db.connect() as conn:
            while not stop.wait(0.01):
                conn.execute("CALL eventloom.run_maintenance()")

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(maintain, db) for db in shards]
        try:
            with writers(fleet) as acknowledged:
                move(fleet, "two")
        finally:
            stop.set()
        for one in running:
            one.result()
    shards[1].execute("CALL eventloom.run_maintenance()")
    expired = sorted(offset for name, offset in acknowledged.items() if name.startswith("w0"))[:-3]
    assert head(fleet.client("acme")) == 100 + len(acknowledged)
    assert offsets(fleet) == sorted({*range(1, 101), *acknowledged.values()} - {*expired})
    assert shards[1].execute("SELECT * FROM eventloom.validate_tenancy()") == []


def test_a_move_is_refused_while_the_rules_for_all_differ(fleet, shards):
    shards[1].execute("SELECT eventloom.set_expiry('filled', max_count => 1)")
    with raises_sqlstate("LM009"):
        move(fleet, "two")
    assert (phase_of(fleet), leftovers(*shards)) == (None, [])


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [False, True])
def test_a_routed_restore(fleet, shards, deleted):
    call(fleet, "truncate_stream('acme', 'filled-1', 11, 'old')")
    archive(shards[0], 50)
    export(fleet)
    call(fleet, "truncate_stream('acme', 'filled-1', 61, 'by mistake')")
    if deleted:
        delete(fleet)
    fleet.admin.execute(RESTORE)
    if deleted:
        call(fleet, "activate_tenant('acme')")
    assert (offsets(fleet), reconcile(fleet)) == (list(range(11, 101)), set())
