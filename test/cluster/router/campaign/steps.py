"""What direct clients do. A part of a tenant has one writer, who so knows what it must hold."""

from typing import NamedTuple

from crossing.steps import STEPS
from crossing.steps.rows import write
from crossing.store import TABLES_OF, WRITERS
from crossing.turn import Step


class Part(NamedTuple):
    steps: list[Step]
    rows: dict[str, str]    # queries, each with a column "tenant"

    def __add__(self, other):
        return Part(self.steps + other.steps, self.rows | other.rows)


def sell_ticket(turn):
    """Long terms are stored out of line, and an update of the seat does not log them."""
    write(turn, "INSERT INTO tickets (seat) VALUES ({number})",
          "INSERT INTO tickets (seat, terms) VALUES ({number}, repeat('{number} ', 1200))")


def change_ticket(turn):
    oldest, newest = (f"id = (SELECT {end}(id) FROM tickets)" for end in ("min", "max"))
    write(turn, f"UPDATE tickets SET seat = seat + 1 WHERE {newest}",
          f"UPDATE tickets SET id = DEFAULT WHERE {oldest}", f"DELETE FROM tickets WHERE {oldest}")


def scribble(turn):
    write(turn, "INSERT INTO scribbles (page, line) VALUES ({key}, 'twin'), ({key}, 'twin')",
          "INSERT INTO scribbles (page) VALUES ({key})")


def change_scribble(turn):
    """One of two equal rows, or many."""
    write(turn, "UPDATE scribbles SET line = '{number}' WHERE page = {key}",
          "DELETE FROM scribbles WHERE ctid = (SELECT min(ctid) FROM scribbles)",
          "DELETE FROM scribbles WHERE page <= {key}")


def _crossing(names):
    by_name = {step.name: step for step in STEPS}
    return [by_name[name] for name in names.split()]


# Captured changes and the stream "queued" are appended at the commit, and handlers append too.
# The invariants cover those.
CROSSING = Part(
    _crossing("""append append_to_young_stream append_many append_if close_stream erase_stream
                 save_snapshot append_and_read_log save_checkpoint pass_failure rebuild_model
                 place_order change_order write_cycle insert_captured update_captured
                 delete_captured queue_and_append queue_beside_row"""),
    {"events": "SELECT * FROM eventloom.events WHERE stream ~ '^(s|young)' OR type = '$erased'",
     "snapshots": "SELECT * FROM eventloom.snapshots WHERE stream !~ '^routed'",
     "checkpoints": """SELECT tenant, name, version, tenant_offset FROM eventloom.checkpoints
                       WHERE name IN ('mailer', 'indexer') AND tenant_offset > 0""",
     "erasures": "SELECT * FROM eventloom.audit WHERE action = 'erase_stream'",
     "grants": "SELECT tenant, role::regrole FROM eventloom.tenant_grants",
     **{table: f"TABLE {table}" for tables in TABLES_OF.values() for table in tables}})

# These append nothing, so only the fence on protected tables stops them.
ROWS = Part([Step(function, 6, WRITERS)
             for function in (sell_ticket, change_ticket, scribble, change_scribble)],
            {table: f"TABLE {table}" for table in ("tickets", "scribbles")})
