"""Arguments for test_bad_inputs.py, as text: plausible ones by name, and hostile ones by type.

Each is a valid literal of its type, so that it gets past the parser and into the function.
"""

import json

EVENT = {"type": "A", "data": {"n": 1}, "metadata": {"trace": 1}, "tags": ["t", "u"]}
OWN_ID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
QUERY = [{"types": ["A", "B"], "tags": ["t"]}, {"tags": ["u", "t"]}, {"types": ["C"]}]

DOCUMENTS = {
    "events": [EVENT, [EVENT, {**EVENT, "event_id": OWN_ID}]],
    "metadata": [{"user": "u-1", "trace": {"id": 2}}, {}],
    "appends": [[{"stream": "s", "expected": "any", "events": [EVENT]},
                 {"stream": "new", "expected": 0}]],
    "query": [QUERY, QUERY[0]],
    "condition": [{"query": QUERY, "after": 1000}],
}

PLAUSIBLE_BY_NAME = {
    "tenant": ["acme"] * 9 + ["resting", "leaving", "fresh"], "stream": ["s", "new"],
    "expected": ["any"], "name": ["outbox"] * 3 + ["copy", "stuck", "stuck", "inline", "other"],
    "version": ["1"] * 5 + ["2"], "handler": ["public.handle"],
    "mode": ["async", "inline"], "decision": ["delete", "retain"], "tenant_column": ["tenant"],
    "table": ["orders", "parted"], "source": ["old_events", "exported"], "key": ["orders_code_key"],
    "role": ["eventloom_reader"], "from_offset": ["0"], "token": [None, "1"], "exclude": ["{code}"],
    "lease": ["30 s"], "shards": ["2"], "statement": ["SELECT"],
    "start": ["beginning", "now"], "continue_from": [None, None, "1"], "tables": [None, "{parted}"],
    "run_as": [None, "eventloom_reader"], "on_error": ["pause", "park"],
    "due_at": ["2001-01-01", "3001-01-01"], "moment": ["2001-01-01", "3001-01-01"],
    "type": ["A", "Older"], "from_type": ["A", "Old"], "to_type": ["Newer"],
    "function": [None, "public.reshape"], "after_event_id": [None, None, OWN_ID],
    "paths": ["{/data}", "{/data/n,/metadata/trace}"], "remove_tags": [None, "{u}"],
    "max_age": [None, "1 ms", "30 days"], "older_than": [None, "1 ms", "30 days"],
}

# Where a routine would seldom get past its checks with the above.
PLAUSIBLE_BY_ROUTINE = {
    "claim_events": {"name": ["couriers"]},
    "_claim_events_among": {"name": ["couriers"], "tenants": ["{acme}", "{globex,rival}"]},
    "ack_events": {"name": ["couriers"], "token": ["1"]},
    "nack_event": {"name": ["couriers"], "token": ["1"]},
    "retry_parked": {"name": ["parking", "couriers"]},
    "skip_parked": {"name": ["parking"]},
    "rebuild_projection": {"name": ["copy"]},
    "truncate_stream": {"stream": ["s", "trimmed"], "before_version": ["1", "2", "3"]},
    "first_version": {"stream": ["s", "trimmed", "new"]},
    "_stored_events": {"stream": [None, "s"], "last": ["2", "1000"]},
    "archive_log": {"up_to": ["1", "2", "1000"]},
    "unarchive_log": {"after_offset": ["0", "1"]},
}

PLAUSIBLE_BY_TYPE = {
    "text": ["s"], "name": ["id"], "bigint": ["1", "2"], "integer": ["1"], "smallint": ["1"],
    "numeric": ["1"], "boolean": ["true", "false"], "text[]": ["{A}", "{t}"], "jsonb": ["{}"],
    "interval": ["1 ms"], "timestamp with time zone": ["2001-01-01"], "regclass": ["orders"],
    "regrole": ["eventloom_reader"], "xid": ["1000"], "cstring": ["any"], "oid": ["1"],
    "eventloom.expected_version": ["any"], "uuid": ["00000000-0000-0000-0000-000000000000"],
    "eventloom.identifier": ["s"], "jsonb[]": ["{}"], "name[]": ["{id}"], "regclass[]": ["{}"],
    "bigint[]": ["{1}", "{1,2}"], "jsonpath": ["$.n > 0", "exists($)"],
}

TEXTS = [
    "", " ", "\n", "'", '"', "\\", "%", "%s%s%n", "%1$I", "$", "$closed", "$erased", "a.b.c.d", ".",
    "a'); --", "public.handle(", "public.orders", "pg_catalog.abs", "pg_temp.f", '""."', "default",
    "$truncated", "$redactions",
    "gone", "globex", "NULL", "-1", "1e3", "9" * 30, " Any ", "\U0010ffff", "\u202e\u0301", "\x01",
    *(unit * (length + more) for length in (63, 128, 256, 512, 4096) for more in (0, 1)
      for unit in "xé"), "y" * 100_000,
]

POINTERS = [
    "/", "//", "data", "/data/", "/data//", "/metadata", "/metadata/", "/type", "/data/~",
    "/data/~2", "/data/~0~1", "/data/*", "/data/*/*/*", "/data/-", "/data/-1", "/data/00",
    "/data/" + "9" * 30, "/data/%s%n", "/data/é", "/data" + "/0" * 509, "/data" + "/" * 1020,
]


def whole_numbers(bits):
    edges = [0, 2, 1000, *(1 << shift for shift in (15, 16, 31, 32, 62, 63))]
    numbers = {sign * edge + step for edge in edges for sign in (1, -1) for step in (-1, 0, 1)}
    return [str(n) for n in sorted(numbers) if -(1 << bits - 1) <= n < 1 << bits - 1]


def array(texts):
    return "{" + ",".join(json.dumps(text, ensure_ascii=False) for text in texts) + "}"


HOSTILE_BY_TYPE = {
    "text": TEXTS, "name": TEXTS + ["ctid", "xmin", "code", "id"], "cstring": TEXTS,
    "eventloom.identifier": TEXTS,
    "smallint": whole_numbers(16), "integer": whole_numbers(32), "bigint": whole_numbers(64),
    "numeric": whole_numbers(65) + ["NaN", "Infinity", "-Infinity", "0.5", "1e-999", "1e9999"],
    "boolean": [], "uuid": ["ffffffff-ffff-ffff-ffff-ffffffffffff"],
    "jsonpath": ["$", "null", "false", "$.n", "$ ? (@.n > 0)", "($.n > 0).type()", "$unset > 0",
                 "strict $.a.b > 0", "$.n / 0 > 1", "$.** == $.**", "$[2147483648] == 1",
                 '$.n.datetime() < "2001-01-01 00:00+01".datetime()', '$ like_regex "(a*)*b"',
                 "exists($" + ".a" * 2000 + ")", '$ == "' + "y" * 100_000 + '"'],
    "xid": ["0", "1", "2", "3", "2147483648", "4294967295"], "oid": ["0", "4294967295"],
    "text[]": ["{}", "{NULL}", "{A,NULL}", "{{a,b},{c,d}}", "[-5:-4]={a,b}", "{id,tenant}",
               *(array([text]) for text in TEXTS),
               *(array(map(str, range(count))) for count in (64, 65, 1000, 1001))],
    "bigint[]": ["{}", "{NULL}", "{1,NULL}", "{1,1}", "{{1,2},{2,1}}", "[-5:-4]={1,2}",
                 array(whole_numbers(64)), array(["1"] * 100_000), array(["1"] * 100_001)],
    "regclass[]": ["{}", "{NULL}", "{0}", "{4294967295}", "{orders,orders}", "{{orders},{parted}}",
                   "[-5:-5]={orders}", "{pg_class}", "{eventloom.events}", "{parted_1}",
                   "{counter}", "{failing}", array(['"odd ""%s name"']), array(["orders"] * 1001)],
    "interval": ["0", "-1 s", "1 us", "1 mon -30 days", "-1 mon 31 days", "178000000 years",
                 "-178000000 years", "2147483647 days", "2562047788 hours"],
    "timestamp with time zone": ["infinity", "-infinity", "4713-01-01 BC", "294276-12-31"],
    "regclass": ["0", "1", "4294967295", "pg_class", "pg_authid", "pg_stat_activity", "orders_pkey",
                 "eventloom.events", "eventloom.tenants", "eventloom.envelope", "parted_1",
                 "counter", "no_columns", "odd_types", "failing", "frozen", "old_events",
                 "exported", "orders", '"odd ""%s name"'],
    "regrole": ["0", "1", "4294967295", "postgres", "pg_monitor"],
    "eventloom.expected_version": ["no_stream", "stream_exists", "0", str((1 << 63) - 1)],
}


def hostile_json(random):
    """As text, because Python cannot hold the deepest and the largest."""
    return random.choice([
        lambda: json.dumps(random.choice(TEXTS)),
        lambda: json.dumps(random.choice([OWN_ID[:-1], OWN_ID + "0", OWN_ID.upper(), "{" + OWN_ID,
                                          OWN_ID.replace("-", ""), OWN_ID.replace("a", "é")])),
        lambda: random.choice(whole_numbers(65) + ["0.5", "1.0", "-0.0", "1e-999", "1e9999"]),
        lambda: random.choice(["null", "true", "[]", "{}", "[[]]", "[{}]", "[null]", '{"": ""}']),
        lambda: random.choice(["[" * 500 + "]" * 500, '{"type":' * 500 + "1" + "}" * 500]),
        lambda: json.dumps([str(n) for n in range(random.choice([64, 65, 1000, 1001]))]),
        lambda: json.dumps(random.choice(random.choice(list(DOCUMENTS.values())))),
    ])()


def damaged(random, value):
    """The document as text, with one part of it replaced, dropped, repeated or added."""
    if not isinstance(value, (dict, list)) or not value or random.random() < 0.15:
        return hostile_json(random)
    is_object = isinstance(value, dict)
    keys = [f"{json.dumps(key)}:" for key in value] if is_object else [""] * len(value)
    parts = list(value.values()) if is_object else value
    members = [key + json.dumps(part) for key, part in zip(keys, parts)]
    n, roll = random.randrange(len(parts)), random.random()
    if roll < 0.1:
        del members[n]
    elif roll < 0.2 and is_object:
        members.append(f"{json.dumps(random.choice(TEXTS))}:{hostile_json(random)}")
    elif roll < 0.12:
        members += [members[n]] * 1000
    else:
        members[n] = keys[n] + damaged(random, parts[n])
    return ("{%s}" if is_object else "[%s]") % ",".join(members)


def plausible(random, name, sql_type, routine=None):
    if name in PLAUSIBLE_BY_ROUTINE.get(routine, {}):
        return random.choice(PLAUSIBLE_BY_ROUTINE[routine][name])
    if name in DOCUMENTS:
        return json.dumps(random.choice(DOCUMENTS[name]))
    if name == "append_id":
        return random.choice([None, "first", str(random.random())])
    return random.choice(PLAUSIBLE_BY_NAME.get(name) or PLAUSIBLE_BY_TYPE[sql_type])


def hostile(random, name, sql_type):
    if random.random() < 0.08:
        return None
    if name == "paths" and sql_type == "text[]" and random.random() < 0.6:
        return array(random.sample(POINTERS, random.choice([1, 1, 2])))
    if name == "function" and sql_type == "text" and random.random() < 0.4:
        return random.choice(["jsonb_strip_nulls", "jsonb_typeof", "jsonb_array_elements",
                              "jsonb_agg", "to_jsonb", "public.lose", "public.reshape(jsonb)"])
    if sql_type == "jsonb":
        return damaged(random, random.choice(DOCUMENTS.get(name, [EVENT])))
    return random.choice(HOSTILE_BY_TYPE[sql_type] or [None])
