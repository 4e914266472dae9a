"""What the tests of this folder share."""

from harness import wait_until
from read_model import put, status

PRELOADED = {"shared_preload_libraries": "eventloom", "track_functions": "pl", "autovacuum": "off",
             "eventloom.projection_retry_delay": 10, "eventloom.projection_attempts": 2}


def workers(db):
    return {pid for pid, in db.server.postgres.execute(
        "SELECT pid FROM pg_stat_activity WHERE backend_type = 'eventloom worker' AND datname = %s",
        [db.name])}


def wait_for_state(db, tenant, checkpoint, state="current"):
    """Sooner than a sweep, which would hide work that was lost."""
    wait_until(lambda: status(db, tenant) == (checkpoint, state),
               f"tenant {tenant} to be {state} at {checkpoint}", timeout=30)


def pass_through(db, tenant):
    """Appends an event, and waits until it is handled."""
    put(db, tenant)
    wait_for_state(db, tenant, *status(db, tenant, "head"))


def put_in_each(client, prefix, tenants, data="{}"):
    """One transaction appends to the tenants named by the prefix and a number from 1."""
    client.execute(
        """SELECT count(*) FROM generate_series(1, %s) n, eventloom.append(
               eventloom.set_tenant(%s::text || n), 's', 'any', NULL,
               jsonb_build_object('type', 'A', 'data', %s::jsonb))""", [tenants, prefix, data])


def numbered(prefix, tenants):
    return [f"{prefix}{n + 1}" for n in range(tenants)]


def use_handler(db, owner, body, argument="e eventloom.envelope"):
    """Gives the read model another handler, which may call total()."""
    db.execute(f"""
        CREATE FUNCTION other({argument}) RETURNS void LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
        SELECT eventloom.alter_projection('totals', 1, handler => 'other')""", user=owner)


def use_arrays(db, owner):
    use_handler(db, owner, "PERFORM total(e) FROM unnest(events) e", "events eventloom.envelope[]")


def notices_of(conn):
    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    return notices
