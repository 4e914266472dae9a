"""Defining types, requiring them, and upcasters."""

from dataclasses import replace

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from .definitions import FUNCTIONS, RULES, without
from .machine import Machine
from .values import TYPES

FUNCTION = st.sampled_from(list(FUNCTIONS))


class Types(Machine):
    @property
    def definitions(self):
        return self.log.definitions

    def change(self, **changes):
        """Returns what a void function does."""
        changed = replace(self.definitions, **changes)
        for log in self.logs.values():
            log.definitions = changed
        return ""

    def remove(self, kind, name):
        before = getattr(self.definitions, kind)
        self.change(**{kind: without(before, name)})
        return name in before

    @rule(name=TYPES, predicate=st.sampled_from(list(RULES)))
    def define(self, name, predicate):
        self.check_value(lambda: self.change(rules=self.definitions.rules | {name: predicate}),
                         "define_event_type(%s, %s)", name, predicate)

    @precondition(lambda self: self.definitions.rules)
    @rule(name=TYPES)
    def undefine(self, name):
        self.check_value(lambda: self.remove("rules", name), "undefine_event_type(%s)", name)

    @precondition(lambda self: self.definitions.rules or self.definitions.required)
    @rule(required=st.booleans())
    def require_types(self, required):
        self.check_value(lambda: self.change(required=required), "require_event_types(%s)",
                         required)

    @rule(links=st.lists(st.tuples(TYPES, TYPES, FUNCTION), min_size=1, max_size=3))
    def create_upcasters(self, links):
        for link in links:
            def create(link=link):
                self.require_read_committed()
                return self.change(upcasters=self.definitions.with_upcaster(*link))
            self.check_value(create, "create_upcaster(%s, %s, %s)", *link)
        self.read_query([], 0, None, None, False, None)
        self.read_query([{"types": [links[0][0]]}], 0, None, None, True, None)

    @precondition(lambda self: self.definitions.upcasters)
    @rule(name=TYPES)
    def drop_upcaster(self, name):
        self.check_value(lambda: self.remove("upcasters", name), "drop_upcaster(%s)", name)
