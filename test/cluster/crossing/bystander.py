"""A tenant that no step names. It has the names that the others use, and rows in every table."""

import json

from .sessions import Broken, Refused, Session, call, literal
from .store import (APPEND_IDS, FIRST_TRIAL_VERSION, KEYS, PREFIXES, STREAMS, TAGS, has_work,
                    tables_with_a_tenant)

BYSTANDER = "bystander"

# The rows that acts on the whole store may change.
EXEMPT = {"eventloom.shard_plan": "true",
          "eventloom.checkpoints": f"version >= {FIRST_TRIAL_VERSION}",
          "eventloom.starts": f"version >= {FIRST_TRIAL_VERSION}",
          "tallies": f"version >= {FIRST_TRIAL_VERSION}"}

# Dropping a rule for all tenants makes workers wait before they apply a broader one.
ROW = {"eventloom.tenant_rules": "to_jsonb(t) - 'set_at'"}

SCOPE = f"SELECT {call('set_tenant', BYSTANDER)}"

ROWS = f"""
    CREATE TEMP TABLE keys ON COMMIT DROP AS SELECT unnest(ARRAY{list(KEYS)}) AS k;
    INSERT INTO orders (id, total) SELECT k, k FROM keys;
    INSERT INTO notes (order_id, body) SELECT k, 'mine' FROM keys;
    INSERT INTO parcels (order_id) TABLE keys;
    INSERT INTO carts (id, coupon_id) SELECT k, k FROM keys;
    INSERT INTO coupons (id, cart_id) SELECT k, k FROM keys;
    INSERT INTO accounts (id, balance) SELECT k, k FROM keys;
    INSERT INTO devices (id, account_id) SELECT k, k FROM keys"""

# It has a checkpoint for the mailer, and must be able to get its first one for the indexer.
WORK = f"""
    CREATE FUNCTION pg_temp.work() RETURNS void LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM {call('set_tenant', BYSTANDER)};
        PERFORM {call('append', STREAMS[0], 'any', APPEND_IDS[-1], {'type': 'Paid'})};
        UPDATE orders SET total = 0 WHERE id = {KEYS[0]};
        UPDATE accounts SET balance = 0 WHERE id = {KEYS[0]};
        PERFORM eventloom.save_checkpoint('mailer', 1, eventloom.checkpoint('mailer', 1), 0);
        PERFORM eventloom.save_checkpoint('indexer', 1, 0, 1);
    END $$"""

# One timer has fired and one waits. The couriers have finished a part, parked a stream, and have
# the rest in flight.
ALARM = "set_alarm('key-{}', gen_random_uuid(), '{}', 's5', {})"
ALARMS = f"SELECT {ALARM.format(1, '2001-01-01', 0)}, {ALARM.format(2, '3000-01-01', 'NULL')}"
CLAIMS = """SELECT hand_over(pick_up(3, '1 day', 9), 0); SELECT pick_up(100, '1 day', 9);
            SELECT give_back(some_claim(0), 0, NULL)"""
MORE_WORK = f"SELECT hand_over(some_claim(0), 1), {ALARM.format(2, '3000-01-01', 0)}"

# They override whatever the steps set for all tenants.
OWN_RULES = f"""SELECT eventloom.set_expiry(p, '1 day', tenant => '{BYSTANDER}'),
                       eventloom.set_archiving('1 day', '{BYSTANDER}')
                FROM unnest(ARRAY{list(PREFIXES)}) p"""


class Bystander:
    def __init__(self, db, inspector):
        self._inspector = inspector
        self.session = Session(db, BYSTANDER, "postgres")
        self._has_work = has_work(inspector)
        self._move_in()
        self.session.set_up(f"SET SESSION AUTHORIZATION api; {WORK}")
        digests = ", ".join(
            f"""'{table}', (SELECT sum(hashtextextended(({ROW.get(table, 't')})::text, 0))
                            FROM {table} t
                            WHERE tenant = '{BYSTANDER}' AND NOT {EXEMPT.get(table, 'false')})"""
            for table in tables_with_a_tenant(inspector))
        inspector.set_up(f"PREPARE bystander AS SELECT json_build_object({digests})::text")
        self._digests = inspector.run("EXECUTE bystander")

    def check_unchanged(self):
        before, self._digests = self._digests, self._inspector.run("EXECUTE bystander")
        if self._digests != before:
            old, new = (json.loads(digests[0][0]) for digests in (before, self._digests))
            raise Broken("bystander_unchanged", [t for t in old if old[t] != new[t]])

    def check_not_blocked(self):
        try:
            self.session.run(f"BEGIN; SELECT pg_temp.work(); {MORE_WORK * self._has_work}; "
                             "ROLLBACK")
        except Refused as refusal:
            self.session.run("ROLLBACK")
            raise Broken("bystander_not_blocked", refusal) from None

    def _move_in(self):
        """Its consumers have read everything, so that no runner or claim has work to do here."""
        run = self.session.run
        run(f"""SET SESSION AUTHORIZATION shop; SELECT {call('create_tenant', BYSTANDER)},
                {call('grant_tenant', BYSTANDER, 'clerk')},
                {call('decide_retention', BYSTANDER, 'delete', 'one day')}""")
        run(f"SET old.events = 2; SELECT {call('import_events', BYSTANDER, 'old_events')}")
        for stream, append_id in zip(STREAMS, APPEND_IDS):
            event = {"type": "Placed", "data": {"amount": 1}, "tags": TAGS}
            run(f"""{SCOPE}; SELECT {call('append', stream, 'any', append_id, event)};
                    SELECT {call('save_snapshot', stream, 1, {})}""")
        run(f"{SCOPE}; {ROWS}")
        if self._has_work:
            run(f"{SCOPE}; {ALARMS}")
        run("CALL eventloom.run_projections()")
        if self._has_work:
            run("CALL eventloom.run_projections()")
            run(f"{SCOPE}; {CLAIMS}")
            run(OWN_RULES)
            run(f"CALL {call('archive_log', BYSTANDER, 2)}")
        run(f"""{SCOPE}; INSERT INTO imports VALUES ({literal(BYSTANDER)}, 0);
                SELECT eventloom.save_checkpoint('mailer', v, 0, eventloom.head_offset())
                FROM generate_series(1, 2) v""")
