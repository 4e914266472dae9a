"""Generated bad arguments for every routine: an error is fine, a crash or XX000 never is."""

import json
import os
import random
from collections import Counter, defaultdict

import psycopg
import pytest
from psycopg import sql

import bad_values
from routines import all_routines, furnish

OLD_EVENT = {"position": "bigint", "stream": "text", "type": "text", "data": "jsonb",
             "metadata": "jsonb", "tags": "text[]", "event_id": "uuid",
             "recorded_at": "timestamp with time zone"}

# Anyone can compute a checksum, so a damaged export gets a right one.
RESEAL = """
UPDATE exported SET record = record || jsonb_build_object('checksum', (
    SELECT sum(eventloom._digest(record))::text FROM exported
    WHERE record ->> 'kind' IS DISTINCT FROM 'trailer'))
WHERE record ->> 'kind' = 'trailer'
"""


class Fuzzer:
    def __init__(self, db, seed):
        self.random = random.Random(seed)
        self.outcomes = defaultdict(Counter)
        self.internal_errors = {}
        self.hostile_calls = 0
        self.endings = Counter()

        self.conn = db.connect(furnish(db))
        self.conn.execute("SET eventloom.tenant = 'acme'")
        self.export = [r for (r,) in self.conn.execute("SELECT eventloom.export_tenant('acme')")]
        self.routines = all_routines(db)

    def run(self, count):
        """Calls come in transactions of 20, so later ones meet what earlier ones left."""
        functions = [routine for routine in self.routines if not routine.is_procedure]
        procedures = [routine for routine in self.routines if routine.is_procedure]
        weights = [1 + 2 * len(routine.types) for routine in functions]
        for n in range(count // 20):
            self.conn.execute("BEGIN")
            # One is taken in turn, since chance could miss a function without arguments.
            in_turn = functions[n % len(functions)]
            for routine in [in_turn, *self.random.choices(functions, weights, k=18)]:
                self.call(routine)
            self.prepare_and_roll_back()
            self.call(self.random.choice(procedures))

    def prepare_and_roll_back(self):
        """What the calls have queued is stored as at a commit, and yet nothing is kept."""
        try:
            self.conn.execute("PREPARE TRANSACTION 'bad inputs'")
        except psycopg.Error as error:
            assert not self.conn.closed and not error.sqlstate.startswith("XX"), error
            self.endings[error.sqlstate] += 1
        else:
            self.conn.execute("ROLLBACK PREPARED 'bad inputs'")
            self.endings["ok"] += 1

    def arguments(self, routine):
        """One or two are hostile, so that the checks of the others do not stop the call early."""
        count = len(routine.types)
        bad = self.random.sample(range(count), min(count, self.random.choice([0, 1, 1, 1, 1, 2])))
        self.hostile_calls += bool(bad)
        for n, (name, sql_type) in enumerate(zip(routine.names, routine.types)):
            if sql_type.startswith("any"):
                sql_type = self.random.choice(list(bad_values.HOSTILE_BY_TYPE)) if n in bad \
                    else "text"
            if n in bad:
                yield name, sql_type, bad_values.hostile(self.random, name, sql_type)
            elif n < count - routine.defaults or self.random.random() < 0.5:
                yield name, sql_type, bad_values.plausible(self.random, name, sql_type,
                                                           routine.name)

    def call(self, routine):
        arguments = list(self.arguments(routine))
        values = [value for _, _, value in arguments]
        query = routine.call([(name, sql_type) for name, sql_type, _ in arguments])
        if "old_events" in values:
            self.fill_old_events()
        if "exported" in values:
            self.fill_exported()

        try:
            if routine.is_procedure:
                self.conn.execute(query, values, prepare=False)
            else:
                self.call_function(routine, query, values)
            outcome = "ok"
        except psycopg.Error as error:
            outcome = error.sqlstate
            example = f"{query.as_string(self.conn)} {[v and v[:100] for v in values]}: {error}"
            assert not self.conn.closed, example
            if outcome is None or outcome.startswith("XX"):
                self.internal_errors[routine.name, str(error)[:30]] = example
        self.outcomes[routine.name][outcome] += 1

    def call_function(self, routine, query, values):
        """A wait is cut short. The timeout is set and lifted in one round trip with the call."""
        with self.conn.transaction():
            if not {"timeout", "wait"} & set(routine.names):
                self.conn.execute(query, values, prepare=False)
                return
            psycopg.ClientCursor(self.conn).execute(
                sql.SQL("SET LOCAL statement_timeout = 20; {}; SET LOCAL statement_timeout = 0")
                .format(query), values)

    def fill_old_events(self):
        self.conn.execute("DELETE FROM old_events")
        for position in range(1, 4):
            row = {name: bad_values.plausible(self.random, name, sql_type)
                   for name, sql_type in OLD_EVENT.items()}
            row.update(position=str(position), event_id=self.random.choice([None, row["event_id"]]))
            if self.random.random() < 0.4:
                name = self.random.choice(list(OLD_EVENT))
                as_text = name in ("data", "event_id") and self.random.random() < 0.5
                row[name] = bad_values.hostile(self.random, name,
                                               "text" if as_text else OLD_EVENT[name])
            self.conn.execute("INSERT INTO old_events VALUES (%s, %s, %s, %s, %s, %s, %s, %s)",
                              list(row.values()))

    def fill_exported(self):
        records = [bad_values.damaged(self.random, record) if self.random.random() < 0.2
                   else json.dumps(record) for record in self.export]
        self.conn.execute("DELETE FROM exported")
        self.conn.execute("INSERT INTO exported SELECT unnest(%s::jsonb[])", [records])
        self.conn.execute(RESEAL)


@pytest.mark.slow
def test_bad_inputs_are_refused_in_an_orderly_way(db, soak, report):
    fuzzer = Fuzzer(db, os.environ.get("SEED", "1"))
    fuzzer.run(135_000 if soak else 4000)
    assert not fuzzer.internal_errors, "\n".join(fuzzer.internal_errors.values())

    totals = sum(fuzzer.outcomes.values(), Counter())
    assert set(fuzzer.outcomes) == {routine.name for routine in fuzzer.routines}
    assert totals["42883"] < totals.total() / 50, "the calls should reach the routines"
    assert totals.total() / 10 < totals["ok"] < totals.total() * 0.9
    for name in ("append_on_commit", "claim_events", "ack_events", "nack_event", "schedule_append",
                 "define_event_type", "create_upcaster", "redact_events", "offset_at",
                 "set_expiry", "drop_expiry", "set_archiving", "truncate_stream", "first_version",
                 "_stored_events", "archive_log", "unarchive_log", "run_maintenance"):
        assert fuzzer.outcomes[name]["ok"], name
    assert fuzzer.endings["ok"] > fuzzer.endings.total() / 2
    if soak:
        assert fuzzer.hostile_calls >= 100_000
        assert [name for name, outcomes in fuzzer.outcomes.items()
                if not outcomes["ok"] and not name.startswith("_")] == []
    report(f"{totals.total()} calls of {len(fuzzer.routines)} routines, {fuzzer.hostile_calls} "
           f"with a hostile argument: {dict(totals.most_common())}; "
           f"at the end of a transaction: {dict(fuzzer.endings)}")
