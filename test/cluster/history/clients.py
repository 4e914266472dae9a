"""The clients of a campaign. Each runs in a thread, as an ordinary role, and reconnects."""

import contextlib
import itertools
import json
import random
import time

import psycopg

from .records import COLUMNS, Command, Event, Outcome, Read

TENANTS = ("acme", "globex", "initech")
STREAMS = ("a", "b", "c", "d")

# Cancels and timeouts, shutdowns, a full disk, and a standby's conflicts with recovery.
FAULT_STATES = ("57014", "55P03", "57P01", "57P02", "57P03", "53100", "40001")


class Unconfirmed(Exception):
    """The commit came with a warning: its wait for the standby was cancelled."""


class Client:
    def __init__(self, campaign, name):
        self.campaign = campaign
        self.history = campaign.history
        self.name = name
        self.random = random.Random(f"{campaign.seed} {name}")
        self.conn = None
        self.warnings = []

    def run(self):
        while not self.campaign.over.is_set():
            with self.surviving_faults():
                self.step()
        self.disconnect()

    def step(self):
        raise NotImplementedError

    def server(self):
        return self.campaign.primary

    def connect(self):
        """Some connections have timeouts so short that they strike in the middle of a call."""
        timeout = self.random.choice(["statement_timeout", "lock_timeout"])
        milliseconds = self.random.choice([0, 0, 0, 0, 1, 3, 10])
        self.conn = self.server().connect(
            self.campaign.database, self.campaign.role, application_name="client",
            options=f"-c {timeout}={milliseconds}")
        self.conn.add_notice_handler(lambda notice: self.warnings.append(notice.message_primary))

    def disconnect(self):
        if self.conn is not None:
            self.conn.close()
        self.conn = None

    def execute(self, query, *arguments):
        if self.conn is None:
            self.connect()
        cursor = self.conn.execute(query, arguments or None)
        return cursor.fetchall() if cursor.description is not None else []

    def events(self, source, *arguments):
        return [Event(*row) for row in self.execute(f"SELECT {COLUMNS} FROM {source}", *arguments)]

    @contextlib.contextmanager
    def surviving_faults(self):
        """An error that no fault explains ends the client, and with it the campaign."""
        self.warnings.clear()
        try:
            yield
        except Unconfirmed:
            self.campaign.errors["unconfirmed"] += 1
        except psycopg.Error as error:
            lost = error.sqlstate is None and isinstance(error, psycopg.OperationalError)
            if not lost and error.sqlstate not in FAULT_STATES:
                raise
            self.campaign.errors[error.sqlstate or "connection"] += 1
            if self.conn is None:
                self.campaign.over.wait(0.02)
            self.disconnect()


class Writer(Client):
    """Appends alone or beside a row of its own, at once or at the commit.

    It also rolls back, retries, and sometimes gives up.
    """

    def __init__(self, campaign, name):
        super().__init__(campaign, name)
        self.serial = itertools.count()
        self.answered = []

    def step(self):
        form = self.random.choice([self.alone] * 5 + [self.with_row] * 2 + [self.at_commit] * 3
                                  + [self.rolled_back])
        command = self.new_command(writes_row=form in (self.with_row, self.at_commit))
        while command.outcome is Outcome.UNKNOWN and not self.campaign.over.is_set():
            self.attempt(form, command)
            if self.random.random() < 0.02:
                return
        if command.outcome is Outcome.ACKNOWLEDGED and self.random.random() < 0.1:
            self.attempt(form, command)
        if command.answers:
            self.answered.append(command)
            if self.random.random() < 0.1:      # a late retry, whose events are often archived
                self.attempt(self.alone, self.random.choice(self.answered[-50:]))

    def new_command(self, writes_row):
        tenant, stream = self.random.choice(TENANTS), self.random.choice(STREAMS)
        expected = None
        if self.random.random() < 0.5:
            [(expected,)] = self.execute(
                "SELECT eventloom.stream_version(%s, eventloom.set_tenant(%s))", stream, tenant)
        command = Command(tenant, stream, expected, f"{self.name}-{next(self.serial)}",
                          self.random.choice([1, 1, 1, 2, 5]), writes_row, time.monotonic())
        self.history.commands.append(command)
        return command

    def attempt(self, form, command):
        with self.surviving_faults():
            try:
                rows = form(command)
            except psycopg.Error as error:
                if error.sqlstate != "LM001" or command.expected is None \
                        or command.outcome is Outcome.ACKNOWLEDGED:
                    raise
                command.outcome = Outcome.REFUSED
                self.execute("ROLLBACK")
                return
            if self.warnings:
                raise Unconfirmed
            if command.outcome is not Outcome.ROLLED_BACK:
                command.finished = command.finished or time.monotonic()
                command.answers.append(([Event(*row[:-1]) for row in rows], rows[0][-1]))
                command.outcome = Outcome.ACKNOWLEDGED
                self.campaign.acknowledged += 1

    def arguments(self, command):
        events = [{"type": command.stream, "data": data, "tags": [command.stream]}
                  for data in command.payloads()]
        return (command.stream, "any" if command.expected is None else str(command.expected),
                command.append_id, json.dumps(events))

    def alone(self, command):
        return self.execute(
            f"""SELECT {COLUMNS}, was_idempotent_replay
                FROM eventloom.append(eventloom.set_tenant(%s), %s, %s, %s, %s)""",
            command.tenant, *self.arguments(command))

    def queue(self, command):
        command.queued = True
        self.execute("SELECT eventloom.append_on_commit(%s, %s, %s, %s, eventloom.set_tenant(%s))",
                     *self.arguments(command), command.tenant)

    def with_row(self, command):
        self.execute("BEGIN")
        self.execute("INSERT INTO app VALUES (%s) ON CONFLICT DO NOTHING", command.append_id)
        rows = self.alone(command)
        self.execute("COMMIT")
        return rows

    def at_commit(self, command):
        """The commit is the acknowledgement, even if a fault keeps the envelopes from being read.

        Nothing tells a replay, so the checker can only compare its envelopes.
        """
        self.execute("BEGIN")
        self.execute("INSERT INTO app VALUES (%s) ON CONFLICT DO NOTHING", command.append_id)
        self.queue(command)
        self.execute("COMMIT")
        if self.warnings:
            raise Unconfirmed
        command.outcome = Outcome.ACKNOWLEDGED
        events = self.events("eventloom.read_append(%s, eventloom.set_tenant(%s))",
                             command.append_id, command.tenant)
        assert events, f"committed and not found: {command}"
        return [(*event, bool(command.answers)) for event in events]

    def rolled_back(self, command):
        command.outcome = Outcome.ROLLED_BACK
        self.execute("BEGIN; SAVEPOINT s")
        self.random.choice([self.alone, self.queue])(command)
        self.execute(self.random.choice(["ROLLBACK", "ROLLBACK TO s; COMMIT"]))


class Reader(Client):
    """Follows the end of every log and stream, through the functions and through the view."""

    current = True

    def __init__(self, campaign, name):
        super().__init__(campaign, name)
        self.positions = {}

    def step(self):
        tenant = self.random.choice(TENANTS)
        stream = self.random.choice([None, None, self.random.choice(STREAMS)])
        after = max(self.positions.get((tenant, stream), 0) - self.random.randrange(3), 0)
        limit = self.random.choice([3, 200])
        started = time.monotonic()
        events = self.page(tenant, stream, after, limit)
        self.history.reads.append(
            Read(tenant, stream, after, limit, events, started, time.monotonic(), self.current))
        self.positions[tenant, stream] = after + len(events)
        self.campaign.over.wait(self.random.uniform(0, 0.003))

    def page(self, tenant, stream, after, limit):
        if stream:
            return self.events(
                "eventloom.read_stream(%s, %s, NULL, %s, false, eventloom.set_tenant(%s))",
                stream, after + 1, limit, tenant)
        if self.random.random() < 0.5:
            return self.events("eventloom.read_log(%s, %s, tenant => eventloom.set_tenant(%s))",
                               after, limit, tenant)
        self.execute("SELECT set_config('eventloom.tenant', %s, false)", tenant)
        return self.events("eventloom.all_events WHERE tenant_offset > %s ORDER BY 4 LIMIT %s",
                           after, limit)


class StandbyReader(Reader):
    current = False

    def server(self):
        return self.campaign.standby


class Runner(Client):
    """Runs the asynchronous projection, in competition with the background workers."""

    def connect(self):
        self.conn = self.server().connect(self.campaign.database, self.campaign.administrator,
                                          application_name="client")

    def step(self):
        self.execute("CALL eventloom.run_projections()")
        self.campaign.over.wait(self.random.uniform(0, 0.05))


class Archiver(Runner):
    """Moves the end of the archive back and forth, close to where the others read and write."""

    def step(self):
        recent = [command for command in self.history.commands[-100:] if command.answers]
        if recent:
            command = self.random.choice(recent)
            offset = self.random.choice(command.answers[0][0]).offset
            procedure, *arguments = self.random.choice([
                *[("archive_log(%s, %s)", command.tenant, offset)] * 3,
                ("archive_log(%s, %s)", command.tenant, offset + 1000),
                ("unarchive_log(%s, %s)", command.tenant, max(offset - 30, 0)),
                ("unarchive_log(%s, %s)", command.tenant, offset), ("run_maintenance()",)])
            try:
                self.execute(f"CALL eventloom.{procedure}", *arguments)
                self.campaign.archiving[procedure.partition("(")[0]] += 1
            except psycopg.Error:
                self.campaign.archiving["interrupted"] += self.conn is not None
                raise
        self.campaign.over.wait(self.random.uniform(0, 0.03))


class Consumer(Client):
    """An external consumer: reads from its checkpoint, and then moves it."""

    def step(self):
        self.execute("SELECT set_config('eventloom.tenant', %s, false)",
                     self.random.choice(TENANTS))
        [(checkpoint,)] = self.execute("SELECT eventloom.checkpoint('outbox', 1)")
        events = self.events("eventloom.read_log(%s, 100)", checkpoint)
        self.history.consumed.extend(events)
        if events:
            self.execute("SELECT eventloom.save_checkpoint('outbox', 1, %s, %s)",
                         checkpoint, events[-1].offset)
        self.campaign.over.wait(self.random.uniform(0, 0.01))
