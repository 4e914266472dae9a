"""The state `moved` closes a tenant's rows in protected tables to deletes, cascades and reads."""

import pytest

from harness import raises_sqlstate

MOVED = "SELECT eventloom._set_state('a', 'moved', 'move_tenant')"
FENCE = f"""{MOVED}; INSERT INTO eventloom.tenant_moves (tenant, move_id, phase, peer, rows_left)
            VALUES ('a', gen_random_uuid(), 'handed_over', 'two', false)"""
AWAIT = "SET lock_timeout = '20ms'; SELECT eventloom._await_writers('a')"
DELETES = [
    "DELETE FROM accounts",
    "DELETE FROM accounts WHERE tenant = eventloom.current_tenant()",
    "DELETE FROM open_accounts",
    "MERGE INTO accounts USING (VALUES (1)) v (n) ON id = n WHEN MATCHED THEN DELETE",
    "WITH gone AS (DELETE FROM accounts RETURNING 1) SELECT count(*) FROM gone",
    "DELETE FROM plans WHERE name = 'plan a'",
    "DELETE FROM regions WHERE name = 'region a'",
]
# The planner calls nothing of ours for this, so the library loads after the statement has started.
LOADS_LATE = "{} FROM entries WHERE tenant = 'a'"
READS = [
    "TABLE accounts",
    "TABLE accounts_1",
    "TABLE open_accounts",
    "SELECT (SELECT count(*) FROM accounts WHERE tenant = 'a')",
    "UPDATE accounts SET id = 0 WHERE id = 404",
]


@pytest.fixture
def owner(db):
    owner = db.create_role("eventloom_admin", "eventloom_service")
    db.execute(f"""
        SELECT eventloom.enable_multi_tenancy();
        SELECT eventloom.create_tenant('a'), eventloom.create_tenant('b');
        GRANT CREATE ON SCHEMA public TO {owner};
        SET LOCAL ROLE {owner};
        CREATE TABLE plans (name text PRIMARY KEY);
        CREATE TABLE regions (name text PRIMARY KEY);
        CREATE TABLE accounts (tenant text, id int, plan text REFERENCES plans ON DELETE CASCADE,
                               region text REFERENCES regions ON DELETE SET NULL,
                               PRIMARY KEY (tenant, id)) PARTITION BY LIST (id);
        CREATE TABLE accounts_1 (region text, plan text, id int NOT NULL, tenant text NOT NULL);
        ALTER TABLE accounts ATTACH PARTITION accounts_1 FOR VALUES IN (1);
        CREATE TABLE accounts_2 PARTITION OF accounts DEFAULT;
        CREATE TABLE entries (tenant text, account int,
                              FOREIGN KEY (tenant, account) REFERENCES accounts ON DELETE CASCADE);
        CREATE VIEW open_accounts AS TABLE accounts;
        INSERT INTO plans VALUES ('plan a'), ('plan b');
        INSERT INTO regions VALUES ('region a'), ('region b');
        INSERT INTO accounts VALUES ('a', 1, 'plan a', 'region a'), ('b', 1, 'plan b', 'region b');
        INSERT INTO entries SELECT tenant, id FROM accounts;
        SELECT eventloom.protect_table('accounts'), eventloom.protect_table('entries')""")
    return owner


def scoped(db, role, tenant, **options):
    return db.connect(role, options=f"-c eventloom.tenant={tenant}", **options)


def test_a_delete_in_flight_is_awaited(db, owner):
    service, mover = scoped(db, owner, "a", autocommit=False), db.connect()
    service.execute("TABLE accounts")
    mover.execute(AWAIT)
    for statement in DELETES:
        service.execute(statement)
        with raises_sqlstate("55P03"):
            mover.execute(AWAIT)
        service.rollback()


def test_a_fenced_copy_refuses_deletes(db, owner):
    service, other = scoped(db, owner, "a"), scoped(db, owner, "b", autocommit=False)
    service.execute("PREPARE closing AS DELETE FROM accounts WHERE id = 404; EXECUTE closing")
    db.execute(FENCE)
    for statement in [*DELETES, "EXECUTE closing"]:
        with raises_sqlstate("LM005", "moved"):
            service.execute(statement)
    with raises_sqlstate("LM005", "moved"):
        scoped(db, owner, "a").execute(LOADS_LATE.format("DELETE"))
    other.execute("SELECT eventloom.set_tenant('b')")
    with raises_sqlstate("LM005", "moved"):
        other.execute("DELETE FROM plans")
    other.rollback()

    for statement in [*DELETES, *READS]:
        other.execute(statement.replace(" a'", " b'"))
        other.rollback()
    assert db.execute("SELECT tenant, region FROM accounts ORDER BY 1") == [
        ("a", "region a"), ("b", "region b")]
    db.execute("SELECT eventloom._set_state('a', 'active', 'move_tenant')")
    assert service.execute("DELETE FROM accounts").rowcount == 1


def test_a_fenced_copy_refuses_reads(db, owner):
    service = scoped(db, owner, "a")
    service.execute("PREPARE balance AS TABLE accounts; EXECUTE balance")
    db.execute(FENCE)
    for statement in [*READS, "EXECUTE balance"]:
        with raises_sqlstate("LM005", "moved"):
            service.execute(statement)
    with raises_sqlstate("LM005", "moved"):
        scoped(db, owner, "a").execute(LOADS_LATE.format("SELECT"))
    assert service.execute("SELECT count(*) FROM plans").fetchall() == [(2,)]
    db.execute("SELECT eventloom._discard_batch('a', true)")
    with raises_sqlstate("LM005", "moved"):
        service.execute("TABLE accounts")


@pytest.mark.parametrize("move", [MOVED, FENCE.replace("false", "true")],
                         ids=["unrecorded", "left"])
def test_rows_that_exist_nowhere_else_can_be_read(db, owner, move):
    db.execute(move)
    assert scoped(db, owner, "a").execute("SELECT id FROM accounts").fetchall() == [(1,)]


def test_a_reader_does_not_hold_up_an_update(db, owner):
    service = scoped(db, owner, "a", autocommit=False)
    service.execute("TABLE accounts")
    db.execute("BEGIN; LOCK eventloom.tenants NOWAIT; COMMIT")


def test_an_old_snapshot_does_not_pass_the_fence(db, owner):
    service = scoped(db, owner, "a")
    service.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE accounts")
    db.execute(FENCE)
    with raises_sqlstate("LM005", "moved"):
        service.execute("DELETE FROM accounts")


@pytest.mark.parametrize("removal", [
    "SELECT eventloom._discard_batch('a', true)",
    "SELECT eventloom._clear_rows('a', t) FROM unnest('{entries, accounts}'::regclass[]) t",
    "DELETE FROM accounts WHERE tenant = 'a'",
    """SET LOCAL ROLE {owner}; SELECT eventloom.run_as_owner('accounts',
           $$DELETE FROM public.accounts WHERE tenant = 'a'$$)""",
], ids=["discard", "clear", "superuser", "run_as_owner"])
def test_a_fenced_copy_can_be_read_and_removed_for_all_tenants(db, owner, removal):
    db.execute(FENCE)
    assert db.value("SELECT eventloom._read_rows('a', 'accounts', '{id}')") == "(1)"
    db.execute("SELECT eventloom._check_references('a')")
    db.execute(removal.replace("{owner}", owner))
    assert db.execute("SELECT tenant FROM accounts UNION ALL SELECT tenant FROM entries") == [
        ("b",), ("b",)]


def test_the_fence_tells_nothing_to_a_role_without_the_tenant(db, owner):
    stranger = db.create_role("eventloom_reader")
    db.execute(f"GRANT SELECT ON accounts TO {stranger}; {FENCE}")
    with raises_sqlstate("LM004"):
        scoped(db, stranger, "a").execute("TABLE accounts")
