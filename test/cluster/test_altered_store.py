"""A store that its administrator has changed by hand works on, or refuses with a clear error."""

import pytest

from harness import raises_sqlstate

APPEND = """SELECT tenant_offset FROM eventloom.append('s', 'any', NULL, '{"type": "A"}')"""
READ = "SELECT type FROM eventloom.read_stream('s')"
HANDLER = "CREATE FUNCTION handle(eventloom.envelope) RETURNS void LANGUAGE sql AS ''"
INLINE = f"{HANDLER}; SELECT eventloom.create_projection('p', 1, 'public.handle', 'inline')"

DAMAGE = {
    "renamed table": ("ALTER TABLE eventloom.event_tags RENAME TO tags", APPEND,
                      "42P01", "eventloom.event_tags is missing"),
    "dropped column": ("ALTER TABLE eventloom.audit DROP detail",
                       "SELECT eventloom.enable_multi_tenancy()", "55000", "has been altered"),
    "null in an event": ("""ALTER TABLE eventloom.events ALTER type DROP NOT NULL;
                            UPDATE eventloom.events SET type = NULL""",
                         "SELECT eventloom.read_log(types => '{A}')", "23502", "is NULL"),
    "longer envelope": (f"{INLINE}; ALTER TYPE eventloom.envelope ADD ATTRIBUTE extra int", APPEND,
                        "55000", "eventloom.envelope has been altered"),
    "longer envelope, read": ("ALTER TYPE eventloom.envelope ADD ATTRIBUTE extra int", READ,
                              "55000", "not the one this library knows"),
    "capture trigger by hand": ("""CREATE TABLE t (id int PRIMARY KEY);
                                   CREATE TRIGGER c AFTER INSERT ON t FOR EACH ROW
                                       EXECUTE FUNCTION eventloom._capture()""",
                                "INSERT INTO t VALUES (1)", "39P01", "not made by"),
    "trigger function called": ("SELECT", "SELECT eventloom._capture()", "39P01", "as a trigger"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named(db, name):
    change, call, sqlstate, words = DAMAGE[name]
    conn = db.connect()
    conn.execute(APPEND)
    db.execute(change)
    with raises_sqlstate(sqlstate, words):
        conn.execute(call)
    assert db.value("SELECT count(*) FROM eventloom.events") == 1


@pytest.mark.parametrize("change, sqlstate", [
    ("UPDATE eventloom.archive_segments SET body = substr(body, 2)", "XX001"),
    ("UPDATE eventloom.archive_segments SET checksum = checksum + 1", "XX001"),
    ("UPDATE eventloom.archive_segments SET format = format + 1", "0A000"),
    ("ALTER TABLE eventloom.archive_segments DROP checksum", "55000"),
    ("ALTER TABLE eventloom.archive_keys RENAME TO keys", "42P01")])
def test_an_altered_archive_is_refused(db, change, sqlstate):
    db.execute(APPEND)
    db.execute("CALL eventloom.archive_log('default', 1)")
    assert db.execute(READ) == [("A",)]
    db.execute(change)
    with raises_sqlstate(sqlstate):
        db.execute(READ)


def test_a_trigger_and_a_constraint_on_the_tenants_apply(db):
    db.execute("""
        CREATE TABLE welcomed (tenant text);
        CREATE FUNCTION welcome() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO public.welcomed VALUES (NEW.tenant); RETURN NULL; END';
        CREATE TRIGGER welcome AFTER INSERT ON eventloom.tenants
            FOR EACH ROW EXECUTE FUNCTION welcome();
        ALTER TABLE eventloom.tenants ADD CHECK (tenant = lower(tenant));
        SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('acme')""")
    with raises_sqlstate("23514"):
        db.execute("SELECT eventloom.create_tenant('Globex')")
    assert db.execute("TABLE welcomed") == [("acme",)]


def test_a_foreign_key_to_the_tenants_holds_up_no_append_and_hides_no_blocker(db):
    db.execute(f"{APPEND}; CREATE TABLE plans (tenant text REFERENCES eventloom.tenants)")
    blockers = "SELECT pid FROM eventloom.blockers"
    first, second, writer = (db.connect(autocommit=False) for _ in range(3))
    for referring in (first, second):
        referring.execute("INSERT INTO plans VALUES ('default')")
        assert db.execute(blockers) == []
    writer.execute("SET lock_timeout = '10s'")
    writer.execute(APPEND)
    assert db.execute(blockers) == [(writer.info.backend_pid,)]


def test_a_grant_of_a_function_does_not_stand_in_for_its_role(db):
    role = db.create_role()
    db.execute(f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA eventloom TO {role}")
    for call, needed in ((APPEND, "eventloom_writer"), (READ, "eventloom_reader")):
        with raises_sqlstate("42501", needed):
            db.execute(call, user=role)


def test_a_handler_that_its_registrar_may_not_call_is_refused(db):
    db.execute(f"{HANDLER}; REVOKE ALL ON FUNCTION handle FROM PUBLIC")
    with raises_sqlstate("42501", "public.handle"):
        db.execute("SELECT eventloom.create_projection('p', 1, 'public.handle')",
                   user=db.create_role("eventloom_admin"))
