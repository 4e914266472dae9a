"""The administrator of one tenant's moves, who can take them a step at a time."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from crossing.sessions import Broken, literal
from harness import Database, wait_until

from .link import Link

PHASES = {
    "replication": ("preparing", "clearing", "publishing", "subscribing", "copying", "catching_up",
                    "switching", "activating", "finishing"),
    "fence": ("preparing", "clearing", "switching", "activating", "finishing"),
}

# What the databases record, in this order, within the one step of the phase "switching".
WITHIN_SWITCHING = ("fenced", "ready", "handed_over")

HELD_UP = """SELECT 1 FROM pg_locks
             WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"""


class Destination(NamedTuple):
    """A shard, or a server for a dedicated database."""

    shard: str | None = None
    server: str | None = None


class Mover:
    def __init__(self, deployment, tenant, transcript):
        self.deployment, self.tenant, self._transcript = deployment, tenant, transcript
        self.admin = Link(deployment.router, deployment.fleet.admin_role)
        self._inspector = Link(deployment.router)
        self.source = self.target = None

    def reconnect(self):
        self.admin.close()
        self._inspector.close()

    def run(self, verb, routine, *arguments):
        listed = ", ".join(map(literal, (self.tenant, *arguments)))
        statement = f"{verb} eventloom_router.{routine}({listed})"
        self._transcript.append(statement)
        return self.admin.run(statement)

    def place(self):
        return self.deployment.fleet.database_of(self.tenant)

    def phase(self):
        """None if no move is under way."""
        for phase, method in self._inspector.run(f"""
                SELECT phase, progress ->> 'method' FROM eventloom_router.moves
                WHERE tenant = '{self.tenant}'"""):
            if method not in (None, self.deployment.method):
                raise Broken("move_takes_its_method", f"{method} in phase {phase}")
            return phase
        return None

    def recorded(self, db: Database):
        return db.value("SELECT (SELECT phase FROM eventloom.tenant_moves WHERE tenant = %s)",
                        [self.tenant])

    def begin(self, destination):
        self.run("SELECT", "_begin_move", *destination, False)
        [names] = self._inspector.run(
            f"SELECT source, target FROM eventloom_router.moves WHERE tenant = '{self.tenant}'")
        self.source, self.target = map(self.deployment.fleet.database, names)

    def resume(self):
        """What move_tenant does before it goes on with the steps."""
        if self.phase():
            self.run("SELECT", "_begin_move", None, None, False)

    def step(self):
        if self.run("SELECT", "_move_step") == [("f",)]:
            self.run("SELECT", "_take_refusal")

    def leave_phase(self):
        phase = self.phase()
        self._transcript.append(f"-- {phase}")
        wait_until(lambda: self.step() or self.phase() != phase, f"the end of {phase}")

    def finish(self):
        if self.phase():
            self.run("CALL", "move_tenant")

    @contextlib.contextmanager
    def in_a_step(self, seconds):
        """The block runs that long after the step's start, or sooner, but before its commit.

        Yields the step's future.
        """
        self.admin.run("BEGIN")
        with ThreadPoolExecutor(1) as pool:
            step = pool.submit(self.run, "SELECT", "_move_step")
            with contextlib.suppress(TimeoutError):
                step.exception(seconds)
            yield step
        if self.deployment.home.running:
            self.admin.run("COMMIT")

    @contextlib.contextmanager
    def within_switching(self, record):
        """The block runs when the step has made this record, and waits for a lock to make the next.

        Yields the step's future.
        """
        gates = [(self.source, self.target, "eventloom.tenant_moves"),
                 (self.target, self.source, "eventloom.tenant_moves"),
                 (self.source, self.deployment.router, "eventloom_router.placements")]
        with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
            step = held = None
            for made, (maker, next_writer, table) in zip(WITHIN_SWITCHING, gates):
                gate = stack.enter_context(contextlib.closing(Link(next_writer)))
                gate.run(f"BEGIN; LOCK {table} IN SHARE MODE")
                if held:
                    held.close()
                held, step = gate, step or pool.submit(self.run, "SELECT", "_move_step")
                wait_until(lambda: step.done() or (gate.run(HELD_UP)
                                                   and self.recorded(maker) == made),
                           f"record {made}")
                if made == record:
                    break
            if step.done():
                raise Broken("switching_makes_its_records", f"before {record}: {step.result()}")
            yield step
