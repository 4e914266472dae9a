"""The loop: take a random step, then check."""

import collections
import contextlib
import random

from . import closing
from .bystander import BYSTANDER, Bystander
from .invariants import Invariants
from .sessions import EVERY_TENANT, LEVELS, READ_COMMITTED, Broken, Refused, Session, as_sql
from .steps import STEPS
from .store import FIRST_TRIAL_VERSION, ROLES, create_store
from .tenants import Tenants
from .transactions import Transactions
from .turn import Turn

# A session for each role, and two whose statements are by default at a stricter level.
SESSIONS = [*((role, role, READ_COMMITTED) for role in ROLES),
            ("api 2", "api", LEVELS[1]), ("shop 2", "shop", LEVELS[2])]

STEPS_BETWEEN_SWEEPS = 250
STATEMENTS_SHOWN = 60


class Campaign:
    def __init__(self, server, seed, steps=STEPS):
        self.db = create_store(server)
        self.seed, self.random = seed, random.Random(seed)
        self.transcript = []
        self.sessions = [Session(self.db, name, role, self.transcript, level)
                         for name, role, level in SESSIONS]
        self.inspector = Session(self.db, "inspector", "postgres")
        self.inspector.set_up("SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; "
                              "SET enable_bitmapscan = off; SET enable_hashagg = off")
        self.transactions = Transactions(Session(self.db, "postgres", "postgres", self.transcript))
        self.tenants = Tenants(self.inspector)
        self.bystander = Bystander(self.db, self.inspector)
        self.invariants = Invariants(self.inspector)
        self.taken = 0
        self.removed = 0        # events, by the steps that check it
        self.outcomes = collections.Counter()       # by step and SQLSTATE, or "ok"
        self._steps, self._weights = steps, [step.weight for step in steps]

    def run(self, steps):
        """A whole round. If a rare step has yet to succeed, it goes on and favours that one."""
        with self.explained():
            self.take(steps)
            while (missing := self.never_succeeded()) and self.taken < steps + 5000:
                self._weights = [step.weight * (30 if step.name in missing else 1)
                                 for step in self._steps]
                self.take(STEPS_BETWEEN_SWEEPS)
            if missing:
                raise Broken("everything_succeeds", missing)
            self.sweep()
            closing.check_validator(self.db)
            closing.check_dump(self.db)

    def take(self, steps):
        for _ in range(steps):
            self.taken += 1
            self._take_step()
            self.check()
            if self.taken % STEPS_BETWEEN_SWEEPS == 0:
                self.sweep()

    def call(self, turn, statement):
        """A procedure of maintenance. test_crashes.py overrides this."""
        turn.run(statement)

    def check(self):
        """Checks what the last step can have broken: only a commit changes data, and only an open
        transaction keeps locks. While DDL is uncommitted, the checks would wait, and are put off.
        """
        transactions = self.transactions
        if transactions.unchecked:
            self.tenants.refresh()
        if any(transaction.stops_everyone for transaction in transactions.open):
            return
        changed, transactions.unchecked = transactions.unchecked, set()
        has_new_locks, transactions.has_new_locks = transactions.has_new_locks, False
        if changed:
            self.bystander.check_unchanged()
        if has_new_locks or EVERY_TENANT in changed:
            self.bystander.check_not_blocked()
        states = {**self.tenants.states, BYSTANDER: "active"}
        self._check_tenants((tenant, state) for tenant, state in states.items()
                            if state and {tenant, EVERY_TENANT} & changed)

    def sweep(self):
        """Checks every tenant that there has been, and clears away what would slow the steps."""
        self.transactions.commit_all(self.transactions.open)
        self.check()
        self.bystander.check_unchanged()
        self.bystander.check_not_blocked()
        self._check_tenants(self.inspector.run("SELECT tenant, state FROM eventloom.tenants"))
        self.inspector.run(f"""DELETE FROM tallies WHERE version >= {FIRST_TRIAL_VERSION}
                               AND version NOT IN (SELECT version FROM eventloom.projections)""")
        self.inspector.run("""VACUUM (INDEX_CLEANUP on, TRUNCATE off) eventloom.events,
                              eventloom.checkpoints, tallies, orders, accounts""")

    def never_succeeded(self):
        self.transactions.commit_all(self.transactions.open)
        self.check()
        return [*(step.name for step in self._steps if not self.outcomes[step.name, "ok"]),
                *closing.routines_that_never_succeeded(self.db, self.sessions)]

    def _check_tenants(self, tenants):
        for tenant, state in tenants:
            if broken := self.invariants.check(tenant, state):
                raise broken[0]

    def _take_step(self):
        """A step returns False if there was nothing for it to do, and then does not count."""
        while True:
            [step] = self.random.choices(self._steps, self._weights)
            turn = self._turn_for(step)
            try:
                if turn is None or step.function(turn) is False:
                    continue
                outcome = "ok"
            except Refused as refusal:
                outcome = refusal.sqlstate
            self.outcomes[step.name, outcome] += 1
            return

    def _turn_for(self, step):
        sessions = [session for session in self.sessions
                    if session.role in step.by and not (step.commits and session.transaction)]
        tenant = self.tenants.choose(self.random, step.prefers)
        if not sessions or tenant is None:
            return None
        [session] = self.random.choices(sessions, [step.weight_of(s) for s in sessions])
        turn = Turn(self, step, session, tenant)
        if self.random.random() < step.clears_way:
            self.transactions.commit_all(
                self.transactions.in_the_way(turn.touches, turn.session.transaction))
            self.tenants.refresh()
        return turn

    @contextlib.contextmanager
    def explained(self):
        try:
            yield
        except (Broken, Refused) as failure:
            raise AssertionError(
                f"{failure}\n\nSeed \"{self.seed}\", step {self.taken}. The last statements:\n\n"
                f"{as_sql(self.transcript[-STATEMENTS_SHOWN:])}") from None
