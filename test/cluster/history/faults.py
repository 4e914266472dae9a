"""The faults. Each takes a running campaign and leaves it with a primary that works."""

import contextlib
import errno
import os
import signal
import time

import psycopg

FLUSH_DELAY = 0.002


def a_moment(campaign):
    """Not a wait for anything: it picks the instant of the next blow."""
    time.sleep(campaign.random.uniform(0, 0.05))


def claim_log(server, *expected):
    """Take the crashes that a fault caused off the server's record, and no others."""
    expected += ("terminating any other active server processes",)
    faults = [line for line in server.take_faults() if not any(t in line for t in expected)]
    assert not faults, faults


def recover(campaign):
    campaign.primary.start()
    campaign.note_progress()


def interrupt_clients(campaign):
    """Cancel statements and terminate backends."""
    with campaign.primary.connect() as conn:
        for _ in range(8):
            campaign.work(at_most=4)
            function = campaign.random.choice(["pg_cancel_backend", "pg_terminate_backend"])
            for pid in campaign.client_pids():
                if campaign.random.random() < 0.3:
                    conn.execute(f"SELECT {function}(%s)", [pid])


def crash(campaign):
    campaign.primary.kill()
    recover(campaign)


def crash_during_a_stalled_flush(campaign):
    """Commits pile up in the WAL buffers, visible and doomed."""
    campaign.primary.set_flush_delay(3600)
    a_moment(campaign)
    campaign.primary.kill()
    campaign.primary.set_flush_delay(FLUSH_DELAY)
    recover(campaign)


def crash_one_backend(campaign):
    """The postmaster survives, ends the other backends and recovers by itself."""
    server = campaign.primary
    with server.connect() as witness:
        while True:
            campaign.work(at_most=4)
            victims = sorted(set(campaign.client_pids()) & set(server.processes()))
            if victims and killed(server, campaign.random.choice(victims), witness):
                break
    campaign.wait_until(lambda: accepts(server), "the recovery")
    claim_log(server, "terminated by signal 9")
    campaign.note_progress()


def killed(server, pid, witness):
    """False if the backend ended by itself first."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    try:
        while pid in server.processes():
            witness.execute("SELECT pg_sleep(0.01)")
        witness.execute("SELECT pg_sleep(0.5)")
    except psycopg.OperationalError:
        return True
    return False


def accepts(server):
    with contextlib.suppress(psycopg.OperationalError):
        return server.postgres.value("SELECT true")


def fail_over(campaign):
    """The standby is cut off, so the primary dies with commits that only it has."""
    old, new = campaign.primary, campaign.standby
    new.kill()
    a_moment(campaign)
    for pid in campaign.client_pids()[::2]:
        old.postgres.execute("SELECT pg_cancel_backend(%s)", [pid])
    a_moment(campaign)
    old.kill()
    new.start()
    new.promote()
    campaign.standby = new.standby(synchronous=True)
    campaign.primary = new
    campaign.note_progress()


def fill_the_disk(campaign, with_wal=False):
    """Tables cannot grow, which is an error. With no room for WAL either, the server panics.

    It does so unasked if it happens to need a new file of WAL meanwhile.
    """
    server = campaign.primary
    ballast = server.data.parent / "ballast"
    refusals = campaign.errors["53100"]
    panics = server.log_text().count("PANIC")

    def has_panicked():
        return server.log_text().count("PANIC") > panics

    with server.connect() as conn, ballast.open("wb", buffering=0) as file:
        def filled():
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                return error.errno == errno.ENOSPC

        campaign.wait_until(lambda: filled() and campaign.errors["53100"] > refusals + 5
                            or has_panicked(), "appends to be refused")
        with contextlib.suppress(psycopg.OperationalError, psycopg.errors.DiskFull):
            while with_wal and filled():
                conn.execute("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()")
    ballast.unlink()
    if with_wal or has_panicked():
        assert has_panicked()
        server.stop("immediate")
        claim_log(server, "No space left on device", "terminated by signal 6")
        recover(campaign)


def fill_the_disk_and_the_wal(campaign):
    fill_the_disk(campaign, with_wal=True)
