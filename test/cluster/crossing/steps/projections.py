"""Creating, running, steering and rebuilding the projections that have handlers."""

from ..sessions import call
from ..store import ADMINS, FIRST_TRIAL_VERSION
from ..turn import step

HAS_MODELS = ("active", "suspended", "provisioning")


def trial_versions(turn):
    return [int(version) for (version,) in turn.look(
        f"SELECT version FROM eventloom.projections WHERE version >= {FIRST_TRIAL_VERSION} "
        "AND name = 'tally' ORDER BY 1")]


def new_trial(turn):
    """A version that was never used, and the statement that makes its handler."""
    version = FIRST_TRIAL_VERSION + turn.campaign.taken
    return version, (f"CREATE FUNCTION tally_{version}(e eventloom.envelope) RETURNS void "
                     f"LANGUAGE sql AS $$ SELECT tally(e, {version}, 'Vetoed') $$")


def create(turn, mode):
    if trial_versions(turn):
        return False
    version, handler = new_trial(turn)
    creation = call("create_projection", "tally", version, f"tally_{version}", mode)
    turn.run(handler, f"SELECT {creation}", f"SELECT {creation}")


def free_runners(turn):
    """A runner waits for a locked checkpoint in a way that no lock_timeout ends."""
    turn.transactions.commit_all(t for t in turn.transactions.open if t.stops_runners)


@step(0.4, ("shop",), needs_read_committed=True, stops_everyone=True, clears_way=0.7)
def create_inline_projection(turn):
    return create(turn, "inline")


@step(0.4, ("shop",), commits=True, every_tenant=True, clears_way=0.6)
def build_inline_projection_in_batches(turn):
    """A new one, or one that is async, as an earlier call that timed out leaves it."""
    free_runners(turn)
    if versions := trial_versions(turn):
        version = turn.pick(*versions)
    else:
        version, handler = new_trial(turn)
        turn.run(handler)
    turn.run(f"CALL {call('create_inline_projection', 'tally', version, f'tally_{version}')}")


@step(0.3, ("shop",), every_tenant=True)
def create_async_projection(turn):
    return create(turn, "async")


@step(1, ADMINS, "42704", needs_read_committed=True, every_tenant=True, stops_runners=True)
def drop_projection(turn):
    if not (versions := trial_versions(turn)):
        return False
    turn.select("drop_projection", "tally", turn.pick(*versions))


@step(0.3, ADMINS, needs_read_committed=True, every_tenant=True, stops_runners=True)
def drop_projection_if_there(turn):
    turn.select("drop_projection", "tally", turn.pick(FIRST_TRIAL_VERSION, *trial_versions(turn)),
                if_exists=True)


@step(3, ADMINS, commits=True, every_tenant=True)
def run_projections(turn):
    free_runners(turn)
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


@step(1.4, ("shop",), "LM005", stops_runners=True, prefers=HAS_MODELS)
def rebuild_model(turn):
    """By the manual's recipe: lock, clear, replay."""
    model = (turn.tenant, "tally", turn.pick(1, 2))
    turn.run_in_scope(f"SELECT {call('lock_projection', *model)}",
                      f"DELETE FROM tallies WHERE version = {model[-1]}",
                      f"SELECT {call('replay_projection', *model)}")


@step(0.2, ("shop",), needs_read_committed=True, every_tenant=True, stops_runners=True)
def adopt_projection(turn):
    turn.select("adopt_projection", turn.pick("tally", "answer"), turn.pick(1, 2))
