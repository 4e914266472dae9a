"""The connection and the model side by side, and the ways to compare a call in the two."""

import copy
import itertools

import psycopg
from hypothesis.stateful import RuleBasedStateMachine

from .definitions import Refused
from .reference import Event, Log, with_metadata

COLUMNS = """stream, type, data, metadata, tags, stream_version, tenant_offset, append_id,
             data IS NULL, substring(event_id::text, '^00000000-.*')"""

_serial = itertools.count()


def as_event(row):
    return Event(*row[:4], frozenset(row[4]), *row[5:10])


class Machine(RuleBasedStateMachine):
    """Each run has new tenants in the one database, whose names share a prefix."""

    def __init__(self, conn, seen):
        super().__init__()
        self.conn = conn
        self.seen = seen        # counts the rare outcomes, which a long test must all reach
        prefix = f"t{next(_serial)}-"
        self.tenants = [prefix + suffix for suffix in ("", "1", "2")]
        self.logs = {tenant: Log() for tenant in self.tenants}
        self.tenant = self.tenants[0]
        self.metadata = {}
        self.saved = []         # the logs and the metadata at BEGIN and at each savepoint
        self.isolation = None
        self.calls = []
        self.expiry = {}        # the rules, by tenant and prefix; the tenant None is all
        self.archiving = {}     # the ages, by tenant
        for tenant in self.tenants:
            conn.execute("SELECT eventloom.create_tenant(%s)", [tenant])

    def teardown(self):
        self.conn.execute("""ROLLBACK; SELECT eventloom.require_event_types(false);
                             SELECT eventloom.undefine_event_type(t), eventloom.drop_upcaster(t)
                             FROM unnest(ARRAY(SELECT type FROM eventloom.event_types)) t""")
        self.conn.execute("""SELECT set_config('eventloom.tenant', '', false);
            SELECT eventloom.set_archiving(NULL, tenant),
                   eventloom.drop_expiry(stream_prefix, tenant)
            FROM eventloom.maintenance_rules""")
        self.seen["events"] += sum(len(log.events) for log in self.logs.values())

        # A rule for all tenants would make each run slower than the one before.
        for (tenant,) in self.conn.execute(
                "SELECT tenant FROM eventloom.tenants WHERE state <> 'deleted'").fetchall():
            self.conn.execute("""SELECT eventloom.suspend_tenant(%(t)s),
                                 eventloom.decide_retention(%(t)s, 'delete', 'run is over')""",
                              {"t": tenant})
            self.conn.execute("CALL eventloom.delete_tenant(%s)", [tenant])

    @property
    def log(self):
        return self.logs[self.tenant]

    def run(self, query, *arguments):
        """The rows, or the SQLSTATE. A failure leaves an open transaction usable."""
        self.conn.execute("SELECT set_config('eventloom.tenant', %s, false)", [self.tenant])
        try:
            with self.conn.transaction():
                return self.conn.execute(query, arguments).fetchall()
        except psycopg.Error as error:
            return error.sqlstate

    def read(self, source, *arguments):
        got = self.run(f"SELECT {COLUMNS} FROM {source}", *arguments)
        return got if isinstance(got, str) else [as_event(row) for row in got]

    def check_value(self, model, call, *arguments):
        """The call returns what the model does, or is refused as it is."""
        try:
            wanted = [(model(),)]
        except Refused as refusal:
            wanted = str(refusal)
        got = self.run(f"SELECT eventloom.{call}", *arguments)
        assert got == wanted, f"{got} is not {wanted}"

    def require_read_committed(self):
        if self.isolation not in (None, "READ COMMITTED"):
            raise Refused("25000")

    def at_once(self, model):
        """An immediate write stores its tenant's queue first. If it fails, that is undone too."""
        draft = copy.deepcopy(self.log)
        draft.store_queue()
        result = model(draft)
        self.seen["stored early"] += len(self.log.queue)
        self.logs[self.tenant] = draft
        return result

    def write(self, model, call, *arguments):
        try:
            events, replay = self.at_once(model)
            wanted = [(event, replay) for event in events]
            self.seen["retried in the archive"] += events != [] \
                and events[0].offset <= self.log.archived
            self.seen["retried after a redaction"] += any(event.redactions for event in events)
        except Refused as refusal:
            self.seen["refused by a definition"] += str(refusal) == "LM010"
            wanted = str(refusal)
        got = self.run(f"SELECT {COLUMNS}, was_idempotent_replay FROM eventloom.{call}", *arguments)
        assert (got if isinstance(got, str) else [(as_event(r), r[-1]) for r in got]) == wanted

    def call(self, statement):
        """A procedure of maintenance. Crashes overrides this."""
        self.conn.execute(statement)

    def resolve(self, stream, expected):
        return self.log.foreseen_version(stream)[0] if expected == "current" else expected

    def entry(self, stream, expected, events):
        return stream, expected, with_metadata(self.metadata, events)
