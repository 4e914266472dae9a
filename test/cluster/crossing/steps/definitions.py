"""Rules, required types and upcasters. changes.sql has those that stay.

A transaction may see its own definitions, or those from before another's commit, so only the
results of a session outside one are compared with what is committed.
"""

from ..sessions import Broken, Refused, call
from ..store import ADMINS, READERS, STREAMS, WRITERS
from ..turn import step
from .log import READABLE

RULES = {None: lambda amount: True, "($.\"amount\" > 0)": lambda amount: amount > 0,
         "($.\"amount\" < 2)": lambda amount: amount < 2}

MISREAD = """
    SELECT * FROM (SELECT tenant_offset, type, data FROM {read}) got
    FULL JOIN (
        SELECT tenant_offset,
               CASE type WHEN 'Draft' THEN coalesce(upcast_to, type) ELSE 'Paid' END AS new_type,
               CASE WHEN type = 'Billed' THEN from_cents(data)
                    WHEN type = 'Draft' AND upcaster IS NOT NULL THEN revise(data)
                    ELSE data END AS new_data
        FROM eventloom.all_events LEFT JOIN eventloom.event_types USING (type)
        WHERE type IN ('Billed', 'Charged', 'Paid', 'Draft')) stored USING (tenant_offset)
    WHERE (type, data) IS DISTINCT FROM (new_type, new_data)"""


def redefine(turn, routine, *arguments):
    """Their rows are locked as a tenant's are."""
    turn.touches.add("definitions")
    turn.select(routine, *arguments)


@step(1, ADMINS)
def define_event_type(turn):
    redefine(turn, "define_event_type", "Gauged", turn.pick(*RULES))


@step(0.4, ADMINS)
def undefine_event_type(turn):
    redefine(turn, "undefine_event_type", "Gauged")


@step(0.6, ADMINS)
def require_event_types(turn):
    redefine(turn, "require_event_types", turn.pick(True, False))


@step(0.8, ("shop",), needs_read_committed=True)
def create_upcaster(turn):
    redefine(turn, "create_upcaster", "Draft", "Sketch", turn.pick(None, "revise"))


@step(0.4, ADMINS)
def drop_upcaster(turn):
    redefine(turn, "drop_upcaster", "Draft")


def is_allowed(turn, name, amount):
    if name == "Metered":
        return amount > 0
    if rules := turn.look(f"SELECT rule FROM eventloom.defined_types WHERE type = '{name}'"):
        return RULES[rules[0][0]](amount)
    return not turn.look("TABLE eventloom.types_required")


@step(4, WRITERS, "LM005 LM006 LM010", queues=True)
def append_under_rule(turn):
    name, amount = turn.pick("Gauged", "Gauged", "Metered", "Stray"), turn.pick(0, 1, 2)
    allowed = None if turn.session.transaction else is_allowed(turn, name, amount)
    try:
        turn.select_in_scope(turn.pick("append", "append_on_commit"), turn.pick(*STREAMS), "any",
                             None, {"type": name, "data": {"amount": amount}})
    except Refused as refusal:
        if refusal.sqlstate == "LM010" and allowed:
            raise Broken("definitions_decide", refusal) from None
        raise
    if allowed is False:
        raise Broken("definitions_decide", f"{name} was stored with the amount {amount}")


@step(4, WRITERS, "LM005 LM006")
def append_old_type(turn):
    turn.select_in_scope("append", turn.pick(*STREAMS), "any", None, turn.pick(
        {"type": "Billed", "data": {"cents": 300, "email": "billed"}},
        {"type": "Charged", "data": {"amount": 2}}, {"type": "Draft", "data": {"amount": 1}}))


@step(2, READERS, "LM005", prefers=READABLE, only_reads=True)
def read_upcast(turn):
    """Each name of a chain finds all of it."""
    query = [{"types": [turn.pick("Billed", "Charged", "Paid"), "Draft"]}]
    is_exact = not turn.session.transaction
    misread = turn.run_in_scope(MISREAD.format(
        read=call("read_query", query, backward=turn.pick(False, True))))
    if misread and is_exact:
        raise Broken("reads_are_upcast", misread)
