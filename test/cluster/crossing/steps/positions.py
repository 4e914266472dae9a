"""Backward reads, the offset of a moment, and positions that carry their event's id."""

from ..sessions import Broken, Refused, call
from ..store import READERS
from ..turn import step
from .log import READABLE, query
from .on_commit import new_id

OFFSETS = "ARRAY(SELECT tenant_offset FROM {} {})"


def position(turn, order):
    """The offset and the id of the first committed event in that order, if there is one."""
    return next(((int(offset), event_id) for offset, event_id in turn.look(
        f"""SELECT tenant_offset, event_id FROM eventloom.all_events WHERE tenant = '{turn.tenant}'
            ORDER BY {order} LIMIT 1""")), None)


@step(3, READERS, "LM005", prefers=READABLE, only_reads=True)
def read_backward(turn):
    """The forward reads have all the arguments of 0.1.0, and so are functions of their own."""
    after, up_to, count = turn.pick(0, 0, 3), turn.pick(None, None, 9), turn.pick(2, 1000)
    wanted, types = query(turn), turn.pick(None, "{Paid}")
    forward, backward = turn.pick(
        (call("read_log", after, None, up_to, types, None, None, turn.tenant),
         call("read_log", after, count, up_to, types, backward=True)),
        (call("read_query", wanted, after, None, turn.tenant),
         call("read_query", wanted, after, count, backward=True, up_to=up_to)))
    page = f"WHERE tenant_offset <= {up_to or 'tenant_offset'} ORDER BY 1 DESC LIMIT {count}"
    [(reversed_, read)] = turn.run_in_scope(
        f"SELECT {OFFSETS.format(forward, page)}, {OFFSETS.format(backward, '')}")
    if read != reversed_:
        raise Broken("backward_is_the_reverse", f"{read} is not {reversed_}")


@step(1.5, READERS, "LM005", prefers=READABLE, only_reads=True)
def offset_at(turn):
    """Its event is not after the moment, and the next one is."""
    shift = turn.pick("0", "-1 microsecond")
    if wrong := turn.run_in_scope(f"""
            WITH log AS MATERIALIZED (SELECT * FROM eventloom.read_log(max_count => NULL))
            SELECT moment, found FROM (SELECT recorded_at + '{shift}' FROM log) m (moment),
                 eventloom.offset_at(moment) found
            WHERE EXISTS (SELECT FROM log WHERE tenant_offset = found AND recorded_at > moment
                                          OR tenant_offset = found + 1 AND recorded_at <= moment)
            """):
        raise Broken("offset_at_divides_the_log", wrong)


@step(3, READERS, "LM005 LM011 25000", prefers=READABLE, only_reads=True)
def resume_after_event(turn):
    """An open transaction may see another log than the committed one."""
    if not (found := position(turn, f"tenant_offset % {turn.pick(1, 2, 3, 5)}, 1 DESC")):
        return False
    offset, event_id = found[0], turn.pick(found[1], found[1], new_id(turn))
    is_there = None if turn.session.transaction else event_id == found[1]
    try:
        turn.select_in_scope(*turn.pick(
            ("read_log", offset), ("read_query", query(turn), offset),
            ("wait_for_events", offset, "1 ms"),
            ("wait_for_projection", "tally", 1, offset, "1 ms")), after_event_id=event_id)
    except Refused as refusal:
        if refusal.sqlstate == "LM011" and is_there:
            raise Broken("rewinding_is_told", refusal) from None
        raise
    if is_there is False:
        raise Broken("rewinding_is_told", f"offset {offset} passed for {event_id}")


def check_rewinding_is_told(turn, offset, event_id):
    """For a position from before a restore. Any id passes for a removed event."""
    is_there = turn.look(f"""SELECT 1 FROM eventloom.all_events WHERE tenant = '{turn.tenant}'
                             AND (tenant_offset, event_id) = ({offset}, '{event_id}')""")
    is_there = is_there or turn.look(f"""
        SELECT 1 FROM eventloom.log_starts WHERE tenant = '{turn.tenant}'
        AND last_removed >= {offset} AND {offset} NOT IN (
            SELECT tenant_offset FROM eventloom.all_events WHERE tenant = '{turn.tenant}')""")
    try:
        turn.look(f"""SELECT {call('set_tenant', turn.tenant)};
                      SELECT FROM {call('read_log', offset, 1, after_event_id=event_id)}""")
        answer = None
    except Refused as refusal:
        answer = refusal.sqlstate
    if answer not in ("LM005", None if is_there else "LM011"):
        raise Broken("rewinding_is_told", f"{answer} for {event_id} at offset {offset}")
