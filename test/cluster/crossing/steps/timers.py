"""Timers. Each is due long ago or far ahead, so that the clock decides nothing."""

from ..sessions import literal
from ..store import KEYS, STREAMS, WRITERS
from ..turn import step
from .log import READABLE
from .on_commit import new_id


@step(5, WRITERS, "LM005", stops_runners=True)
def schedule_append(turn):
    """There are few keys, so it often replaces one. With an expectation it often lapses."""
    due_at = turn.pick("2001-01-01", "2002-01-01", "3000-01-01")
    turn.run_in_scope(f"SELECT set_alarm('key-{turn.pick(*KEYS)}', '{new_id(turn)}', '{due_at}', "
                      f"'{turn.pick(*STREAMS)}', {literal(turn.pick(None, None, 0, 1))})")


@step(1.5, WRITERS, "LM005", stops_runners=True, prefers=READABLE)
def cancel_scheduled(turn):
    turn.run_in_scope(f"SELECT cancel_alarm('key-{turn.pick(*KEYS)}')")
