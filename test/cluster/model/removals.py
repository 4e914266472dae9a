"""What takes data out of the log, and the snapshots that must go with it."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule
from psycopg.types.json import Jsonb

from .definitions import Refused
from .machine import Machine
from .values import PATHS, POSITION, QUERY, STREAMS, TAGS


class Removals(Machine):
    def remove_at_once(self, model):
        self.require_read_committed()
        return self.at_once(model)

    @precondition(lambda self: len(self.log.events) > 3)
    @rule(stream=STREAMS)
    def erase(self, stream):
        self.check_value(lambda: self.remove_at_once(lambda log: log.erase(stream)),
                         "erase_stream(%s, %s, 'asked')", self.tenant, stream)

    @precondition(lambda self: self.log.events)
    @rule(query=QUERY, paths=PATHS, stream=st.none() | STREAMS, tags=TAGS)
    def redact(self, query, paths, stream, tags):
        def model():
            restricts = query and all(item.get("types") or item.get("tags") for item in query)
            if not (paths or tags) or not (restricts or stream):
                raise Refused("22023")
            return self.remove_at_once(lambda log: log.redact(query, paths, stream, tags))

        snapshots, timers = len(self.log.snapshots), self.log.timers
        self.check_value(model, "redact_events(%s, %s, %s, 'asked', %s, %s)",
                         self.tenant, Jsonb(query), paths, stream, tags)
        self.seen["snapshot redacted"] += len(self.log.snapshots) < snapshots
        self.seen["timer redacted"] += self.log.timers != timers

    @precondition(lambda self: any(append_id for _, append_id, _ in self.calls))
    @rule(back=POSITION, paths=PATHS, tags=TAGS, queued=st.booleans(),
          change=st.sampled_from([{}, {}, {"data": {"k": 2, "n": 4}}, {"tags": ["z"]}]))
    def redact_and_retry(self, back, paths, tags, queued, change):
        """Single rules seldom line up to this."""
        calls = [call for call in self.calls if call[1]]
        stream, append_id, events = calls[-1 - back % len(calls)]
        self.append(stream, "any", append_id, events)
        self.save_snapshot(stream, 1)
        self.redact([], paths, stream, tags)
        (self.append_on_commit if queued else self.append)(
            stream, "any", append_id, [*events[:-1], {**events[-1], **change}])

    @precondition(lambda self: self.log.events)
    @rule(stream=STREAMS, version=st.integers(1, 3))
    def save_snapshot(self, stream, version):
        self.check_value(lambda: self.log.save_snapshot(stream, version),
                         "save_snapshot(%s, %s, '{}')", stream, version)

    @invariant()
    def the_table_holds_the_snapshots(self):
        assert dict(self.run("SELECT stream, stream_version FROM eventloom.snapshots")) \
            == self.log.snapshots
