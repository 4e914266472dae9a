"""The documented behaviour of one tenant's log, as plain lists, for test_model.py."""

from dataclasses import dataclass, field, replace


class Refused(Exception):
    """Carries the SQLSTATE."""


@dataclass(frozen=True)
class Event:
    stream: str
    type: str
    data: object
    metadata: dict
    tags: frozenset
    version: int = 0
    offset: int = 0
    append_id: str | None = None
    erased: bool = False

    @staticmethod
    def parse(stream, event):
        return Event(stream, event["type"], event.get("data", {}), event.get("metadata") or {},
                     frozenset(event.get("tags") or ()))

    def repeats(self, stored):
        return (self.stream, self.type) == (stored.stream, stored.type) and (
            stored.erased or (self.data, self.tags) == (stored.data, stored.tags))

    def matches(self, query):
        return not query or any(self.type in (item.get("types") or [self.type])
                                and self.tags >= set(item.get("tags") or ()) for item in query)


@dataclass
class Log:
    events: list[Event] = field(default_factory=list)
    suspended: bool = False

    def stream(self, name):
        return [event for event in self.events if event.stream == name]

    def query(self, query, after=0):
        return [event for event in self.events[after:] if event.matches(query)]

    def append(self, append_id, entries, condition=None):
        """Entries are (stream, expected, events). Returns the events and whether it is a replay."""
        if self.suspended:
            raise Refused("LM005")
        wanted = [Event.parse(stream, event) for stream, _, events in entries for event in events]
        if earlier := [e for e in self.events if append_id and e.append_id == append_id]:
            if len(earlier) != len(wanted) or not all(map(Event.repeats, wanted, earlier)):
                raise Refused("LM002")
            return earlier, True
        if condition and self.query(condition["query"], condition.get("after", 0)):
            raise Refused("LM007")

        draft = Log(list(self.events))
        for stream, expected, events in entries:
            draft._check(stream, expected, writing=bool(events))
            for event in events:
                draft._add(replace(Event.parse(stream, event), append_id=append_id))
        added = draft.events[len(self.events):]
        self.events = draft.events
        return added, False

    def close(self, stream, expected):
        return self.append(None, [(stream, expected, [{"type": "$closed"}])])

    def erase(self, stream):
        events = self.stream(stream)
        if not events:
            raise Refused("22023")
        if events[-1].type == "$erased":
            return 0
        for event in events:
            self.events[event.offset - 1] = replace(
                event, data=None, metadata={}, tags=frozenset(), erased=True)
        self._add(Event.parse(stream, {"type": "$erased"}))
        return len(events)

    def _check(self, stream, expected, writing):
        events = self.stream(stream)
        if writing and events and events[-1].type in ("$closed", "$erased"):
            raise Refused("LM006")
        words = {"any": True, "no_stream": not events, "stream_exists": bool(events)}
        if not words.get(expected, expected == len(events)):
            raise Refused("LM001")

    def _add(self, event):
        self.events.append(replace(event, version=len(self.stream(event.stream)) + 1,
                                   offset=len(self.events) + 1))
