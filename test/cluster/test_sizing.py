"""The formulas of docs/sizing.md, and tenant_stats's estimate, against the sizes of real files."""

import re

import pytest

from harness import ROOT

[FORMULAS] = re.findall(r"^```text\n(.*?)^```$", (ROOT / "docs/sizing.md").read_text(),
                        re.MULTILINE | re.DOTALL)
EVENTS = 40000
LONG = "7f1d2c9e-52b1-4c55-9a0e-3d8f6b1a4e27"

# The tenant; events in an append and in a stream; SQL for the names and the data of append a's
# event e in stream s; and the bytes of those that do not repeat.
SHAPES = {
    "small": ("acme", 10, 100, "'order-' || s", "'a' || a", "'[]'::jsonb",
              "jsonb_build_object('n', e)", 2),
    "uuids": (LONG, 1, 5, "'order-' || md5(s::text)::uuid", "md5('a' || a)::uuid::text",
              "jsonb_build_array('user:' || md5('u' || a % 50)::uuid, 'shop:' || md5('x')::uuid)",
              "jsonb_build_object('item', md5('i' || a)::uuid, 'cents', a % 977, 'unit', 'EUR')",
              48),
    "large": ("acme", 5, 20, "'page-' || s", "'a' || a", "'[\"page\"]'::jsonb",
              "to_jsonb((SELECT string_agg(md5(a || ' ' || e || ' ' || n), '')"
              "          FROM generate_series(1, 30) n))", 500),
}


def sizes(db, admin, tenant):
    """Bytes an event: of the table's files, of the archive's, and by the estimate."""
    gauges = dict(db.execute("TABLE eventloom.metrics", user=admin))
    estimate = db.value("SELECT estimated_bytes FROM eventloom.tenant_stats WHERE tenant = %s",
                        [tenant], user=admin)
    live = gauges["events_bytes"] + gauges["events_index_bytes"] + gauges["tags_bytes"]
    return live / EVENTS, gauges["archive_bytes"] / EVENTS, estimate / EVENTS


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_the_formulas_and_the_estimate_are_within_a_quarter(make_server, shape):
    # The snapshot of an ANALYZE would keep replaced rows, which the formulas leave out.
    db = make_server(autovacuum="off").create_database()
    tenant, per_append, per_stream, stream, append_id, tags, data, packed = SHAPES[shape]
    admin = db.create_role("eventloom_admin")
    db.execute("""SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant(%s),
                         eventloom.create_tenant('idle')""", [tenant])
    empty_table, empty_archive, _ = sizes(db, admin, tenant)
    db.execute(f"""
        SELECT count(*) FROM generate_series(0, {EVENTS // per_append - 1}) a,
        LATERAL (SELECT a * {per_append} / {per_stream}) streams (s),
        eventloom.append(eventloom.set_tenant('{tenant}'), {stream}, 'any', {append_id}, (
            SELECT jsonb_agg(jsonb_build_object('type', 'Changed', 'tags', tags, 'data', data))
            FROM (SELECT {tags} AS tags, {data} AS data
                  FROM generate_series(1, {per_append}) e) parts))""")
    with db.connect() as conn:
        means = conn.execute("""
            SELECT avg(length(tenant)) AS tenant, avg(length(stream)) AS stream,
                   avg(length(type)) AS type, avg(length(append_id)) AS append_id,
                   avg(cardinality(tags)) AS tags, coalesce(avg(length(tags[1])), 0) AS tag,
                   avg(pg_column_size(data) + pg_column_size(metadata)) AS payload
            FROM eventloom.events""")
        terms = {column.name: float(value)
                 for column, value in zip(means.description, means.fetchone())}
    terms.update(per_append=per_append, per_stream=per_stream, packed=packed)
    exec(FORMULAS, {}, terms)

    live, _, live_estimate = sizes(db, admin, tenant)
    db.execute("CALL eventloom.archive_log(%s, %s)", [tenant, EVENTS], user=admin)
    _, archived, archived_estimate = sizes(db, admin, tenant)
    live, archived = live - empty_table, archived - empty_archive
    found = [terms["live"], live_estimate, terms["archived"], archived_estimate]
    assert found == pytest.approx([live, live, archived, archived], rel=0.25, abs=10)
    assert sizes(db, admin, "idle")[2] == 0
