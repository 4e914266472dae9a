"""What must hold for a tenant in every committed state.

Each invariant is a query for the rows that break it. $1 is the tenant. The queries read the tables
as the superuser, and call neither eventloom's routines nor the handlers. `events` is the tenant's
part of all_events, and `removed` says how much each stream has lost.
"""

from .change_invariants import CHANGE_INVARIANTS
from .past_invariants import HEAD, LOG, LOG_OF_RELEASE, PAST_INVARIANTS, since_removal
from .sessions import Broken, literal
from .store import CAPTURED, has_past, has_work, tables_with_a_tenant
from .work_invariants import WORK_INVARIANTS

# Only removals leave gaps, and as many as they have counted.
OFFSETS_HAVE_NO_GAP = f"""
    SELECT * FROM (
        SELECT count(*) AS events, count(DISTINCT tenant_offset) AS offsets, {HEAD} AS head,
               count(*) FILTER (WHERE tenant_offset > coalesce(
                   (SELECT max(removed_offset) FROM removed), 0)) AS later FROM events) e,
        (SELECT coalesce(sum(removed_version), 0) AS gone, coalesce(max(removed_offset), 0) AS last
         FROM removed) r
    WHERE events <> offsets OR events + gone <> head OR last + later <> head"""

VERSIONS_HAVE_NO_GAP = """
    SELECT * FROM (
        SELECT stream, stream_version, tenant_offset,
               row_number() OVER (PARTITION BY stream ORDER BY tenant_offset) AS nth
        FROM events) e
    LEFT JOIN removed USING (stream)
    WHERE stream_version <> nth + coalesce(removed_version, 0) OR tenant_offset <= removed_offset"""

TAGS_INDEXED = """
    SELECT * FROM (SELECT unnest(tags) AS tag, tenant_offset, true AS on_event
                   FROM eventloom.events WHERE tenant = $1) e
    FULL JOIN (SELECT * FROM eventloom.event_tags WHERE tenant = $1) t USING (tag, tenant_offset)
    WHERE on_event IS NULL OR tenant IS NULL"""

# Until a model has heard of an erasure, its amount may count data that the log has lost.
# Poison stops the handler of version 2, so a checkpoint passes it only by skip_event.
# Handlers are given Billed and Charged as Paid: see changes.sql.
TALLIES = since_removal("""SELECT t.* FROM tallies t JOIN eventloom.projections p USING (version)
                           WHERE t.tenant = $1 AND p.name = 'tally' AND p.mode = '<mode>'""")
MODELS_FOLD_LOG = f"""
    SELECT * FROM (
        SELECT p.version, e.stream::text COLLATE "default",
               array_agg(e.tenant_offset ORDER BY e.tenant_offset) AS offsets,
               coalesce(sum(coalesce((e.data ->> 'amount')::bigint,
                                     (e.data ->> 'cents')::bigint / 100)), 0) AS amount,
               bool_or(e.data IS NULL) AND NOT bool_or(e.type = '$erased') AS erasure_unheard
        FROM eventloom.projections p
        LEFT JOIN eventloom.checkpoints c ON (c.tenant, c.name, c.version) = ($1, p.name, p.version)
        JOIN events e ON e.tenant = $1
         AND (p.types IS NULL OR e.type = ANY (p.types)
              OR e.type IN ('Billed', 'Charged') AND 'Paid' = ANY (p.types))
         AND (p.mode = 'inline' OR e.tenant_offset <= c.tenant_offset)
         AND (p.version, e.type) <> (2, 'Poison')
        WHERE p.name = 'tally' AND p.mode = '<mode>' GROUP BY 1, 2) fold
    FULL JOIN ({TALLIES}) model USING (version, stream)
    WHERE fold.offsets IS DISTINCT FROM model.offsets_left
       OR fold.amount <> model.amount AND is_whole AND NOT erasure_unheard"""

ONLY_POISON_STOPS_A_MODEL = """
    SELECT c.* FROM eventloom.checkpoints c
    LEFT JOIN events e ON (e.tenant, e.tenant_offset) = ($1, c.failed_offset)
    WHERE c.tenant = $1 AND c.name = 'tally' AND c.attempts > 0
      AND (c.failed_sqlstate, e.type) IS DISTINCT FROM ('P0001', 'Poison')"""

NOTHING_AHEAD_OF_LOG = f"""
    SELECT name, tenant_offset FROM eventloom.checkpoints
    WHERE tenant = $1 AND tenant_offset > {HEAD}
    UNION ALL
    SELECT stream, stream_version FROM eventloom.snapshots s
    WHERE tenant = $1 AND NOT EXISTS (
        SELECT FROM events e WHERE e.data IS NOT NULL
        AND (e.tenant, e.stream, e.stream_version) = ($1, s.stream, s.stream_version))
      AND NOT EXISTS (SELECT FROM removed r WHERE ending <> '$erased'
                      AND (r.stream, removed_version) = (s.stream, s.stream_version))"""

ERASED_STAYS_ERASED = """
    SELECT e.* FROM events x JOIN events e USING (tenant, stream)
    WHERE tenant = $1 AND x.type = '$erased' AND e.stream_version < x.stream_version
      AND (e.data IS NOT NULL OR e.tags <> '{}' OR e.metadata <> '{}')"""

IDS_AND_METADATA_AS_GIVEN = """
    SELECT * FROM events WHERE tenant = $1
      AND data -> 'given' <> jsonb_build_object('event_id', event_id, 'metadata', metadata)"""

ROWS_AS_EVENTS = " UNION ALL ".join(
    f"""SELECT '{table}-' || id, NULL, to_jsonb(t) - ARRAY{['tenant', *excluded]}, NULL
        FROM {table} t WHERE tenant = $1""" for table, excluded in CAPTURED.items())

# Each change must start from what the one before it left. The row itself counts as a last change.
# Where a stream's start has been removed, the first that is left may start from anything.
TABLES_REPLAY_EVENTS = f"""
    SELECT * FROM (
        SELECT *, lag(new) OVER changes AS previous, lead(true) OVER changes AS followed,
               lag(true) OVER changes IS NULL AND stream IN (SELECT stream FROM removed) AS is_cut
        FROM (SELECT stream, tenant_offset,
                     (data -> 'old') - 'tenant' AS old, (data -> 'new') - 'tenant' AS new
              FROM events
              WHERE tenant = $1 AND type LIKE 'Row%'
                AND tenant_offset > coalesce((SELECT head FROM imports WHERE tenant = $1), 0)
              UNION ALL {ROWS_AS_EVENTS}) c
        WINDOW changes AS (PARTITION BY stream ORDER BY tenant_offset NULLS LAST)) c
    WHERE (old IS DISTINCT FROM previous AND NOT is_cut OR followed IS NULL AND new IS NOT NULL)
      AND stream NOT IN (SELECT stream FROM events WHERE type = '$erased'
                         UNION ALL SELECT stream FROM removed WHERE ending = '$erased')"""

INVARIANTS = {
    "offsets_have_no_gap": OFFSETS_HAVE_NO_GAP,
    "versions_have_no_gap": VERSIONS_HAVE_NO_GAP,
    "tags_are_indexed": TAGS_INDEXED,
    "inline_models_fold_log": MODELS_FOLD_LOG.replace("<mode>", "inline"),
    "async_models_fold_log": MODELS_FOLD_LOG.replace("<mode>", "async"),
    "only_poison_stops_a_model": ONLY_POISON_STOPS_A_MODEL,
    "nothing_is_ahead_of_log": NOTHING_AHEAD_OF_LOG,
    "erased_stays_erased": ERASED_STAYS_ERASED,
    "ids_and_metadata_are_as_given": IDS_AND_METADATA_AS_GIVEN,
    "tables_replay_events": TABLES_REPLAY_EVENTS,
}

OUTLIVE_A_TENANT = {"eventloom.tenants", "eventloom.audit", "eventloom.retention_decisions",
                    "eventloom.shard_plan", "eventloom.tenant_moves"}

DELETION_IS_COMPLETE = """
    SELECT detail ? 'complete' FROM eventloom.audit
    WHERE tenant = $1 AND action = 'delete_tenant' ORDER BY acted_at DESC LIMIT 1"""


class Invariants:
    def __init__(self, inspector):
        self._inspector = inspector
        remains = " UNION ALL ".join(
            f"SELECT '{table}' FROM {table} WHERE tenant = $1 AND ({DELETION_IS_COMPLETE})"
            for table in tables_with_a_tenant(inspector) if table not in OUTLIVE_A_TENANT)
        log, of_past = (LOG, PAST_INVARIANTS) if has_past(inspector) else (LOG_OF_RELEASE, {})
        self._prepare("living", log, INVARIANTS | CHANGE_INVARIANTS | of_past
                      | (WORK_INVARIANTS if has_work(inspector) else {}))
        self._prepare("deleted", "", {"deletion_leaves_nothing": remains})

    def check(self, tenant, state):
        """A deletion that was interrupted may have left any part of the tenant."""
        statement = "deleted" if state == "deleted" else "living"
        return [Broken(name, f"in tenant {tenant}: {row}")
                for name, row in self._inspector.run(f"EXECUTE {statement}({literal(tenant)})")]

    def _prepare(self, statement, log, invariants):
        self._inspector.run(f"PREPARE {statement}(text) AS {log} " + " UNION ALL ".join(
            f"(SELECT '{name}', to_jsonb(broken) FROM ({query}) broken LIMIT 1)"
            for name, query in invariants.items()))
