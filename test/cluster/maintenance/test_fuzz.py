"""No bytes in a segment or a row of keys crash the server, hang it, or cause an internal error.

With its checksum left alone, a change must be noticed. With a repaired one it may pass for other
events. SEED=n chooses other changes, and FUZZ_ROUNDS=n makes more of them in the quick tier.
"""

import collections
import ctypes
import json
import os
import random
import struct

import psycopg
import pytest

from .store import rows

SEED = int(os.environ.get("SEED", 1))
HEADER = 4
ZSTD, PGLZ = 1, 2
EDGES = [0, 1, 3, 4, 16, 0x7f, 0x80, 0xff, 0x0fffffff, 0x10000001, 0x20000001, 0x40000001,
         0x50000000, 0x50000001, 0x7fffffff, 0x80000000, 0xd0000004, 0xffffffff]

# AddressSanitizer sees an overrun only of a block with a malloc of its own: one of over 8 kB.
PAYLOADS = [{"n": 1.5, "big": 10 ** 80, "list": [None, True, [], {}, "é", -7]}, "plain", 12, [],
            {"a": {"b": [{"c": [0.001]}]}}, {f"key{n}": n for n in range(40)}, list(range(40))]
EVENTS = 42

READS = [
    "SELECT e::text FROM read_log(0, NULL) e",
    """SELECT concat(data -> 'list' -> 4, data #> '{a,b,0}', data @> '{"key33": 33}',
                     data || metadata, jsonb_hash(data), data < metadata, tags[2])
       FROM read_log(0, NULL, backward => true)""",
    "SELECT e::text FROM generate_series(0, 2) n, read_stream('s' || n, backward => n = 1) e",
    """SELECT e::text FROM unnest('{f,t}'::boolean[]) b,
              read_query('[{"tags": ["k1"]}, {"tags": ["all"]}]', backward => b) e""",
    f"SELECT e::text FROM generate_series(0, {EVENTS}) n, read_append('id' || n) e"]
REWRITES = ["SELECT erase_stream('a', 's1', 'asked')",
            "SELECT truncate_stream('a', 's2', 9, 'old')"]

# Events that make no sense can fail as any bad value would, but not with XX000 or a timeout.
# 42883 is for two encodings without a conversion.
ALLOWED = ("XX001", "0A000", "22", "23", "42883", "LM")


def crc_table():
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82f63b78 if entry & 1 else 0) for entry in table]
    return table


def crc32c(data, table=crc_table()):
    crc = 0xffffffff
    for byte in data:
        crc = table[(crc ^ byte) & 0xff] ^ crc >> 8
    return crc ^ 0xffffffff


def unpack_pglz(packed):
    """A byte of flags tells of the next eight items whether each is a byte or a repetition."""
    columns, source = bytearray(), iter(packed)
    for flags in source:
        for bit, first in zip(range(8), source):
            if not flags >> bit & 1:
                columns.append(first)
                continue
            distance, length = first >> 4 << 8 | next(source), first % 16 + 3
            for _ in range(length + next(source) if length == 18 else length):
                columns.append(columns[-distance])
    return bytes(columns)


def decompress(body, size):
    frame = body[HEADER:]
    if body[0] == PGLZ:
        return unpack_pglz(frame)
    columns = ctypes.create_string_buffer(size)
    assert ctypes.CDLL("libzstd.so.1").ZSTD_decompress(
        columns, ctypes.c_size_t(size), frame, ctypes.c_size_t(len(frame))) == size
    return columns.raw


def mutate(choices, original):
    data = bytearray(original)
    for _ in range(choices.choice([1, 1, 1, 2, 6])):
        at = choices.randrange(len(data))
        word = at - at % 4
        kind = choices.random()
        if kind < 0.55:
            data[at] ^= 1 << choices.randrange(8)
        elif kind < 0.8:
            data[word:word + 4] = struct.pack("=I", choices.choice(EDGES))
        elif kind < 0.88:
            data[at:at + 9] = b"\xff" * 9
        elif kind < 0.96:
            source = choices.randrange(len(data))
            data[word:word + 8] = data[source:source + 8]
        else:
            del data[max(at, 1):at + choices.choice([4, len(data)])]
    return bytes(data)


class Fuzzer:
    def __init__(self, store):
        for n in range(EVENTS):
            store.writer.execute("SELECT append(%s, 'any', %s::text, %s::jsonb)", [
                f"s{n % 3}", f"id{n}" if n % 4 else None,
                json.dumps({"type": "T", "data": PAYLOADS[n % len(PAYLOADS)], "metadata": {"by": n},
                            "tags": ["all", f"k{n % 3}", f"own{n}"][:n % 4]})])
        store.archive()
        self.conn = store.connect("postgres")
        self.conn.execute("SET statement_timeout = '60s'; SET client_encoding = 'SQL_ASCII'")
        self.choices = random.Random(SEED)
        self.outcomes = collections.Counter()
        self.answers = [self.ask(query) for query in READS]

    def ask(self, query):
        """As bytes: a change with a repaired checksum need not leave valid UTF-8."""
        return rows(self.conn, f"SELECT textsend(q::text) FROM ({query}) q")

    def attempt(self, update, arguments):
        """What each read gives after the change: its rows, or an SQLSTATE."""
        outcomes = []
        with self.conn.transaction(force_rollback=True):
            self.conn.execute(update, arguments)
            for query in [*READS, self.choices.choice(REWRITES)]:
                try:
                    with self.conn.transaction():
                        outcomes.append(self.ask(query))
                except psycopg.Error as error:
                    assert (error.sqlstate or "").startswith(ALLOWED), (query, arguments)
                    outcomes.append(error.sqlstate)
        errors = [outcome for outcome in outcomes if isinstance(outcome, str)]
        self.outcomes[errors[0] if errors else "read"] += 1
        return outcomes[:len(READS)]

    def put_segment(self, numbers, body, checksum=None):
        if checksum is None:
            checksum = crc32c(struct.pack("=5q", *numbers) + body)
        return self.attempt("""
            UPDATE archive_segments SET (last_offset, first_offset, events, bytes, format, checksum,
                                         body) = (%s, %s, %s, %s, %s, %s, %s)""",
                            [*numbers, checksum, body])

    def segment(self):
        [(*numbers, checksum, body)] = rows(self.conn, """
            SELECT last_offset, first_offset, events, bytes, format, checksum, body
            FROM archive_segments""")
        return numbers, body, checksum


@pytest.fixture
def fuzzer(store):
    fuzzer = Fuzzer(store)
    yield fuzzer
    assert [fuzzer.ask(query) for query in READS] == fuzzer.answers


@pytest.fixture
def rounds(soak):
    return 20000 if soak else int(os.environ.get("FUZZ_ROUNDS", 150))


def test_a_segment_with_its_old_checksum(fuzzer, rounds, soak):
    numbers, body, checksum = fuzzer.segment()
    for _ in range(rounds // 5):
        if (changed := mutate(fuzzer.choices, body)) != body:
            assert fuzzer.put_segment(numbers, changed, checksum) == ["XX001"] * len(READS)


def test_a_compressed_segment(fuzzer, rounds, soak):
    numbers, body, checksum = fuzzer.segment()
    assert fuzzer.put_segment(numbers, body) == fuzzer.answers
    for _ in range(rounds // 2):
        fuzzer.put_segment(numbers, mutate(fuzzer.choices, body))
    assert fuzzer.outcomes["XX001"] > 0


def test_any_server_reads_a_segment_of_pglz(fuzzer):
    numbers, body, _ = fuzzer.segment()
    columns = decompress(body, numbers[3])
    literals = b"".join(b"\0" + columns[at:at + 8] for at in range(0, len(columns), 8))
    body = bytes([PGLZ]) + body[1:HEADER] + literals
    assert fuzzer.put_segment(numbers, body) == fuzzer.answers
    assert fuzzer.put_segment(numbers, body[:-1]) == ["XX001"] * len(READS)


def test_a_server_without_zstd_says_what_a_segment_needs(fuzzer):
    numbers, body, _ = fuzzer.segment()
    if body[0] == ZSTD:
        pytest.skip("this server has zstd")
    assert fuzzer.put_segment(numbers, bytes([ZSTD]) + body[1:]) == ["0A000"] * len(READS)
    assert fuzzer.put_segment(numbers, body) == fuzzer.answers


def test_the_numbers_and_the_header_of_a_segment(fuzzer):
    numbers, body, _ = fuzzer.segment()
    for index, number in enumerate(numbers):
        widest = 2 ** (63 if index < 2 else 31)
        for other in {-widest, -1, 0, number - 1, number + 1, 2 ** 30, widest - 1} - {number}:
            changed = [*numbers[:index], other, *numbers[index + 1:]]
            assert fuzzer.put_segment(changed, body)[0] in ("XX001", "0A000")
    for encoding in range(44):
        fuzzer.put_segment(numbers, body[:2] + bytes([encoding]) + body[3:])


def test_the_columns_of_a_segment(fuzzer, rounds, soak, report):
    numbers, body, _ = fuzzer.segment()
    columns = decompress(body, numbers[3])
    header = b"\0" + body[1:HEADER]
    assert len(columns) > 8192 and fuzzer.put_segment(numbers, header + columns) == fuzzer.answers
    latin1 = header[:2] + b"\x08" + header[3:]
    for turn in range(rounds):
        changed = mutate(fuzzer.choices, columns)
        fuzzer.put_segment([*numbers[:3], len(changed), numbers[4]],
                           (header if turn % 8 else latin1) + changed)
    assert min(fuzzer.outcomes["XX001"], fuzzer.outcomes["read"]) > rounds / 10
    report(f"{dict(fuzzer.outcomes)}")


@pytest.mark.parametrize("repaired", [False, True])
def test_a_row_of_keys(fuzzer, rounds, soak, report, repaired):
    update = "UPDATE archive_keys SET bound = %s, entries = %s WHERE bound = %s"
    keys = rows(fuzzer.conn, "SELECT bound, entries FROM archive_keys ORDER BY bound")

    def signed(bound, entries):
        return entries + struct.pack(">I", crc32c(bound + entries))

    assert len(keys) > 1 and all(signed(bound, row[:-4]) == row for bound, row in keys)
    for turn in range(rounds if repaired else rounds // 5):
        bound, row = fuzzer.choices.choice(keys)
        new_bound = bound if turn % 4 else mutate(fuzzer.choices, bound)
        entries = mutate(fuzzer.choices, row[:-4]) if turn % 4 else row[:-4]
        new_row = signed(new_bound, entries) if repaired else entries + row[-4:]
        outcomes = fuzzer.attempt(update, [new_bound, new_row, bound])
        assert repaired or all(outcome in ("XX001", answer)
                               for outcome, answer in zip(outcomes, fuzzer.answers))
    assert fuzzer.outcomes["XX001"] > 0
    report(f"{dict(fuzzer.outcomes)}")
