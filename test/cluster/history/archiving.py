"""kill -9 in the middle of a procedure of maintenance, for tests that have no other clients."""

import time

from harness import wait_until

# "in transit" is when the events have left one place and the step has yet to note their new one.
MOMENTS = ("in transit", "returned", 0.002, 0.005, 0.015)

FLUSH = "SELECT pg_logical_emit_message(true, '', '')"
WAITS = """SELECT FROM pg_locks
           WHERE relation = 'eventloom.archived_streams'::regclass AND NOT granted"""


def choose_moment(random, kills_in_a_call):
    """Only "in transit" is sure to meet a running call, so it is taken until one has."""
    moment = random.choice(MOMENTS)
    return moment if kills_in_a_call else "in transit"


def kill_during(db, role, statement, moment):
    """Kills and starts the server. Returns whether the statement was still running.

    Steps commit without waiting for the disk, so those of earlier statements are flushed first.
    """
    conn, holder, observer = db.connect(role), db.connect(), db.connect()

    def is_running():
        conn.pgconn.consume_input()
        return bool(conn.pgconn.is_busy())

    observer.execute(FLUSH)
    if moment == "in transit":
        holder.execute("BEGIN; LOCK eventloom.archived_streams IN SHARE MODE")
    conn.pgconn.send_query(statement.encode())
    if moment == "in transit":
        wait_until(lambda: observer.execute(WAITS).rowcount or not is_running(), "the step")
        observer.execute(FLUSH)
    elif moment == "returned":
        wait_until(lambda: not is_running(), "the procedure")
    else:
        time.sleep(moment)      # not a wait for anything: it picks the instant
    was_running = is_running()
    db.server.kill()
    for each in (conn, holder, observer):
        each.close()
    db.server.start()
    return was_running
