"""Checks that a commit stores the queued events that no rollback has dropped, and no others.

A transaction lists their ids in a setting, which PostgreSQL itself rolls back with a savepoint.
"""

from .sessions import Broken

LISTED = "current_setting('campaign.queued', true)"
NOTE = f"SELECT set_config('campaign.queued', concat({LISTED}, ' {{}}'), true)"


def still_queued(session):
    [(listed,)] = session.run(f"SELECT {LISTED}")
    return set((listed or "").split())


def check_stored(inspector, tried, kept):
    """`tried` has pairs of a tenant and an event id, and `kept` the ids that must be stored."""
    pairs = ", ".join(map(str, sorted(tried)))
    stored = sorted(event_id for (event_id,) in inspector.run(
        f"SELECT event_id FROM eventloom.events WHERE (tenant, event_id) IN ({pairs})"))
    if stored != sorted(kept):
        raise Broken("commit_stores_the_queue", f"stored {stored}, not {sorted(kept)}")
