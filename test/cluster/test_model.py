"""Random sequences of calls give the same results as the model in reference_store.py."""

import copy
import itertools
from collections import Counter

import psycopg
import pytest
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import (RuleBasedStateMachine, invariant, precondition, rule,
                                 run_state_machine_as_test)
from psycopg.types.json import Jsonb

from reference_store import Command, Event, Log, Refused, with_metadata

COLUMNS = """stream, type, data, metadata, tags, stream_version, tenant_offset, append_id,
             data IS NULL, substring(event_id::text, '^00000000-.*')"""

# Few values, so that they collide; names that are prefixes of each other, so that scans can stray.
STREAMS = st.sampled_from(["a", "a-1", "A", "é"])
TYPES = st.sampled_from(["T", "TT", "U"])
TAGS = st.lists(st.sampled_from(["x", "xy", "z"]), max_size=3)
APPEND_IDS = st.none() | st.integers(1, 25).map(str)
EXPECTED = st.sampled_from(["any", "any", "any", "current", "current", "no_stream", "stream_exists",
                            0, 1, 2])
EVENT = st.fixed_dictionaries({"type": TYPES}, optional={
    "data": st.sampled_from([None, 7, "text", [], {"k": [1, None]}, {"long": "0123456789" * 900}]),
    "metadata": st.sampled_from([None, {}, {"trace": 1}]),
    "event_id": st.sampled_from([None, *(f"00000000-0000-0000-0000-00000000000{n}" for n in "12")]),
    "tags": st.none() | TAGS})
EVENTS = st.lists(EVENT, min_size=1, max_size=3)
QUERY = st.lists(st.fixed_dictionaries(
    {}, optional={"types": st.lists(TYPES, max_size=2), "tags": TAGS}), max_size=3)
METADATA = st.sampled_from([{"user": "u"}, {"user": "v", "trace": 0}, {}, None])
ISOLATION = st.sampled_from(["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
POSITION = st.integers(0, 8)
BOUND = st.none() | POSITION

_serial = itertools.count()


def as_event(row):
    return Event(*row[:4], frozenset(row[4]), *row[5:10])


class Store(RuleBasedStateMachine):
    """Each run has new tenants in the one database, and shares their names' prefixes."""

    def __init__(self, conn, seen):
        super().__init__()
        self.conn = conn
        self.seen = seen        # counts what has happened to queued commands
        prefix = f"t{next(_serial)}-"
        self.tenants = [prefix + suffix for suffix in ("", "1", "2")]
        self.logs = {tenant: Log() for tenant in self.tenants}
        self.tenant = self.tenants[0]
        self.metadata = {}
        self.saved = []         # the logs and the metadata at BEGIN and at each savepoint
        self.isolation = None
        self.calls = []
        for tenant in self.tenants:
            conn.execute("SELECT eventloom.create_tenant(%s)", [tenant])

    def teardown(self):
        self.conn.execute("ROLLBACK")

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
        return [as_event(row) for row in self.run(f"SELECT {COLUMNS} FROM {source}", *arguments)]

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
        except Refused as refusal:
            wanted = str(refusal)
        got = self.run(f"SELECT {COLUMNS}, was_idempotent_replay FROM eventloom.{call}", *arguments)
        assert (got if isinstance(got, str) else [(as_event(r), r[-1]) for r in got]) == wanted

    def resolve(self, stream, expected):
        return self.log.foreseen_version(stream)[0] if expected == "current" else expected

    def entry(self, stream, expected, events):
        return stream, expected, with_metadata(self.metadata, events)

    # Writes

    @rule(stream=STREAMS, expected=EXPECTED, append_id=APPEND_IDS, events=EVENTS)
    def append(self, stream, expected, append_id, events):
        expected = self.resolve(stream, expected)
        self.calls.append((stream, append_id, events))
        self.write(lambda log: log.append(append_id, [self.entry(stream, expected, events)]),
                   "append(%s, %s, %s, %s)", stream, expected, append_id, Jsonb(events))

    @rule(stream=STREAMS, expected=EXPECTED, append_id=APPEND_IDS, events=EVENTS)
    def append_on_commit(self, stream, expected, append_id, events):
        expected = self.resolve(stream, expected)
        self.calls.append((stream, append_id, events))
        try:
            retry = self.log.enqueue(Command(append_id, *self.entry(stream, expected, events)))
            self.seen["retried"] += retry
            if not self.saved:
                self.log.store_queue()
            wanted = [("",)]
        except Refused as refusal:
            self.seen["refused at the call"] += bool(self.saved)
            wanted = str(refusal)
        assert self.run("SELECT eventloom.append_on_commit(%s, %s, %s, %s)",
                        stream, expected, append_id, Jsonb(events)) == wanted

    @rule(isolation=ISOLATION, keep=st.booleans(), prepare=st.booleans(), work=st.lists(st.tuples(
        st.sampled_from(["queue"] * 4 + ["append", "append and undo", "queue and undo", "repeat"]),
        st.tuples(STREAMS, EXPECTED, APPEND_IDS, EVENTS), METADATA), min_size=2, max_size=5))
    def request(self, isolation, work, keep, prepare):
        """Single rules seldom line up to a transaction that does much with its queue."""
        self.begin_or_save(isolation)
        for action, command, metadata in work:
            self.begin_or_save(isolation)
            self.set_metadata(metadata)
            (self.append if action.startswith("append") else self.append_on_commit)(*command)
            if action == "repeat":
                self.append_on_commit(*command)
            self.end_or_release(keep=not action.endswith("undo"), prepare=False)
        self.end_or_release(keep or len(self.saved) == 1, prepare)

    @precondition(lambda self: self.saved)
    @rule(metadata=METADATA)
    def set_metadata(self, metadata):
        self.metadata = metadata or {}
        assert self.run("SELECT eventloom.set_metadata(%s)", Jsonb(metadata)) == [(self.metadata,)]

    @precondition(lambda self: self.calls)
    @rule(back=POSITION, expected=EXPECTED, queued=st.booleans(), change=st.sampled_from(
        [{}, {}, {"metadata": {"trace": 2}}, {"data": 8}, {"tags": ["z", "x"]}, {"type": "U"}]))
    def retry(self, back, expected, queued, change):
        stream, append_id, events = self.calls[-1 - back % len(self.calls)]
        (self.append_on_commit if queued else self.append)(
            stream, expected, append_id, [*events[:-1], {**events[-1], **change}])

    @rule(append_id=APPEND_IDS, times=st.integers(1, 2), entries=st.lists(
        st.tuples(STREAMS, EXPECTED, st.lists(EVENT, max_size=2)), min_size=1, max_size=3))
    def append_many(self, append_id, entries, times):
        entries = [(stream, self.resolve(stream, expected), events)
                   for stream, expected, events in entries]
        appends = [dict(zip(("stream", "expected", "events"), entry)) for entry in entries]
        for _ in range(times):
            self.write(lambda log: log.append(append_id, [self.entry(*entry) for entry in entries]),
                       "append_many(%s, %s)", append_id, Jsonb(appends))

    @rule(stream=STREAMS, query=QUERY, behind=BOUND, append_id=APPEND_IDS, events=EVENTS)
    def append_if(self, stream, query, behind, append_id, events):
        condition = {"query": query}
        if behind is not None:
            condition["after"] = max(len(self.log.events) - behind, 0)
        self.calls.append((stream, append_id, events))
        entries = [self.entry(stream, "any", events)]
        self.write(lambda log: log.append(append_id, entries, condition),
                   "append_if(%s, %s, %s, %s)", stream, Jsonb(condition), append_id, Jsonb(events))

    @precondition(lambda self: len(self.log.events) > 3)
    @rule(stream=STREAMS, expected=EXPECTED)
    def close(self, stream, expected):
        expected = self.resolve(stream, expected)
        self.write(lambda log: log.close(stream, expected, self.metadata), "close_stream(%s, %s)",
                   stream, expected)

    @precondition(lambda self: len(self.log.events) > 3)
    @rule(stream=STREAMS)
    def erase(self, stream):
        try:
            wanted = [(self.at_once(lambda log: log.erase(stream)),)] if self.isolation in (
                None, "READ COMMITTED") else "25000"
        except Refused as refusal:
            wanted = str(refusal)
        assert self.run("SELECT eventloom.erase_stream(%s, %s, 'asked')",
                        self.tenant, stream) == wanted

    # Tenants

    @rule(number=st.integers(0, 2))
    def change_scope(self, number):
        self.tenant = self.tenants[number]

    @precondition(lambda self: len(self.log.events) > 3 and not self.saved)
    @rule()
    def suspend_or_activate(self):
        function = "activate_tenant" if self.log.suspended else "suspend_tenant"
        self.conn.execute(f"SELECT eventloom.{function}(%s)", [self.tenant])
        self.log.suspended = not self.log.suspended

    # Transactions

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

    # Reads

    @rule(stream=STREAMS, first=BOUND, last=BOUND, count=BOUND, backward=st.booleans())
    def read_stream(self, stream, first, last, count, backward):
        wanted = self.log.stream(stream)[:last][max((first or 0) - 1, 0):]
        assert self.read("eventloom.read_stream(%s, %s, %s, %s, %s)", stream, first, last, count,
                         backward) == wanted[::-1 if backward else 1][:count]

    @rule(after=POSITION, count=BOUND, up_to=BOUND, types=st.none() | st.lists(TYPES, max_size=2),
          tags=st.none() | TAGS, prefix=st.none() | STREAMS)
    def read_log(self, after, count, up_to, types, tags, prefix):
        wanted = [event for event in self.log.events[after:up_to] if event.stream.startswith(
            prefix or "") and event.matches([{"types": types, "tags": tags}])]
        assert self.read("eventloom.read_log(%s, %s, %s, %s, %s, %s)",
                         after, count, up_to, types, tags, prefix) == wanted[:count]

    @rule(query=QUERY, after=POSITION, count=BOUND)
    def read_query(self, query, after, count):
        assert self.read("eventloom.read_query(%s, %s, %s)", Jsonb(query), after, count) \
            == self.log.query(query, after)[:count]

    @precondition(lambda self: any(append_id for _, append_id, _ in self.calls))
    @rule(back=POSITION)
    def read_append(self, back):
        used = [append_id for _, append_id, _ in self.calls if append_id]
        append_id = used[-1 - back % len(used)]
        assert self.read("eventloom.read_append(%s)", append_id) == self.log.of_append(append_id)

    @rule(prefix=st.none() | STREAMS, after=st.none() | STREAMS, count=BOUND)
    def list_streams(self, prefix, after, count):
        versions = {event.stream: event.version for event in self.log.events
                    if event.stream.startswith(prefix or "") and event.stream > (after or "")}
        assert self.run("SELECT * FROM eventloom.list_streams(%s, %s, %s)", prefix, after, count) \
            == sorted(versions.items())[:count]

    @invariant()
    def the_table_holds_the_log(self):
        assert self.read("eventloom.events ORDER BY tenant_offset") == self.log.events
        assert self.run("SELECT eventloom.head_offset(), eventloom.stream_version('a')") \
            == [(len(self.log.events), len(self.log.stream("a")))]


def compare_with_the_model(db, runs, steps):
    db.execute("SELECT eventloom.enable_multi_tenancy()")
    role = db.create_role("eventloom_writer", "eventloom_service", "eventloom_admin")
    conn, seen = db.connect(role), Counter()
    run_state_machine_as_test(lambda: Store(conn, seen), settings=settings(
        max_examples=runs, stateful_step_count=steps, derandomize=True, deadline=None,
        suppress_health_check=list(HealthCheck)))
    return +seen


def test_the_store_agrees_with_the_model_in_a_few_runs(db):
    compare_with_the_model(db, runs=8, steps=30)


@pytest.mark.slow
def test_the_store_agrees_with_the_model(db, soak, report):
    runs, steps = (1000, 80) if soak else (40, 50)
    seen = compare_with_the_model(db, runs, steps)
    assert set(seen) == {"committed", "prepared", "stored early", "dropped", "queued again",
                         "retried", "refused at the call", "refused at the end"}
    report(f"{runs} runs of up to {steps} steps, "
           f"{db.value('SELECT count(*) FROM eventloom.events')} events, "
           f"queued commands {dict(seen)}")
