"""Creating, running, steering and rebuilding the projections that have handlers."""

from ..sessions import call
from ..store import ADMINS, FIRST_TRIAL_VERSION
from ..turn import step

HAS_MODELS = ("active", "suspended", "provisioning")


def trial_versions(turn):
    return [int(version) for (version,) in turn.look(
        f"SELECT version FROM eventloom.projections WHERE version >= {FIRST_TRIAL_VERSION} "
        "ORDER BY 1")]


def new_trial(turn, mode):
    """A version that was never used, and the statement that makes its handler."""
    version = FIRST_TRIAL_VERSION + turn.campaign.taken
    arguments = "'Vetoed'" if mode == "inline" else "'Poison', true"
    return version, (f"CREATE FUNCTION tally_{version}(e eventloom.envelope) RETURNS void "
                     f"LANGUAGE sql AS $$ SELECT tally(e, {version}, {arguments}) $$")


def create(turn, mode):
    if trial_versions(turn):
        return False
    version, handler = new_trial(turn, mode)
    creation = call("create_projection", "tally", version, f"tally_{version}", mode)
    turn.run(handler, f"SELECT {creation}", f"SELECT {creation}")


@step(0.4, ("shop",), needs_read_committed=True, stops_everyone=True, clears_way=0.7)
def create_inline_projection(turn):
    return create(turn, "inline")


@step(0.3, ("shop",), every_tenant=True)
def create_async_projection(turn):
    return create(turn, "async")


@step(1, ADMINS, "42704", needs_read_committed=True, every_tenant=True, stops_runners=True)
def drop_projection(turn):
    if not (versions := trial_versions(turn)):
        return False
    turn.select("drop_projection", "tally", turn.pick(*versions))


@step(3, ADMINS, commits=True, every_tenant=True)
def run_projections(turn):
    """It would wait, in a way that no lock_timeout ends, for a checkpoint that is locked."""
    turn.transactions.commit_all(t for t in turn.transactions.open if t.stops_runners)
    turn.run("CALL eventloom.run_projections()")


@step(3, ADMINS, "LM005 LM009 42704", stops_runners=True, prefers=HAS_MODELS)
def pass_failure(turn):
    if not (failures := turn.look(f"""SELECT name, version FROM eventloom.checkpoints
                                      WHERE tenant = '{turn.tenant}' AND attempts > 0
                                      ORDER BY 1, 2""")):
        return False
    name, version = turn.pick(*failures)
    turn.select(turn.pick("skip_event", "skip_event", "resume_projection"), turn.tenant, name,
                int(version))


@step(0.7, ("shop",), "LM005", stops_runners=True, prefers=HAS_MODELS)
def rebuild_async_model(turn):
    turn.run_in_scope(f"SELECT {call('replay_projection', turn.tenant, 'tally', 2)}",
                      "DELETE FROM tallies WHERE version = 2")


@step(0.7, ("shop",), "LM005", needs_read_committed=True, prefers=HAS_MODELS)
def rebuild_inline_model(turn):
    turn.run_in_scope("DELETE FROM tallies WHERE version = 1",
                      f"SELECT {call('replay_projection', turn.tenant, 'tally', 1)}")
