"""The release's dumps and exports open in this version, and so does a dump of an updated store."""

import pytest

from harness import Server, release

from . import old_store
from .old_store import Original
from .versions import dumped_schema, require_same_lines, update, version, with_old_names

pytestmark = pytest.mark.slow

EXPORTED_TABLES = [f"eventloom.{table}" for table in (
    "events", "event_tags", "snapshots", "checkpoints", "imported_positions")]


@pytest.fixture(scope="module")
def store(git_history):
    with Server(release.install_release()) as server:
        yield old_store.create(server)
        assert server.take_faults() == []


def restore(db, target, dump, *options):
    """Into a cluster that does not have the roles yet."""
    old_store.sample().copy_roles(db.server, target)
    assert db.server.run("pg_dump", "--format=custom", "--no-sync", "--file", dump,
                         db.name).stderr == ""
    copy = target.create_database(extension=False)
    target.run("pg_restore", "--exit-on-error", *options, "--dbname", copy.name, dump)
    assert version(copy) != release.VERSION
    return copy


@pytest.mark.parametrize("option", ["--single-transaction", "--jobs=4"])
def test_a_dump_of_the_release_is_restored(option, store, make_server, tmp_path):
    copy = restore(store, make_server(), tmp_path / "dump", option)
    Original.of(store).check_reads(copy)
    old_store.check_writes(copy)


def test_a_dump_of_an_updated_store_is_restored(old_server, make_server, tmp_path):
    """A dump has only the privileges that differ from those that the extension's scripts left."""
    db = old_store.create(old_server)
    original, schema = Original.of(db), dumped_schema(db)
    release.install_checkout_over(old_server.installation)
    update(db)
    updated = with_old_names(dumped_schema(db))
    # The update's one grant, which keeps the projections' role from being dropped.
    updated.remove("GRANT ALL ON FUNCTION eventloom._registered_a_projection() TO operator;")
    require_same_lines(updated, schema)
    copy = restore(db, make_server(), tmp_path / "dump")
    original.check_reads(copy)
    old_store.check_writes(copy)


def test_exports_of_the_release_are_imported(store, db):
    tenants = ["default", "acme", "globex", "pending", "resting"]
    db.execute("""SELECT eventloom.enable_multi_tenancy();
                  SELECT eventloom.create_projection('mailer', 1, mode => 'external')""")
    admin = db.connect(db.create_role("eventloom_admin"))
    # A read-only export is not audited, so the shared store stays as it is.
    source = store.connect("operator", options="-c default_transaction_read_only=on")
    for tenant in tenants:
        records = source.execute("SELECT eventloom.export_tenant(%s)::text", [tenant])
        admin.execute("CREATE TEMP TABLE incoming AS SELECT unnest(%s::text[])::jsonb",
                      [[record for (record,) in records]])
        admin.execute("SELECT eventloom.import_tenant(%s, 'incoming')", [tenant])
        admin.execute("SELECT eventloom.activate_tenant(%s)", [tenant])
        admin.execute("DROP TABLE incoming")

    original = Original.of(store)
    imported = old_store.table_rows(db, {name: original.columns[name] for name in EXPORTED_TABLES})
    for table, rows in imported.items():
        assert rows and rows == [row for row in original.rows[table] if row["tenant"] in tenants]

    writer = db.connect(db.create_role("eventloom_writer", "eventloom_service"),
                        options="-c eventloom.tenant=acme")
    sample, log = old_store.sample(), "SELECT * FROM eventloom.read_log()"
    events = store.execute(log, user="clerk")
    assert writer.execute(log).fetchall() == events
    assert writer.execute(sample.PLACE, [sample.EVENTS]).fetchall() == store.execute(
        "SELECT tenant_offset, event_id, true FROM eventloom.read_stream('order-1')", user="clerk")
    assert writer.execute("""SELECT tenant_offset FROM eventloom.append('order-1', 2, NULL,
                                 '{"type": "Sent"}')""").fetchall() == [(len(events) + 1,)]
