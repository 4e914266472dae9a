"""The role that registered a handler: what it is warned of, and how it is retired."""

import pytest

from harness import raises_sqlstate, release
from read_model import install, matches_log, put

CREATE = "SELECT eventloom.create_projection('totals', 2, 'total', 'inline')"


def with_inline_projection(db):
    owner = install(db)
    db.execute(f"SELECT eventloom.drop_projection('totals', 1); {CREATE}", user=owner)
    return owner


def hand_over(db, old):
    """The manual's recipe. The old role must have nothing in other databases."""
    new = db.create_role("eventloom_admin")
    db.execute(f"""
        REASSIGN OWNED BY {old} TO {new};
        SET ROLE {new}; SELECT eventloom.adopt_projection('totals', 2); RESET ROLE;
        DROP OWNED BY {old}; DROP ROLE {old}""")
    return new


def require_kept(db, role):
    with raises_sqlstate("2BP01", 'projection "totals"'):
        db.execute(f"DROP OWNED BY {role} CASCADE")
    with raises_sqlstate("2BP01", 'projection "totals"'):
        db.execute("DROP OWNED BY CURRENT_USER", user=role)
    with raises_sqlstate("2BP01"):
        db.execute(f"""REASSIGN OWNED BY {role} TO postgres;
                       REVOKE ALL ON SCHEMA public FROM {role};
                       REVOKE ALL ON ALL FUNCTIONS IN SCHEMA eventloom FROM {role};
                       DROP ROLE {role}""")
    put(db, "a"), put(db, "b")
    assert matches_log(db)


def test_a_registrant_stays_until_its_projections_are_adopted_or_dropped(db):
    old = with_inline_projection(db)
    require_kept(db, old)

    new = hand_over(db, old)
    db.execute("SELECT eventloom.create_tenant('c')")
    put(db, "c")
    assert db.value("SELECT role FROM totals WHERE tenant = 'c'") == new
    require_kept(db, new)

    db.execute(f"""SELECT eventloom.drop_projection('totals', 2);
                   REASSIGN OWNED BY {new} TO postgres; DROP ROLE {new}""")


def test_a_drop_does_not_release_a_role_that_is_registering(db):
    owner = with_inline_projection(db)
    conn = db.connect(owner)
    conn.execute("BEGIN; SELECT eventloom.create_projection('totals', 3, 'total')")
    db.execute("SELECT eventloom.drop_projection('totals', 2)")
    conn.execute("COMMIT")
    with raises_sqlstate("2BP01"):
        db.execute(f"""REASSIGN OWNED BY {owner} TO postgres;
                       REVOKE ALL ON SCHEMA public FROM {owner}; DROP ROLE {owner}""")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--no-privileges"]])
def test_after_a_restore(server, db, options):
    original = server.create_database()
    owner = with_inline_projection(original)
    dump = server.run("pg_dump", *options, original.name).stdout
    original.drop()
    db.execute("DROP SCHEMA eventloom CASCADE")
    db.psql(dump)
    require_kept(db, owner)


@pytest.mark.slow
def test_after_the_update(make_server):
    if not release.is_available():
        pytest.skip(release.MISSING)
    server = make_server(release.install_release())
    db = server.create_database()
    owner, gone = with_inline_projection(db), db.create_role("eventloom_admin")
    db.execute("SELECT eventloom.create_projection('orphan', 1, 'total', 'inline', '{Rare}')",
               user=gone)
    db.execute(f"DROP ROLE {gone}")
    release.install_checkout_over(server.installation)
    db.execute("ALTER EXTENSION eventloom UPDATE")
    require_kept(db, owner)

    copy = server.create_database(extension=False)
    copy.psql(server.run("pg_dump", db.name).stdout)
    for store in (db, copy):
        with raises_sqlstate("42704", "orphan"):
            put(store, "a", type="Rare")
        store.execute("SELECT eventloom.adopt_projection('orphan', 1)", user=owner)
        put(store, "a", type="Rare")
    copy.drop()

    db.execute("SELECT eventloom.drop_projection('orphan', 1)")
    hand_over(db, owner)
    server.create_database(extension=False).psql(server.run("pg_dump", db.name).stdout)


def test_warnings_of_rights_that_a_handler_would_lend(db):
    owner, other = install(db), db.create_role()
    versions = iter(range(2, 100))

    def warnings(user, change="SELECT"):
        found = []
        with db.connect() as conn:
            conn.add_notice_handler(lambda n: found.append(f"{n.severity} {n.message_primary}"))
            conn.execute(f"""BEGIN; {change}; SET ROLE {user};
                SELECT eventloom.create_projection('p', {next(versions)}, 'total'); ROLLBACK""")
        return "\n".join(found)

    assert warnings(owner) == ""
    assert "WARNING" in warnings("postgres") and "row-level security" in warnings("postgres")
    assert "row-level security" in warnings(owner, f"ALTER ROLE {owner} BYPASSRLS")
    assert "can replace" in warnings(owner, f"ALTER FUNCTION total OWNER TO {other}")
    shared = f"GRANT CREATE ON SCHEMA public TO {other}"
    assert "can create objects in schema public" in warnings(owner, shared)
    assert warnings(owner, f"{shared}; ALTER FUNCTION total SET search_path = pg_catalog") == ""


def test_no_schema_comes_before_pg_catalog(db):
    owner = install(db)
    db.execute("""CREATE FUNCTION public.pg_sleep(float) RETURNS void LANGUAGE plpgsql
                  AS $$ BEGIN RAISE 'ran as %', current_user; END $$""")
    db.execute(f"""SET search_path = public, pg_catalog;
                   SELECT eventloom.drop_projection('totals', 1); {CREATE}""", user=owner)
    put(db, "a", 1, '{"sleep": 0}')
    assert matches_log(db)
