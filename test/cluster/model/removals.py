"""What takes data out of the log, and the snapshots that must go with it."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule
from psycopg.types.json import Jsonb

from .definitions import Refused
from .machine import Machine
from .values import AGES, EVENT, EXPIRY, PATHS, POSITION, PREFIXES, QUERY, STREAMS, TAGS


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
    @rule(back=POSITION, keep=st.integers(-1, 4))
    def truncate(self, back, keep):
        stream = self.log.events[-1 - back % len(self.log.events)].stream
        before, in_archive = len(self.log.stream(stream)) + 1 - keep, self.count_archived()
        self.check_value(lambda: self.remove_at_once(lambda log: log.truncate(stream, before)),
                         "truncate_stream(%s, %s, %s, 'asked')", self.tenant, stream, before)
        self.seen["truncated in the archive"] += self.count_archived() < in_archive
        self.load_stream(stream)

    def count_archived(self):
        return len(self.log.left(self.log.events[:self.log.archived]))

    @precondition(lambda self: not self.saved and not self.log.suspended)
    @rule(entries=st.lists(st.tuples(STREAMS, EVENT), min_size=2, max_size=4), cut=POSITION,
          archive=st.booleans())
    def truncate_and_retry(self, entries, cut, archive):
        """An append to several streams can lose its first event, or only later ones."""
        append_id = f"cut-{len(self.log.events)}"
        entries = [(stream, "any", [event]) for stream, event in entries]
        self.append_many(append_id, entries, 1)
        if stored := self.log.of_append(append_id):
            if archive:
                self.archive(0)
            self.truncate(cut % len(stored), 0)
            self.seen["retried in part"] += 0 < len(self.log.of_append(append_id)) < len(stored)
            self.seen["append id forgotten"] += not self.log.of_append(append_id)
            self.append_many(append_id, entries, 2)
            assert self.read("eventloom.read_append(%s)", append_id) \
                == self.upcast(self.log.of_append(append_id))

    @precondition(lambda self: self.log.events and not self.saved)
    @rule(changes=st.lists(st.tuples(st.booleans(), PREFIXES, st.none() | EXPIRY | EXPIRY),
                           min_size=1, max_size=3), apply=st.booleans())
    def change_expiry(self, changes, apply):
        for for_all, prefix, expiry in changes:
            tenant = None if for_all else self.tenant
            if expiry:
                self.expiry[tenant, prefix] = expiry
                self.check_value(lambda: "", "set_expiry(%s, %s, %s, %s)", prefix, *expiry, tenant)
            else:
                self.check_value(lambda: self.expiry.pop((tenant, prefix), None) is not None,
                                 "drop_expiry(%s, %s)", prefix, tenant)
        if apply:
            self.run_maintenance()

    @precondition(lambda self: self.log.events and not self.saved)
    @rule(for_all=st.booleans(), age=st.none() | AGES)
    def change_archiving(self, for_all, age):
        tenant = None if for_all else self.tenant
        self.archiving[tenant] = age
        self.check_value(lambda: "", "set_archiving(%s, %s)", age, tenant)

    @precondition(lambda self: (self.expiry or self.archiving) and not self.saved)
    @rule()
    def run_maintenance(self):
        in_archive = self.log.left(self.log.events[:self.log.archived])
        self.call("CALL eventloom.run_maintenance()")
        for tenant, log in self.logs.items():
            rules = {prefix: expiry for whose in (None, tenant)
                     for (owner, prefix), expiry in self.expiry.items() if owner == whose}
            self.seen["expired"] += log.maintain(
                rules, self.archiving.get(tenant) or self.archiving.get(None))
        self.seen["expired in the archive"] += self.log.left(in_archive) != in_archive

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
        found = dict(self.run("SELECT stream, stream_version FROM eventloom.snapshots"))
        assert found == self.log.snapshots, f"{found} is not {self.log.snapshots}"
