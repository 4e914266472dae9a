"""The transactions that are open or prepared, and the ways to end them."""

import itertools

from .queued import check_stored, still_queued
from .sessions import EVERY_TENANT, READ_COMMITTED, Broken, Refused, Transaction

# What deferred triggers can raise: those of captured tables, and of a foreign key.
DEFERRED_ERRORS = {"LM005", "LM006", "23503"}


class Transactions:
    def __init__(self, manager):
        """The manager's session ends a prepared transaction whose own session is busy."""
        self.open = []
        self.unchecked = set()      # the tenants that commits may have changed since the last check
        self.has_new_locks = False  # whether an open one has worked since then
        self.manager = manager
        self._gids = itertools.count(1)

    def begin(self, session, level, guards_each_step):
        session.run(f"BEGIN ISOLATION LEVEL {level.upper()}; SELECT 'the snapshot is taken'")
        session.transaction = Transaction(session, level, guards_each_step)
        self.open.append(session.transaction)

    def in_the_way(self, tenants, own):
        """The others that someone who works on these tenants may have to wait for."""
        return [other for other in self.open if other is not own and tenants and other.tenants
                and (tenants & other.tenants or EVERY_TENANT in tenants | other.tenants)]

    def excuses(self, session, tenants):
        """The errors that any statement may get, given who runs it and what else is open."""
        return {sqlstate for sqlstate, applies in (
            ("55P03", self.in_the_way(tenants, session.transaction)),
            ("40001", session.level != READ_COMMITTED),
            ("LM004", session.role == "clerk")) if applies}

    def end(self, transaction, verb):
        """The verb is COMMIT or ROLLBACK."""
        session = transaction.session
        if verb == "COMMIT":
            self.unchecked |= transaction.tenants
        succeeded = True
        if transaction.gid:
            (self.manager if session.transaction else session).run(
                f"{verb} PREPARED '{transaction.gid}'")
        else:
            succeeded = self._leave(transaction, verb)
        self.open.remove(transaction)
        if transaction.queued:
            check_stored(self.manager, transaction.queued,
                         transaction.kept if succeeded and verb == "COMMIT" else set())

    def prepare(self, transaction):
        transaction.gid = f"prepared-{next(self._gids)}"
        self.has_new_locks = True
        if not self._leave(transaction, f"PREPARE TRANSACTION '{transaction.gid}'"):
            self.open.remove(transaction)

    def commit_all(self, transactions):
        for transaction in list(transactions):
            self.end(transaction, "COMMIT")

    def _leave(self, transaction, statement):
        """Whether it succeeded. Either way the session is outside a transaction afterwards."""
        session = transaction.session
        acceptable = (DEFERRED_ERRORS | transaction.late_errors
                      | self.excuses(session, transaction.tenants))
        if transaction.queued and statement != "ROLLBACK":
            transaction.kept = still_queued(session)
        session.transaction = None
        try:
            session.run(statement)
        except Refused as refusal:
            if refusal.sqlstate not in acceptable:
                self.open.remove(transaction)
                raise Broken(f"commit gets {refusal.sqlstate}", refusal) from None
            return False
        return True
