"""Transactions that append only at their commit do not deadlock on a tenant."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises_sqlstate, wait_until, wait_until_blocked

from .shop import INLINE, append, queue

USERS = """
    CREATE TABLE users (org text, id serial PRIMARY KEY);
    GRANT ALL ON users, users_id_seq TO PUBLIC;
    SELECT eventloom.capture_table('users', 'user-', 'org')"""
BOTH = "INSERT INTO users VALUES ('b'), ('a')"


@pytest.mark.parametrize("statements", [
    """SELECT eventloom.append_on_commit('s', 'any', NULL, '{"type": "T"}', eventloom.set_tenant(t))
       FROM unnest('{b, a}'::text[]) t""",
    BOTH, f"BEGIN; {BOTH}; COMMIT", f"DO $$ BEGIN COMMIT; {BOTH}; COMMIT; END $$",
], ids=["queued", "captured", "in a block", "in a procedure"])
def test_tenants_are_locked_in_one_order(shop, statements):
    shop.as_owner(USERS)
    conn, holder = shop.connect(), shop.connect()
    holder.execute("BEGIN")
    append(holder, tenant="a")
    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(conn.execute, statements)
        wait_until_blocked(conn)
        append(holder, tenant="b")
        holder.execute("COMMIT")
        commit.result()
    assert (len(shop.log("a")), len(shop.log("b"))) == (2, 2)


def test_a_commit_gives_way_to_the_holder_of_a_row_that_its_handler_needs(shop):
    shop.as_owner(INLINE)
    conn, holder = shop.connect(), shop.connect()
    append(conn, "first")
    holder.execute("BEGIN; SELECT FROM seen FOR UPDATE")
    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(queue, conn, "waited")
        wait_until_blocked(conn)
        queue(holder, "held")
        holder.execute("COMMIT")
        commit.result()
    assert shop.log() == shop.db.value("SELECT streams FROM seen") == ["first", "held", "waited"]


def test_a_commit_that_has_given_way_can_time_out_and_is_found_in_a_deadlock(shop):
    shop.as_owner(INLINE)
    shop.db.execute(f"""INSERT INTO orders VALUES (1);
                        ALTER ROLE {shop.role} SET deadlock_timeout = 300""")
    conn, holder = shop.connect(), shop.connect()
    append(conn)
    holder.execute("BEGIN; SELECT FROM seen FOR UPDATE")
    conn.execute("BEGIN; SET LOCAL lock_timeout = 100")
    queue(conn)
    with raises_sqlstate("55P03"):
        conn.execute("COMMIT")

    conn.execute("BEGIN; UPDATE orders SET n = 1")
    queue(conn)
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(conn.execute, "COMMIT"),
                 pool.submit(holder.execute, "UPDATE orders SET n = 2")]
    assert [wait.exception().sqlstate for wait in waits if wait.exception()] == ["40P01"]


@pytest.mark.slow
def test_writers_of_rows_read_models_and_tenants_in_any_order(shop):
    shop.as_owner(f"{USERS}; {INLINE}")

    def write(seed):
        choices, conn = random.Random(seed), shop.connect()
        for _ in range(40):
            with conn.transaction():
                for tenant in choices.sample("ab", 2):
                    queue(conn, tenant=tenant)
                    conn.execute("INSERT INTO users VALUES (%s)", [tenant])
                if seed == 0:
                    conn.execute("SELECT FROM seen FOR UPDATE")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    assert dict(shop.db.execute("TABLE seen")) == {tenant: shop.log(tenant) for tenant in "ab"}
    assert len(shop.log("a")) == len(shop.log("b")) == 480


@pytest.mark.slow
def test_a_commit_gets_through_rows_that_are_always_busy(shop):
    shop.as_owner("""
        INSERT INTO orders SELECT generate_series(1, 4);
        CREATE FUNCTION touch(e eventloom.envelope) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            FOR k IN 1..4 LOOP PERFORM FROM orders WHERE id = k FOR UPDATE; END LOOP; END $$;
        SELECT eventloom.create_projection('touch', 1, 'touch', 'inline')""")
    done, conn = threading.Event(), shop.connect()

    def keep_busy(row):
        with shop.connect() as busy:
            while not done.is_set():
                busy.execute(f"UPDATE orders SET n = 1 WHERE id = {row}; SELECT pg_sleep(0.05)")

    with ThreadPoolExecutor(9) as pool:
        for row in [1, 2, 3, 4] * 2:
            pool.submit(keep_busy, row)
        try:
            wait_until(lambda: shop.db.value("SELECT count(n) = 4 FROM orders"))
            pool.submit(queue, conn).result(timeout=30)
        finally:
            done.set()
    assert shop.log() == ["s"]
