"""What the application has changed since an export never makes its restore wrong in silence."""

import pytest

from harness import raises_sqlstate

from .shop import contents
from .test_restore import refused
from .test_whole_export import load

pytestmark = pytest.mark.slow

TOTALS = """
    CREATE TABLE totals (tenant text, stream text, amount int, PRIMARY KEY (tenant, stream));
    CREATE FUNCTION total(e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
        INSERT INTO totals AS t SELECT e.tenant, e.stream, e.data::int WHERE e.tenant = 'acme'
        ON CONFLICT (tenant, stream) DO UPDATE SET amount = t.amount + excluded.amount $$;"""
PROTECT = "SELECT eventloom.protect_table('totals');"
USERS = """CREATE TABLE users (tenant text, id int, name text, PRIMARY KEY (tenant, id));
           SELECT eventloom.protect_table('users');"""
CAPTURE = "SELECT eventloom.capture_table('users', 'user-');"
MODES = pytest.mark.parametrize("mode", ["async", "inline"])


def add_totals(shop, mode, version=1):
    shop.owner.execute("SELECT eventloom.create_projection('totals', %s, 'total', %s, '{Paid}')",
                       [version, mode])
    shop.project()


def totals(shop):
    shop.project()
    return dict(shop.rows("SELECT stream, amount FROM totals"))


def export_and_replace_totals(shop):
    shop.owner.execute(TOTALS + PROTECT)
    add_totals(shop, "async")
    shop.export()
    shop.pay("ann", 5)
    shop.owner.execute("SELECT eventloom.drop_projection('totals', 1); DELETE FROM totals")


@MODES
def test_a_later_version_rebuilds_the_table_of_an_exported_one(shop, mode):
    export_and_replace_totals(shop)
    add_totals(shop, mode, 2)
    shop.restore()
    assert totals(shop) == {"ann": 100, "bob": 7}
    assert len(shop.warnings) == 1 and "public.totals" in shop.warnings[0]


def test_a_later_version_that_has_not_run_is_refused(shop):
    export_and_replace_totals(shop)
    shop.owner.execute(
        "SELECT eventloom.create_projection('totals', 2, 'total', 'async', '{Paid}')")
    refused(shop, "LM009", "version 2 would handle events again")


@MODES
def test_an_unprotected_model_is_refused_until_it_is_protected(shop, mode):
    shop.owner.execute(TOTALS)
    add_totals(shop, mode)
    shop.export()
    shop.pay("ann", 5)
    shop.project()
    refused(shop, "LM009", "a handler writes to public.totals")
    load(shop, "copy")
    assert len(shop.warnings) == 1 and "public.totals" in shop.warnings[0]
    shop.owner.execute(PROTECT)
    shop.restore()
    assert totals(shop) == {"ann": 100, "bob": 7}


def test_an_unprotected_model_that_was_behind_at_the_export(shop):
    shop.owner.execute(TOTALS)
    add_totals(shop, "async")
    shop.pay("ann", 5)
    shop.export()
    shop.project()
    refused(shop, "LM009", "a handler writes to public.totals")


def test_a_handler_that_cannot_repeat_an_event_has_gained_a_table(shop):
    handler = """CREATE OR REPLACE FUNCTION see(e eventloom.envelope) RETURNS void LANGUAGE sql AS
                 $$ INSERT INTO seen VALUES (e.tenant, e.tenant_offset); {} $$;"""
    shop.owner.execute(f"""
        CREATE TABLE seen (tenant text, n bigint, PRIMARY KEY (tenant, n));
        SELECT eventloom.protect_table('seen'); {handler.format('')}
        SELECT eventloom.create_projection('see', 1, 'see', 'inline', '{{Paid}}')""")
    shop.export()
    shop.owner.execute(TOTALS + PROTECT + handler.format("SELECT total(e)"))
    shop.pay("ann", 5)
    refused(shop, "LM009", "public.totals has 1 rows")


def test_a_broken_handler_does_not_stop_a_whole_restore(shop):
    shop.export()
    shop.pay("ann", 5)
    shop.project()
    shop.owner.execute("CREATE OR REPLACE FUNCTION later(e eventloom.envelope) RETURNS void "
                       "LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END'")
    shop.restore()
    assert shop.balances("later") == {"ann": 100, "bob": 7}


@pytest.mark.parametrize("child", [
    "CREATE TABLE links (tenant text, id int, FOREIGN KEY (tenant, id) REFERENCES notes "
    "ON DELETE CASCADE); INSERT INTO links SELECT tenant, id FROM notes",
    "CREATE TABLE links (tenant text, id int); INSERT INTO links SELECT tenant, id FROM notes; "
    "ALTER TABLE links ADD FOREIGN KEY (tenant, id) REFERENCES notes NOT VALID",
    "ALTER TABLE notes ADD UNIQUE (id); CREATE TABLE links (tenant text, id int REFERENCES "
    "notes (id)); INSERT INTO links SELECT 'globex', id FROM notes; "
    "SELECT eventloom.protect_table('links')",
], ids=["unprotected", "not valid", "another tenant"])
def test_no_row_is_left_referring_to_nothing(shop, child):
    shop.export()
    shop.owner.execute("INSERT INTO notes (body) VALUES ('new')")
    shop.db.execute(child)
    refused(shop, "23503", "public.links")
    shop.db.execute("DELETE FROM links WHERE id = 5")
    shop.restore()


@pytest.mark.parametrize("deleted", [False, True])
def test_an_erased_row_that_had_no_event_at_the_export(shop, deleted):
    shop.owner.execute(f"{USERS} INSERT INTO users (id, name) VALUES (1, 'Ann'), (2, 'Bob');"
                       + CAPTURE)
    shop.export()
    shop.owner.execute("UPDATE users SET name = 'Anne' WHERE id = 1")
    shop.erase("user-1")
    shop.owner.execute("UPDATE users SET name = 'x' WHERE id = 1")
    if deleted:
        shop.delete()
    shop.restore()
    assert "Ann" not in str(contents(shop.db, "acme"))
    assert any("1 erasures were repeated" in warning for warning in shop.warnings)
    assert shop.db.execute("""SELECT type FROM eventloom.events WHERE stream = 'user-1'
                              ORDER BY stream_version""")[-1] == ("$erased",)
    shop.export(table="again")
    shop.restore("again")
    assert shop.db.value("SELECT count(*) FROM users") == (1 if deleted else 2)


def test_an_erased_row_that_the_export_refers_to(shop):
    shop.owner.execute(f"""{USERS} {CAPTURE}
        CREATE TABLE bills (tenant text, id int, FOREIGN KEY (tenant, id) REFERENCES users);
        SELECT eventloom.protect_table('bills');
        INSERT INTO users (id, name) VALUES (1, 'Ann'), (2, 'Bob');
        INSERT INTO bills (id) VALUES (2)""")
    shop.export()
    shop.erase("user-1")
    shop.erase("user-2")
    shop.owner.execute("DELETE FROM bills; DELETE FROM users")
    refused(shop, "23503", 'erased stream "user-2"')
    shop.owner.execute("""ALTER TABLE bills DROP CONSTRAINT bills_tenant_id_fkey,
        ADD FOREIGN KEY (tenant, id) REFERENCES users ON DELETE SET NULL (id)""")
    shop.restore()
    assert shop.rows("SELECT id FROM bills") == [(None,)] and shop.rows("TABLE users") == []


@pytest.mark.parametrize("on_erased", ["DELETE FROM totals", "UPDATE totals SET amount = 0"])
def test_without_rows_after_an_erasure(shop, on_erased):
    shop.owner.execute(f"""{TOTALS} {PROTECT}
        CREATE FUNCTION careful(e eventloom.envelope) RETURNS void LANGUAGE sql AS $$
            {on_erased} WHERE stream = e.stream AND e.type = '$erased';
            SELECT total(e) WHERE e.type = 'Paid' AND e.data IS NOT NULL $$;
        SELECT eventloom.create_projection('totals', 1, 'careful')""")
    shop.project()
    shop.export("")
    shop.erase("ann")
    if on_erased.startswith("UPDATE"):
        refused(shop, "LM009", "erased streams")
    else:
        shop.restore()
        assert totals(shop) == {"bob": 7}


def test_an_import_warns_of_a_revoked_grant(shop):
    clerk = shop.db.create_role("eventloom_writer")
    shop.owner.execute(f"SELECT eventloom.grant_tenant('acme', '{clerk}')")
    shop.export()
    shop.owner.execute(f"SELECT eventloom.revoke_tenant('acme', '{clerk}')")
    load(shop, "copy")
    assert len(shop.warnings) == 1 and "revoked" in shop.warnings[0]


def test_a_restore_under_another_name_says_so(shop):
    shop.export()
    shop.restore(tenant="acne")
    assert 'tenant "acne" was restored from an export of tenant "acme"' in shop.warnings


def test_wider_columns_take_old_rows_and_a_misfit_names_its_table(shop):
    shop.owner.execute("""CREATE TYPE mood AS ENUM ('glad');
        CREATE TABLE extra (tenant text, a int, b varchar(3), c varchar(3), d numeric(4, 2),
                            m mood);
        SELECT eventloom.protect_table('extra');
        INSERT INTO extra VALUES (DEFAULT, 1, 'b', 'c', 1.25, 'glad')""")
    shop.export()
    shop.owner.execute("""ALTER TABLE extra ALTER a TYPE bigint, ALTER b TYPE varchar(10),
                          ALTER c TYPE text, ALTER d TYPE numeric(9, 3)""")
    shop.restore()
    assert shop.rows("SELECT a, b, c, d::text FROM extra") == [(1, "b", "c", "1.250")]
    shop.owner.execute("ALTER TYPE mood RENAME VALUE 'glad' TO 'happy'")
    refused(shop, "22P02", "rows of public.extra")
    shop.owner.execute("ALTER TABLE extra ALTER d TYPE numeric(9, 1)")
    with raises_sqlstate("LM009", '"d" is numeric'):
        shop.restore()
