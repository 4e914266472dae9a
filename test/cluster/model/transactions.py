"""The scope, suspension, savepoints and the end of a transaction."""

import copy

import psycopg
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from .definitions import Refused
from .machine import Machine
from .values import ISOLATION


class Transactions(Machine):
    @rule(number=st.integers(0, 2))
    def change_scope(self, number):
        self.tenant = self.tenants[number]

    @precondition(lambda self: len(self.log.events) > 3 and not self.saved)
    @rule()
    def suspend_or_activate(self):
        function = "activate_tenant" if self.log.suspended else "suspend_tenant"
        self.conn.execute(f"SELECT eventloom.{function}(%s)", [self.tenant])
        self.log.suspended = not self.log.suspended

    @rule(isolation=ISOLATION)
    def begin_or_save(self, isolation):
        self.conn.execute("SAVEPOINT s" if self.saved else f"BEGIN ISOLATION LEVEL {isolation}")
        self.isolation = self.isolation or isolation
        self.saved.append(copy.deepcopy((self.logs, self.metadata)))

    @precondition(lambda self: self.saved)
    @rule(keep=st.booleans(), prepare=st.booleans())
    def end_or_release(self, keep, prepare):
        logs, metadata = self.saved.pop()
        if self.saved:
            self.conn.execute("RELEASE s" if keep else "ROLLBACK TO s; RELEASE s")
            if not keep:
                self.seen["dropped"] += len(self.log.queue) > len(logs[self.tenant].queue)
                self.seen["queued again"] += len(self.log.queue) < len(logs[self.tenant].queue)
        else:
            keep = self.end("COMMIT" if keep else "ROLLBACK", prepare)
            self.isolation, self.metadata = None, {}
        if not keep:
            self.logs, self.metadata = logs, metadata

    def end(self, verb, prepare):
        """Returns whether the transaction has committed."""
        wanted = got = None
        try:
            for log in self.logs.values() if prepare or verb == "COMMIT" else ():
                queued = len(log.queue)
                log.store_queue()
                self.seen["prepared" if prepare else "committed"] += queued
        except Refused as refusal:
            self.seen["refused at the end"] += 1
            wanted = str(refusal)
        try:
            self.conn.execute("PREPARE TRANSACTION 'model'" if prepare else verb)
        except psycopg.Error as error:
            got = error.sqlstate
        if prepare and not got:
            self.conn.execute(f"{verb} PREPARED 'model'")
        assert got == wanted
        return verb == "COMMIT" and not got
