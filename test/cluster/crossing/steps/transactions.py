"""Beginning and ending transactions, savepoints and two-phase commit."""

from ..sessions import EVERY_TENANT, LEVELS, READ_COMMITTED
from ..store import ROLES
from ..turn import step

ANYONE = tuple(ROLES)
ANY_STATE = (None, "provisioning", "active", "suspended", "deleted")
MOST_OPEN = 4


@step(18, ANYONE)
def begin(turn):
    if turn.session.transaction or len(turn.transactions.open) >= MOST_OPEN:
        return False
    turn.transactions.begin(turn.session, turn.pick(READ_COMMITTED, *LEVELS),
                            guards_each_step=turn.random.random() < 0.6)


@step(9, ANYONE)
def end(turn):
    if turn.session.transaction is None:
        return False
    turn.transactions.end(turn.session.transaction, turn.pick("COMMIT", "COMMIT", "ROLLBACK"))


@step(2, ANYONE)
def prepare(turn):
    if turn.session.transaction is None:
        return False
    turn.transactions.prepare(turn.session.transaction)


@step(20, ANYONE, prefers=ANY_STATE)
def end_what_holds_others_up(turn):
    """Prepared transactions, those with locks everywhere, and those in an inactive tenant."""
    scarce = {EVERY_TENANT, *(tenant for tenant, state in turn.campaign.tenants.states.items()
                              if state != "active")}
    found = [t for t in turn.transactions.open if t.gid or t.tenants & scarce]
    if not found:
        return False
    turn.transactions.end(turn.pick(*found), turn.pick("COMMIT", "COMMIT", "ROLLBACK"))


@step(4, ANYONE)
def savepoint(turn):
    if (transaction := turn.session.transaction) is None:
        return False
    transaction.savepoints += 1
    turn.session.run(f"SAVEPOINT point_{transaction.savepoints}")


@step(1, ANYONE)
def set_group_commit(turn):
    turn.session.run(f"SET eventloom.group_commit = {turn.pick('auto', 'always', 'off')}")


@step(20, ANYONE)
def leave_savepoint(turn):
    if (transaction := turn.session.transaction) is None or not transaction.savepoints:
        return False
    name = f"point_{transaction.savepoints}"
    turn.session.run(turn.pick("", f"ROLLBACK TO {name}; ") + f"RELEASE {name}")
    transaction.savepoints -= 1
