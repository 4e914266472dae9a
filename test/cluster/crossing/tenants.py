"""The few tenants that the steps work on. A deleted one comes back, or gives way to a new one."""

from .bystander import BYSTANDER

AT_ONCE = 3

# Their hashes end in the same ten bits as the bystander's, to meet in any small table of locks.
NEXT_NAME = f"""
    SELECT n FROM (SELECT generate_series({{}} + 1, 100000000) AS n) numbers
    WHERE hashtext('t' || n) & 1023 = hashtext('{BYSTANDER}') & 1023 LIMIT 1"""


class Tenants:
    def __init__(self, inspector):
        self.states = {}        # as committed; None until the tenant is created
        self._inspector = inspector
        self._number = 0
        inspector.set_up("PREPARE states(text[]) AS "
                         "SELECT tenant, state FROM eventloom.tenants WHERE tenant = ANY ($1)")
        for _ in range(AT_ONCE):
            self._add()

    def choose(self, random, preferred):
        """Mostly one in a preferred state. None if there is no such tenant."""
        fitting = [name for name, state in self.states.items() if state in preferred]
        if random.random() < (0.1 if fitting else 0.02):
            fitting = list(self.states)
        return random.choice(fitting) if fitting else None

    def replace(self, tenant):
        del self.states[tenant]
        self._add()

    def refresh(self):
        self.states.update(self._inspector.run(f"EXECUTE states(ARRAY{list(self.states)})"))

    def _add(self):
        [(self._number,)] = self._inspector.run(NEXT_NAME.format(self._number))
        self.states[f"t{self._number}"] = None
