"""export_tenant with rows and grants, and import_tenant of the result."""

import pytest

from harness import Database, raises_sqlstate, release, wait_until
from harness.marks import runs_once
from harness.memory import memory_growth

from .shop import CAPTURED, contents


def load(shop, tenant, table="backup"):
    shop.keeper.execute("SELECT eventloom.import_tenant(%s, %s)", [tenant, table])


def test_a_copy_under_another_name_has_everything(shop):
    clerk = shop.db.create_role("eventloom_writer")
    shop.owner.execute(f"""{CAPTURED}
        INSERT INTO users VALUES (DEFAULT, 1, 'Ann'); INSERT INTO cards VALUES (DEFAULT, 1, 1);
        CREATE TABLE flags (tenant text PRIMARY KEY); SELECT eventloom.protect_table('flags');
        INSERT INTO flags DEFAULT VALUES; SELECT eventloom.grant_tenant('acme', '{clerk}')""")
    shop.export()
    name = 'a "copy", \\ (of) acme'
    load(shop, name)
    assert contents(shop.db, name) == contents(shop.db, "acme")
    assert all(rows for table, rows in contents(shop.db, name).items() if "snap" not in table)
    assert len(shop.warnings) == 1 and "now has several tenants" in shop.warnings[0]
    assert shop.state(name) == "provisioning"


def test_without_options_it_is_format_1(shop):
    with shop.keeper.transaction():
        old, new = (shop.keeper.execute(f"SELECT eventloom.export_tenant({arguments})::text")
                    .fetchall() for arguments in ("'acme'", "'acme', false, false"))
    assert old == new and '"format": 1' in old[0][0]
    with raises_sqlstate("42501"):
        shop.db.execute("SELECT eventloom.export_tenant('acme', protected_rows => true)",
                        user=shop.db.create_role("eventloom_writer", "eventloom_service"))


@pytest.mark.parametrize("change, sqlstate, cause", [
    ("DROP TABLE extra", "LM009", "no such protected table"),
    ("ALTER TABLE extra DROP code", "LM009", '"code" is missing'),
    ("ALTER TABLE extra ALTER code TYPE text", "LM009", '"code" is text, and was integer'),
    ("ALTER TABLE extra ADD CONSTRAINT one_code UNIQUE (code)", "23505", "one_code"),
    ("DELETE FROM extra; ALTER TABLE extra ADD CONSTRAINT noted FOREIGN KEY (tenant, code) "
     "REFERENCES notes", "23503", "noted"),
])
@pytest.mark.slow
def test_rows_that_do_not_fit_are_refused(shop, change, sqlstate, cause):
    shop.owner.execute("""CREATE TABLE extra (tenant text, code int);
                          SELECT eventloom.protect_table('extra');
                          INSERT INTO extra (code) VALUES (77)""")
    shop.export()
    shop.db.execute(f"SET eventloom.tenant = acme; {change}")
    with raises_sqlstate(sqlstate, cause):
        load(shop, "copy")
    assert shop.state("copy") is None


def test_new_columns_missing_roles_and_sequences(shop):
    clerk = shop.db.create_role("eventloom_writer")
    shop.owner.execute(f"""SELECT eventloom.grant_tenant('acme', '{clerk}');
        INSERT INTO notes (body) VALUES ('gone'); DELETE FROM notes WHERE body = 'gone'""")
    shop.export()
    shop.db.execute(f"""SELECT eventloom.revoke_tenant('acme', '{clerk}'); DROP ROLE {clerk};
                        ALTER TABLE notes ALTER id RESTART;
                        ALTER TABLE notes ADD seen bool DEFAULT true""")
    load(shop, "copy")
    assert shop.warnings == [
        f'role "{clerk}" does not exist here, and gets no grant for tenant "copy"']
    assert shop.db.value("SELECT count(*) FROM notes WHERE tenant = 'copy' AND seen") == 2
    assert shop.db.value("SELECT nextval('notes_id_seq')") == 6
    shop.db.execute("ALTER TABLE notes DROP seen")


@pytest.mark.parametrize("kind, first, second", [
    ("int", "7", "8"), ("uuid", *(f"00000000-0000-0000-0000-00000000000{n}" for n in (1, 2)))])
@pytest.mark.slow
def test_a_tenant_column_that_is_no_text(shop, kind, first, second):
    shop.owner.execute(f"""CREATE TABLE typed (tenant {kind}, n int);
        SELECT eventloom.protect_table('typed'), eventloom.create_tenant('{first}');
        SET eventloom.tenant = '{first}'; INSERT INTO typed (n) VALUES (1)""")
    shop.export(tenant=first)
    load(shop, second)
    assert shop.db.execute("SELECT tenant::text FROM typed ORDER BY 1") == [(first,), (second,)]
    with raises_sqlstate("22P02"):
        load(shop, "words")


@pytest.mark.slow
def test_an_import_does_not_mix_with_rows_that_are_there(shop):
    shop.export()
    shop.owner.execute("""SELECT eventloom.create_tenant('copy', false);
                          SET eventloom.tenant = copy; INSERT INTO notes (body) VALUES ('mine')""")
    with raises_sqlstate("LM009", "has rows in public.notes"):
        load(shop, "copy")


@pytest.mark.slow
def test_a_table_that_was_rewritten_is_not_exported_as_empty(shop):
    shop.owner.execute("""CREATE TABLE extra (tenant text, n int);
                          SELECT eventloom.protect_table('extra');
                          INSERT INTO extra (n) VALUES (1)""")
    shop.keeper.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    shop.owner.execute("ALTER TABLE extra ALTER n TYPE bigint")
    with raises_sqlstate("40001", "extra"):
        shop.export()
    shop.keeper.execute("ROLLBACK")


@pytest.mark.slow
def test_a_standby_exports(make_server):
    primary = make_server()
    db = primary.create_database()
    db.execute("""SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('acme');
                  CREATE TABLE notes (tenant text, id serial);
                  SELECT eventloom.protect_table('notes'); INSERT INTO notes VALUES ('acme')""")
    copy = Database(primary.standby(), db.name)
    rows = """SELECT r ->> 'values' FROM eventloom.export_tenant('acme', true, true) r
              WHERE r ->> 'kind' = 'row'"""
    assert wait_until(lambda: copy.execute(rows)) == [("(1)",)]


@pytest.mark.slow
@runs_once
@pytest.mark.skipif(not release.is_available(), reason=release.MISSING)
def test_the_first_release_refuses_format_2(shop, make_server):
    old = make_server(release.install_release()).create_database()
    old.execute("SELECT eventloom.enable_multi_tenancy(); CREATE TABLE backup (record jsonb)")
    old.execute("INSERT INTO backup SELECT unnest(%s::jsonb[])", [shop.db.value(
        "SELECT array_agg(r::text) FROM eventloom.export_tenant('acme', true) r")])
    with raises_sqlstate("22023", "format"):
        old.execute("SELECT eventloom.import_tenant('acme', 'backup')")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(shop):
    """They are 60 MB."""
    shop.owner.execute("INSERT INTO notes (body) SELECT repeat('x', 10000) "
                       "FROM generate_series(1, 6000)")
    for work in (shop.export, shop.restore):
        assert memory_growth(shop.keeper.info.backend_pid, work) < 35 * 2**20
    assert shop.rows("SELECT count(*) FROM notes") == [(6002,)]
