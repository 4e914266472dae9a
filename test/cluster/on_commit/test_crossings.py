"""Queued appends and captured changes where they meet a deletion, a dump and many tenants."""

import pytest

from harness import raises_sqlstate

from .shop import queue

DEFINER = """
    CREATE FUNCTION sign_up(id int) RETURNS void SECURITY DEFINER SET search_path = ''
        BEGIN ATOMIC INSERT INTO users VALUES ('a', id); END"""


def test_a_tenant_is_deleted_under_a_queued_append(shop):
    conn, other = shop.connect(), shop.connect()
    for each, tenant in ((conn, "b"), (other, "a")):
        each.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        queue(each, "s", 0, "id", tenant=tenant)
    shop.as_owner("""SELECT eventloom.suspend_tenant('b'),
                            eventloom.decide_retention('b', 'delete', 'asked to')""")
    shop.as_owner("CALL eventloom.delete_tenant('b')")
    with raises_sqlstate("LM005", "deleted"):
        conn.execute("COMMIT")
    other.execute("COMMIT")
    assert (shop.log("a"), shop.log("b")) == (["s"], [])


@pytest.mark.slow
def test_a_restored_capture_still_knows_its_writer(shop, server):
    shop.as_owner(f"""CREATE TABLE users (org text, id int PRIMARY KEY);
                      GRANT ALL ON users TO {shop.role};
                      SELECT eventloom.capture_table('users', 'user-', 'org')""")
    shop.db.execute(DEFINER, user=shop.role)
    queue(shop.connect(), append_id="id")
    copy = server.create_database(extension=False)
    copy.psql(server.run("pg_dump", shop.db.name).stdout)
    copy.execute("""SELECT eventloom.set_metadata('{"user": 1}'); SELECT sign_up(1)""",
                 user=copy.create_role())
    queue(copy.connect(shop.role), append_id="id")
    assert copy.execute("SELECT stream, metadata FROM eventloom.events ORDER BY tenant_offset") == [
        ("s", {}), ("user-1", {"user": 1})]
    copy.drop()


def test_a_commit_reads_in_proportion_to_its_tenants(shop):
    shop.as_owner("SELECT count(eventloom.create_tenant('t' || n)) FROM generate_series(1, 500) n")
    conn = shop.connect()

    def buffers():
        conn.execute("SELECT pg_stat_force_next_flush()")
        return conn.execute("""SELECT pg_stat_get_db_blocks_fetched(oid) FROM pg_database
                               WHERE datname = current_database()""").fetchone()[0]

    def cost(tenants):
        start = buffers()
        conn.execute("""
            SELECT count(eventloom.append_on_commit('s', 'any', NULL, '{"type": "T"}',
                                                    eventloom.set_tenant('t' || n)))
            FROM generate_series(1, %s::int) n""", [tenants])
        return buffers() - start

    _, small, large = cost(500), cost(50), cost(500)
    assert small < large < 16 * small
    assert shop.db.value("SELECT count(*) FROM eventloom.events") == 1050
