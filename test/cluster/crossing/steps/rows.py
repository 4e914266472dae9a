"""The application's writes to its protected and captured tables."""

from ..store import KEYS, WRITERS
from ..turn import step

# Outside a transaction block, these get the errors of the deferred triggers too.
KEY_ERRORS = "LM005 23503 23505"

# They are allowed in every state that has rows, but a captured table's tenant must be active.
WRITABLE = ("active", "suspended", "provisioning")


def write(turn, *choices):
    turn.run_in_scope(turn.pick(*choices).format(
        key=turn.pick(*KEYS), other=turn.pick(*KEYS), number=turn.random.randrange(100)))


@step(4, WRITERS, KEY_ERRORS, prefers=WRITABLE)
def place_order(turn):
    write(turn, "INSERT INTO orders (id, total) VALUES ({key}, {number}) "
                "ON CONFLICT (tenant, id) DO UPDATE SET total = excluded.total; "
                "INSERT INTO notes (order_id) VALUES ({key}) ON CONFLICT DO NOTHING; "
                "INSERT INTO parcels (order_id) VALUES ({key}) ON CONFLICT DO NOTHING")


@step(2, WRITERS, KEY_ERRORS, prefers=WRITABLE)
def change_order(turn):
    write(turn, "DELETE FROM orders WHERE id = {key}", "UPDATE orders SET total = {number}",
          "UPDATE orders SET id = {other} WHERE id = {key}")


@step(2, WRITERS, KEY_ERRORS, prefers=WRITABLE)
def write_cycle(turn):
    insert = ("INSERT INTO carts (id, coupon_id) VALUES ({key}, {key}); "
              "INSERT INTO coupons (id, cart_id) VALUES ({key}, {key})")
    write(turn, insert, insert,
          "DELETE FROM coupons WHERE id = {key}; DELETE FROM carts WHERE id = {key}")


@step(5, WRITERS, f"{KEY_ERRORS} LM006")
def insert_captured(turn):
    account = ("INSERT INTO accounts (id, balance, secret) VALUES ({key}, {number}, 'x') "
               "ON CONFLICT (tenant, id) DO UPDATE SET balance = excluded.balance")
    write(turn, account, account + "; INSERT INTO devices (id, account_id) VALUES ({other}, {key})")


@step(3, WRITERS, f"{KEY_ERRORS} LM006")
def update_captured(turn):
    write(turn, "UPDATE accounts SET balance = {number}", "UPDATE accounts SET secret = 'y'",
          "UPDATE accounts SET id = {other} WHERE id = {key}",
          "UPDATE devices SET account_id = {other} WHERE id = {key}")


@step(2, WRITERS, "LM005")
def delete_captured(turn):
    """It must work after the row's stream has been erased."""
    write(turn, "DELETE FROM accounts WHERE id = {key}", "DELETE FROM devices WHERE id = {key}")
