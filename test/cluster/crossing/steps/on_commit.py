"""Appends that wait for the commit, the transaction's metadata, and the caller's own event ids."""

import uuid

from ..queued import NOTE, check_stored
from ..sessions import call
from ..store import APPEND_IDS, KEYS, READERS, STREAMS, WRITERS
from ..turn import step
from .log import APPEND_ERRORS, READABLE, append_id, events, expected

QUEUE_ERRORS = f"LM001 {APPEND_ERRORS}"


def new_id(turn):
    return str(uuid.UUID(int=turn.random.getrandbits(128)))


def queue_as_user(turn, stream, event_id):
    """Two statements. The event's data says which id and metadata it must be stored with."""
    shared = turn.pick({}, {"user": turn.random.randrange(100), "trace": "shared"})
    own = turn.pick({}, {"trace": "own"})
    event = {**events(turn)[0], "event_id": event_id, "metadata": own}
    event["data"]["given"] = {"event_id": event_id, "metadata": shared | own}
    return (f"SELECT {call('set_metadata', shared)}",
            f"SELECT {call('append_on_commit', stream, 'any', None, event)}")


@step(5, WRITERS, QUEUE_ERRORS, queues=True)
def append_on_commit(turn):
    turn.select_in_scope("append_on_commit", turn.pick(*STREAMS), expected(turn), append_id(turn),
                         events(turn), turn.pick(None, turn.tenant))


@step(6, WRITERS, QUEUE_ERRORS, queues=True)
def queue_and_keep_track(turn):
    """Its event must be stored once if it commits, and never if a rollback drops it."""
    event_id, transaction = new_id(turn), turn.session.transaction
    if transaction:
        transaction.queued.add((turn.tenant, event_id))
    turn.run_in_scope(*queue_as_user(turn, turn.pick(*STREAMS), event_id), NOTE.format(event_id))
    if not transaction:
        check_stored(turn.campaign.inspector, {(turn.tenant, event_id)}, {event_id})


@step(2, WRITERS, QUEUE_ERRORS, queues=True)
def queue_and_append(turn):
    """The immediate append stores the queue first."""
    turn.run_in_scope(*queue_as_user(turn, turn.pick(*STREAMS), new_id(turn)),
                      f"SELECT {call('append', turn.pick(*STREAMS), 'any', None, events(turn))}")


@step(3, WRITERS, QUEUE_ERRORS, queues=True)
def queue_beside_row(turn):
    turn.run_in_scope(*queue_as_user(turn, "queued", new_id(turn)),
                      f"INSERT INTO notes (order_id, body) VALUES ({turn.pick(*KEYS)}, 'queued') "
                      "ON CONFLICT (tenant, order_id) DO UPDATE SET body = excluded.body")


@step(1, READERS, "LM005", prefers=READABLE, only_reads=True)
def read_append(turn):
    turn.select_in_scope("read_append", turn.pick(*APPEND_IDS))
