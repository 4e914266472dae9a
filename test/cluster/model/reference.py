"""The documented behaviour of one tenant's log, as plain lists."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .definitions import Definitions, Refused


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
    event_id: str | None = None     # only the caller's own
    redactions: tuple = field(default=(), compare=False)    # the paths of each that changed it

    @staticmethod
    def parse(stream, event):
        return Event(stream, event["type"], event.get("data", {}), event.get("metadata") or {},
                     frozenset(event.get("tags") or ()), event_id=event.get("event_id"))

    def repeats(self, stored):
        """Nothing tells what a redacted value was, or which tags a redacted event had."""
        data = blanked(self, sum(stored.redactions, ())).data
        tags = self.tags & stored.tags if stored.redactions else self.tags
        return (self.stream, self.type) == (stored.stream, stored.type) and (
            stored.erased or (data, tags) == (stored.data, stored.tags))


def blank(value, tokens):
    if not tokens:
        return None
    token, *rest = tokens
    if isinstance(value, dict):
        return {key: blank(v, rest) if key == token else v for key, v in value.items()}
    if isinstance(value, list):
        return [blank(v, rest) if token in ("*", str(n)) else v for n, v in enumerate(value)]
    return value


def blanked(event, paths):
    for path in paths:
        _, part, *tokens = path.split("/")
        event = replace(event, **{part: blank(getattr(event, part), tokens)})
    return event


def with_metadata(shared, events):
    return [{**event, "metadata": shared | (event.get("metadata") or {})} for event in events]


def is_retry(wanted, earlier):
    """`earlier` has the events that already bear the append id."""
    if earlier and (len(earlier) != len(wanted) or not all(map(Event.repeats, wanted, earlier))):
        raise Refused("LM002")
    return bool(earlier)


class Command(NamedTuple):
    append_id: str | None
    stream: str
    expected: int | str
    events: list[dict]

    def parsed(self):
        return [Event.parse(self.stream, event) for event in self.events]

    def exact_version(self):
        return {"any": None, "stream_exists": None, "no_stream": 0}.get(self.expected,
                                                                        self.expected)


@dataclass
class Log:
    events: list[Event] = field(default_factory=list)
    queue: list[Command] = field(default_factory=list)
    suspended: bool = False
    snapshots: dict[str, int] = field(default_factory=dict)     # the version of each
    timers: dict[str, list[Event]] = field(default_factory=dict)
    definitions: Definitions = Definitions()

    def stream(self, name):
        return [event for event in self.events if event.stream == name]

    def query(self, query, after=0, up_to=None):
        return [event for event in self.events[after:up_to]
                if self.definitions.matches(event, query)]

    def require_event(self, offset, event_id):
        if event_id and (offset, event_id) not in [(e.offset, e.event_id) for e in self.events]:
            raise Refused("LM011")

    def of_append(self, append_id):
        return [event for event in self.events if append_id and event.append_id == append_id]

    def foreseen_version(self, stream):
        """The least version after the queue, and whether other writers could not raise it."""
        version, certain = len(self.stream(stream)), False
        for command in self.queue:
            if command.stream == stream:
                if command.exact_version() is not None:
                    version, certain = command.exact_version(), True
                version += len(command.events)
        return version, certain

    def enqueue(self, command):
        """Refuses only what is sure to fail at the commit. Returns whether it is a retry."""
        if self.suspended:
            raise Refused("LM005")
        queued = [event for other in self.queue for event in other.parsed()
                  if command.append_id and other.append_id == command.append_id]
        if is_retry(command.parsed(), queued or self.of_append(command.append_id)):
            return True
        self._check(command.stream, "any", writing=True)
        self.definitions.check(command.parsed())
        version, certain = self.foreseen_version(command.stream)
        wanted = command.exact_version()
        if wanted is not None and (wanted < version or certain and wanted > version):
            raise Refused("LM001")
        self.queue.append(command)
        return False

    def store_queue(self):
        while self.queue:
            append_id, *entry = self.queue.pop(0)
            self.append(append_id, [entry])

    def append(self, append_id, entries, condition=None):
        """Entries are (stream, expected, events). Returns the events and whether it is a replay."""
        if self.suspended:
            raise Refused("LM005")
        wanted = [Event.parse(stream, event) for stream, _, events in entries for event in events]
        if is_retry(wanted, earlier := self.of_append(append_id)):
            return earlier, True
        self.definitions.check(wanted)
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

    def close(self, stream, expected, metadata):
        return self.append(None, [(stream, expected, [{"type": "$closed", "metadata": metadata}])])

    def erase(self, stream):
        events = self.stream(stream)
        if not events:
            raise Refused("22023")
        if events[-1].type == "$erased":
            return 0
        for event in events:
            self.events[event.offset - 1] = replace(
                event, data=None, metadata={}, tags=frozenset(), erased=True)
        self.snapshots.pop(stream, None)
        self.timers = {key: due for key, due in self.timers.items() if due[0].stream != stream}
        self._add(Event.parse(stream, {"type": "$erased"}))
        return len(events)

    def redact(self, query, paths, stream, tags):
        def after(event):
            if event.erased or event.type.startswith("$") or stream not in (None, event.stream) \
                    or not self.definitions.matches(event, query):
                return event
            return replace(blanked(event, paths), tags=event.tags - set(tags),
                           redactions=(*event.redactions, tuple(paths)))

        self.timers = {key: list(map(after, due)) for key, due in self.timers.items()}
        offsets = []
        for event in self.events:
            redacted = after(event)
            if redacted != event:
                self.events[event.offset - 1] = redacted
                self.snapshots.pop(event.stream, None)
                offsets.append(event.offset)
        if offsets:
            self._add(Event("$redactions", "$redacted", {"offsets": offsets, "paths": paths}, {},
                            frozenset()))
        return len(offsets)

    def schedule(self, key, stream, events):
        """A timer for an erased stream is not kept, but replaces the one before it."""
        due = [Event.parse(stream, event) for event in events]
        self.definitions.check(due)
        if self.suspended:
            raise Refused("LM005")
        self.timers[key] = due
        if any(event.erased for event in self.stream(stream)):
            del self.timers[key]

    def save_snapshot(self, stream, version):
        events = self.stream(stream)
        if version > len(events):
            raise Refused("22023")
        if events[-1].type == "$erased":
            raise Refused("LM006")
        self.snapshots[stream] = max(version, self.snapshots.get(stream, 0))
        return self.snapshots[stream] == version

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
