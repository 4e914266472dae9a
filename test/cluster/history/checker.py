"""Checks a history against the promises of docs/guarantees.md. It needs no database."""

import bisect
import itertools
from collections import Counter, defaultdict

from .records import INLINE_STREAM, Outcome


def check(history, stored):
    """The broken promises, each with descriptions of how it was broken."""
    broken = defaultdict(list)
    log = Log(stored.events)
    for rule in (order, archive, commands, answers, reads, recency, projections):
        for promise, how in rule(history, stored, log):
            broken[promise].append(how)
    return dict(broken)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


class Log:
    def __init__(self, events):
        events = sorted(events, key=lambda event: event.offset)
        self.events = {event.event_id: event for event in events}
        self.by_tenant = grouped(events, lambda event: event.tenant)
        self.by_stream = grouped(events, lambda event: (event.tenant, event.stream))
        self.by_command = grouped(events, lambda event: (event.tenant, event.append_id))

    def holds(self, event):
        return self.events.get(event.event_id) == event

    def following(self, read):
        """One more event than the read could return."""
        source = self.by_stream[read.tenant, read.stream] if read.stream \
            else self.by_tenant[read.tenant]
        return source[read.after:read.after + read.limit + 1]


def order(history, stored, log):
    for tenant, events in log.by_tenant.items():
        if [event.offset for event in events] != list(range(1, len(events) + 1)):
            yield "tenant order", f"the offsets of {tenant} have a gap or a duplicate"
    for stream, events in log.by_stream.items():
        if [event.version for event in events] != list(range(1, len(events) + 1)):
            yield "stream order", f"the versions of {stream} are not 1, 2, 3..."
    if sorted(stored.tagged) != sorted((e.tenant, e.stream, e.offset) for e in stored.events):
        yield "atomic", "the tag index differs from the events"


def archive(history, stored, log):
    def in_order(events):
        return sorted(events, key=lambda event: (event.tenant, event.offset))

    for way, events in stored.found.items():
        if in_order(events) != in_order(stored.events):
            found, known = (Counter((e.tenant, e.offset) for e in each)
                            for each in (events, stored.events))
            yield "archive", (f"other events are found {way}: without {list(known - found)[:9]}, "
                              f"and with {list(found - known)[:9]}")


def commands(history, stored, log):
    issued = {(command.tenant, command.append_id) for command in history.commands}
    for key in log.by_command.keys() - issued:
        yield "isolation", f"nobody appended {key}"

    for command in history.commands:
        events = log.by_command[command.tenant, command.append_id]
        if command.writes_row and (command.append_id in stored.rows) != bool(events):
            yield "atomic", f"only one of the row and the events is stored: {command}"
        if not events:
            if command.outcome is Outcome.ACKNOWLEDGED:
                yield "durable when seen", f"committed and lost: {command}"
            continue
        if command.outcome in (Outcome.REFUSED, Outcome.ROLLED_BACK):
            yield "atomic", f"stored, though {command.outcome.value}: {command}"
        if len(events) > command.size:
            yield "retry", f"stored twice: {command}"
        elif [(e.stream, e.offset - events[0].offset, e.data) for e in events] != [
                (command.stream, n, data) for n, data in enumerate(command.payloads())]:
            yield "atomic", f"not stored whole: {command}"
        if command.expected not in (None, events[0].version - 1):
            yield "stream order", f"stored at version {events[0].version}: {command}"


def answers(history, stored, log):
    for command in history.commands:
        for attempt, (events, replay) in enumerate(command.answers):
            if not all(map(log.holds, events)):
                yield "durable when seen", f"acknowledged and lost: {command}"
            if len(events) != command.size or attempt > 0 and (
                    not replay or events != command.answers[0][0]):
                yield "retry", f"not the original envelopes, as a replay: {command}"


def reads(history, stored, log):
    for read in history.reads:
        if any(event.tenant != read.tenant for event in read.events):
            yield "isolation", f"another tenant's event: {read}"
        elif not all(map(log.holds, read.events)):
            yield "durable when seen", f"read and lost: {read}"
        elif read.events != log.following(read)[:len(read.events)]:
            yield "tenant order", f"an event was skipped: {read}"


class Known:
    """The highest offset of a tenant that any client had been told of, by time."""

    def __init__(self, told):
        told = sorted(told)
        self.times = [time for time, _ in told]
        self.offsets = [0, *itertools.accumulate((offset for _, offset in told), max)]

    def before(self, time):
        return self.offsets[bisect.bisect_left(self.times, time)]


def recency(history, stored, log):
    """What a client was told, every later read finds, and every later append follows."""
    told = defaultdict(list)
    for command in history.commands:
        if command.answers:
            told[command.tenant].append((command.finished, command.answers[0][0][-1].offset))
    for read in history.reads:
        if read.events and read.current:
            told[read.tenant].append((read.finished, read.events[-1].offset))
    known = {tenant: Known(told[tenant]) for tenant in log.by_tenant}

    for command in history.commands:
        events = log.by_command[command.tenant, command.append_id]
        if events and events[0].offset <= known[command.tenant].before(command.started):
            yield "commit order", f"placed before an earlier commit: {command}"
    for read in history.reads:
        missed = log.following(read)[len(read.events):read.limit]
        if read.current and missed and missed[0].offset <= known[read.tenant].before(read.started):
            yield "commit order", f"offset {missed[0].offset} was committed before: {read}"


def projections(history, stored, log):
    for progress in history.progress:
        if progress.checkpoint > progress.head:
            yield "checkpoint", f"ahead of the log: {progress}"

    projected = grouped(stored.projected, lambda row: row[0])
    for tenant in log.by_tenant.keys() | projected.keys():
        if projected[tenant] != [(tenant, e.offset, e.event_id) for e in log.by_tenant[tenant]]:
            yield "exactly once", f"the read model of {tenant} differs from its log"

    inlined = grouped(stored.inlined, lambda row: row[0])
    for tenant in log.by_tenant.keys() | inlined.keys():
        events = log.by_stream[tenant, INLINE_STREAM]
        if inlined[tenant] != [(tenant, e.offset, e.event_id) for e in events]:
            yield "atomic", f"the inline read model of {tenant} differs from its log"

    consumed = {event.event_id for event in history.consumed}
    for event in itertools.filterfalse(log.holds, history.consumed):
        yield "durable when seen", f"consumed and lost: {event}"
    for tenant, checkpoint in stored.consumer_checkpoints.items():
        if any(event.event_id not in consumed for event in log.by_tenant[tenant][:checkpoint]):
            yield "checkpoint", f"the consumer of {tenant} has passed an event it never got"
