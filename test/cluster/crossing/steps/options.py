"""Projections with options: "bulk" takes arrays and parks, and "recent" starts from now."""

from ..sessions import Broken, call
from ..store import ADMINS, FIRST_TRIAL_VERSION
from ..turn import step
from .projections import HAS_MODELS, free_runners


@step(0.6, ("shop",), "42704", needs_read_committed=True, every_tenant=True, stops_runners=True)
def start_from_now(turn):
    """In place of the version before it."""
    version = FIRST_TRIAL_VERSION + turn.campaign.taken
    old = turn.look("SELECT version FROM eventloom.projections WHERE name = 'recent' ORDER BY 1")
    creation = call("create_projection", "recent", version, f"recent_{version}", start="now")
    if behind := turn.run(
            *(f"SELECT {call('drop_projection', 'recent', int(each))}" for (each,) in old),
            f"CREATE FUNCTION recent_{version}(e eventloom.envelope) RETURNS void "
            f"LANGUAGE sql AS $$ SELECT recent(e, {version}) $$",
            f"SELECT {creation}", "SET LOCAL eventloom.tenant = ''",
            f"""SELECT * FROM eventloom.projection_status
                WHERE (name, version) = ('recent', {version}) AND lag <> 0"""):
        raise Broken("late_start_is_at_the_head", behind)


@step(0.7, ("shop",), needs_read_committed=True, every_tenant=True, stops_runners=True)
def alter_projection(turn):
    turn.select("alter_projection", "bulk", 1, handler=turn.pick(None, "bulk", "bulk_singly"),
                on_error=turn.pick(None, "park", "park", "pause"), trace=turn.pick(True, False))


@step(0.6, ADMINS, "LM005", stops_runners=True, prefers=HAS_MODELS)
def pause_projection(turn):
    """The step pass_failure resumes it."""
    turn.select("pause_projection", turn.tenant, turn.pick("bulk", "courier"), 1)


@step(0.7, ("shop",), "LM005", needs_read_committed=True, commits=True, prefers=HAS_MODELS,
      clears_way=0.6)
def rebuild_projection(turn):
    free_runners(turn)
    partial = bool(turn.look(f"SELECT 1 FROM eventloom.removed_streams "
                             f"WHERE tenant = '{turn.tenant}' LIMIT 1"))
    turn.run(f"CALL {call('rebuild_projection', 'bulk', 1, turn.tenant, partial)}")


# A handler's error, or a closed stream of a timer or of an answer, reaches the caller.
@step(1.5, ("shop",), "LM005 LM006 LM009 P0001", needs_read_committed=True, every_tenant=True,
      stops_runners=True, clears_way=0.5)
def apply_projections(turn):
    turn.run_in_scope("SELECT eventloom.apply_projections()")
