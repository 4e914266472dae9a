"""The roles that docs/runbook.md and docs/operations.md name are needed, and are enough."""

from harness import raises_sqlstate, wait_until

APPEND = """SELECT eventloom.append('s', 'any', NULL, '{"type": "A"}')"""


def test_finding_and_ending_a_blocker(db):
    holder = db.connect(db.create_role("eventloom_writer"))
    holder.execute(APPEND)
    holder.execute(f"BEGIN; {APPEND}")
    admin = db.create_role("eventloom_admin")
    on_call = db.create_role("eventloom_admin", "eventloom_reader", "pg_monitor",
                             "pg_signal_backend")
    pid = db.value("SELECT pid FROM eventloom.blockers", user=admin)

    waits_for = f"SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}"
    wait_until(lambda: db.value(waits_for, user=on_call) == "ClientRead")
    assert db.value(waits_for, user=admin) is None
    for step in ["SELECT count(*) = 1 FROM eventloom.read_log()",
                 f"SELECT pg_terminate_backend({pid})"]:
        with raises_sqlstate("42501"):
            db.execute(step, user=admin)
        assert db.value(step, user=on_call)


def test_a_membership_counts_in_every_database_that_the_role_can_enter(db):
    admin, other = db.create_role("eventloom_admin"), db.server.create_database()
    other.execute("SELECT eventloom.enable_multi_tenancy()", user=admin)
    other.execute(f"REVOKE CONNECT ON DATABASE {other.name} FROM PUBLIC")
    assert not other.value("SELECT has_database_privilege(%s, %s, 'CONNECT')", [admin, other.name])
    other.drop()


def test_the_owner_of_the_database_can_freeze_the_log(db):
    owner = db.create_role()
    db.execute(f"ALTER DATABASE {db.name} OWNER TO {owner}")
    db.execute(APPEND)
    db.execute("VACUUM (FREEZE, ANALYZE, INDEX_CLEANUP ON, TRUNCATE OFF) eventloom.events",
               user=owner)
    assert db.value("SELECT reltuples FROM pg_class WHERE oid = 'eventloom.events'::regclass") == 1
