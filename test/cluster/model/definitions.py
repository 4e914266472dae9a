"""The documented behaviour of rules and upcasters, which all tenants share."""

from dataclasses import dataclass, field, replace


class Refused(Exception):
    """Carries the SQLSTATE."""


def member(data, key):
    return data.get(key) if isinstance(data, dict) else None


# A rule that is unknown, as this comparison is for a null, refuses too.
RULES = {None: lambda data: True,
         "strict $.n > 0": lambda data: (member(data, "n") or 0) > 0,
         'strict $.type() == "object"': lambda data: isinstance(data, dict)}

# They do not commute, so a chain shows its order.
FUNCTIONS = {None: lambda data: data,
             "wrap": lambda data: {"was": data},
             "pair": lambda data: [data, 1]}
FUNCTIONS_SQL = """
    CREATE FUNCTION wrap(d jsonb) RETURNS jsonb IMMUTABLE RETURN jsonb_build_object('was', d);
    CREATE FUNCTION pair(d jsonb) RETURNS jsonb IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN jsonb_build_array(d, 1); END'"""


def without(mapping, key):
    return {other: value for other, value in mapping.items() if other != key}


@dataclass(frozen=True)
class Definitions:
    rules: dict = field(default_factory=dict)
    required: bool = False
    upcasters: dict = field(default_factory=dict)   # for a type, the next one and the function

    def check(self, events):
        for event in events:
            if event.type in self.rules:
                accepted = RULES[self.rules[event.type]](event.data)
            else:
                accepted = not self.required or event.type.startswith("$")
            if not accepted:
                raise Refused("LM010")

    def chain(self, name):
        return [name, *(self.chain(self.upcasters[name][0]) if name in self.upcasters else ())]

    def with_upcaster(self, old, new, function):
        if self.upcasters.get(old, [new])[0] != new:
            raise Refused("42710")
        if old in self.chain(new):
            raise Refused("22023")
        return self.upcasters | {old: (new, function)}

    def upcast(self, event):
        while event.type in self.upcasters:
            new, function = self.upcasters[event.type]
            event = replace(event, type=new,
                            data=None if event.erased else FUNCTIONS[function](event.data))
        return event

    def matches(self, event, query):
        """A name finds those that lead to it and those that it leads to."""
        return not query or any(
            event.tags >= set(item.get("tags") or ())
            and any(name in self.chain(event.type) or event.type in self.chain(name)
                    for name in item.get("types") or [event.type]) for item in query)
