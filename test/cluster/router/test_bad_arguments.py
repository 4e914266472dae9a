"""Generated bad arguments for the router's routines."""

import random

import psycopg
import pytest

import bad_values
from routines import all_routines

from .calls import append

PLAUSIBLE = {"tenant": "acme", "shard": "one", "server": "east", "pooler": None, "dbname": "spare",
             "onto": "{one}", "statements": "SELECT", "max_databases": "3", "timeout": "1 s",
             "connections_per_database": "9", "after_offset": "0", "tenant_offset": "0",
             "database": "one", "adopt": "{}", "role": None, "lock_timeout": "1 s",
             "source": "exported", "decision": "retain"}

# These would spoil the calls after them.
LAST = {"move_tenant": 1, "restore_tenant": 2, "suspend_tenant": 2, "drain_shard": 3, "migrate": 4,
        "mark_applied": 5, "withdraw_migration": 6, "remove_shard": 7, "remove_server": 8}


@pytest.mark.slow
def test_one_bad_argument_at_a_time(fleet):
    fleet.add_shard("one", "east")
    fleet.create_tenant("acme")
    append(fleet.client("acme"))
    fleet.router.execute("""CREATE TABLE exported AS
                            SELECT record FROM eventloom_router.export_tenant('acme') record""")
    conn = fleet.router.connect(options="-c eventloom.tenant=acme -c statement_timeout=3s")
    draw = random.Random(1)
    routines = sorted(all_routines(fleet.router, "eventloom_router"),
                      key=lambda routine: LAST.get(routine.name, 0))
    outcomes = set()
    for routine in routines:
        arguments = [(name, "text" if sql_type == "anycompatible" else sql_type)
                     for name, sql_type in zip(routine.names, routine.types)]
        for bad in [*range(len(arguments))] * 3:
            values = [bad_values.hostile(draw, name, sql_type) if n == bad
                      else PLAUSIBLE[name] if name in PLAUSIBLE
                      else bad_values.plausible(draw, name, sql_type)
                      for n, (name, sql_type) in enumerate(arguments)]
            try:
                conn.execute(routine.call(arguments), values, prepare=False)
            except psycopg.Error as error:
                # A remote XX000 would arrive as 08006, and a value taken for SQL as 42601.
                assert error.sqlstate not in (None, "XX000", "08006", "42601"), \
                    (routine.name, [value and value[:99] for value in values], error)
                outcomes.add(error.sqlstate)
            else:
                assert routine.name != "append_on_commit"
    assert outcomes >= {"0A000", "22004", "22023", "54000", "LM004", "LM005"}
