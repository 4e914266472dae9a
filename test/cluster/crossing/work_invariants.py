"""The invariants of work.sql's group, timers and projections, in the form of invariants.py."""

from .past_invariants import since_removal

OF_COURIERS = "(tenant, name, version) = ($1, 'courier', 1)"

IN_FLIGHT = f"""
    SELECT token, e.* FROM eventloom.group_claims c,
         unnest(streams, versions, offsets, attempts) e (stream, stream_version, tenant_offset, n)
    WHERE {OF_COURIERS} AND n > 0"""

# The events that the group will not deliver again.
DONE = f"""
    WITH state AS (SELECT * FROM eventloom.group_states WHERE {OF_COURIERS}),
    held AS (SELECT stream, stream_version FROM eventloom.held_streams WHERE {OF_COURIERS}),
    open AS (
        TABLE held
        UNION ALL SELECT l.* FROM state, unnest(streams, versions) l (stream, stream_version)
                  WHERE stream NOT IN (SELECT stream FROM held)
        UNION ALL SELECT stream, stream_version FROM ({IN_FLIGHT}) f)
    SELECT stream::text COLLATE "default", array_agg(tenant_offset ORDER BY tenant_offset) AS done
    FROM events e
    WHERE tenant = $1
      AND tenant_offset <= coalesce((SELECT passed FROM state), (
          SELECT tenant_offset FROM eventloom.checkpoints WHERE {OF_COURIERS}))
      AND NOT EXISTS (SELECT FROM open o
                      WHERE o.stream = e.stream AND o.stream_version <= e.stream_version)
    GROUP BY 1"""

# They are just those that were acknowledged: each once, and in order.
GROUP_LOSES_NOTHING = f"""
    SELECT * FROM ({DONE}) log
    FULL JOIN ({since_removal("SELECT stream, offsets FROM deliveries WHERE tenant = $1")}) told
        USING (stream)
    WHERE done IS DISTINCT FROM offsets_left"""

ONE_WORKER_TO_A_STREAM = f"""
    SELECT stream FROM ({IN_FLIGHT}) f GROUP BY stream HAVING min(token) <> max(token)"""

CLAIMS_AS_TOLD = f"""
    SELECT * FROM ({IN_FLIGHT}) f
    FULL JOIN (SELECT * FROM in_hand WHERE tenant = $1 AND token IN (
                   SELECT token FROM eventloom.group_claims WHERE {OF_COURIERS})) h
        USING (token, tenant_offset)
    WHERE f.stream IS NULL OR h.stream IS NULL"""

# "bulk" refuses Poison, so it passes one only if that is skipped.
MODEL_HAS_EACH_EVENT_ONCE = """
    SELECT * FROM (
        SELECT c.version, e.stream::text COLLATE "default",
               array_agg(e.tenant_offset ORDER BY e.tenant_offset) AS due
        FROM eventloom.checkpoints c JOIN eventloom.projections USING (name, version)
        LEFT JOIN eventloom.starts s USING (tenant, name, version)
        JOIN events e ON e.tenant = $1
         AND e.tenant_offset BETWEEN coalesce(s.tenant_offset, 0) + 1 AND c.tenant_offset
        WHERE c.tenant = $1 AND c.name = '{name}' AND (c.name, e.type) <> ('bulk', 'Poison')
          AND NOT EXISTS (SELECT FROM eventloom.held_streams h
                          WHERE (h.tenant, h.name, h.version) = ($1, c.name, c.version)
                            AND h.stream = e.stream AND h.stream_version <= e.stream_version)
        GROUP BY 1, 2) log
    FULL JOIN ({model}) model USING (version, stream)
    WHERE due IS DISTINCT FROM offsets_left"""


def has_each_event_once(name):
    return MODEL_HAS_EACH_EVENT_ONCE.format(name=name, model=since_removal(
        f"""SELECT * FROM {name}s WHERE tenant = $1
            AND version IN (SELECT version FROM eventloom.projections WHERE name = '{name}')"""))


ONLY_POISON_IS_PARKED = """
    SELECT h.* FROM eventloom.held_streams h
    LEFT JOIN events e USING (tenant, stream, stream_version, tenant_offset)
    WHERE tenant = $1 AND name = 'bulk' AND retry_at IS NULL AND type IS DISTINCT FROM 'Poison'"""

ALARMS = """
    SELECT * FROM (
        SELECT a.*, coalesce(fired, 0) AS fired, at, as_version, t.id IS NOT NULL AS waits,
               t.failed_sqlstate, coalesce(s.version, 0) AS version, coalesce(erased, false) erased
        FROM alarms a
        LEFT JOIN (SELECT event_id AS id, count(*) AS fired, min(recorded_at) AS at,
                          min(stream_version) AS as_version
                   FROM events WHERE tenant = $1 GROUP BY 1) e USING (id)
        LEFT JOIN (SELECT (jsonb_path_query_first(events, '$[*]') ->> 'event_id')::uuid AS id,
                          failed_sqlstate
                   FROM eventloom.timers WHERE tenant = $1) t USING (id)
        LEFT JOIN (SELECT stream, max(stream_version) AS version, bool_or(type = '$erased') erased
                   FROM events WHERE tenant = $1 GROUP BY 1) s ON s.stream = a.stream
        WHERE a.tenant = $1) a
    WHERE {}"""

WORK_INVARIANTS = {
    "group_loses_nothing": GROUP_LOSES_NOTHING,
    "stream_has_one_worker": ONE_WORKER_TO_A_STREAM,
    "claims_are_as_told": CLAIMS_AS_TOLD,
    "array_handler_gets_each_event_once": has_each_event_once("bulk"),
    "late_start_gets_each_event_once": has_each_event_once("recent"),
    "only_poison_is_parked": ONLY_POISON_IS_PARKED,
    "timer_fires_once": ALARMS.format("fired + waits::int > 1"),
    "timer_is_never_early": ALARMS.format("at < due_at"),
    "timer_keeps_its_expectation": ALARMS.format("as_version <> expected + 1"),
    "withdrawn_timer_is_gone": ALARMS.format(
        "fate IS NOT NULL AND waits OR fate = 'withdrawn' AND fired > 0"),
    # It may lapse if its stream was erased, or was at some time not as expected.
    # Its event may have been removed.
    "timer_is_not_lost": ALARMS.format(
        """fate IS NULL AND fired = 0 AND NOT waits AND NOT erased
           AND stream COLLATE "C" NOT IN (SELECT stream FROM removed)
           AND (expected IS NULL OR expected = version AND expected = version_then)"""),
}
