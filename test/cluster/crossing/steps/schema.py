"""Migrations. Each leaves the schema as it found it, so the invariants stay the same."""

from ..sessions import call
from ..store import ADMINS, CAPTURED, OWNERS, TABLES_OF
from ..turn import step

# A table with trigger events pending cannot be altered.
IN_USE = "55006"

FIRE_TRIGGERS = "SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED"


@step(0.2, OWNERS, IN_USE, stops_everyone=True, clears_way=0.8)
def protect_again(turn):
    table = turn.pick(*TABLES_OF[turn.session.role])
    turn.run(*turn.pick([], [f"SELECT {call('unprotect_table', table)}"]),
             f"SELECT {call('protect_table', table)}")


@step(0.2, OWNERS, IN_USE, stops_everyone=True, clears_way=0.8)
def capture_again(turn):
    capture(turn)


@step(0.2, OWNERS, f"{IN_USE} LM005 LM006 23503", stops_everyone=True, clears_way=0.8)
def capture_after_change(turn):
    """Unless the triggers have been fired, the change's events are still to be appended."""
    capture(turn, "DELETE FROM {}", *turn.pick([], [], [FIRE_TRIGGERS]))


def capture(turn, *changes):
    [table] = (table for table in TABLES_OF[turn.session.role] if table in CAPTURED)
    exclude = "{" + ",".join(CAPTURED[table]) + "}"
    turn.run_in_scope(*(change.format(table) for change in changes),
                      *turn.pick([], [f"SELECT {call('uncapture_table', table)}"]),
                      f"SELECT {call('capture_table', table, f'{table}-', exclude=exclude)}")


@step(0.5, OWNERS, IN_USE)
def run_as_owner(turn):
    """A backfill. It needs no scope, and would reach every tenant but for its condition."""
    table = {"shop": "notes", "depot": "parcels"}[turn.session.role]
    turn.select("run_as_owner", table, f"DELETE FROM public.{table} WHERE tenant = '{turn.tenant}'")


@step(0.2, ADMINS, every_tenant=True)
def declare_key_again(turn):
    turn.run(f"SELECT {call('undeclare_global_key', 'orders', 'one_code')}",
             f"SELECT {call('declare_global_key', 'orders', 'one_code', 'it is random')}")


@step(0.2, ADMINS)
def enable_multi_tenancy_again(turn):
    turn.select("enable_multi_tenancy")
