"""The checks at the end of a round, when no transaction is open."""

from harness.store_contents import store_contents

from .sessions import Broken

# The server counts a call when it returns without an error, and only for the application's roles.
NEVER_SUCCEEDED = """
    SELECT oid::regprocedure::text FROM pg_proc
    WHERE pronamespace = 'eventloom'::regnamespace AND proname !~ '^_'
      AND coalesce(pg_stat_get_function_calls(oid), 0) = 0 ORDER BY 1"""


def routines_that_never_succeeded(db, sessions):
    for session in sessions:
        session.run("SELECT pg_stat_force_next_flush()")
    return [routine for (routine,) in db.execute(NEVER_SUCCEEDED)]


def check_validator(db):
    if findings := db.execute("SELECT * FROM eventloom.validate_tenancy()", user="keeper"):
        raise Broken("validator_is_clean", findings)


def check_dump(db):
    copy = db.server.create_database(extension=False)
    dump = db.server.run("pg_dump", db.name).stdout
    restore = db.server.run("psql", "-Xq", "--set=ON_ERROR_STOP=1", copy.name, input=dump,
                            check=False)
    if restore.returncode != 0:
        raise Broken("dump_restores", restore.stderr)
    for schema in ("eventloom", "public"):
        original, restored = store_contents(db, schema), store_contents(copy, schema)
        if differing := [table for table in original if original[table] != restored.get(table)]:
            raise Broken("dump_restores", f"the copy differs in {differing}")
    check_validator(copy)
