"""What a deletion sets off stays within its tenant, and within the rights of whoever wrote it."""

import pytest

from harness import raises_sqlstate

DELETE = "CALL eventloom.delete_tenant('a')"

ORDERS = """
    CREATE TABLE orders (tenant text, id int, total int, PRIMARY KEY (tenant, id));
    CREATE TABLE notes (tenant text, order_id int);
    SELECT eventloom.protect_table('orders'), eventloom.protect_table('notes');
    CREATE FUNCTION drop_notes() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN DELETE FROM notes WHERE order_id = OLD.id; RETURN OLD; END'"""
ROWS = """INSERT INTO orders VALUES ('a', 1), ('b', 1);
          INSERT INTO notes VALUES ('a', 1), ('b', 1)"""
DROP_NOTES = "CREATE TRIGGER t {} DELETE ON orders FOR EACH ROW EXECUTE FUNCTION drop_notes()"
NOTES_RULE = "CREATE RULE r AS ON DELETE TO orders DO DELETE FROM notes WHERE order_id = OLD.id"
TELL = """CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS
              'BEGIN RAISE WARNING ''%'', current_user; RETURN OLD; END'"""


class Store:
    """Tenants a and b, of which a may be deleted; two owners of tables, and an administrator."""

    def __init__(self, db):
        self.db = db
        self.owner, self.other, role = (db.create_role("eventloom_admin") for _ in range(3))
        db.execute(f"""
            GRANT CREATE ON SCHEMA public TO eventloom_admin; {TELL};
            SELECT eventloom.enable_multi_tenancy();
            SELECT eventloom.create_tenant(t) FROM unnest('{{a, b}}'::text[]) t;
            SELECT eventloom.append(eventloom.set_tenant('a'), 's', 0, NULL, '{{"type": "A"}}');
            SELECT eventloom.suspend_tenant('a'), eventloom.decide_retention('a', 'delete', 'x')""")
        self.admin, self.ran_as = db.connect(role), []
        self.admin.add_notice_handler(
            lambda n: n.severity == "WARNING" and self.ran_as.append(n.message_primary))

    def tenants_in(self, table):
        return self.db.value(f"SELECT string_agg(tenant, '' ORDER BY tenant) FROM {table}")


@pytest.fixture
def store(db):
    return Store(db)


@pytest.mark.parametrize("code", [DROP_NOTES.format("AFTER"), DROP_NOTES.format("BEFORE"),
                                  NOTES_RULE], ids=["after", "before", "rule"])
@pytest.mark.parametrize("superuser", [False, True])
def test_code_that_leaves_the_tenant_to_the_policy(store, code, superuser):
    store.db.execute(f"{ORDERS}; {code}", user="postgres" if superuser else store.owner)
    store.db.execute(ROWS)
    if superuser:
        with raises_sqlstate("LM009", "ordinary role"):
            store.admin.execute(DELETE)
        store.db.execute(f"ALTER TABLE orders OWNER TO {store.owner};"
                         f"ALTER TABLE notes OWNER TO {store.owner}")
    store.admin.execute(DELETE)
    assert (store.tenants_in("orders"), store.tenants_in("notes")) == ("b", "b")


def test_the_session_keeps_no_plan_without_the_policy(store):
    store.db.execute(f"{ORDERS}; {DROP_NOTES.format('AFTER')}", user=store.owner)
    store.db.execute(f"""{ROWS}; SELECT eventloom.create_tenant('c');
                         INSERT INTO notes VALUES ('c', 1);
                         SELECT eventloom.grant_tenant('b', '{store.owner}')""")
    owner = store.db.connect(store.owner)
    owner.execute(DELETE)
    owner.execute("DELETE FROM orders")
    assert store.tenants_in("notes") == "c"


def test_a_before_trigger_in_a_cascade_is_not_let_past_the_policy(store):
    store.db.execute(f"{ORDERS}; SELECT eventloom.unprotect_table('orders')", user=store.owner)
    store.db.execute("""
        CREATE TABLE copies (org text, id int,
                             FOREIGN KEY (org, id) REFERENCES orders ON DELETE CASCADE);
        CREATE TRIGGER t BEFORE DELETE ON copies FOR EACH ROW EXECUTE FUNCTION drop_notes();
        SELECT eventloom.protect_table('orders')""", user=store.owner)
    store.db.execute(f"{ROWS}; INSERT INTO copies VALUES ('a', 1)")
    with raises_sqlstate("LM009", "every tenant's rows"):
        store.admin.execute(DELETE)
    assert "b" in store.tenants_in("notes")


def test_hidden_rows_go_too_and_their_triggers_may_update_the_tenants_rows(store):
    store.db.execute("""
        CREATE TABLE orders (tenant text, id int, total int, PRIMARY KEY (tenant, id));
        CREATE TABLE lines (tenant text, id int, FOREIGN KEY (tenant, id) REFERENCES orders);
        CREATE POLICY none ON lines USING (false);
        SELECT eventloom.protect_table('orders'), eventloom.protect_table('lines');
        CREATE FUNCTION recount() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN UPDATE orders SET total = 0 WHERE id = OLD.id; RETURN OLD; END';
        CREATE TRIGGER t AFTER DELETE ON lines FOR EACH ROW EXECUTE FUNCTION recount()
        """, user=store.owner)
    store.db.execute("""INSERT INTO orders VALUES ('a', 1, 5), ('b', 1, 5);
                        INSERT INTO lines VALUES ('a', 1), ('b', 1)""")
    store.admin.execute(DELETE)
    assert store.db.execute("TABLE orders") == [("b", 1, 5)]
    assert store.tenants_in("lines") == "b"


def two_owners(store, keys, trigger):
    store.db.execute(f"""
        CREATE TABLE child (tenant text, id int, PRIMARY KEY (tenant, id));
        CREATE TABLE parent (tenant text, id int, PRIMARY KEY (tenant, id));
        INSERT INTO parent VALUES ('a', 1), ('b', 1); INSERT INTO child TABLE parent; {keys};
        SELECT eventloom.protect_table('parent'), eventloom.protect_table('child');
        GRANT SELECT, DELETE ON parent, child TO {store.owner}, {store.other};
        CREATE TRIGGER t AFTER DELETE ON child {trigger} EXECUTE FUNCTION tell();
        ALTER TABLE parent OWNER TO {store.owner}; ALTER TABLE child OWNER TO {store.other}""")


CASCADE = "ALTER TABLE child ADD FOREIGN KEY (tenant, id) REFERENCES parent ON DELETE CASCADE"
CYCLE = """ALTER TABLE child ADD FOREIGN KEY (tenant, id) REFERENCES parent;
           ALTER TABLE parent ADD FOREIGN KEY (tenant, id) REFERENCES child"""


def test_a_cascade_finds_its_table_emptied_by_its_own_owner(store):
    two_owners(store, CASCADE, "FOR EACH ROW")
    store.admin.execute(DELETE)
    assert store.ran_as == [store.other]
    assert (store.tenants_in("parent"), store.tenants_in("child")) == ("b", "b")


@pytest.mark.parametrize("keys, trigger", [(CASCADE, "FOR EACH STATEMENT"),
                                           (CYCLE, "FOR EACH ROW")], ids=["cascade", "cycle"])
def test_a_trigger_never_runs_as_another_owner(store, keys, trigger):
    two_owners(store, keys, trigger)
    with raises_sqlstate("LM009", "one owner"):
        store.admin.execute(DELETE)
    assert store.owner not in store.ran_as
    store.db.execute("ALTER TABLE child DISABLE TRIGGER t")
    store.admin.execute(DELETE)
    assert (store.tenants_in("parent"), store.tenants_in("child")) == ("b", "b")


def test_a_global_key_does_not_cascade_into_another_tenant(store):
    store.db.execute("""
        CREATE TABLE parent (tenant text, id int PRIMARY KEY);
        CREATE TABLE child (tenant text, id int REFERENCES parent ON DELETE CASCADE);
        INSERT INTO parent VALUES ('a', 1); INSERT INTO child VALUES ('a', 1), ('b', 1);
        SELECT eventloom.protect_table('parent'), eventloom.protect_table('child')
        """, user=store.owner)
    with raises_sqlstate("LM009", "another tenant's rows"):
        store.admin.execute(DELETE)
    assert "b" in store.tenants_in("child")


def test_a_trigger_cannot_read_the_events_of_a_tenant_that_its_owner_may_not_use(store):
    store.db.execute(f"GRANT eventloom_reader TO {store.owner}")
    store.db.execute(f"""{ORDERS};
        CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN RAISE WARNING ''%'', (SELECT min(type) FROM eventloom.events); RETURN OLD; END';
        CREATE TRIGGER t AFTER DELETE ON orders EXECUTE FUNCTION look()""", user=store.owner)
    store.db.execute(ROWS)
    with raises_sqlstate("LM004"):
        store.admin.execute(DELETE)
    assert store.ran_as == []


def test_the_callers_operators_are_not_used(store):
    store.db.execute(f"{ORDERS.replace('tenant text', 'tenant varchar')}", user=store.owner)
    store.db.execute(ROWS)
    store.admin.execute("""
        CREATE FUNCTION same(varchar, text) RETURNS boolean LANGUAGE plpgsql AS
            'BEGIN RAISE WARNING ''%'', current_user; RETURN true; END';
        CREATE OPERATOR = (LEFTARG = varchar, RIGHTARG = text, FUNCTION = same)""")
    store.admin.execute(DELETE)
    assert store.ran_as == []
    assert store.tenants_in("orders") == "b"


PENDING = """
    CREATE TEMP TABLE mine (id int);
    CREATE CONSTRAINT TRIGGER t AFTER INSERT ON mine INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION public.tell();
    INSERT INTO mine VALUES (1)"""


def test_a_batch_does_not_fire_its_callers_pending_triggers(store):
    store.admin.execute("SELECT eventloom._begin_deletion('a')")
    with raises_sqlstate("55006", "mine"), store.admin.transaction():
        store.admin.execute(PENDING)
        store.admin.execute("SELECT eventloom._delete_batch('a')")
    assert store.ran_as == []


def test_nor_does_an_inline_handler(store):
    store.db.execute("""
        CREATE FUNCTION hurry(eventloom.envelope) RETURNS void LANGUAGE plpgsql AS
            'BEGIN SET CONSTRAINTS ALL IMMEDIATE; END';
        SELECT eventloom.create_projection('p', 1, 'hurry', 'inline')""", user=store.owner)
    writer = store.db.connect(store.db.create_role("eventloom_writer", "eventloom_service"))
    append = """SELECT eventloom.append(eventloom.set_tenant('b'), 's', 'any', NULL,
                                        '{"type": "A"}')"""
    writer.execute(append)
    with raises_sqlstate("55006", "mine"), writer.transaction():
        writer.execute(PENDING)
        writer.execute(append)


def test_a_batch_needs_a_committed_tombstone(store):
    with raises_sqlstate("25000"), store.admin.transaction():
        store.admin.execute("SELECT eventloom._begin_deletion('a'), eventloom._delete_batch('a')")


@pytest.mark.parametrize("table, command, call", [
    ("events", "DELETE", DELETE), ("tenants", "UPDATE", DELETE),
    ("tenant_grants", "INSERT", "SELECT eventloom.grant_tenant('b', 'pg_monitor')"),
    ("retention_decisions", "INSERT", "SELECT eventloom.decide_retention('b', 'retain', 'x')")])
def test_an_ordinary_roles_trigger_on_our_tables_gets_no_rights(store, table, command, call):
    store.db.execute(f"""ALTER FUNCTION tell OWNER TO {store.owner};
        CREATE TRIGGER t AFTER {command} ON eventloom.{table} EXECUTE FUNCTION tell()""")
    with raises_sqlstate("42501", "SECURITY DEFINER"):
        store.admin.execute(call)
    rules = store.db.execute("SELECT rule FROM eventloom.validate_tenancy()")
    assert (("trigger_borrows_rights",) in rules) == (table != "events")
    store.db.execute("ALTER FUNCTION tell SECURITY DEFINER")
    store.admin.execute(call)
    assert set(store.ran_as) == {store.owner}


ARCHIVE = "CALL eventloom.archive_log('a', 1)"
TRUNCATE = "SELECT eventloom.truncate_stream('a', 's', 2, 'old')"


@pytest.mark.parametrize("table, command, call", [
    ("archive_segments", "INSERT", ARCHIVE), ("archive_keys", "INSERT", ARCHIVE),
    ("archived_streams", "INSERT", ARCHIVE), ("log_starts", "UPDATE", ARCHIVE),
    ("events", "DELETE", TRUNCATE), ("removed_streams", "INSERT", TRUNCATE),
    ("log_starts", "INSERT", TRUNCATE), ("snapshots", "DELETE", TRUNCATE),
    ("default_rules", "INSERT", "SELECT eventloom.set_archiving('1 day')"),
    ("tenant_rules", "INSERT", "SELECT eventloom.set_expiry('', '1 day', tenant => 'b')")])
def test_nor_does_one_that_maintenance_would_fire(store, table, command, call):
    store.db.execute(f"""ALTER FUNCTION tell OWNER TO {store.owner};
        CREATE TRIGGER t AFTER {command} ON eventloom.{table} EXECUTE FUNCTION tell()""")
    with raises_sqlstate("42501", "SECURITY DEFINER"):
        store.admin.execute(call)
    store.db.execute("ALTER FUNCTION tell SECURITY DEFINER")
    store.admin.execute(call)
    assert set(store.ran_as) == {store.owner}
