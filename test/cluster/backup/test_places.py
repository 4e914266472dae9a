"""Groups, parked events, late starts and timers in exports, imports and restores."""

import pytest

from harness import raises_sqlstate

pytestmark = pytest.mark.slow

GROUP = "SELECT eventloom.create_projection('outbox', 1, mode => 'group', types => '{Paid}')"
RESEAL = """
    UPDATE backup SET record = jsonb_set(record, '{checksum}', to_jsonb((
        SELECT sum(('x' || left(encode(sha256(convert_to(record::text, 'UTF8')), 'hex'), 16))
                   ::bit(64)::bigint)::text
        FROM backup WHERE record ->> 'kind' <> 'trailer')))
    WHERE record ->> 'kind' = 'trailer'"""


def consume(shop, query, arguments=None):
    """As a reader of only the tenant that the owner is in."""
    role = shop.db.create_role("eventloom_reader")
    shop.owner.execute("SELECT eventloom.grant_tenant(eventloom.current_tenant(), %s)", [role])
    with shop.db.connect(role) as conn:
        conn.execute("SET eventloom.projection_attempts = 1")
        return conn.execute(query, arguments).fetchall()


def claim(shop, count=100):
    """The streams and amounts of a claim, and its token."""
    rows = consume(shop, "SELECT stream, data, token FROM eventloom.claim_events('outbox', 1, %s)",
                   [count])
    return [row[:2] for row in rows], rows[0][2] if rows else None


def ack(shop, token):
    consume(shop, "SELECT eventloom.ack_events('outbox', 1, %s)", [token])


def park_first(shop):
    consume(shop, """SELECT eventloom.nack_event('outbox', 1, token, tenant_offset, 'refused')
                     FROM eventloom.claim_events('outbox', 1, 1)""")


def schedule(shop, stream, due="now()"):
    shop.owner.execute(f"""SELECT eventloom.schedule_append('late', {due}, '{stream}', 'any',
                                                            '{{"type": "Paid", "data": 1}}')""")


def header(shop, table="backup"):
    return shop.db.value(f"SELECT record FROM {table} WHERE record ->> 'kind' = 'header'")


def go_to_copy(shop):
    shop.keeper.execute("SELECT eventloom.import_tenant('copy', 'backup'), "
                        "eventloom.activate_tenant('copy')")
    shop.owner.execute("SET eventloom.tenant = copy")


def test_an_export_has_format_1_until_it_needs_more(shop):
    shop.keeper.execute(GROUP)
    shop.export("", "plain")
    schedule(shop, "ann", "'2999-01-01'")
    shop.export("")
    assert (header(shop, "plain")["format"], header(shop)["format"]) == (1, 2)
    assert shop.db.value("SELECT record -> 'counts' FROM plain WHERE record ? 'counts'").keys() == {
        "event", "snapshot", "checkpoint", "positions"}


def test_an_import_has_the_place_of_a_group_and_the_timers(shop):
    shop.keeper.execute(GROUP)
    park_first(shop)
    shop.pay("ann", 1)
    shop.pay("cy", 2)
    _, token = claim(shop, 1)
    schedule(shop, "dee")
    shop.export()
    go_to_copy(shop)

    ack(shop, token)
    shop.project()
    assert claim(shop)[0] == [("cy", 2), ("dee", 1)]
    assert shop.rows("SELECT stream, error FROM eventloom.parked_events WHERE tenant = 'copy'") == [
        ("ann", "refused")]


def test_a_group_keeps_its_place_through_a_restore(shop):
    shop.keeper.execute(GROUP)
    shop.pay("cy", 2)
    _, first = claim(shop, 1)
    shop.export()
    ack(shop, first)
    _, second = claim(shop, 1)
    shop.pay("lost", 5)
    shop.restore()

    assert shop.warnings == []
    for token in first, second:
        with raises_sqlstate("LM008"):
            ack(shop, token)
    assert claim(shop)[0] == [("bob", 7), ("cy", 2)]


def test_a_deleted_tenant_gets_its_events_in_flight_again(shop):
    shop.keeper.execute(GROUP)
    park_first(shop)
    _, token = claim(shop)
    shop.export()
    shop.delete()
    shop.restore()
    shop.keeper.execute("SELECT eventloom.activate_tenant('acme')")

    assert any('"outbox" version 1 goes on after offset 0' in text for text in shop.warnings)
    with raises_sqlstate("LM008"):
        ack(shop, token)
    assert claim(shop)[0] == [("bob", 7)]
    assert shop.rows("SELECT stream FROM eventloom.parked_events") == [("ann",)]


@pytest.mark.parametrize("load", [go_to_copy, lambda shop: shop.restore()])
def test_a_later_projection_that_started_now_gets_no_old_event(shop, load):
    shop.export()
    shop.keeper.execute(GROUP[:-1] + ", start => 'now')")
    load(shop)
    shop.pay("cy", 2)
    assert claim(shop)[0] == [("cy", 2)]


@pytest.mark.parametrize("options", ["", ", protected_rows => true"])
def test_a_parked_stream_stays_out_of_a_restored_model(shop, options):
    shop.owner.execute("SELECT eventloom.drop_projection('now', 1), "
                       "eventloom.alter_projection('later', 1, on_error => 'park'); "
                       "DELETE FROM balances WHERE model = 'now'; "
                       "SET eventloom.projection_attempts = 1")
    for amount in "x", 5:
        shop.pay("ann", amount)
    shop.project()
    shop.export(options)
    shop.restore()
    assert shop.balances("later") == {"ann": 100, "bob": 7}

    shop.keeper.execute("SELECT eventloom.skip_parked(tenant, name, version, tenant_offset) "
                        "FROM eventloom.parked_events")
    shop.project()
    shop.export(options, "again")
    shop.restore("again")
    assert shop.balances("later") == {"ann": 105, "bob": 7}


def test_a_rebuilt_saga_does_not_schedule_its_timers_again(shop):
    shop.owner.execute("""
        CREATE FUNCTION remind(e eventloom.envelope) RETURNS void RETURN
            eventloom.schedule_append(e.stream, '2999-01-01', e.stream, 'any', '{"type": "Due"}');
        SELECT eventloom.create_projection('reminder', 1, 'remind', types => '{Paid}')""")
    shop.project()
    shop.owner.execute("SELECT eventloom.cancel_scheduled('ann')")
    shop.export("")
    shop.restore()
    assert shop.rows("SELECT key FROM eventloom.pending_timers WHERE tenant = 'acme'") == [("bob",)]


def test_a_restore_brings_back_no_timer_of_an_erased_stream(shop):
    schedule(shop, "dee")
    shop.export("")
    shop.project()
    shop.erase("dee")
    shop.project()
    shop.owner.execute("""DELETE FROM balances WHERE stream = 'dee';
        SELECT eventloom.drop_projection(n, 1) FROM unnest('{now, later}'::text[]) n""")
    shop.restore()
    shop.project()
    assert shop.rows("SELECT eventloom.stream_version('dee')") == [(0,)]


@pytest.mark.parametrize("kind, key, value", [
    ("group_state", "passed", "99"), ("group_state", "versions", "[1]"),
    ("group_claim", "offsets", "[null]"), ("group_claim", "token", "1"),
    ("held_stream", "tenant_offset", "99"), ("timer", "metadata", "[]")])
def test_an_edited_place_is_refused(shop, kind, key, value):
    shop.keeper.execute(GROUP)
    park_first(shop)
    schedule(shop, "ann")
    shop.export("")
    shop.db.execute("UPDATE backup SET record = jsonb_set(record, ARRAY[%s], %s::jsonb) "
                    "WHERE record ->> 'kind' = %s", [key, value, kind])
    shop.db.execute(RESEAL)
    with raises_sqlstate("22023") as raised:
        go_to_copy(shop)
    assert "malformed" in raised.error.diag.message_primary
