"""Everything that can happen, by feature. turn.py says how a step is declared."""

from ..turn import STEPS
from . import (consumers, definitions, groups, lifecycle, log, maintenance, on_commit, options,
               positions, projections, redaction, reports, rows, schema, timers, transactions,
               transfer)

__all__ = ["STEPS", "consumers", "definitions", "groups", "lifecycle", "log", "maintenance",
           "on_commit", "options", "positions", "projections", "redaction", "reports", "rows",
           "schema", "timers", "transactions", "transfer"]
