"""Exports, and the imports and restores that are made from them."""

import copy

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from .machine import Machine
from .values import EVENTS, PATHS, POSITION, STREAMS, TAGS


def has_a_log_to_export(self):
    return self.log.events and not self.saved and not self.log.suspended


class Transfers(Machine):
    def export(self):
        self.conn.execute("DELETE FROM exported")
        self.conn.execute("INSERT INTO exported SELECT eventloom.export_tenant(%s)", [self.tenant])

    @precondition(has_a_log_to_export)
    @rule()
    def go_on_in_a_copy(self):
        """No rule binds an import, and later retries must find their redactions in it."""
        self.export()
        name = f"{self.tenant}+"
        self.check_value(lambda: len(self.log.left()), "import_tenant(%s, 'exported')", name)
        self.conn.execute("SELECT eventloom.activate_tenant(%s)", [name])
        self.logs[name] = self.logs.pop(self.tenant)
        self.logs[name].unarchive(0)
        self.tenants[self.tenants.index(self.tenant)] = name
        self.tenant = name

    @precondition(has_a_log_to_export)
    @rule(redactions=st.lists(st.tuples(POSITION, st.booleans(), PATHS, TAGS), max_size=2),
          stream=STREAMS, events=EVENTS, cut=st.none() | POSITION)
    def restore(self, redactions, stream, events, cut):
        """It repeats the redactions that came after the export, and undoes the rest."""
        self.export()
        head = len(self.log.events)
        for back, by_tags, paths, tags in redactions:
            event = self.log.events[-1 - back % head]
            item = {"tags": sorted(event.tags)} if by_tags else {"types": [event.type]}
            self.redact([item], paths, None, tags)
        self.seen["redaction repeated"] += len(self.log.events) > head
        restored = copy.deepcopy(self.log)
        restored.unarchive(0)
        self.append(stream, "any", None, events)
        if cut is not None:
            self.truncate(cut, 0)
        self.conn.execute("CALL eventloom.restore_tenant(%s, 'exported')", [self.tenant])
        self.logs[self.tenant] = restored
