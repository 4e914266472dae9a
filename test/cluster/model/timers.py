"""Timers that are not yet due. The crossing campaign fires them."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule
from psycopg.types.json import Jsonb

from .machine import Machine
from .reference import Event
from .values import EVENTS, STREAMS


class Timers(Machine):
    @rule(key=st.sampled_from("kl"), stream=STREAMS, events=EVENTS)
    def schedule(self, key, stream, events):
        self.check_value(lambda: self.log.schedule(key, stream, events) or "",
                         "schedule_append(%s, '3000-01-01', %s, 'any', %s)",
                         key, stream, Jsonb(events))

    @invariant()
    def the_view_holds_the_timers(self):
        rows = self.run("""SELECT key, stream, events FROM eventloom.pending_timers
                           WHERE tenant = %s""", self.tenant)
        assert {key: [Event.parse(stream, event) for event in events]
                for key, stream, events in rows} == self.log.timers
