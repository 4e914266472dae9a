"""Creating, granting, suspending and deleting tenants."""

from ..sessions import call
from ..store import ADMINS
from ..turn import step

LIVING = ("active", "suspended", "provisioning")


@step(10, ADMINS, "23505 LM005", prefers=(None,))
def create_tenant(turn):
    turn.run(f"SELECT {call('create_tenant', turn.tenant, turn.random.random() < 0.9)}",
             f"SELECT {call('grant_tenant', turn.tenant, 'clerk')}")


@step(0.5, ADMINS, "LM005", prefers=(None, *LIVING))
def create_tenant_if_missing(turn):
    turn.select("create_tenant", turn.tenant, if_not_exists=True)


@step(1.5, ADMINS, "LM005", prefers=LIVING)
def change_grant(turn):
    turn.select(turn.pick("grant_tenant", "grant_tenant", "revoke_tenant"), turn.tenant, "clerk")


@step(0.2, ADMINS, "LM005")
def suspend_tenant(turn):
    turn.select("suspend_tenant", turn.tenant)


@step(2, ADMINS, "LM005", prefers=("suspended", "provisioning"))
def activate_tenant(turn):
    if turn.campaign.tenants.states[turn.tenant] == "active" and turn.random.random() < 0.9:
        return False    # it runs the validator, which takes as long as many steps
    turn.select("activate_tenant", turn.tenant)


@step(0.7, ADMINS, "LM005", prefers=LIVING)
def decide_retention(turn):
    turn.select("decide_retention", turn.tenant, turn.pick("delete", "retain"), "by policy",
                turn.pick(None, "2000-01-01", "3000-01-01"))


@step(0.55, ADMINS, "LM005", commits=True, prefers=LIVING, clears_way=0.6)
def close_account(turn):
    """All that a deletion takes. It keeps the tenants small."""
    turn.run(f"SELECT {call('suspend_tenant', turn.tenant)}",
             f"SELECT {call('decide_retention', turn.tenant, 'delete', 'contract ended')}")
    turn.run(f"CALL {call('delete_tenant', turn.tenant)}")


@step(1, ADMINS, "LM005 LM009", commits=True, prefers=("suspended", "deleted"))
def delete_tenant(turn):
    """Mostly refused by the gate, or the rest of a deletion that timed out."""
    turn.run(f"CALL {call('delete_tenant', turn.tenant)}")


@step(8, ADMINS, prefers=("deleted",))
def forget_tenant(turn):
    """Makes room for a new tenant. The sweeps still check the old one."""
    tenants = turn.campaign.tenants
    if tenants.states[turn.tenant] != "deleted" or turn.transactions.in_the_way(turn.touches, None):
        return False
    tenants.replace(turn.tenant)
