"""The documented behaviour of one tenant's log, as plain lists."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .definitions import Definitions, Refused

AT_ONCE, NEVER = "0", "1 day"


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
    place: int = field(default=1, compare=False)            # in its append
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
    """`earlier` has the queued events that already bear the append id."""
    if earlier and (len(earlier) != len(wanted) or not all(map(Event.repeats, wanted, earlier))):
        raise Refused("LM002")
    return bool(earlier)


class Expiry(NamedTuple):
    """The model has no clock, so an age is over at once or never."""

    max_age: str | None
    max_count: int | None

    def due_through(self, version):
        if self.max_age == AT_ONCE:
            return version
        return 0 if self.max_count is None else version - self.max_count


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
    events: list[Event] = field(default_factory=list)           # the removed ones too
    removed: dict[str, int] = field(default_factory=dict)       # up to which version of each stream
    archived: int = 0                                           # up to which offset
    queue: list[Command] = field(default_factory=list)
    suspended: bool = False
    snapshots: dict[str, int] = field(default_factory=dict)     # the version of each
    timers: dict[str, list[Event]] = field(default_factory=dict)
    definitions: Definitions = Definitions()

    def stream(self, name):
        return [event for event in self.events if event.stream == name]

    def is_left(self, event):
        return event.version > self.removed.get(event.stream, 0)

    def left(self, events=None):
        return list(filter(self.is_left, self.events if events is None else events))

    def query(self, query, after=0, up_to=None):
        return [event for event in self.left(self.events[after:up_to])
                if self.definitions.matches(event, query)]

    def require_event(self, offset, event_id):
        """Any id passes for a removed event."""
        if event_id and not any(e.event_id == event_id or not self.is_left(e)
                                for e in self.events if e.offset == offset):
            raise Refused("LM011")

    def of_append(self, append_id):
        """What is left of it. An id is forgotten with its first event, and may be used again."""
        events = [event for event in self.events if append_id and event.append_id == append_id]
        events = events[-events[-1].place:] if events else []
        return self.left(events) if events and self.is_left(events[0]) else []

    def retried(self, wanted, append_id):
        """The answer to a retry. Nothing tells what was at a removed offset, or whose it was."""
        if not (earlier := self.of_append(append_id)):
            return []
        start = earlier[0].offset - 1
        span = self.events[start:start + len(wanted)]
        offsets = [event.offset for event in earlier]
        if len(span) < len(wanted) or start + len(wanted) + 1 in offsets or not all(
                stored.offset in offsets and event.repeats(stored)
                for event, stored in zip(wanted, span) if self.is_left(stored)):
            raise Refused("LM002")
        return self.left(span)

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
        if is_retry(command.parsed(), queued) or self.retried(command.parsed(), command.append_id):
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
        if earlier := self.retried(wanted, append_id):
            return earlier, True
        self.definitions.check(wanted)
        if condition and self.query(condition["query"], condition.get("after", 0)):
            raise Refused("LM007")

        draft = Log(list(self.events))
        for stream, expected, events in entries:
            draft._check(stream, expected, writing=bool(events))
            for event in events:
                draft._add(replace(Event.parse(stream, event), append_id=append_id,
                                   place=len(draft.events) - len(self.events) + 1))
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
        return len(self.left(events))

    def truncate(self, stream, before_version):
        if not self.stream(stream) or stream == "$redactions" \
                or not 1 <= before_version <= len(self.stream(stream)) + 1:
            raise Refused("22023")
        return self._remove(stream, before_version - 1)

    def maintain(self, expiry, older_than):
        """`expiry` has the rules in force, by prefix. Returns how many events it has removed."""
        count = 0
        for stream in {event.stream for event in self.events} - {"$redactions"}:
            if prefixes := [prefix for prefix in expiry if stream.startswith(prefix)]:
                rule = expiry[max(prefixes, key=len)]
                count += self._remove(stream, rule.due_through(len(self.stream(stream))))
        if older_than == AT_ONCE:
            self.archive(len(self.events))
        return count

    def archive(self, up_to):
        self.archived = max(self.archived, min(up_to, len(self.events)))

    def unarchive(self, after):
        self.archived = min(self.archived, after)

    def redact(self, query, paths, stream, tags):
        def after(event):
            if event.erased or event.type.startswith("$") or stream not in (None, event.stream) \
                    or not self.definitions.matches(event, query):
                return event
            return replace(blanked(event, paths), tags=event.tags - set(tags),
                           redactions=(*event.redactions, tuple(paths)))

        self.timers = {key: list(map(after, due)) for key, due in self.timers.items()}
        offsets = []
        for event in self.left():
            redacted = after(event)
            # It matches, even if nothing changes. A snapshot of removed events stays.
            if redacted is not event and not self.removed.get(event.stream):
                self.snapshots.pop(event.stream, None)
            if redacted != event:
                self.events[event.offset - 1] = redacted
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
        if version < self.removed.get(stream, 0):
            return False
        self.snapshots[stream] = max(version, self.snapshots.get(stream, 0))
        return self.snapshots[stream] == version

    def load(self, stream):
        """The types and versions. The first row stands for the events that are not given."""
        start = max(self.snapshots.get(stream, 0), self.removed.get(stream, 0))
        first = [("$snapshot" if stream in self.snapshots else "$truncated", start)] * (start > 0)
        return first + [(self.definitions.upcast(event).type, event.version)
                        for event in self.stream(stream)[start:]]

    def _remove(self, stream, through):
        count = max(through - self.removed.get(stream, 0), 0)
        if count:
            self.removed[stream] = through
            if self.snapshots.get(stream, through) < through:
                del self.snapshots[stream]
        return count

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
