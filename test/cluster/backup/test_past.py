"""Exports, imports and restores of a tenant with archived and removed events."""

import json

import pytest

from harness import raises_sqlstate

from .shop import WHOLE
from .test_places import GROUP, RESEAL, ack, claim, header
from .test_whole_export import load

pytestmark = pytest.mark.slow


def log(shop, tenant="acme"):
    """The tenant's head, its events wherever they are kept, and what is known of removed ones."""
    return [shop.db.value("SELECT eventloom._head(%s)", [tenant]), *(
        shop.db.execute(f"""SELECT (to_jsonb(t) - 'tenant')::text FROM eventloom.{table} t
                            WHERE tenant = %s ORDER BY 1""", [tenant])
        for table in ("all_events", "removed_streams"))]


def catch_up(shop):
    shop.project()
    shop.rows("""SELECT eventloom.save_checkpoint('mailer', 1, eventloom.checkpoint('mailer', 1),
                                                  eventloom.head_offset())""")


def truncate(shop, stream, before):
    shop.keeper.execute("SELECT eventloom.truncate_stream('acme', %s, %s, 'old')", [stream, before])


def archive(shop):
    [(head,)] = shop.rows("SELECT eventloom.head_offset()")
    shop.keeper.execute("CALL eventloom.archive_log('acme', %s)", [head])


def refused(shop, sqlstate, cause=""):
    before = log(shop)
    with raises_sqlstate(sqlstate, cause):
        shop.restore()
    assert log(shop) == before


def is_sound(shop):
    return shop.keeper.execute("""SELECT * FROM eventloom.validate_tenancy()
                                  WHERE object LIKE 'tenant %'""").fetchall() == []


@pytest.fixture
def aged(shop):
    """ann has lost her first event and bob his only one. The rest but cat's is archived."""
    shop.pay("ann", 20)
    shop.pay("ann", 3)
    catch_up(shop)
    truncate(shop, "ann", 2)
    archive(shop)
    truncate(shop, "bob", 2)
    shop.pay("cat", 1)
    shop.project()
    return shop


def test_a_copy_has_the_same_log_versions_and_models(aged):
    aged.export()
    assert header(aged)["removed_events"] == 2
    load(aged, "copy")
    assert log(aged, "copy") == log(aged)
    aged.keeper.execute("SELECT eventloom.activate_tenant('copy')")
    aged.owner.execute("SET eventloom.tenant = copy")
    assert aged.rows("SELECT eventloom.stream_version('bob'), eventloom.first_version('ann')") == [
        (1, 2)]
    aged.pay("bob", 1)
    aged.project()
    assert aged.balances("later") == aged.balances("now") == {"ann": 123, "bob": 8, "cat": 1}
    assert is_sound(aged)


def test_a_restore_undoes_later_removals_and_keeps_rules_and_places(aged):
    aged.export()
    before, place = log(aged), aged.rows("SELECT eventloom.checkpoint('mailer', 1)")
    aged.keeper.execute("SELECT eventloom.set_expiry('ann', max_count => 0, tenant => 'acme')")
    aged.pay("ann", 1000)
    catch_up(aged)
    aged.keeper.execute("CALL eventloom.run_maintenance()")
    archive(aged)
    aged.restore()
    assert log(aged) == before and is_sound(aged)
    assert place <= aged.rows("SELECT eventloom.checkpoint('mailer', 1)") <= [(before[0],)]
    assert aged.rows("SELECT stream_prefix FROM eventloom.maintenance_rules") == [("ann",)]
    aged.project()
    assert aged.balances("later") == aged.balances("now") == {"ann": 123, "bob": 7, "cat": 1}


def test_without_rows_models_are_rebuilt_only_from_a_whole_log(shop):
    archive(shop)
    shop.export("")
    shop.pay("ann", 5)
    catch_up(shop)
    truncate(shop, "ann", 3)
    shop.export("", "partial")
    with raises_sqlstate("LM009"):
        shop.restore("partial")
    refused(shop, "LM009", "history is missing")
    shop.owner.execute("""SELECT eventloom.alter_projection(name, version, tables => '{balances}')
                          FROM eventloom.projections WHERE handler IS NOT NULL""")
    shop.restore()
    shop.project()
    assert shop.balances("later") == shop.balances("now") == {"ann": 100, "bob": 7}


@pytest.mark.parametrize("stream", ["ann", "bob"])
@pytest.mark.parametrize("mark", ["archived", "removed"])
def test_an_erasure_is_repeated(aged, stream, mark):
    aged.export()
    aged.erase(stream)
    catch_up(aged)
    [(version,)] = aged.rows(f"SELECT eventloom.stream_version('{stream}')")
    archive(aged) if mark == "archived" else truncate(aged, stream, version + 1)
    aged.restore()
    aged.project()
    assert aged.rows(f"""SELECT data FROM eventloom.all_events
                         WHERE stream = '{stream}' AND type = 'Paid' AND data IS NOT NULL""") == []
    assert aged.balances("later")[stream] == aged.balances("now")[stream] == 0
    with raises_sqlstate("LM006"):
        aged.pay(stream, 1)
    assert is_sound(aged)


@pytest.mark.parametrize("then", ["archived", "removed"])
def test_a_redaction_is_repeated(aged, then):
    sign_up = "SELECT was_idempotent_replay FROM eventloom.append('dan', 0, 'sign-up', '%s')" % (
        json.dumps({"type": "SignedUp", "data": {"email": "dan@example.com"}}))
    aged.rows(sign_up)
    archive(aged)
    aged.export()
    aged.keeper.execute("SELECT eventloom.redact_events('acme', NULL, '{/data/email}', 'x', 'dan')")
    catch_up(aged)
    archive(aged) if then == "archived" else truncate(aged, "dan", 2)
    aged.restore()
    assert aged.rows("SELECT data FROM eventloom.read_stream('dan')") == [({"email": None},)]
    assert aged.rows(sign_up) == [(True,)]


def test_a_group_goes_on_from_its_place_in_the_archive(shop):
    shop.owner.execute(GROUP)
    ack(shop, claim(shop, 1)[1])
    catch_up(shop)
    truncate(shop, "ann", 2)
    archive(shop)
    shop.export(WHOLE)
    shop.pay("cat", 1)
    shop.restore()
    assert claim(shop)[0] == [("bob", 7)]


def test_edited_records_of_removals_are_refused(aged):
    aged.export(table="original")

    def edit(kind, change, more="true"):
        return (f"UPDATE backup SET record = record || '{json.dumps(change)}' "
                f"WHERE record ->> 'kind' = '{kind}' AND {more}")

    ann = "record ->> 'stream' = 'ann'"
    for change in (edit("log_start", {"removed_events": 1}), edit("log_start", {"last_removed": 9}),
                   edit("log_start", {"archived_through": 3}),
                   edit("header", {"removed_events": 7}),
                   edit("removed_stream", {"stream_version": 2}, ann),
                   edit("removed_stream", {"stream": "dan"}, ann),
                   edit("removed_stream", {"type": "Paid"}, ann),
                   edit("removed_stream", {"tenant_offset": 3}, ann),
                   "DELETE FROM backup WHERE record ->> 'kind' = 'log_start'"):
        aged.keeper.execute("DROP TABLE IF EXISTS backup; CREATE TABLE backup AS TABLE original")
        assert aged.keeper.execute(change).rowcount == 1
        aged.keeper.execute(RESEAL)
        refused(aged, "22023")
