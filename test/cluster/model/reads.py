"""Reads, which are upcast, and the stored events, which are not."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule
from psycopg.types.json import Jsonb

from .definitions import Refused
from .machine import Machine
from .values import BOUND, EVENT_IDS, POSITION, QUERY, STREAMS, TAGS, TYPES

AFTER_EVENT_ID = st.sampled_from([None, None, *EVENT_IDS])


class Reads(Machine):
    def upcast(self, events):
        self.seen["read in the archive"] += any(e.offset <= self.log.archived for e in events)
        read = [self.log.definitions.upcast(event) for event in events]
        self.seen["upcast"] += read != events
        return read

    def page(self, events, after, event_id, backward, count):
        try:
            self.log.require_event(after, event_id)
        except Refused as refusal:
            return str(refusal)
        return self.upcast(events[::-1 if backward else 1][:count])

    @rule(stream=STREAMS, first=BOUND, last=BOUND, count=BOUND, backward=st.booleans())
    def read_stream(self, stream, first, last, count, backward):
        wanted = self.log.left(self.log.stream(stream)[:last][max((first or 0) - 1, 0):])
        assert self.read("eventloom.read_stream(%s, %s, %s, %s, %s)", stream, first, last, count,
                         backward) == self.page(wanted, 0, None, backward, count)

    @rule(stream=STREAMS)
    def load_stream(self, stream):
        assert self.run("SELECT type, stream_version FROM eventloom.load_stream(%s)", stream) \
            == self.log.load(stream)
        self.check_value(lambda: self.log.removed.get(stream, 0) + 1, "first_version(%s)", stream)

    @rule(after=POSITION, count=BOUND, up_to=BOUND, types=st.none() | st.lists(TYPES, max_size=2),
          tags=st.none() | TAGS, prefix=st.none() | STREAMS, backward=st.booleans(),
          event_id=AFTER_EVENT_ID)
    def read_log(self, after, count, up_to, types, tags, prefix, backward, event_id):
        wanted = [event for event in self.log.query([{"types": types, "tags": tags}], after, up_to)
                  if event.stream.startswith(prefix or "")]
        assert self.read(
            "eventloom.read_log(%s, %s, %s, %s, %s, %s, backward => %s, after_event_id => %s)",
            after, count, up_to, types, tags, prefix, backward, event_id
        ) == self.page(wanted, after, event_id, backward, count)

    @rule(query=QUERY, after=POSITION, count=BOUND, up_to=BOUND, backward=st.booleans(),
          event_id=AFTER_EVENT_ID)
    def read_query(self, query, after, count, up_to, backward, event_id):
        assert self.read(
            "eventloom.read_query(%s, %s, %s, backward => %s, after_event_id => %s, up_to => %s)",
            Jsonb(query), after, count, backward, event_id, up_to
        ) == self.page(self.log.query(query, after, up_to), after, event_id, backward, count)

    @precondition(lambda self: any(event.event_id for event in self.log.events))
    @rule(back=POSITION, backward=st.booleans())
    def resume_after_an_event(self, back, backward):
        """A drawn offset and a drawn id seldom fit."""
        known = [event for event in self.log.events if event.event_id]
        event = known[-1 - back % len(known)]
        self.seen["resumed"] += 1
        self.read_log(event.offset, None, None, None, None, None, backward, event.event_id)
        self.read_query([], event.offset, None, None, backward, event.event_id)

    @precondition(lambda self: self.log.left())
    @rule(back=POSITION, shift=st.sampled_from(["-1 microsecond", "0", "1 microsecond", "1 day"]))
    def offset_at(self, back, shift):
        """The model has no clock, so the times are the store's. Removed events have none."""
        left = self.log.left()
        [(found, count)] = self.run(
            """SELECT eventloom.offset_at(moment),
                      (SELECT count(*) FROM eventloom.all_events WHERE recorded_at <= moment)
               FROM (SELECT recorded_at + %s::interval FROM eventloom.all_events
                     WHERE tenant_offset = %s) e (moment)""",
            shift, left[-1 - back % len(left)].offset)
        offsets = [0, *(event.offset for event in left), len(self.log.events) + 1]
        assert offsets[count] <= found < offsets[count + 1]

    @precondition(lambda self: any(append_id for _, append_id, _ in self.calls))
    @rule(back=POSITION)
    def read_append(self, back):
        used = [append_id for _, append_id, _ in self.calls if append_id]
        append_id = used[-1 - back % len(used)]
        assert self.read("eventloom.read_append(%s)", append_id) \
            == self.upcast(self.log.of_append(append_id))

    @rule(prefix=st.none() | STREAMS, after=st.none() | STREAMS, count=BOUND)
    def list_streams(self, prefix, after, count):
        versions = {event.stream: event.version for event in self.log.events
                    if event.stream.startswith(prefix or "") and event.stream > (after or "")}
        assert self.run("SELECT * FROM eventloom.list_streams(%s, %s, %s)", prefix, after, count) \
            == sorted(versions.items())[:count]

    @invariant()
    def the_store_holds_the_log(self):
        assert self.read("eventloom.all_events ORDER BY tenant_offset") == self.log.left()
        assert self.run("SELECT tenant_offset FROM eventloom.events ORDER BY 1") \
            == [(event.offset,) for event in self.log.left() if event.offset > self.log.archived]
        assert self.run("SELECT eventloom.head_offset(), eventloom.stream_version('a')") \
            == [(len(self.log.events), len(self.log.stream("a")))]
