"""The clients. Each remembers what it was told, and check() holds a database to that."""

import contextlib
import time

import psycopg

from crossing.sessions import Broken, Refused, call
from crossing.store import APPEND_IDS, KEYS, STREAMS
from crossing.turn import Turn

from .checks import writable_copies
from .deployment import Outages
from .link import LOST, Link, Links

# Erasure and closing end a stream for good, so the steps get new names and keys this often.
STEPS_IN_A_GENERATION = 80


class Client:
    """A thread calls act() again and again, and rests for about `rest` seconds in between."""

    tenant = None
    rest = 0.05
    successes = 0

    def check(self, db):
        pass


class DirectTurn(Turn):
    """Gives a step of the crossing campaign to a direct client."""

    def pick(self, *choices):
        choice = super().pick(*choices)
        generation = self.campaign.taken // STEPS_IN_A_GENERATION
        if choices == KEYS:
            return choice + generation * len(KEYS)
        return f"{choice}-{generation}" if choices in (STREAMS, APPEND_IDS) else choice

    def look(self, query):
        return self.session.run(query)

    def run(self, *statements):
        return self.campaign.commit(self.pick(*self.step.by), "; ".join(statements))


class Direct(Client):
    """Writes in the tenant's database, and asks the router only when it is turned away there."""

    transactions = None

    def __init__(self, deployment, random, tenant, part):
        self.deployment, self.random, self.tenant, self.taken = deployment, random, tenant, 0
        self._steps = part.steps
        self._digests = " UNION ALL ".join(
            f"""SELECT '{name}', count(*), sum(hashtextextended(r::text, 0))
                FROM ({rows}) r WHERE tenant = '{tenant}'""" for name, rows in part.rows.items())
        self._link = Link(deployment.fleet.database_of(tenant))
        # Two, after a commit whose answer was lost.
        self._possible = [self._link.run(self._digests)]

    def act(self):
        self.taken += 1
        [step] = self.random.choices(self._steps, [step.weight for step in self._steps])
        try:
            step.function(DirectTurn(self, step, self._link, self.tenant))
        except Refused as refusal:
            self._link.roll_back()
            if refusal.sqlstate in {*LOST, "LM004", "LM005"}:
                self.turned_away(refusal)
            elif refusal.sqlstate not in step.accepts.split():
                self.failed(step, refusal)

    def commit(self, role, statements):
        """Reads the digests of its part before and after the statements, in their transaction."""
        run, become = self._link.run, f"SET LOCAL SESSION AUTHORIZATION {role}"
        before = run(f"BEGIN; {self._digests}")
        rows = run(f"{become}; {statements}")
        after = run(f"SET LOCAL SESSION AUTHORIZATION DEFAULT; {self._digests}")
        if self.random.random() < 0.3:
            time.sleep(self.random.random() * self.rest)    # for a fence to meet it open
        # An old copy may be asked to change nothing.
        if after == before:
            run(f"{become}; COMMIT")
            return rows
        try:
            run(f"{become}; COMMIT")
        except Refused as refusal:
            if refusal.sqlstate in LOST:
                self._require(before, self._link.db)
                self._possible = [before, after]
            raise
        self._require(before, self._link.db)
        self._possible = [after]
        self.successes += 1
        return rows

    def turned_away(self, refusal):
        with contextlib.suppress(psycopg.OperationalError, ValueError):    # no router, or no place
            db = self.deployment.fleet.database_of(self.tenant)
            if db.name != self._link.db.name:
                self._link.close()
                self._link = Link(db)

    def failed(self, step, refusal):
        raise Broken(f"{step.name} gets {refusal.sqlstate}",
                     f"tenant {self.tenant} in {self._link.db.name}: {refusal}")

    def check(self, db):
        with contextlib.closing(Link(db)) as link:
            self._require(link.run(self._digests), db)

    def close(self):
        self._link.close()

    def _require(self, found, db):
        if found not in self._possible:
            told = [sorted(set(digests) - set(found)) for digests in self._possible]
            raise Broken("direct_writes_are_kept",
                         f"tenant {self.tenant} in {db.name} has (table, rows, digest) "
                         f"{sorted(set(found) - set(self._possible[-1]))}, not {told}")


class Bystander(Direct):
    """Its tenant never moves. Only the death of its own server may fail a write."""

    rest = 0.1

    def __init__(self, deployment, *arguments):
        super().__init__(deployment, *arguments)
        self._outages = Outages(deployment, [self._link.db.server])

    def act(self):
        self._outages.forget_past(self._link)
        super().act()

    def turned_away(self, refusal):
        if refusal.sqlstate not in LOST or not self._outages.any():
            self.failed(None, refusal)

    def failed(self, step, refusal):
        raise Broken("bystander_never_fails", f"tenant {self.tenant}: {refusal}")


class Routed(Client):
    """Appends, saves a snapshot and a checkpoint. Without an outage, it may get no error at all."""

    def __init__(self, deployment, tenant):
        self.tenant = tenant
        self._outages = Outages(deployment, deployment.servers)
        self._link = Link(deployment.router, deployment.fleet.app_role)
        self._offsets, self._snapshots, self._checkpoint = {}, set(), 0

    def act(self):
        self._outages.forget_past(self._link)
        try:
            self._write(f"routed-{self.successes}")
        except Refused as refusal:
            if refusal.sqlstate not in {*LOST, "LM005"} or not self._outages.any():
                raise Broken("routed_calls_succeed", f"tenant {self.tenant}: {refusal}") from None

    def check(self, db):
        def stored(columns, table, condition):
            return db.execute(f"SELECT {columns} FROM eventloom.{table} "
                              f"WHERE tenant = %s AND {condition}", [self.tenant])

        events = stored("stream, tenant_offset", "events", "stream ~ '^routed'")
        snapshots = {stream for (stream,) in stored("stream", "snapshots", "true")}
        if lost := [*(self._offsets.items() - set(events)), *(self._snapshots - snapshots)]:
            raise Broken("routed_writes_are_kept", f"{self.tenant} in {db.name} lacks {lost}")
        [(checkpoint,)] = stored("coalesce(max(tenant_offset), 0)", "checkpoints",
                                 "name = 'courier'")
        self._require_checkpoint(checkpoint)

    def close(self):
        self._link.close()

    def _write(self, stream):
        """After an error it is repeated, with the stream's name as the append id."""
        self._link.run(f"SET eventloom.tenant = '{self.tenant}'")
        offset = int(self._call("tenant_offset", "append", stream, "no_stream", stream,
                                {"type": "Placed", "data": {"amount": 1}}))
        if self._offsets.setdefault(stream, offset) != offset:
            raise Broken("routed_writes_are_kept", f"{stream} was stored again, at {offset}")
        self._call("*", "save_snapshot", stream, 1, {"total": 1})
        self._snapshots.add(stream)
        checkpoint = int(self._call("*", "checkpoint", "courier", 1))
        self._require_checkpoint(checkpoint)
        self._call("*", "save_checkpoint", "courier", 1, checkpoint, offset)
        self._checkpoint = offset
        self.successes += 1

    def _call(self, column, *routine_and_arguments):
        routed = call(*routine_and_arguments).replace("eventloom.", "eventloom_router.", 1)
        return self._link.value(f"SELECT {column} FROM {routed}")

    def _require_checkpoint(self, found):
        if found < self._checkpoint:
            raise Broken("routed_writes_are_kept",
                         f"the checkpoint of {self.tenant} is {found}, not {self._checkpoint}")


class Runner(Client):
    """Runs the async projections in every database, so also beside old and unfinished copies."""

    rest = 0.25

    def __init__(self, deployment):
        self._links = Links(deployment)

    def act(self):
        for link in self._links:
            try:
                link.run("SET SESSION AUTHORIZATION keeper")
                link.run("CALL eventloom.run_projections()")
            except Refused as refusal:
                if refusal.sqlstate not in LOST:
                    raise Broken("runners_never_fail", f"in {link.db.name}: {refusal}") from None

    def close(self):
        self._links.close()


class Prober(Client):
    """Looks for a second writable copy while the steps of a move are running."""

    rest = 0.25

    def __init__(self, deployment, tenant):
        self._links, self._probed = Links(deployment), tenant

    def act(self):
        writable_copies(self._links, self._probed)

    def close(self):
        self._links.close()
