"""The roles and names of the application in store.sql, and a database that has it."""

from pathlib import Path

# Autovacuum would take locks at times that no seed decides.
SERVER_SETTINGS = {"autovacuum": "off", "jit": "off", "full_page_writes": "off",
                   "wal_keep_size": 0, "log_min_error_statement": "panic"}

ROLES = {
    "shop": "eventloom_admin, eventloom_writer, eventloom_service",
    "depot": "eventloom_admin, eventloom_writer, eventloom_service",
    "keeper": "eventloom_admin",
    "api": "eventloom_writer, eventloom_service",
    "clerk": "eventloom_writer",
    "analyst": "eventloom_reader, eventloom_service",
}
OWNERS = ("shop", "depot")
ADMINS = (*OWNERS, "keeper")
WRITERS = (*OWNERS, "api", "clerk")
READERS = (*WRITERS, "analyst")

TABLES_OF = {"shop": ("notes", "orders", "carts", "accounts"),
             "depot": ("parcels", "coupons", "devices")}

# Each captured table, with its excluded columns. Its streams are named "table-id".
CAPTURED = {"accounts": ["secret"], "devices": []}

# Every tenant uses these, the bystander too.
STREAMS = ("s1", "s2", "s3", "s4", "s5")
TAGS = ("red", "green", "blue")
KEYS = (1, 2, 3)
PREFIXES = ("", "s", "s1", "young-", "accounts-")       # of the rules of expiry
APPEND_IDS = tuple(f"id-{n}" for n in range(12))

# Projections with a version from here on come and go.
FIRST_TRIAL_VERSION = 10


def create_store(server):
    """The roles are cluster-wide, so the server must be new."""
    db = server.create_database()
    db.execute("".join(f"""CREATE ROLE {role} LOGIN IN ROLE {member_of};
                           ALTER ROLE {role} SET track_functions = 'all';"""
                       for role, member_of in ROLES.items())
               + f"GRANT CREATE ON SCHEMA public TO {', '.join(OWNERS)};"
               + Path(__file__).with_suffix(".sql").read_text())
    if db.value("SELECT to_regproc('eventloom.claim_events')::text"):
        for name in ("work.sql", "changes.sql", "past.sql"):
            db.execute(Path(__file__).with_name(name).read_text())
    return db


def has_work(inspector):
    """Whether the store has what work.sql adds."""
    return inspector.run("SELECT to_regclass('public.deliveries')") != [(None,)]


def has_past(inspector):
    """Whether events can leave the table."""
    return inspector.run("SELECT to_regclass('eventloom.all_events')") != [(None,)]


def tables_with_a_tenant(inspector):
    """Found in the catalog, so that a new one is not missed."""
    return [table for (table,) in inspector.run("""
        SELECT c.oid::regclass::text FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
        WHERE c.relkind = 'r' AND a.attname = 'tenant' ORDER BY 1""")]
