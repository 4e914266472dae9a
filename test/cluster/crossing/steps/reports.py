"""What administrators look at."""

from ..sessions import Broken
from ..store import ADMINS
from ..turn import step


@step(0.1, ADMINS, only_reads=True)
def validate_tenancy(turn):
    if findings := turn.select("validate_tenancy"):
        raise Broken("validator_is_clean", findings)


@step(0.2, ADMINS, every_tenant=True)
def shard_readiness(turn):
    turn.select("shard_readiness", turn.pick(1, 2, 4))


@step(0.5, ADMINS, only_reads=True)
def monitor(turn):
    view = turn.pick("metrics", "tenant_stats", "blockers", "projection_status", "parked_events",
                     "projection_failures", "pending_timers", "failed_timers",
                     "maintenance_rules", "expiry_status")
    turn.run(f"SELECT count(v) FROM eventloom.{view} v")
