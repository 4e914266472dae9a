"""The arguments that the calls draw from."""

from hypothesis import strategies as st

from .reference import AT_ONCE, NEVER, Expiry

# Few values, so that they collide; names that are prefixes of each other, so that scans can stray.
STREAMS = st.sampled_from(["a", "a-1", "A", "é"])
TYPES = st.sampled_from(["T", "TT", "U", "V"])
TAGS = st.lists(st.sampled_from(["x", "xy", "z"]), max_size=3)
APPEND_IDS = st.none() | st.integers(1, 25).map(str)
EXPECTED = st.sampled_from(["any", "any", "any", "current", "current", "no_stream", "stream_exists",
                            0, 1, 2])
EVENT_IDS = [f"00000000-0000-0000-0000-00000000000{n}" for n in "12"]
EVENT = st.fixed_dictionaries({"type": TYPES}, optional={
    "data": st.sampled_from([None, 7, "text", [], {"k": [1, None]}, {"long": "0123456789" * 900},
                             {"k": 2, "n": 3}, {"k": [{"n": 1}, {"n": 2}], "n": -1}]),
    "metadata": st.sampled_from([None, {}, {"trace": 1}]),
    "event_id": st.sampled_from([None, *EVENT_IDS]),
    "tags": st.none() | TAGS})
EVENTS = st.lists(EVENT, min_size=1, max_size=3)
QUERY = st.lists(st.fixed_dictionaries(
    {}, optional={"types": st.lists(TYPES, max_size=2), "tags": TAGS}), max_size=3)
METADATA = st.sampled_from([{"user": "u"}, {"user": "v", "trace": 0}, {}, None])
ISOLATION = st.sampled_from(["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
POSITION = st.integers(0, 8)
BOUND = st.none() | POSITION
PATHS = st.lists(st.sampled_from(["/data", "/data/k", "/data/n", "/data/k/0", "/data/k/*/n",
                                  "/data/long", "/metadata/trace", "/metadata/user"]), max_size=3)
PREFIXES = st.sampled_from(["", "a", "a-", "A", "é", "$"])
AGES = st.sampled_from([AT_ONCE, NEVER])
EXPIRY = st.sampled_from([Expiry(None, 1), Expiry(None, 2), Expiry(None, 0), Expiry(AT_ONCE, None),
                          Expiry(NEVER, None), Expiry(NEVER, 1), Expiry(AT_ONCE, 3)])
