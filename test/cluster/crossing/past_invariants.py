"""The archive and the record of removals, in the form of invariants.py."""

# The two names by which every invariant reads the tenant's log.
LOG = """WITH events AS MATERIALIZED (SELECT * FROM eventloom.all_events WHERE tenant = $1),
              removed AS MATERIALIZED (
                  SELECT stream, stream_version AS removed_version, tenant_offset AS removed_offset,
                         type AS ending
                  FROM eventloom.removed_streams WHERE tenant = $1)"""

LOG_OF_RELEASE = """WITH events AS (SELECT * FROM eventloom.events WHERE tenant = $1),
                         removed (stream, removed_version, removed_offset, ending) AS (
                             SELECT '' COLLATE "C", 0, 0, '' WHERE false)"""

HEAD = """coalesce(greatest((SELECT max(tenant_offset) FROM events),
                            (SELECT max(removed_offset) FROM removed)), 0)"""


def since_removal(rows):
    """Rows with a stream and its offsets, as far as they are of events that are left.

    They may have had the others or not: that depends on when they were last rebuilt.
    """
    return f"""
        SELECT * FROM (
            SELECT m.*, removed_offset IS NULL AS is_whole,
                   ARRAY(SELECT o FROM unnest(m.offsets) o WHERE o > coalesce(removed_offset, 0))
                       AS offsets_left
            FROM ({rows}) m LEFT JOIN removed r ON r.stream = m.stream COLLATE "C") m
        WHERE is_whole OR offsets_left <> '{{}}'"""


ARCHIVE_IS_THE_START = """
    SELECT e.tenant_offset, archived_through FROM events e
    LEFT JOIN eventloom.log_starts s ON s.tenant = $1
    LEFT JOIN (SELECT tenant_offset, true AS in_table FROM eventloom.events WHERE tenant = $1) t
        USING (tenant_offset)
    WHERE (in_table IS NULL) <> (e.tenant_offset <= coalesce(archived_through, 0))"""

ARCHIVED_STREAMS_ARE_LISTED = """
    SELECT * FROM (
        SELECT stream, max(stream_version) AS stream_version, min(tenant_offset) AS first_offset
        FROM events WHERE tenant_offset <= (SELECT archived_through FROM eventloom.log_starts
                                            WHERE tenant = $1) GROUP BY 1) e
    FULL JOIN (SELECT * FROM eventloom.archived_streams WHERE tenant = $1) a USING (stream)
    WHERE (e.stream_version, e.first_offset) IS DISTINCT FROM (a.stream_version, a.first_offset)"""

REMOVALS_ARE_COUNTED = """
    SELECT * FROM (SELECT coalesce(sum(removed_version), 0) AS events,
                          coalesce(max(removed_offset), 0) AS last FROM removed) r
    LEFT JOIN eventloom.log_starts s ON s.tenant = $1
    WHERE (events, last) <> (coalesce(removed_events, 0), coalesce(last_removed, 0))"""

PAST_INVARIANTS = {
    "archive_is_the_start": ARCHIVE_IS_THE_START,
    "archived_streams_are_listed": ARCHIVED_STREAMS_ARE_LISTED,
    "removals_are_counted": REMOVALS_ARE_COUNTED,
}
