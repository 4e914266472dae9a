"""The invariants of rules and redactions, in the form of invariants.py."""

RULES_HOLD = """
    SELECT * FROM events
    WHERE tenant = $1 AND type = 'Metered' AND (data ->> 'amount')::int <= 0"""

REDACTED_STAYS_REDACTED = """
    SELECT e.*, path FROM events m
    CROSS JOIN jsonb_array_elements_text(m.data -> 'offsets') named
    CROSS JOIN jsonb_array_elements_text(m.data -> 'paths') path
    LEFT JOIN events e ON (e.tenant, e.tenant_offset) = ($1, named::bigint)
    WHERE m.tenant = $1 AND m.stream = '$redactions' AND (
        e.tenant IS NULL AND named::bigint > ALL (SELECT removed_offset FROM removed)
        OR to_jsonb(e) #>> string_to_array(substr(path, 2), '/') IS NOT NULL)"""

# A snapshot lists the events whose email it was made from. One of removed events stays.
SNAPSHOTS_KEEP_NO_REDACTED_VALUE = """
    SELECT s.* FROM eventloom.snapshots s JOIN events e USING (tenant, stream)
    WHERE tenant = $1 AND s.state -> 'emails_of' ? e.event_id::text
      AND e.data ->> 'email' IS NULL AND stream NOT IN (SELECT stream FROM removed)"""

CHANGE_INVARIANTS = {
    "rules_hold": RULES_HOLD,
    "redacted_stays_redacted": REDACTED_STAYS_REDACTED,
    "snapshots_keep_no_redacted_value": SNAPSHOTS_KEEP_NO_REDACTED_VALUE,
}
