"""restore_tenant in the tenant's own database."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until, wait_until_blocked

from .shop import CAPTURED, WHOLE, Shop, contents

slow = pytest.mark.slow
BOTH_FORMATS = pytest.mark.parametrize("options", [WHOLE, ""], ids=["rows", "no rows"])


def refused(shop, sqlstate, cause, **arguments):
    before = contents(shop.db, "acme")
    with raises_sqlstate(sqlstate, cause):
        shop.restore(**arguments)
    assert contents(shop.db, "acme") == before


def test_it_puts_everything_back(shop):
    early, late = (shop.db.create_role("eventloom_writer") for _ in range(2))
    shop.owner.execute(f"""{CAPTURED} INSERT INTO users VALUES (DEFAULT, 1, 'Ann');
                           SELECT eventloom.grant_tenant('acme', '{early}'),
                                  eventloom.save_snapshot('ann', 1, '100')""")
    shop.export()
    before = contents(shop.db, "acme")
    shop.pay("ann", 5)
    shop.owner.execute(f"""DELETE FROM notes; UPDATE users SET name = 'Anne';
        SELECT eventloom.revoke_tenant('acme', '{early}'),
               eventloom.grant_tenant('acme', '{late}')""")
    shop.project()
    shop.restore()
    shop.project()
    assert contents(shop.db, "acme") == before and shop.state() == "active"
    assert shop.warnings == [f'role "{early}" has a grant for tenant "acme" again']
    assert shop.db.execute("""SELECT actor, detail -> 'replaced_head' FROM eventloom.audit
                              WHERE action = 'restore_tenant'""") == [(shop.keeper_role, 8)]
    shop.pay("ann", 1)
    shop.project()
    assert shop.balances("now") == shop.balances("later") == {"ann": 101, "bob": 7}


def test_without_rows_it_rebuilds_models_keeps_other_rows_and_repeats_no_saga(shop):
    shop.export("")
    events = contents(shop.db, "acme")["eventloom.events"]
    shop.pay("ann", 5)
    shop.pay("cy", 1)
    shop.owner.execute("INSERT INTO notes (body) VALUES ('new')")
    shop.project()
    shop.restore()
    assert shop.balances("now") == shop.balances("later") == {"ann": 100, "bob": 7}
    assert shop.rows("SELECT count(*) FROM notes") == [(3,)]
    assert shop.warnings == [
        'the export lacks the rows of public.notes, so tenant "acme" keeps those that it has']
    shop.project()
    assert contents(shop.db, "acme")["eventloom.events"] == events


SENDER = """CREATE FUNCTION send(e eventloom.envelope) RETURNS void LANGUAGE sql AS
                $$ INSERT INTO outbox SELECT e.tenant WHERE e.tenant = 'acme' $$;
            SELECT eventloom.create_projection('send', 1, 'send', 'inline'); DELETE FROM outbox"""


@slow
@pytest.mark.parametrize("change, cause", [
    ("INSERT INTO balances VALUES (DEFAULT, 'by hand', 'ann', 1)", "balances has 5 rows"),
    (f"CREATE TABLE outbox (tenant text); {SENDER}", "a handler writes to public.outbox"),
    (f"CREATE TABLE outbox (tenant text); SELECT eventloom.protect_table('outbox'); {SENDER}",
     "outbox has 0 rows"),
    (f"{CAPTURED} INSERT INTO users VALUES (DEFAULT, 1, 'Ann')", "captured public.users"),
    ("CREATE OR REPLACE FUNCTION later(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS "
     "'BEGIN RAISE division_by_zero; END'", '"later" version 1 fails with SQLSTATE 22012'),
])
def test_without_rows_it_refuses_what_it_cannot_make_right(shop, change, cause):
    shop.export("")
    shop.owner.execute(change)
    refused(shop, "LM009", cause)


@slow
def test_an_event_that_was_skipped_is_skipped_again(shop):
    shop.owner.execute("""SELECT eventloom.drop_projection('now', 1);
                          SET eventloom.projection_attempts = 1;
                          DELETE FROM balances WHERE model = 'now'""")
    shop.pay("ann", "no number")
    shop.pay("ann", 1)
    shop.project()
    shop.keeper.execute("SELECT eventloom.skip_event('acme', 'later', 1)")
    shop.project()
    shop.export("")
    shop.restore()
    assert shop.balances("later") == {"ann": 101, "bob": 7}


@slow
def test_a_projection_that_is_newer_than_the_export_is_built(shop):
    shop.export()
    shop.pay("ann", 5)
    shop.owner.execute("""
        CREATE TABLE seen (tenant text, n bigint); SELECT eventloom.protect_table('seen');
        CREATE FUNCTION see(e eventloom.envelope) RETURNS void LANGUAGE sql AS
            'INSERT INTO seen VALUES (e.tenant, e.tenant_offset)';
        SELECT eventloom.create_projection('see', 1, 'see', 'inline')""")
    shop.restore()
    assert shop.rows("SELECT array_agg(n ORDER BY n) FROM seen") == [([1, 2, 3, 4],)]
    assert shop.balances("now") == {"ann": 100, "bob": 7}


@slow
def test_a_projection_that_has_become_inline_catches_up(shop):
    shop.pay("ann", 5)
    shop.export()
    shop.owner.execute("CALL eventloom.create_inline_projection('later', 1, 'later', "
                       "'{Paid, $erased}')")
    shop.restore()
    assert shop.balances("later") == {"ann": 105, "bob": 7}


def test_a_bad_export_a_hold_or_another_tenant_s_export_changes_nothing(shop):
    shop.export()
    shop.export(table="theirs", tenant="globex")
    shop.keeper.execute("""CREATE VIEW cut AS TABLE backup EXCEPT
                           (SELECT * FROM backup WHERE record ->> 'kind' = 'row' LIMIT 1)""")
    shop.pay("ann", 5)
    refused(shop, "22023", "truncated", table="cut")
    refused(shop, "LM009", 'of tenant "globex"', table="theirs")
    for decision, hold, cause in (("retain", None, "retain"), ("delete", "2999-01-01", "on hold")):
        shop.keeper.execute("SELECT eventloom.decide_retention('acme', %s, 'court', %s)",
                            [decision, hold])
        refused(shop, "LM009", cause)
    with raises_sqlstate("42501"):
        shop.db.execute("CALL eventloom.restore_tenant('acme', 'backup')",
                        user=shop.db.create_role("eventloom_writer", "eventloom_service"))


@slow
@pytest.mark.parametrize("move", [
    "UPDATE eventloom.tenants SET state = 'moved' WHERE tenant = 'acme'",
    "INSERT INTO eventloom.tenant_moves VALUES ('acme', gen_random_uuid(), 'sending', 'b', false)"])
def test_a_tenant_that_is_being_moved_is_refused(shop, move):
    shop.export()
    shop.db.execute(move)
    refused(shop, "LM009", "being moved")


@slow
@BOTH_FORMATS
def test_a_suspended_deleted_or_absent_tenant(shop, options):
    shop.export(options)
    shop.keeper.execute("SELECT eventloom.suspend_tenant('acme')")
    shop.restore()
    assert shop.state() == "suspended"
    shop.delete()
    for tenant in ("acme", "new"):
        shop.restore(tenant=tenant)
        assert shop.state(tenant) == "provisioning"
        assert any('consumer "mailer"' in warning for warning in shop.warnings)
        shop.keeper.execute("SELECT eventloom.activate_tenant(%s)", [tenant])
        shop.owner.execute(f"SET eventloom.tenant = '{tenant}'")
        shop.project()
        assert shop.balances("now") == shop.balances("later") == {"ann": 100, "bob": 7}
        assert shop.rows("SELECT eventloom.head_offset()") == [(4,)]
    assert shop.db.execute("TABLE eventloom.retention_decisions") == []


@slow
def test_a_consumer_keeps_its_place_and_loses_its_claim(shop):
    shop.export()
    shop.pay("ann", 5)
    shop.export(table="longer")
    shop.owner.execute("SELECT eventloom.save_checkpoint('mailer', 1, 0, 5)")
    shop.pay("ann", 6)
    shop.db.execute("""UPDATE eventloom.checkpoints SET token = 3, lease = '1 h',
                       lease_until = now() + '1 h' WHERE (tenant, name) = ('acme', 'mailer')""")
    shop.restore()
    assert shop.rows("SELECT eventloom.checkpoint('mailer', 1)") == [(4,)]
    with raises_sqlstate("LM008", "claim has ended"):
        shop.owner.execute("SELECT eventloom.save_checkpoint('mailer', 1, 4, 4, 3)")

    # Its offset 5 is now another event than the export's.
    shop.pay("bob", 1)
    shop.owner.execute("SELECT eventloom.save_checkpoint('mailer', 1, 4, 5)")
    shop.restore("longer")
    assert shop.rows("SELECT eventloom.checkpoint('mailer', 1)") == [(0,)]
    assert len(shop.warnings) == 1 and 'consumer "mailer"' in shop.warnings[0]


@pytest.mark.parametrize("options, deleted", [
    (WHOLE, False), *(pytest.param(*case, marks=slow)
                      for case in [("", False), (WHOLE, True), ("", True)])])
def test_erased_data_does_not_come_back(shop, options, deleted):
    shop.owner.execute("SELECT eventloom.save_snapshot('ann', 1, '100')")
    shop.export(options)
    shop.erase("ann")
    if deleted:
        shop.delete()
    shop.restore()
    assert shop.db.execute("""SELECT type, data, tags FROM eventloom.events
                              WHERE (tenant, stream) = ('acme', 'ann') ORDER BY 1""")[1:] == [
        ("Paid", None, [])]
    assert contents(shop.db, "acme")["eventloom.snapshots"] == []
    assert shop.balances("now") == shop.balances("later") == {"ann": 0, "bob": 7}


@slow
def test_an_erasure_that_commits_after_the_export_began_earlier(shop):
    with shop.owner.transaction():
        shop.owner.execute("SELECT eventloom.erase_stream('acme', 'ann', 'asked')")
        shop.export()
    shop.restore()
    assert shop.balances("now")["ann"] == 0


@slow
def test_an_erasure_spares_a_later_stream_of_that_name(shop):
    shop.export()
    shop.pay("cy", 1)
    shop.erase("cy")
    shop.restore()
    shop.pay("cy", 2)
    shop.export(table="second")
    shop.restore("second")
    assert shop.balances("now")["cy"] == 2


@slow
def test_an_erasure_that_only_the_log_knows_outlasts_two_restores(shop):
    shop.export(table="before_cy")
    shop.pay("cy", 1)
    shop.export(table="with_cy")
    shop.erase("cy")
    shop.db.execute("SET session_replication_role = replica; DELETE FROM eventloom.audit")
    shop.restore("before_cy")
    shop.restore("with_cy")
    assert shop.balances("now")["cy"] == 0


@slow
def test_captured_rows_of_erased_streams_stay_as_they_were_left(shop):
    shop.owner.execute(f"""{CAPTURED}
        INSERT INTO users (id, name) VALUES (1, 'Ann'), (2, 'Bob'), (3, 'Cy'), (4, 'Di');
        INSERT INTO cards (id, user_id) VALUES (1, 1), (2, 2), (3, 3)""")
    shop.erase("user-4")
    shop.export()
    shop.erase("user-1")
    shop.erase("user-2")
    shop.owner.execute("UPDATE users SET name = 'x'; DELETE FROM users WHERE id = 2")
    shop.restore()
    assert shop.rows("SELECT id, name FROM users ORDER BY 1") == [(1, "x"), (3, "Cy"), (4, "x")]
    assert shop.rows("SELECT id FROM cards ORDER BY 1") == [(1,), (3,)]
    assert "Ann" not in str(contents(shop.db, "acme"))


@slow
def test_others_see_all_of_it_or_none_and_only_its_tenant_waits(shop):
    shop.export()
    shop.pay("ann", 5)
    shop.project()
    before = contents(shop.db, "acme")
    writer = shop.db.connect(shop.owner_role, options="-c eventloom.tenant=acme")
    neighbour = shop.db.connect(shop.owner_role,
                                options="-c eventloom.tenant=globex -c lock_timeout=5s")
    with shop.keeper.transaction(force_rollback=True):
        shop.restore()
    assert contents(shop.db, "acme") == before

    with ThreadPoolExecutor(1) as pool, shop.keeper.transaction():
        shop.restore()
        waiting = pool.submit(shop.pay, "ann", 1, writer)
        wait_until_blocked(writer)
        assert contents(shop.db, "acme") == before
        with neighbour.transaction(force_rollback=True):
            shop.pay("ann", 1, neighbour)
            neighbour.execute("""UPDATE notes SET body = ''; INSERT INTO notes DEFAULT VALUES;
                                 SELECT eventloom.save_checkpoint('mailer', 1, 0, 1)""")
    waiting.result()
    shop.project()
    assert shop.balances("now") == shop.balances("later") == {"ann": 101, "bob": 7}


@slow
def test_a_projection_that_is_created_meanwhile_fails_it(shop):
    shop.export()
    with ThreadPoolExecutor(1) as pool, shop.db.connect() as holder, holder.transaction():
        holder.execute("SELECT FROM notes WHERE tenant = 'acme' FOR UPDATE")
        restoring = pool.submit(shop.restore)
        wait_until_blocked(shop.keeper)
        shop.owner.execute("SELECT eventloom.create_projection('new', 1, mode => 'external')")
    with raises_sqlstate("40001"):
        restoring.result()


@slow
def test_beside_appends_and_a_worker_models_equal_the_log(make_server):
    shop = Shop(make_server(shared_preload_libraries="eventloom").create_database())
    stop = threading.Event()

    def keep_paying(tenant):
        conn = shop.db.connect(shop.owner_role, options=f"-c eventloom.tenant={tenant}")
        while not stop.wait(0.02):
            shop.pay("ann", 1, conn)

    def caught_up(tenant):
        return shop.db.value("""SELECT bool_and(state = 'current') FROM eventloom._progress
                                WHERE tenant = %s AND mode = 'async'""", [tenant])

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(keep_paying, tenant) for tenant in ("acme", "globex")]
        try:
            for n, options in enumerate([WHOLE, "", WHOLE, ""]):
                shop.export(options, f"backup_{n}")
                shop.restore(f"backup_{n}")
                shop.restore(f"backup_{n // 2}")

            # The worker goes on with the neighbour while a restore is open.
            with shop.keeper.transaction():
                shop.restore("backup_2")
                head = shop.db.value("SELECT eventloom._head('globex')")
                wait_until(lambda: head < shop.db.value(
                    """SELECT tenant_offset FROM eventloom.checkpoints
                       WHERE (tenant, name) = ('globex', 'later')"""))
        finally:
            stop.set()
    for writer, tenant in zip(writers, ("acme", "globex")):
        writer.result()
        wait_until(lambda: caught_up(tenant))
        shop.owner.execute(f"SET eventloom.tenant = {tenant}")
        assert shop.balances("now") == shop.balances("later") == dict(shop.rows(
            "SELECT stream, sum(data::int) FROM eventloom.events WHERE type = 'Paid' GROUP BY 1"))
        assert shop.rows("""SELECT count(*) FILTER (WHERE type = 'Paid')
                                   - count(*) FILTER (WHERE type = 'Thanked')
                            FROM eventloom.events""") == [(0,)]
