"""Appends of every kind, retries and closings."""

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule
from psycopg.types.json import Jsonb

from .definitions import Refused
from .machine import Machine
from .reference import Command
from .values import (APPEND_IDS, BOUND, EVENT, EVENTS, EXPECTED, ISOLATION, METADATA, POSITION,
                     QUERY, STREAMS)


class Writes(Machine):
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
