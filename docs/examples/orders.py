#!/usr/bin/python3
"""eventloom from psycopg 3. docs/drivers.md describes the commands. Connects as PGHOST etc. say."""

import sys
import time

import psycopg
from psycopg.types.json import Jsonb
from psycopg_pool import ConnectionPool

ATTEMPTS = 10

# In autocommit, an append lets go of its tenant's lock at once. PgBouncer before 1.21 cannot
# follow prepared statements.
pool = ConnectionPool(
    min_size=1, max_size=4, open=False, kwargs={"autocommit": True, "prepare_threshold": None})


def query(sql, *arguments):
    with pool.connection() as conn:
        return conn.execute(sql, arguments).fetchall()


def add(tenant, order, command_id, sku):
    """Every attempt carries the same command id, so at most one of them stores the event."""
    for attempt in range(ATTEMPTS):
        try:
            [(version,)] = query(
                "SELECT eventloom.stream_version(%s, tenant => eventloom.set_tenant(%s))",
                order, tenant)
            events = [{"type": "ItemAdded", "data": {"sku": sku}}]    # your decision goes here
            [(version, retried)] = query(
                """SELECT stream_version, was_idempotent_replay
                   FROM eventloom.append(eventloom.set_tenant(%s), %s, %s, %s, %s)""",
                tenant, order, version, command_id, Jsonb(events))
            print("retried" if retried else "stored", version)
            return
        except psycopg.OperationalError:    # a timeout or a lost connection: stored or not
            print("no answer")
            time.sleep(0.1 * attempt)
        except psycopg.Error as error:
            if error.sqlstate != "LM001":
                raise
            print("conflict", error.diag.message_detail)
    sys.exit("gave up")


def count(*tenants):
    """The scope ends with the transaction, so the connection returns to the pool without one."""
    for tenant in tenants:
        with pool.connection() as conn, conn.transaction():
            conn.execute("SELECT eventloom.set_tenant(%s)", [tenant])
            print(tenant, conn.execute("SELECT count(*) FROM eventloom.events").fetchone()[0])


def follow_log(tenant):
    """From the checkpoint on. The id of the last event shows whether it is still in the log."""
    [(after, after_id)] = query(
        """SELECT saved, (SELECT event_id FROM eventloom.read_log(0, 1, saved, backward => true))
           FROM eventloom.checkpoint('mailer', 1, tenant => eventloom.set_tenant(%s)) saved""",
        tenant)
    while True:
        query("""SELECT eventloom.wait_for_events(%s, '5 s', after_event_id => %s,
                                                  tenant => eventloom.set_tenant(%s))""",
              after, after_id, tenant)
        page = query("""SELECT tenant_offset, event_id, data FROM eventloom.read_log(
                            %s, after_event_id => %s, tenant => eventloom.set_tenant(%s))""",
                     after, after_id, tenant)
        for offset, event_id, data in page:
            print(offset, data["sku"])    # your handler goes here
        if page:
            # The wait returns at once, and undoes the save if the page has left the log.
            query("""SELECT eventloom.wait_for_events(saved, '0 s', after_event_id => %s)
                     FROM eventloom.save_checkpoint('mailer', 1, %s, %s,
                                                    tenant => eventloom.set_tenant(%s)) saved""",
                  event_id, after, offset, tenant)
            after, after_id = offset, event_id


def consume(tenant):
    """At least once: after a crash, the last page comes again."""
    while True:
        try:
            follow_log(tenant)
        except psycopg.Error as error:
            if error.sqlstate not in ("LM008", "LM011"):    # the checkpoint or the log went back
                raise
            print("rewound")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with pool:
        {"add": add, "count": count, "consume": consume}[sys.argv[1]](*sys.argv[2:])
