"""Appends, reads, snapshots and erasure."""

from ..sessions import Broken, call
from ..store import ADMINS, APPEND_IDS, CAPTURED, KEYS, READERS, STREAMS, TAGS, WRITERS
from ..turn import step

# Inline projections refuse Vetoed and answer Asked; async ones stop at Poison and answer Wondered.
TYPES = {"Placed": 10, "Paid": 10, "Asked": 1, "Wondered": 1, "Poison": 1, "Vetoed": 0.5}

# P0001 is the veto.
APPEND_ERRORS = "LM002 LM005 LM006 P0001"
READABLE = ("active", "suspended")


def events(turn):
    types = turn.random.choices(list(TYPES), list(TYPES.values()), k=turn.pick(1, 1, 1, 2, 3))
    return [{"type": name, "data": {"amount": turn.random.randrange(100)},
             "tags": turn.random.sample(TAGS, turn.pick(0, 1, 2))} for name in types]


def expected(turn):
    return turn.pick(*["any"] * 8, "no_stream", "stream_exists", 1, 2)


def append_id(turn):
    return turn.pick(*APPEND_IDS) if turn.random.random() < 0.2 else None


def query(turn):
    return [{"types": [turn.pick("Placed", "Paid")], "tags": [turn.pick(*TAGS)]}]


@step(16, WRITERS, f"LM001 {APPEND_ERRORS}")
def append(turn):
    tenant = turn.pick([], [turn.tenant])
    turn.select_in_scope("append", *tenant, turn.pick(*STREAMS), expected(turn), append_id(turn),
                         events(turn))


@step(3, WRITERS, "LM005")
def append_to_young_stream(turn):
    """Its first event is often newer than an open transaction's snapshot."""
    turn.select_in_scope("append", f"young-{turn.campaign.taken // 25}", "any", None,
                         {"type": "Paid", "data": {"amount": 1}})


@step(1, WRITERS, "LM002 LM005 LM006")
def append_twice(turn):
    """A retry, which is often in another transaction than the first try."""
    retry = call("append", STREAMS[0], "any", "again", {"type": "Paid", "data": {"amount": 1}})
    turn.run_in_scope(f"SELECT {retry}", f"SELECT {retry}")


@step(3, WRITERS, f"LM001 {APPEND_ERRORS}")
def append_many(turn):
    turn.select_in_scope("append_many", append_id(turn), [
        {"stream": turn.pick(*STREAMS), "expected": expected(turn), "events": events(turn)}
        for _ in range(2)])


@step(3, WRITERS, f"LM007 {APPEND_ERRORS}")
def append_if(turn):
    condition = {"query": query(turn), "after": turn.random.randrange(30)}
    turn.select_in_scope("append_if", turn.pick(*STREAMS), condition, append_id(turn), events(turn))


@step(0.5, WRITERS, "LM001 LM005 LM006")
def close_stream(turn):
    turn.select_in_scope("close_stream", turn.pick(*STREAMS), expected(turn))


@step(1.5, ADMINS, "LM005 22023", needs_read_committed=True, prefers=READABLE, stops_runners=True)
def erase_stream(turn):
    stream = turn.pick(turn.pick(*STREAMS), f"{turn.pick(*CAPTURED)}-{turn.pick(*KEYS)}")
    turn.select("erase_stream", turn.tenant, stream, "on request")


@step(2, WRITERS, "LM005 LM006 22023")
def save_snapshot(turn):
    turn.select_in_scope("save_snapshot", turn.pick(*STREAMS), turn.pick(1, 2, 3), {"total": 1},
                         turn.pick(1, 2))


@step(3, READERS, "LM005", prefers=READABLE, only_reads=True)
def read_log(turn):
    check_read(turn)


@step(3, WRITERS, "LM005 LM006")
def append_and_read_log(turn):
    check_read(turn, f"SELECT {call('append', turn.pick(*STREAMS), 'any', None, {'type': 'Paid'})}")


def check_read(turn, *before):
    """It passes over no more offsets than have been removed."""
    [(read, removed)] = turn.run_in_scope(*before, """
        SELECT string_agg(tenant || ':' || tenant_offset, ' '), count_removed()
        FROM eventloom.read_log()""")
    found = (read or "").split()
    possible = [f"{turn.tenant}:{offset + 1}" for offset in range(len(found) + int(removed))]
    if found != [event for event in possible if event in found]:
        raise Broken("reads_skip_nothing", read)


@step(7, READERS, "LM005", prefers=READABLE, only_reads=True)
def read(turn):
    stream = turn.pick(*STREAMS)
    turn.run_in_scope("SELECT count(*) FROM " + turn.pick(
        call("read_stream", stream, backward=turn.pick(False, True)),
        call("read_query", query(turn)), call("load_stream", stream, turn.pick(1, 2)),
        call("stream_version", stream), call("head_offset"), call("list_streams", "s"),
        call("imported_offset", 25), call("current_tenant"), "eventloom.events"))
