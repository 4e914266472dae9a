"""Dump and restore, and pg_upgrade: to the same version of PostgreSQL and to the newest."""

import os

import pytest

import sample_store
from harness import Database, HarnessError, Server, conda_pg_config, install
from harness.marks import needs, runs_once
from harness.store_contents import store_contents
from harness.workspace import as_daemon_user, run

NEWEST = 18

to_newest = [pytest.mark.slow, runs_once, needs("micromamba")]


def newest():
    return install(pg_config=conda_pg_config(NEWEST)) if install().major < NEWEST else install()


@pytest.fixture(scope="module")
def original():
    with Server() as server:
        yield sample_store.create(server)
        assert server.take_faults() == []


def restore(db, target, form, directory):
    copy = target.create_database(extension=False)
    dump = directory / "dump"
    options = {"plain": [], "inserts": ["--column-inserts"], "custom": ["--format=custom"],
               "parallel": ["--format=directory", "--jobs=4"]}[form]
    dumped = db.server.run("pg_dump", *options, "--no-sync", "--file", dump, db.name)
    assert dumped.stderr == ""
    if form in ("plain", "inserts"):
        copy.psql(dump.read_text())
    else:
        target.run("pg_restore", "--jobs=4" if form == "parallel" else "--single-transaction",
                   "--exit-on-error", "--dbname", copy.name, dump)
    return copy


def test_the_sample_has_rows_in_every_table(original):
    """So that the tests below cannot pass by comparing empty tables."""
    assert [table for table, rows in store_contents(original).items() if not rows] == []


def test_every_table_is_dumped_and_there_is_no_sequence(original):
    """Logical replication would leave a sequence behind."""
    assert original.execute("""
        SELECT c.relname FROM pg_class c, pg_extension e
        WHERE e.extname = 'eventloom' AND c.relnamespace = e.extnamespace
          AND (c.relkind IN ('r', 'p') AND c.oid <> ALL (e.extconfig) OR c.relkind = 'S')""") == []


def test_an_export_has_the_archive_as_events_and_keeps_what_removal_left(original, tmp_path):
    copy = restore(original, original.server, "plain", tmp_path)
    copy.execute("""CREATE TABLE app.exported AS SELECT eventloom.export_tenant('acme');
                    SELECT eventloom.import_tenant('twin', 'app.exported')""")
    rows = """SELECT to_jsonb(t) - '{{tenant, archived_through}}'::text[] FROM eventloom.{} t
              WHERE tenant = %s ORDER BY 1"""
    for source, imported in (("all_events", "events"), ("removed_streams", "removed_streams"),
                             ("log_starts", "log_starts")):
        assert copy.execute(rows.format(imported), ["twin"]) == copy.execute(
            rows.format(source), ["acme"]) != []


def test_a_deletion_leaves_nothing_of_the_sample_s_tenant(original, tmp_path):
    """Nor does it take anything of another."""
    def owned(tenant):
        return {table: found for table, rows in store_contents(copy).items()
                if (found := [row for row in rows if row.startswith(f"({tenant},")])}

    copy = restore(original, original.server, "plain", tmp_path)
    others = owned("globex")
    assert owned("acme").keys() >= {"archive_segments", "archive_keys", "archived_streams",
                                    "removed_streams", "log_starts", "tenant_rules"}
    copy.psql("""SELECT eventloom.suspend_tenant('acme'),
                        eventloom.decide_retention('acme', 'delete', 'left');
                 CALL eventloom.delete_tenant('acme');""")
    assert owned("acme").keys() == {"tenants", "retention_decisions"}
    assert owned("globex") == others


def test_the_install_script_inserts_nothing(db):
    """A row that it made would collide with the restored one."""
    assert [table for table, rows in store_contents(db).items() if rows] == []


@pytest.mark.parametrize("form", [
    "plain", *(pytest.param(form, marks=pytest.mark.slow)
               for form in ("inserts", "custom", "parallel"))])
@pytest.mark.parametrize("installation", [
    pytest.param(install, id="same"), pytest.param(newest, id="newest", marks=to_newest)])
def test_restore_into_a_new_cluster(installation, form, original, make_server, tmp_path):
    """Workers must keep out of a restore, which may load the checkpoints after the events."""
    preloaded = "eventloom" if form in ("plain", "parallel") else ""
    target = make_server(installation(), shared_preload_libraries=preloaded)
    sample_store.copy_roles(original.server, target)
    copy = restore(original, target, form, tmp_path)
    sample_store.check_reads(copy, sample_store.Expected.of(original))
    sample_store.check_writes(copy)


@pytest.mark.slow
def test_a_consumer_goes_on_after_a_restore(db, make_server, tmp_path):
    """Offsets, checkpoints and retries do not depend on the old cluster's transaction ids."""
    append = """SELECT tenant_offset, was_idempotent_replay
                FROM eventloom.append('s', 'any', %s, '{"type": "A"}')"""
    with db.connect() as conn:
        for number in range(1, 101):
            conn.execute(append, [number])
        conn.execute("SELECT eventloom.create_projection('mailer', 1, mode => 'external')")
        conn.execute("SELECT eventloom.save_checkpoint('mailer', 1, 0, 60)")

    copy = restore(db, make_server(), "custom", tmp_path)
    assert copy.execute(append, [101]) == [(101, False)]
    assert copy.execute(append, [7]) == [(7, True)]
    assert copy.execute("""SELECT tenant_offset FROM eventloom.read_log(
        eventloom.checkpoint('mailer', 1))""") == [(offset,) for offset in range(61, 102)]


def test_a_dump_needs_to_bypass_row_security(original):
    role = original.create_role("pg_read_all_data")
    dump = ("pg_dump", original.conninfo(role))
    assert "row-level security" in original.server.run(*dump, check=False).stderr
    original.execute(f"ALTER ROLE {role} BYPASSRLS")
    output = original.server.run(*dump).stdout
    assert "order-1" in output and "old-1" in output


@pytest.mark.slow
def test_a_restore_without_the_roles_fails(original, make_server, tmp_path):
    with pytest.raises(HarnessError, match='role ".*" does not exist'):
        restore(original, make_server(), "plain", tmp_path)


def test_a_dump_of_the_schema_alone_lacks_the_extension(original):
    dump = original.server.run("pg_dump", "--schema=eventloom", original.name).stdout
    assert "order-1" in dump and "CREATE EXTENSION" not in dump


@pytest.mark.slow
def test_a_publication_of_the_schema_survives(db, tmp_path):
    db.execute("CREATE PUBLICATION store FOR TABLES IN SCHEMA eventloom")
    published = restore(db, db.server, "plain", tmp_path).execute(
        "SELECT tablename FROM pg_publication_tables")
    assert {table for (table,) in published} == set(store_contents(db))


@pytest.mark.slow
def test_a_dropped_role_s_grant_is_not_dumped(db, tmp_path):
    kept, dropped = db.create_role(), db.create_role()
    db.execute("SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('acme')")
    for role in (kept, dropped):
        db.execute("SELECT eventloom.grant_tenant('acme', %s)", [role])
    db.execute(f"DROP ROLE {dropped}")
    copy = restore(db, db.server, "custom", tmp_path)
    assert copy.execute("SELECT role::text FROM eventloom.tenant_grants") == [(kept,)]


def hide_column_versions(db, installation):
    """PostgreSQL 15.20 gives every column the option pg_attver. The pg_upgrade of 18.6 predates
    that and fails on any table that has it, with or without eventloom."""
    if b"pg_attver" not in (installation.bindir / "pg_dump").read_bytes():
        db.execute("""UPDATE pg_attribute SET attoptions = NULL
                      WHERE array_to_string(attoptions, ',') ~ '^pg_attver=[0-9]+$'""")


@pytest.mark.slow
@needs("micromamba")
def test_pg_upgrade(make_server):
    if install().major >= NEWEST:
        pytest.skip("there is no newer PostgreSQL to upgrade to")
    old = make_server()
    new = make_server(newest(), start=False, shared_preload_libraries="eventloom")
    db = sample_store.create(old)
    expected = sample_store.Expected.of(db)
    hide_column_versions(db, new.installation)
    checksums = old.postgres.value("SHOW data_checksums")
    old.stop()

    programs = new.installation.bindir
    as_owner = {"cwd": new.directory, **as_daemon_user()}
    if checksums == "off":
        run(programs / "pg_checksums", "--disable", "--no-sync", new.data, **as_owner)
    upgrade = run(
        programs / "pg_upgrade", "--no-sync", "--username=postgres",
        f"--old-bindir={old.installation.bindir}", f"--old-datadir={old.data}",
        f"--old-port={old.port}", f"--new-datadir={new.data}", f"--new-port={new.port}",
        "--new-options=-c shared_preload_libraries=eventloom", check=False,
        env={**os.environ, **new.installation.server_environment}, **as_owner)
    if upgrade.returncode != 0:
        logs = new.data.glob("pg_upgrade_output.d/*/log/pg_upgrade_dump_*.log")
        pytest.fail("\n".join([upgrade.stdout, *(log.read_text()[-3000:] for log in logs)]), False)

    new.start()
    upgraded = Database(new, "store")
    sample_store.check_reads(upgraded, expected)
    sample_store.check_writes(upgraded)


def test_changes_to_our_tables_are_not_dumped(db):
    """docs/operations.md tells users to keep them in their migrations."""
    db.psql("""SET allow_in_place_tablespaces = on;
               CREATE TABLESPACE cold LOCATION '';
               ALTER TABLE eventloom.events SET TABLESPACE cold,
                   SET (autovacuum_freeze_min_age = 0), ALTER data SET COMPRESSION pglz;
               CREATE PUBLICATION feed FOR TABLE eventloom.events;""")
    dump = db.server.run("pg_dump", db.name).stdout
    db.psql("ALTER TABLE eventloom.events SET TABLESPACE pg_default; DROP TABLESPACE cold;")
    assert "CREATE PUBLICATION feed" in dump
    assert [word for word in ("cold", "autovacuum", "pglz") if word in dump] == []
    if install().major == 15:
        assert "ALTER PUBLICATION feed ADD" not in dump


@pytest.mark.slow
def test_a_dump_of_the_schema_lacks_what_is_kept_in_rows(original):
    copy = original.server.create_database(extension=False)
    copy.psql(original.server.run("pg_dump", "--schema-only", original.name).stdout)
    assert [table for table, rows in store_contents(copy).items() if rows] == []
    assert copy.value("SELECT eventloom.current_tenant()") == "default"
    policies = "SELECT count(*) FROM pg_policies WHERE schemaname = 'app'"
    assert copy.value(policies) == original.value(policies) > 0
