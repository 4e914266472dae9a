"""How a step is declared, what it is given, and which errors it may get."""

from dataclasses import dataclass
from typing import Callable

from .sessions import EVERY_TENANT, READ_COMMITTED, Broken, Refused, call

STEPS = []


@dataclass
class Step:
    """A function that is given a Turn. Any SQLSTATE that is not named here fails the campaign,
    apart from those of Transactions.excuses().
    """

    function: Callable
    weight: float
    by: tuple[str, ...]                 # the roles that take it
    accepts: str = ""                   # SQLSTATEs; LM005 only if the tenant may be inactive
    needs_read_committed: bool = False  # so it is refused at other levels
    prefers: tuple[str, ...] = ("active",)      # the states of the tenant that it is mostly given
    only_reads: bool = False            # so the checks can wait for the next commit
    every_tenant: bool = False          # it may lock or change rows of any tenant
    stops_everyone: bool = False        # DDL, for which even the bystander may have to wait
    stops_runners: bool = False         # it locks an async projection's checkpoint
    commits: bool = False               # a procedure, which cannot run in a transaction
    queues: bool = False                # its errors may also come from a later step or the commit
    clears_way: float = 0               # how often the transactions in its way commit first

    @property
    def name(self):
        return self.function.__name__

    def weight_of(self, session):
        """Open transactions get more turns, unless they are sure to be refused."""
        if self.needs_read_committed and session.level != READ_COMMITTED:
            return 0.2
        return 3 if session.transaction else 1


def step(weight, by, accepts="", **traits):
    def register(function):
        STEPS.append(Step(function, weight, by, accepts, **traits))
        return function
    return register


class Turn:
    """One step, taken by one session for one tenant."""

    def __init__(self, campaign, step, session, tenant):
        self.campaign, self.step, self.session, self.tenant = campaign, step, session, tenant
        self.random = campaign.random
        self.transactions = campaign.transactions
        self.touches = {EVERY_TENANT if step.every_tenant or step.stops_everyone else tenant}

    def pick(self, *choices):
        return self.random.choice(choices)

    def look(self, query):
        """What is committed, as the superuser sees it: for choosing arguments that can succeed."""
        return self.campaign.inspector.run(query)

    def select(self, routine, *arguments, **named):
        return self.run(f"SELECT * FROM {call(routine, *arguments, **named)}")

    def select_in_scope(self, routine, *arguments, **named):
        return self.run_in_scope(f"SELECT * FROM {call(routine, *arguments, **named)}")

    def run_in_scope(self, *statements):
        return self.run(f"SELECT {call('set_tenant', self.tenant)}", *statements)

    def run(self, *statements):
        """All or none of them take effect. An acceptable error ends the step with Refused."""
        transaction = self.session.transaction
        if transaction is not None:
            self.transactions.has_new_locks = True
            transaction.tenants |= self.touches
            transaction.stops_everyone |= self.step.stops_everyone
            transaction.stops_runners |= self.step.stops_runners or self.step.stops_everyone
            if self.step.queues:
                transaction.late_errors.update(self.step.accepts.split())
            if transaction.guards_each_step:
                statements = ("SAVEPOINT step", *statements)
        try:
            rows = self.session.run("; ".join(statements))
        except Refused as refusal:
            if self.step.commits:
                self.transactions.unchecked |= self.touches
            acceptable = self._acceptable()
            self._recover(transaction)
            if refusal.sqlstate not in acceptable:
                raise Broken(f"{self.step.name} gets {refusal.sqlstate}", refusal) from None
            raise
        if transaction is None and not self.step.only_reads:
            self.transactions.unchecked |= self.touches
        return rows

    def _acceptable(self):
        acceptable = set(self.step.accepts.split())
        states = self.campaign.tenants.states
        reached = states if self.step.every_tenant else [self.tenant]
        if all(states[tenant] == "active" for tenant in reached) and not self.session.transaction:
            acceptable.discard("LM005")
        if self.step.needs_read_committed and self.session.level != READ_COMMITTED:
            acceptable.add("25000")
        if self.session.transaction:
            acceptable |= self.session.transaction.late_errors
        return acceptable | self.transactions.excuses(self.session, self.touches)

    def _recover(self, transaction):
        if transaction is None:
            return
        if transaction.guards_each_step:
            self.session.run("ROLLBACK TO step")
        elif transaction.savepoints:
            self.session.run(f"ROLLBACK TO point_{transaction.savepoints}")
        else:
            self.transactions.end(transaction, "ROLLBACK")
