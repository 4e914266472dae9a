"""Calls every routine that a role may call, with arguments that lead to its tripwires."""

import contextlib

import psycopg

from routines import callable_routines

from . import wires


def call_everything(db, role, schema, random, choices, arrange, keep=False, tries=40):
    """Draws arguments for each routine until a call succeeds. Returns whether one did, by name.

    A function is called with a deferred trigger pending, and without. Unless its work is to be
    kept it is then rolled back, after whatever it left for the commit has fired.
    """
    with db.connect(options=wires.UNEXPOSED) as catalog:
        routines = arrange(callable_routines(catalog, schema, role))
    succeeded = {routine.name: False for routine in routines}
    with wires.connect(db, role) as conn:
        conn.execute("SET eventloom.tenant = 'acme'; SET eventloom.projection_attempts = 1")
        for routine in routines:
            for _ in range(tries):
                call = routine.plausible_call(random, **choices)
                with_trigger = not routine.is_procedure and attempt(conn, call, pending=True)
                if attempt(conn, call, keep=keep or routine.is_procedure) or with_trigger:
                    succeeded[routine.name] = True
                    break
    return succeeded


def attempt(conn, call, pending=False, keep=False):
    try:
        with contextlib.nullcontext() if keep else conn.transaction(force_rollback=True):
            if pending:
                conn.execute("INSERT INTO pg_temp.pending VALUES (1)")
            conn.execute(*call)
            if not keep:
                conn.execute("SET CONSTRAINTS ALL IMMEDIATE")
    except psycopg.Error:
        assert not conn.closed
        return False
    return True


def never_succeeded(*outcomes):
    """The public routines that no role got through: their later steps have not been watched."""
    return sorted({name for outcome in outcomes for name in outcome if not name.startswith("_")}
                  - {name for outcome in outcomes for name, ok in outcome.items() if ok})
