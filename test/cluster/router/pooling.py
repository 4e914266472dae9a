"""Routed calls to the server "east", straight or through a pooler."""

import contextlib

from harness import PgBouncer


@contextlib.contextmanager
def reached(fleet, pooled, timeout="30 s", pool_size=1):
    with contextlib.ExitStack() as stack:
        if pooled:
            pooler = PgBouncer(fleet.targets["east"], default_pool_size=pool_size)
            fleet.define_server("pool", stack.enter_context(pooler).port)
        fleet.router.execute(
            "SELECT eventloom_router.add_server('east', timeout => %s, pooler => %s)",
            [timeout, "pool" if pooled else None])
        yield
