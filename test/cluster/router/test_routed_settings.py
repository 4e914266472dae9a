"""No setting or encoding, of the shard or of the caller, changes a routed value."""

from datetime import datetime, timedelta, timezone

import pytest

from harness import Database, raises_sqlstate
from harness.database import unique_name

from .calls import append, head
from .pooling import reached

MARCH_4 = datetime(2024, 3, 4, 5, 6, 7, 123456, timezone.utc)

# "IST" is India in this output, and Israel as input.
SHARD = ["DateStyle = 'SQL, DMY'", "TimeZone = 'Asia/Kolkata'", "IntervalStyle = sql_standard",
         "extra_float_digits = -15", "array_nulls = off", "bytea_output = escape"]
CALLER = ["DateStyle = 'Postgres, MDY'", "TimeZone = 'Pacific/Chatham'", "IntervalStyle = iso_8601",
          "extra_float_digits = -15", "array_nulls = off", "client_encoding = WIN1252"]


def odd_shard(fleet, encoding):
    shard = Database(fleet.targets["east"], unique_name("odd"))
    shard.server.postgres.execute(
        f"CREATE DATABASE {shard.name} TEMPLATE template0 LOCALE 'C' ENCODING '{encoding}'")
    for setting in SHARD:
        shard.server.postgres.execute(f"ALTER DATABASE {shard.name} SET {setting}")
    fleet.admin.execute("SELECT eventloom_router.add_shard('one', 'east', %s)", [shard.name])
    for tenant in ("café", "other"):
        fleet.create_tenant(tenant)
    return shard


@pytest.mark.slow
@pytest.mark.parametrize("encoding, pooled", [("LATIN1", False), ("LATIN1", True), ("UTF8", False)])
@pytest.mark.every_version
def test_values_arrive_unchanged(fleet, encoding, pooled):
    shard = odd_shard(fleet, encoding)
    with shard.connect(client_encoding="UTF8") as direct:
        direct.execute("""
            CREATE TEMP VIEW old AS SELECT 1::bigint AS position, 'old' AS stream, 'T' AS type,
                '{}'::jsonb AS data, '2024-03-04 05:06:07.123456Z'::timestamptz AS recorded_at""")
        direct.execute("SELECT eventloom.import_events('café', 'old')")
    with reached(fleet, pooled):
        conn, other = fleet.client("café"), fleet.client("other")
        for setting in CALLER:
            conn.execute(f"SET {setting}")

        def call(text):
            return conn.execute(text, binary=True).fetchall()

        assert call("SELECT recorded_at FROM eventloom_router.read_log()") == [(MARCH_4,)]
        assert append(other) == 1
        assert call("""
            SELECT stream, data ->> 'é', data ->> 'n', tags @> ARRAY['ñ', 'NULL'],
                   abs(extract(epoch FROM recorded_at - now())) < 600
            FROM eventloom_router.append('ü', 0, 'ß'::text,
                '{"type": "T", "tags": ["ñ", "NULL"], "data": {"é": "å", "n": 0.123456789}}')
            """) == [("ü", "å", "0.123456789", True, True)]
        assert call("SELECT stream FROM eventloom_router.read_log(tags => ARRAY['ñ'])") == [("ü",)]
        with raises_sqlstate("22004"):
            call("SELECT eventloom_router.read_log(tags => ARRAY['ñ', NULL])")
        with raises_sqlstate("LM001", "ü"):
            append(conn, "ü", 0)
        assert call("SELECT eventloom_router.wait_for_events(2, '-1 day +24:00:00.01')") == [(2,)]

        if encoding == "LATIN1":
            with raises_sqlstate("22P05"):
                append(conn, "€")
        assert (head(conn), head(other)) == (2, 1)
    with shard.connect(client_encoding="UTF8") as direct:
        assert direct.execute("""SELECT stream, append_id, data ->> 'é' FROM eventloom.events
                                 WHERE tenant_offset = 2""").fetchall() == [("ü", "ß", "å")]


@pytest.mark.slow
def test_administration_reads_values_unchanged(fleet):
    odd_shard(fleet, "LATIN1")
    with fleet.router.connect() as conn:
        for setting in CALLER:
            conn.execute(f"SET {setting}")
        for kind, literal, value in [
                ("timestamptz", "2024-03-04 05:06:07.123456Z", MARCH_4),
                ("interval", "P-1DT-2H", -timedelta(days=1, hours=2)),
                ("float8", "0.123456789", 0.123456789), ("text", "é", "é")]:
            assert conn.execute(
                f"SELECT q::{kind} FROM eventloom_router._query('one', %s) q",
                [f"SELECT '{literal}'::{kind}"], binary=True).fetchall() == [(value,)]
