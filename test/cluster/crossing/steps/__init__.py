"""Everything that can happen, by feature. turn.py says how a step is declared."""

from ..turn import STEPS
from . import (consumers, groups, lifecycle, log, on_commit, options, projections, reports, rows,
               schema, timers, transactions, transfer)

__all__ = ["STEPS", "consumers", "groups", "lifecycle", "log", "on_commit", "options",
           "projections", "reports", "rows", "schema", "timers", "transactions", "transfer"]
