"""External consumers: checkpoints, claims and waits."""

from ..sessions import call
from ..store import READERS
from ..turn import step
from .log import READABLE


@step(3, READERS, "LM005 LM008", prefers=READABLE)
def save_checkpoint(turn):
    projection = turn.pick("'mailer', 1", "'mailer', 2", "'indexer', 1")
    turn.run_in_scope(f"SELECT eventloom.save_checkpoint({projection}, "
                      f"eventloom.checkpoint({projection}), "
                      f"{turn.pick('eventloom.head_offset()', 'eventloom.head_offset()', 0, 5)})")


@step(1.5, READERS, every_tenant=True)
def claim_tenant(turn):
    """A lease outlasts the round or is over at once, so that the clock decides nothing."""
    turn.select("claim_tenant", "mailer", turn.pick(1, 2), turn.pick("1 day", "1 microsecond"))


@step(3, READERS, "LM005 LM008", prefers=READABLE)
def use_claim(turn):
    if not (claims := turn.look(f"""SELECT version, tenant_offset, token FROM eventloom.checkpoints
                                    WHERE tenant = '{turn.tenant}' AND lease_until IS NOT NULL
                                    ORDER BY 1""")):
        return False
    version, checkpoint, token = map(int, turn.pick(*claims))
    turn.run_in_scope("SELECT " + turn.pick(
        call("save_checkpoint", "mailer", version, checkpoint, checkpoint + 1, token),
        call("release_claim", "mailer", version, token)))


@step(1.5, READERS, "LM005 25000", prefers=READABLE, only_reads=True)
def wait(turn):
    offset = turn.random.randrange(10)
    turn.run_in_scope("SELECT " + turn.pick(
        call("wait_for_events", offset, "1 ms"),
        call("wait_for_events", offset, "1 ms", turn.tenant),
        call("wait_for_projection", "tally", turn.pick(1, 2), offset, "1 ms")))
