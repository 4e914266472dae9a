"""Everything that can happen, by feature. turn.py says how a step is declared."""

from ..turn import STEPS
from . import (consumers, lifecycle, log, on_commit, projections, reports, rows, schema,
               transactions, transfer)

__all__ = ["STEPS", "consumers", "lifecycle", "log", "on_commit", "projections", "reports", "rows",
           "schema", "transactions", "transfer"]
