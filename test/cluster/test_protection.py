"""Protected tables and DDL: a dropped extension, lifted protection, and new foreign keys."""

import pytest

from harness import raises_sqlstate

TABLES = """
    CREATE TABLE orders (tenant text, id int, PRIMARY KEY (tenant, id));
    CREATE TABLE lines (tenant text, order_id int);
    CREATE TABLE parts (tenant text, id int, PRIMARY KEY (tenant, id)) PARTITION BY RANGE (id);
    CREATE TABLE parts_low PARTITION OF parts FOR VALUES FROM (0) TO (10);
    CREATE TABLE spare (tenant text NOT NULL, id int NOT NULL);
    INSERT INTO orders VALUES ('a', 1), ('b', 2);
    INSERT INTO lines VALUES ('a', 1), ('b', 2);
    INSERT INTO parts VALUES ('a', 1), ('b', 2);
    CREATE POLICY own ON lines USING (true);
    SELECT eventloom.protect_table(t) FROM unnest('{orders, lines, parts}'::regclass[]) t"""


class Shop:
    """A connection of the tables' owner, scoped to tenant a."""

    def __init__(self, db):
        self.db = db
        self.role = db.create_role("eventloom_admin", "eventloom_service")
        db.execute(f"""GRANT CREATE ON SCHEMA public TO {self.role};
                       GRANT CREATE ON DATABASE {db.name} TO {self.role};
                       SELECT eventloom.enable_multi_tenancy();
                       SELECT eventloom.create_tenant('a'), eventloom.create_tenant('b')""")
        self.warnings = []
        self.conn = db.connect(self.role, options="-c eventloom.tenant=a")
        self.conn.add_notice_handler(lambda notice: self.warnings.append(notice.message_primary))
        self.conn.execute(TABLES)

    def run(self, statement):
        """Run and roll back; return the warnings."""
        self.warnings.clear()
        with self.conn.transaction(force_rollback=True):
            self.conn.execute(statement)
        return self.warnings

    def counts(self):
        return [self.conn.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
                for table in ("orders", "lines", "parts", "parts_low")]


@pytest.fixture
def own_shop(db):
    return Shop(db)


@pytest.fixture(scope="module")
def shop(server):
    db = server.create_database()
    yield Shop(db)
    db.drop()


@pytest.fixture(scope="module")
def strict_shop(server):
    db = server.create_database()
    db.execute(f"ALTER DATABASE {db.name} SET eventloom.refuse_exposure = on")
    yield Shop(db)
    db.drop()


@pytest.mark.parametrize("drop", [
    "EXTENSION eventloom", pytest.param("SCHEMA eventloom", marks=pytest.mark.slow),
    pytest.param("EXTENSION plpgsql", marks=pytest.mark.slow)])
def test_tables_stay_closed_without_the_extension(drop, own_shop):
    db = own_shop.db
    db.execute(f"DROP {drop} CASCADE")
    assert own_shop.counts() == [0, 0, 0, 0]
    with raises_sqlstate("42501"):
        own_shop.run("INSERT INTO lines VALUES ('b', 2)")

    db.execute("""CREATE EXTENSION IF NOT EXISTS plpgsql; CREATE EXTENSION eventloom;
                  SELECT eventloom.enable_multi_tenancy()""")
    own_shop.run("SELECT eventloom.current_tenant()")
    own_shop.conn.execute("SELECT eventloom.protect_table('parts')")
    assert own_shop.counts() == [0, 0, 1, 1]


def test_a_drop_closes_only_what_is_left_without_protection(own_shop):
    own_shop.db.psql("""
        BEGIN;
        SAVEPOINT s; DROP EXTENSION eventloom CASCADE; ROLLBACK TO s;
        SELECT eventloom.unprotect_table('lines');
        DROP EXTENSION eventloom CASCADE;
        CREATE EXTENSION eventloom;
        SELECT eventloom.enable_multi_tenancy(), eventloom.protect_table('orders');
        COMMIT""")
    assert own_shop.counts() == [1, 2, 0, 0]


EXPOSURES = {
    "ALTER TABLE orders DISABLE ROW LEVEL SECURITY": "orders",
    "ALTER TABLE parts_low NO FORCE ROW LEVEL SECURITY": "parts_low",
    "DROP POLICY eventloom_tenant ON orders": "orders",
    "DROP POLICY eventloom_tenant ON parts_low": "parts_low",
    "ALTER POLICY eventloom_tenant ON orders USING (true)": "orders",
    "ALTER POLICY eventloom_tenant ON orders WITH CHECK (true)": "orders",
    "ALTER POLICY eventloom_tenant ON orders TO pg_monitor": "orders",
    "ALTER POLICY eventloom_tenant ON orders RENAME TO other": "orders",
    "ALTER TABLE lines DROP tenant CASCADE": "lines",
    "CREATE TABLE high PARTITION OF parts DEFAULT": "high",
    "CREATE TABLE child () INHERITS (lines)": "child",
    "CREATE SCHEMA s CREATE TABLE child () INHERITS (public.lines)": "s.child",
    "ALTER TABLE parts ATTACH PARTITION spare DEFAULT": "spare",
    "ALTER TABLE spare INHERIT orders": "spare",
    "CREATE TABLE above (tenant text); ALTER TABLE orders INHERIT above": "orders",
    """CREATE TABLE above (LIKE orders) PARTITION BY LIST (id);
       ALTER TABLE above ATTACH PARTITION orders DEFAULT""": "orders",
}


@pytest.mark.parametrize("statement", EXPOSURES)
def test_an_exposure_is_warned_of_or_refused(statement, shop, strict_shop):
    [warning] = [text for text in shop.run(statement) if "is exposed" in text]
    assert EXPOSURES[statement] + " is exposed" in warning
    with raises_sqlstate("42501", warning):
        strict_shop.run(statement)


@pytest.mark.parametrize("statement", [
    "DROP TABLE orders, parts_low",
    "SELECT eventloom.unprotect_table('parts'); SELECT eventloom.protect_table('parts')",
    "ALTER TABLE parts RENAME tenant TO org; ALTER TABLE parts ADD note text",
    "SET LOCAL quote_all_identifiers = on; ALTER TABLE orders RENAME TO sales",
    "ALTER POLICY own ON lines USING (order_id > 0); DROP POLICY own ON lines",
    "SELECT eventloom.protect_table('spare'); ALTER TABLE parts ATTACH PARTITION spare DEFAULT",
    "ALTER TABLE spare DISABLE ROW LEVEL SECURITY; ALTER TABLE IF EXISTS parts ADD n int",
])
def test_harmless_ddl_passes_in_silence(statement, strict_shop):
    assert strict_shop.run(statement) == []


def test_a_drop_under_a_scope_is_warned_of_or_refused(shop, strict_shop):
    rebuild = """SET LOCAL eventloom.tenant = a; CREATE TABLE copied AS TABLE orders;
                 DROP TABLE orders"""
    [warning] = shop.run(rebuild)
    with raises_sqlstate("42501", "while a tenant is in scope"):
        strict_shop.run(rebuild)
    assert "public.orders" in warning


def test_a_role_without_any_grant_can_run_ddl(strict_shop):
    db = strict_shop.db
    db.execute("""CREATE TEMP TABLE t (n int); CREATE TEMP TABLE u () INHERITS (t);
                  ALTER TABLE t ADD m int; DROP TABLE u, t""", user=db.create_role())


@pytest.mark.parametrize("options, first", [
    ("", "SET eventloom.refuse_exposure = off"),
    ("-c eventloom.refuse_exposure=off", "SELECT"),
    ("-c row_security=off", "SET check_function_bodies = off")])
def test_an_owner_cannot_lift_the_refusal(options, first, strict_shop):
    """Until the library is loaded, anyone can give the setting a value."""
    with strict_shop.db.connect(strict_shop.role, options=options) as conn:
        conn.execute(first)
        with raises_sqlstate("42501", "is exposed"), conn.transaction(force_rollback=True):
            conn.execute("ALTER TABLE orders DISABLE ROW LEVEL SECURITY")


@pytest.mark.slow
def test_a_restore_is_not_refused(own_shop):
    db = own_shop.db
    db.execute("ALTER TABLE parts DROP CONSTRAINT parts_pkey")  # --clean cannot drop such a key
    dump = db.server.run("pg_dump", "--clean", db.name).stdout
    db.execute(f"ALTER DATABASE {db.name} SET eventloom.refuse_exposure = on")
    db.psql(dump)
    assert own_shop.counts() == [1, 1, 1, 1]


def as_owner(statement):
    return f"SELECT eventloom.run_as_owner('orders', $${statement}$$)"


KEY = "FOREIGN KEY (tenant, order_id) REFERENCES public.orders"
DANGLING = "UPDATE public.lines SET order_id = 3 WHERE tenant = 'b'"

# What makes a row of tenant b dangle, and DDL that must then fail.
KEYS = {
    "add": (DANGLING, f"ALTER TABLE public.lines ADD {KEY}"),
    "validate": (DANGLING, f"""ALTER TABLE public.lines ADD CONSTRAINT k {KEY} NOT VALID;
                               ALTER TABLE public.lines VALIDATE CONSTRAINT k"""),
    "to an unprotected table": (DANGLING, """
        CREATE TABLE public.known (id int PRIMARY KEY); INSERT INTO public.known VALUES (1), (2);
        ALTER TABLE public.lines ADD FOREIGN KEY (order_id) REFERENCES public.known"""),
    "to partitions": (DANGLING, """
        ALTER TABLE public.lines ADD FOREIGN KEY (tenant, order_id) REFERENCES public.parts"""),
    "from partitions": ("UPDATE public.parts SET id = 3 WHERE tenant = 'b'", """
        ALTER TABLE public.parts ADD FOREIGN KEY (tenant, id) REFERENCES public.orders"""),
    "attach": ("INSERT INTO public.spare VALUES ('b', 11)", """
        SELECT eventloom.protect_table('public.spare');
        ALTER TABLE public.parts ADD FOREIGN KEY (tenant, id) REFERENCES public.orders;
        ALTER TABLE public.parts ATTACH PARTITION public.spare DEFAULT"""),
    "detach": ("INSERT INTO public.lines VALUES ('b', 11)", """
        SELECT eventloom.protect_table('public.spare');
        ALTER TABLE public.parts ATTACH PARTITION public.spare DEFAULT;
        SELECT eventloom.run_as_owner('parts', 'INSERT INTO public.parts VALUES (''b'', 11)');
        ALTER TABLE public.lines ADD FOREIGN KEY (tenant, order_id) REFERENCES public.parts;
        ALTER TABLE public.parts DETACH PARTITION public.spare"""),
}


@pytest.mark.parametrize("case", KEYS)
def test_a_key_is_checked_for_every_tenant(case, shop):
    damage, ddl = KEYS[case]
    assert shop.run(ddl) == []
    with raises_sqlstate("23503"):
        shop.run(f"{as_owner(damage)}; {ddl}")


def test_without_a_scope_the_hint_leads_to_a_way_that_works(shop):
    unscoped, add = "SET LOCAL eventloom.tenant = ''; ", KEYS["add"][1]
    with raises_sqlstate("LM003") as raised:
        shop.run(unscoped + add)
    assert "run_as_owner" in raised.error.diag.message_hint
    with raises_sqlstate("LM003") as raised:
        shop.run(unscoped + "TABLE lines")
    assert "set_tenant" in raised.error.diag.message_hint

    shop.run(unscoped + as_owner(add))
    with raises_sqlstate("23503"):
        shop.run(unscoped + as_owner(f"{DANGLING}; {add}"))


@pytest.mark.parametrize("how", ["", "CONCURRENTLY"])
def test_a_detached_partition_is_still_emptied_by_a_deletion(own_shop, how):
    own_shop.conn.execute(f"ALTER TABLE parts DETACH PARTITION parts_low {how}")
    own_shop.conn.execute("""SELECT eventloom.suspend_tenant('a'),
                                    eventloom.decide_retention('a', 'delete', 'left')""")
    own_shop.conn.execute("CALL eventloom.delete_tenant('a')")
    assert own_shop.db.execute("SELECT tenant FROM parts_low") == [("b",)]


def test_a_table_that_is_not_listed_is_still_emptied_by_a_deletion(own_shop):
    own_shop.db.execute("DELETE FROM eventloom.protected_tables")
    own_shop.conn.execute("""SELECT eventloom.suspend_tenant('a'),
                                    eventloom.decide_retention('a', 'delete', 'left')""")
    own_shop.conn.execute("CALL eventloom.delete_tenant('a')")
    assert own_shop.db.execute("SELECT tenant FROM parts_low") == [("b",)]


def test_a_replaced_default_is_named(shop):
    [notice] = shop.run("""CREATE TABLE public.plans (tenant text DEFAULT 'house');
                           CREATE TABLE public.old_plans () INHERITS (public.plans);
                           SELECT eventloom.protect_table('public.plans')""")
    assert "'house'::text" in notice


def test_a_concurrent_detach_that_would_check_one_tenant_is_refused(own_shop):
    own_shop.conn.execute("""ALTER TABLE lines ADD FOREIGN KEY (tenant, order_id) REFERENCES parts;
                             DELETE FROM lines""")
    with raises_sqlstate("0A000"):
        own_shop.conn.execute("ALTER TABLE parts DETACH PARTITION parts_low CONCURRENTLY")
    assert own_shop.counts() == [1, 0, 1, 1]


def test_a_rerun_waits_for_nobody_and_records_nothing(shop):
    audited = "SELECT count(*) FROM eventloom.audit"
    declare = "SELECT eventloom.declare_global_key('orders', 'orders_pkey', 'why')"
    shop.conn.execute(declare)
    before = shop.db.value(audited)
    with shop.db.connect(autocommit=False) as writer:
        writer.execute("LOCK orders, parts IN ROW EXCLUSIVE MODE")
        with shop.conn.transaction():
            shop.conn.execute(f"""SET LOCAL lock_timeout = 1; {declare};
                SELECT eventloom.protect_table('orders'), eventloom.protect_table('parts'),
                       eventloom.unprotect_table('spare')""")
    assert shop.db.value(audited) == before
