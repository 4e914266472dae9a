"""Personal data in events, timers and snapshots, and its redaction."""

from ..sessions import Broken, call, literal
from ..store import ADMINS, STREAMS, WRITERS
from ..turn import step
from .log import READABLE

# work.sql's timers are about the first.
PEOPLE = ("person-1", "person-2")

# The events of the log and of the timers.
EVENTS = """
    SELECT event_id::text AS id, true AS is_stored, stream, type, to_jsonb(tags) AS tags, data,
           metadata FROM eventloom.all_events WHERE tenant = '{0}'
    UNION ALL
    SELECT e ->> 'event_id', false, stream, e ->> 'type', e -> 'tags', e -> 'data', e -> 'metadata'
    FROM eventloom.timers, jsonb_path_query(events, '$[*]') e WHERE tenant = '{0}'"""


def events_where(turn, condition):
    """For each id, whether it is in the log."""
    return dict(turn.look(
        f"SELECT id, is_stored FROM ({EVENTS.format(turn.tenant)}) e WHERE {condition}"))


@step(6, WRITERS, "LM005 LM006", queues=True)
def append_personal(turn):
    """An id always has the same event, so whatever was redacted, a retry is never LM002."""
    number = turn.random.randrange(6)
    person = PEOPLE[number % len(PEOPLE)]
    event = {"type": "Paid", "data": {"amount": 1, "email": person}, "metadata": {"ip": person},
             "tags": [person, "red"]}
    turn.select_in_scope(turn.pick("append", "append", "append_on_commit"),
                         STREAMS[number % len(STREAMS)], "any",
                         turn.pick(None, *[f"personal-{number}"] * 2), event)


@step(4, WRITERS, "LM005 LM006 22023")
def save_personal_snapshot(turn):
    stream = turn.pick(*STREAMS)
    turn.run_in_scope(f"""
        SELECT eventloom.save_snapshot('{stream}', coalesce(max(stream_version), 1),
            jsonb_build_object('emails_of',
                               jsonb_agg(event_id) FILTER (WHERE data ->> 'email' IS NOT NULL)))
        FROM {call('read_stream', stream)}""")


@step(3, ADMINS, "LM005", needs_read_committed=True, prefers=READABLE, stops_runners=True,
      clears_way=0.3)
def redact_events(turn):
    person, stream = turn.pick(*PEOPLE), turn.pick(None, None, turn.pick(*STREAMS))
    query, matches = turn.pick(({"tags": [person]}, f"tags ? '{person}'"),
                               ({"types": ["Paid"]}, "type IN ('Billed', 'Charged', 'Paid')"))
    paths = turn.pick(["/data/email"], ["/data/email", "/metadata/ip"])
    tag = turn.pick(None, person)
    values = " OR ".join("{} ->> '{}' IS NOT NULL".format(*path.split("/")[1:]) for path in paths)
    owed = (f"{matches} AND stream = coalesce({literal(stream)}, stream) "
            f"AND ({values} OR tags ? {literal(tag)})")
    before, is_committed = events_where(turn, owed), not turn.session.transaction
    [(count,)] = turn.select("redact_events", turn.tenant, [query], "{" + ",".join(paths) + "}",
                             "on request", stream, tag and f"{{{tag}}}")
    if is_committed and ((left := events_where(turn, owed))
                         or int(count) != list(before.values()).count("t")):
        raise Broken("redaction_is_complete", f"it counted {count} of {before}, and left {left}")


def redacted(turn):
    return set(events_where(turn, "data -> 'email' = 'null'"))


def check_still_redacted(turn, ids):
    if back := ids & set(events_where(turn, "data ->> 'email' IS NOT NULL")):
        raise Broken("restore_repeats_redactions", sorted(back))
