"""A table with an integer tenant column, through capture, erasure, a dump and a deletion."""

ROWS = "SELECT org, id FROM orders ORDER BY org"


def test_an_integer_column_keeps_tenants_apart_across_the_features(db):
    owner = db.create_role("eventloom_admin", "eventloom_writer", "eventloom_service")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {owner}")
    conn = db.connect(owner)
    conn.execute("""
        SELECT eventloom.enable_multi_tenancy();
        SELECT eventloom.create_tenant(t) FROM unnest('{7, 07, 8}'::text[]) t;
        CREATE TABLE orders (org bigint, id int, PRIMARY KEY (org, id));
        SELECT eventloom.protect_table('orders', 'org');
        SELECT eventloom.capture_table('orders', 'order-')""")
    for tenant in "78":
        conn.execute(f"""BEGIN ISOLATION LEVEL REPEATABLE READ;
                         SELECT eventloom.set_tenant('{tenant}');
                         SAVEPOINT s; INSERT INTO orders (id) VALUES (2); ROLLBACK TO s;
                         INSERT INTO orders (id) VALUES (1);
                         PREPARE TRANSACTION '{db.name}'""")
        conn.execute(f"COMMIT PREPARED '{db.name}'")
    conn.execute("SELECT eventloom.erase_stream('7', 'order-1', 'asked to')")

    copy = db.server.create_database(extension=False)
    copy.psql(db.server.run("pg_dump", db.name).stdout)
    conn = copy.connect(owner)
    # "07" is another tenant than "7", so its deletion must take none of these rows.
    for tenant, left in ("07", [(7, 1), (8, 1)]), ("7", [(8, 1)]):
        conn.execute("""SELECT eventloom.suspend_tenant(%(t)s),
                               eventloom.decide_retention(%(t)s, 'delete', 'left')""",
                     {"t": tenant})
        conn.execute("CALL eventloom.delete_tenant(%s)", [tenant])
        assert copy.execute(ROWS) == left
    assert copy.execute("SELECT tenant, stream, data FROM eventloom.events") == [
        ("8", "order-1", {"new": {"org": 8, "id": 1}})]
    copy.drop()
