"""A move takes the tenant's rows of protected tables along, and disturbs no other tenant's."""

import pytest

from harness import raises_sqlstate, wait_until
from harness.fleet import ADMINISTRATOR, OWNER, as_owner

from . import moving
from .calls import append, notices, state
from .moving import leftovers, move, phase_of, step, step_to

pytestmark = pytest.mark.slow
shards = moving.shards    # a fixture

# Each table has the columns id and n. The second value is what keeps replication from carrying it.
TABLES = {
    "keyed": ("(tenant text, id int, n int, PRIMARY KEY (tenant, id))", None),
    "global_key": ("(tenant varchar(20), id int PRIMARY KEY, n int, doc json)", None),
    "keyless": ("(tenant text, id int, n int)", None),
    "derived": ("""(tenant text, id int, n int CHECK (n >= 0), at timestamptz CHECK (at <= now()),
                    twice int GENERATED ALWAYS AS (2 * n) STORED, PRIMARY KEY (tenant, id))""",
                None),
    "parted": ("""(tenant text, id int, n int) PARTITION BY RANGE (id);
                  CREATE TABLE parted_low PARTITION OF parted FOR VALUES FROM (0) TO (2);
                  CREATE TABLE parted_high PARTITION OF parted FOR VALUES FROM (2) TO (900)""",
               None),
    "incomparable": ("(tenant text, id int, n int, doc json)", "cannot be compared"),
    "with_domain": ("(tenant tenant_name, id int, n int, PRIMARY KEY (tenant, id))", "domain"),
    "checked": ("(tenant text, id int, n int CHECK (as_owner()), PRIMARY KEY (tenant, id))",
                "superuser"),
    "typed": ("(tenant text, id int, n watched, PRIMARY KEY (tenant, id))", "superuser"),
}
TYPES = """
    CREATE DOMAIN tenant_name AS text;
    CREATE FUNCTION as_owner() RETURNS boolean LANGUAGE plpgsql IMMUTABLE
        AS 'BEGIN RETURN current_user = ''schema_owner''; END';
    CREATE DOMAIN watched AS int CHECK (public.as_owner());"""
IDENTITIES = """SELECT relname, relreplident FROM pg_class
                WHERE relnamespace = 'public'::regnamespace ORDER BY 1"""

BALANCES = """
    CREATE TABLE balances (tenant text PRIMARY KEY, amount int);
    CREATE TABLE addresses (tenant text, address text, PRIMARY KEY (tenant, address));
    SELECT eventloom.protect_table('balances'), eventloom.protect_table('addresses');
    CREATE FUNCTION add_up(e eventloom.envelope) RETURNS void BEGIN ATOMIC
        INSERT INTO balances AS b VALUES (e.tenant, (e.data ->> 'amount')::int)
        ON CONFLICT (tenant) DO UPDATE SET amount = b.amount + excluded.amount; END;
    CREATE FUNCTION reserve(e eventloom.envelope) RETURNS void BEGIN ATOMIC
        INSERT INTO addresses VALUES (e.tenant, e.data ->> 'address'); END;
    SELECT eventloom.create_projection('balances', 1, 'add_up', types => '{T}'),
           eventloom.create_projection('addresses', 1, 'reserve', 'inline', '{T}')"""


def migrate(fleet, statements, name="schema"):
    results = fleet.router.execute("SELECT outcome, message FROM eventloom_router.migrate(%s, %s)",
                                   [name, as_owner(statements)])
    assert {outcome for outcome, _ in results} == {"applied"}, results


def table(name, definition):
    declared = (f", eventloom.declare_global_key('{name}', '{name}_pkey', 'one series')"
                if " PRIMARY KEY," in definition else "")
    return f"CREATE TABLE {name} {definition}; SELECT eventloom.protect_table('{name}'){declared};"


def run(db, tenant, statements):
    """As the tables' owner, in a tenant's scope."""
    db.execute("SELECT eventloom.grant_tenant(%s, %s)", [tenant, OWNER])
    db.execute(f"SET ROLE {OWNER}; SELECT eventloom.set_tenant('{tenant}'); {statements}")


def rows(db, name, tenant):
    return db.execute(f"SELECT t::text FROM {name} t WHERE tenant::text = %s ORDER BY 1", [tenant])


@pytest.fixture
def neighbours(fleet, shards):
    for db, tenant in zip(shards, ("stays", "waits")):
        db.execute("SELECT eventloom.create_tenant(%s)", [tenant])
    return shards


def test_read_models_stay_right(fleet, shards):
    one, two = shards
    migrate(fleet, BALANCES)
    conn = fleet.client("acme")
    append(conn, data={"amount": 100, "address": "a"})
    one.execute("CALL eventloom.run_projections()")
    said = notices(fleet.admin)
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'two', NULL, true)")
    assert "rows move too" in said[0]
    append(conn, data={"amount": 5, "address": "b"})
    two.execute("CALL eventloom.run_projections()")
    assert two.execute("TABLE balances") == [("acme", 105)]
    with raises_sqlstate("23505"):
        append(conn, data={"amount": 1, "address": "a"})

    fleet.admin.execute("CALL eventloom_router.delete_old_copies('acme')")
    assert (one.execute("TABLE balances"), one.execute("TABLE eventloom.events")) == ([], [])
    assert two.execute("TABLE balances") == [("acme", 105)]


@pytest.mark.every_version
def test_every_kind_of_table_arrives_and_no_neighbour_notices(fleet, neighbours):
    one, two = neighbours
    migrate(fleet, TYPES + "".join(table(name, kind[0]) for name, kind in TABLES.items()))
    residents = ((one, "acme", 0), (one, "stays", 100), (two, "waits", 200))

    def on_all(statement):
        for db, tenant, first in residents:
            run(db, tenant, ";".join(statement.format(t=name, first=first) for name in TABLES))

    on_all("INSERT INTO {t} (id, n) SELECT {first} + i, 0 FROM generate_series(1, 4) i")
    identities = one.execute(IDENTITIES)
    said = notices(fleet.admin)
    step_to(fleet, "switching")
    on_all("""UPDATE {t} SET n = n + 1 WHERE id < {first} + 3;
              DELETE FROM {t} WHERE id = {first} + 4;
              UPDATE {t} SET id = id + 10 WHERE id = {first} + 1;
              INSERT INTO {t} (id, n) VALUES ({first} + 5, 5)""")
    before = {name: (rows(one, name, "acme"), rows(two, name, "waits")) for name in TABLES}
    move(fleet)

    for name, (_, obstacle) in TABLES.items():
        assert (rows(two, name, "acme"), rows(two, name, "waits")) == before[name], name
        assert len(before[name][0]) == 4 and rows(two, name, "stays") == []
        told = [line for line in said if line.startswith(f"public.{name} ")]
        assert [obstacle in line for line in told] == ([True] if obstacle else []), name
    assert one.execute(IDENTITIES) == identities and leftovers(one, two) == []


def test_integer_and_uuid_tenant_columns(fleet, shards):
    one, two = shards
    migrate(fleet, table("numbered", "(tenant int, id int, PRIMARY KEY (tenant, id))")
            + table("named", "(tenant uuid, id int)"))
    residents = {"7": "numbered", "8": "numbered", "0" * 8 + "-0000" * 3 + "-" + "0" * 12: "named"}
    for tenant, name in residents.items():
        fleet.create_tenant(tenant, "one")
        run(one, tenant, f"INSERT INTO {name} (id) VALUES (1)")
    one.execute("SELECT eventloom.shard_readiness(2)")
    for tenant in residents.keys() - {"8"}:
        fleet.admin.execute("CALL eventloom_router.move_tenant(%s, 'two')", [tenant])
    assert two.execute("TABLE numbered") == [(7, 1)]
    assert two.execute("TABLE named") == one.execute("TABLE named") != []


def test_sequences_pass_the_keys_that_arrive(fleet, neighbours):
    one, two = neighbours
    migrate(fleet, table("orders", "(tenant text, id serial PRIMARY KEY, n int)")
            + table("lines", """(tenant text, id bigint GENERATED ALWAYS AS IDENTITY, n int,
                                 PRIMARY KEY (tenant, id))"""))
    insert = "INSERT INTO orders (n) VALUES (1), (2); INSERT INTO lines (n) VALUES (1), (2)"
    one.execute("SELECT eventloom.shard_readiness(2)")
    run(one, "acme", insert)
    step_to(fleet, "catching_up")
    run(one, "acme", insert)
    wait_until(lambda: len(rows(two, "orders", "acme")) == 4)
    run(two, "waits", "INSERT INTO orders (n) VALUES (1), (2)")
    run(one, "acme", insert)
    move(fleet)
    run(two, "acme", insert)
    assert len(rows(two, "orders", "acme")) == len(rows(two, "lines", "acme")) == 8


def rows_read(db):
    """Of the tables that grow with a tenant. A connection reports its reads when it ends."""
    wait_until(lambda: not db.execute("""
        SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND usename = %s
          AND backend_type = 'client backend'""", [ADMINISTRATOR]))
    return db.value("""
        SELECT sum(seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_all_indexes i
                                   WHERE i.relid = t.relid))
        FROM pg_stat_all_tables t WHERE relname IN ('events', 'event_tags', 'orders', 'lines')""")


def test_the_pause_reads_none_of_the_tenant_s_rows(fleet, shards):
    """Their references and their serial keys are looked at before the fence."""
    one, two = shards
    migrate(fleet, table("orders", "(tenant text, id serial, PRIMARY KEY (tenant, id))")
            + table("lines", """(tenant text, id int, PRIMARY KEY (tenant, id),
                                 FOREIGN KEY (tenant, id) REFERENCES orders)"""))
    run(one, "acme", """INSERT INTO orders SELECT FROM generate_series(1, 300);
                        INSERT INTO lines SELECT tenant, id FROM orders""")
    step_to(fleet, "switching")
    wait_until(lambda: rows_read(one) >= 1200 and rows_read(two) >= 600)
    before = rows_read(one) + rows_read(two)
    while state(two, "acme") != "active":
        assert step(fleet)
    assert rows_read(one) + rows_read(two) - before < 30


@pytest.mark.parametrize("when, kind", [
    ("before", "plain"), ("before", "deferrable"),
    ("during", "plain"), ("during", "deferrable"), ("during", "partitioned")])
def test_a_colliding_global_key_refuses_the_move(fleet, neighbours, when, kind):
    one, two = neighbours
    partitions = "PARTITION BY LIST (email); CREATE TABLE all_users PARTITION OF users DEFAULT"
    migrate(fleet, f"""
        CREATE TABLE users (tenant text, email text, PRIMARY KEY (tenant, email),
                            CONSTRAINT one_email UNIQUE (email) {"DEFERRABLE" * (kind != "plain")})
            {partitions * (kind == "partitioned")};
        SELECT eventloom.protect_table('users'),
               eventloom.declare_global_key('users', 'one_email', 'the login')""")
    run(two, "waits", "INSERT INTO users (email) VALUES ('taken')")
    run(one, "acme", "INSERT INTO users (email) VALUES ('free')")
    if when == "during":
        step_to(fleet, "switching")
    run(one, "acme", "INSERT INTO users (email) VALUES ('taken')")
    if when == "during":
        step(fleet)
        assert state(one, "acme") == "active"
    with raises_sqlstate("23505", "users_email_key" if kind == "partitioned" else "one_email"):
        move(fleet, "two")
    assert append(fleet.client("acme")) == 301
    assert phase_of(fleet) is None and leftovers(one, two) == []
    assert two.execute("TABLE users") == [("waits", "taken")]


def test_a_row_that_refers_to_nothing_there_refuses_the_move(fleet, shards):
    one, two = shards
    migrate(fleet, "CREATE TABLE plans (plan text PRIMARY KEY);" + table(
        "accounts", "(tenant text, plan text REFERENCES plans, PRIMARY KEY (tenant, plan))"))
    run(one, "acme", "INSERT INTO plans VALUES ('gold'); INSERT INTO accounts (plan) TABLE plans")
    with raises_sqlstate("23503", "accounts_plan_fkey"):
        move(fleet, "two")
    two.execute("INSERT INTO plans VALUES ('gold')")
    move(fleet, "two")
    assert two.execute("TABLE accounts") == [("acme", "gold")]


def test_differences_are_named_before_anything_is_copied(fleet, shards):
    one, two = shards
    migrate(fleet, table("keyed", TABLES["keyed"][0]))
    one.execute("SELECT eventloom.create_projection('mail', 1, mode => 'external')")
    two.execute(f"SET ROLE {OWNER}; ALTER TABLE keyed ALTER n TYPE bigint;"
                + table("extra", "(tenant text, id int)"))
    with pytest.raises(Exception) as refused:
        move(fleet, "two")
    assert refused.value.sqlstate == "LM009"
    assert refused.value.diag.message_detail.splitlines()[1:] == [
        "column public.keyed.n is integer in the source, and bigint in the target",
        'projection "mail" version 1 is external in the source, and missing in the target',
        "table public.extra is missing in the source, and protected by tenant in the target"]
    assert state(two, "acme") is None and phase_of(fleet) is None
    assert append(fleet.client("acme")) == 301

    west = fleet.targets["west"]
    west.postgres.execute(f"""CREATE DATABASE {shards[1].name}_latin TEMPLATE template0
                              ENCODING 'LATIN1' LOCALE 'C'""")
    fleet.admin.execute("SELECT eventloom_router.add_shard('latin', 'west', %s)",
                        [f"{shards[1].name}_latin"])
    with raises_sqlstate("LM009", "the encoding is UTF8 in the source, and LATIN1 in the target"):
        move(fleet, "latin")


def test_ddl_during_a_move_fails_no_write_and_loses_no_change(fleet, neighbours):
    one, two = neighbours
    migrate(fleet, TYPES + table("keyed", TABLES["keyed"][0]))
    for db, tenant in ((one, "acme"), (one, "stays"), (two, "waits")):
        run(db, tenant, "INSERT INTO keyed (id, n) VALUES (0, 1)")
    for key, change in enumerate([
            "TRUNCATE keyed", "ALTER TABLE keyed ALTER n TYPE int USING n + 100",
            "ALTER TABLE keyed DROP CONSTRAINT keyed_pkey, ADD UNIQUE (tenant, id)"], start=1):
        step_to(fleet, "switching")
        # A superuser's worker is filling it.
        with raises_sqlstate("55006", "moving into it"):
            two.execute(f"SET ROLE {OWNER}; ALTER TABLE keyed ADD CHECK (as_owner()) NOT VALID")
        one.execute(change)
        if "CONSTRAINT" in change:
            two.execute(change)
        for tenant in ("stays", "acme"):
            run(one, tenant,
                f"INSERT INTO keyed (id, n) VALUES ({key}, 2); UPDATE keyed SET n = n + 1")
        assert step(fleet) and phase_of(fleet) == "preparing", change
    move(fleet)
    assert state(two, "acme") == "active" and len(rows(two, "keyed", "waits")) == 1
    assert rows(two, "keyed", "acme") == rows(one, "keyed", "acme")


def test_an_open_reader_delays_the_move_and_not_the_other_tenants(fleet, neighbours):
    one, two = neighbours
    fleet.router.execute("SELECT eventloom_router.add_server('east', 20, 4, '1 s')")
    migrate(fleet, table("keyless", TABLES["keyless"][0]))
    with one.connect() as reader, reader.transaction():
        reader.execute("TABLE keyless")
        with raises_sqlstate("55P03", "a moment alone with public.keyless"):
            move(fleet, "two")
        run(one, "stays", "UPDATE keyless SET n = 1")
    move(fleet)
    assert state(two, "acme") == "active" and leftovers(one, two) == []


def test_rows_stay_on_request_and_are_not_overwritten_later(fleet, shards):
    one, two = shards
    migrate(fleet, table("keyed", TABLES["keyed"][0]))
    run(one, "acme", "INSERT INTO keyed (id, n) VALUES (1, 1)")
    fleet.admin.execute("SELECT eventloom_router._begin_move('acme', 'two', NULL, true)")
    step(fleet)
    # The request outlives the router's record of it.
    fleet.router.execute("DELETE FROM eventloom_router.moves")
    fleet.admin.execute("SELECT eventloom_router.reconcile()")
    move(fleet)
    assert (len(one.execute("TABLE keyed")), two.execute("TABLE keyed")) == (1, [])
    with raises_sqlstate("LM009", "may be the only ones"):
        move(fleet, "one")
    move(fleet, "one", leave=True)
    assert state(one, "acme") == "active" and len(one.execute("TABLE keyed")) == 1


def test_a_move_warns_of_unprotected_read_models_and_captured_tables(fleet, shards):
    migrate(fleet, """
        CREATE TABLE rates (n int);
        CREATE TABLE counts (n int);
        CREATE TABLE users (org text, id int PRIMARY KEY);
        CREATE FUNCTION count_up(e eventloom.envelope) RETURNS void
            BEGIN ATOMIC INSERT INTO counts SELECT n FROM rates; END;
        SELECT eventloom.create_projection('counts', 1, 'count_up'),
               eventloom.capture_table('users', 'user-', 'org')""")
    heard = notices(fleet.admin)
    fleet.admin.execute("CALL eventloom_router.move_tenant('acme', 'two')")
    assert [message for message in heard if "not protected" in message] == [
        "the rows of public.counts, public.users stay behind, because they are not protected"]


def test_an_append_that_is_queued_during_a_move_fails_and_can_be_repeated(fleet, shards):
    one, two = shards
    queue = """SELECT eventloom.append_on_commit('s', 0, 'id', '{"type": "T"}',
                                                 eventloom.set_tenant('acme'))"""
    conn = one.connect()
    conn.execute(f"BEGIN; {queue}")
    move(fleet, "two")
    with raises_sqlstate("LM005", "moved"):
        conn.execute("COMMIT")
    two.execute(queue)
    assert [db.value("SELECT count(*) FROM eventloom.events") for db in shards] == [300, 301]
