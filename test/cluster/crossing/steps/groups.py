"""The consumer group, and what is parked by it or by a handler. work.sql has the couriers."""

from ..sessions import call, literal
from ..store import ADMINS, READERS
from ..turn import step
from .log import READABLE


def pick_up(turn):
    """A lease outlasts the round or is over at once, so that the clock decides nothing."""
    return (f"pick_up({turn.pick(1, 3, 10, 100)}, '{turn.pick('1 day', '1 microsecond')}', "
            f"{turn.pick(1, 100, 100)})")


def some_claim(turn):
    return f"some_claim({turn.random.randrange(100)})"


def has_claims(turn):
    return turn.look(f"SELECT 1 FROM in_hand WHERE tenant = '{turn.tenant}' LIMIT 1")


@step(5, READERS, every_tenant=True)
def claim_events(turn):
    turn.run(f"SELECT {pick_up(turn)}")


@step(2, READERS, every_tenant=True)
def claim_and_ack(turn):
    turn.run(f"SELECT hand_over({pick_up(turn)}, {turn.pick(0, 0, 2)})")


@step(5, READERS, "LM005", prefers=READABLE)
def ack_events(turn):
    if not has_claims(turn):
        return False
    turn.run_in_scope(f"SELECT hand_over({some_claim(turn)}, {turn.pick(0, 0, 1, 2)})")


@step(3, READERS, "LM005", prefers=READABLE)
def nack_event(turn):
    if not has_claims(turn):
        return False
    delay = literal(turn.pick(None, None, "0 s", "0 s", "1 day"))
    turn.run_in_scope(f"SELECT give_back({some_claim(turn)}, {turn.random.randrange(9)}, {delay})")


def parked(turn):
    return turn.look(f"""SELECT name, stream, tenant_offset FROM eventloom.held_streams
                         WHERE tenant = '{turn.tenant}' AND retry_at IS NULL ORDER BY 1, 2""")


@step(2, ADMINS, "LM005 LM009", stops_runners=True, prefers=READABLE)
def retry_parked(turn):
    if not (events := parked(turn)):
        return False
    name, _, offset = turn.pick(*events)
    turn.select("retry_parked", turn.tenant, name, 1, turn.pick(None, int(offset)))


@step(2, ("shop",), "LM005 LM009", stops_runners=True, prefers=READABLE)
def skip_parked(turn):
    """A courier's event may be skipped only once those before it have been delivered."""
    if not (events := parked(turn)):
        return False
    name, stream, offset = turn.pick(*events)
    skip = f"SELECT {call('skip_parked', turn.tenant, name, 1, int(offset))}"
    if name == "bulk":
        turn.run(skip)
    elif turn.session.transaction or turn.look(
            f"SELECT 1 FROM in_hand WHERE (tenant, stream) = ('{turn.tenant}', '{stream}')"):
        return False
    else:
        turn.run_in_scope(skip, f"SELECT deliver('{stream}', '{{{offset}}}')")


@step(0.3, ("shop",), "LM005", needs_read_committed=True, prefers=READABLE)
def replay_group(turn):
    turn.run_in_scope("SELECT restart_couriers()")
