"""Archiving, which changes no result but that of a plain SELECT on the table."""

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from history.archiving import choose_moment, kill_during

from .machine import Machine
from .values import POSITION

EXPORTED = "CREATE TEMP TABLE exported (record jsonb)"


def may_call(self):
    return self.log.events and not self.saved


class Archive(Machine):
    @precondition(may_call)
    @rule(back=st.integers(-1, 4))
    def archive(self, back):
        up_to = max(len(self.log.events) - back, 0)
        self.call(f"CALL eventloom.archive_log('{self.tenant}', {up_to})")
        self.log.archive(up_to)

    @precondition(lambda self: self.log.archived and not self.saved)
    @rule(back=POSITION)
    def unarchive(self, back):
        after = max(self.log.archived - back, 0)
        self.call(f"CALL eventloom.unarchive_log('{self.tenant}', {after})")
        self.seen["unarchived"] += after < self.log.archived
        self.log.unarchive(after)

    @precondition(lambda self: self.log.events and self.calls and not self.saved)
    @rule(back=POSITION, queued=st.booleans())
    def archive_and_retry(self, back, queued):
        """Single rules seldom line up to this."""
        self.archive(0)
        self.retry(back, "any", queued, {})


class Crashes(Machine):
    """The server is killed in each procedure of maintenance, which is then called again."""

    def __init__(self, db, role, seen, random):
        self.db, self.role, self.random = db, role, random
        super().__init__(self.connect(), seen)

    def connect(self):
        conn = self.db.connect(self.role)
        conn.execute(EXPORTED)
        return conn

    def call(self, statement):
        self.conn.close()
        self.seen["killed"] += 1
        moment = choose_moment(self.random, self.seen["killed in a call"])
        self.seen["killed in a call"] += kill_during(self.db, self.role, statement, moment)
        self.conn = self.connect()
        if "run_maintenance" not in statement:
            assert self.read("eventloom.all_events ORDER BY tenant_offset") == self.log.left()
            self.read_query([], 0, None, None, False, None)
        super().call(statement)

    def teardown(self):
        super().teardown()
        self.conn.close()
