"""A routing database of 0.1.0 gets rid of PL/Proxy, after its update or its restore."""

import re

import pytest

from harness import ROOT, release
from harness.fleet import Fleet, old_router_is_available, target_server

from .versions import update

pytestmark = pytest.mark.slow

[REMOVAL] = re.findall(r"```sql\n([^`]*plproxy[^`]*)```",
                       (ROOT / "docs/routed-calls.md").read_text())
APPEND = """SELECT tenant_offset
            FROM eventloom_router.append('s', 'any', NULL::text, '{"type": "A"}')"""


def test_the_manual_s_removal(old_server):
    if not old_router_is_available():
        pytest.skip("PL/Proxy or dblink is not installed")
    with target_server() as east:
        fleet = Fleet(old_server, east=east)
        fleet.add_shard("one", "east")
        fleet.create_tenant("acme")
        dump = old_server.run("pg_dump", fleet.router.name).stdout
        budgets = fleet.router.execute("TABLE eventloom_router.servers")
        release.install_checkout_over(old_server.installation)

        def remove(conn):
            fleet.router.psql(REMOVAL)
            assert fleet.router.execute("TABLE eventloom_router.servers") == budgets
            assert "plproxy" not in old_server.run("pg_dump", fleet.router.name).stdout
            return conn.execute(APPEND).fetchone()

        update(fleet.router)
        update(fleet.router, "eventloom_router")
        conn = fleet.client("acme")
        assert conn.execute(APPEND).fetchone() == (1,)
        assert remove(conn) == (2,)

        fleet.router = old_server.create_database(extension=False)
        fleet.router.psql(dump)
        conn = fleet.client("acme")
        assert conn.execute(APPEND).fetchone() == (3,)
        assert remove(conn) == (4,)

        (old_server.installation.sharedir / "extension/plproxy.control").unlink()
        fleet.router = old_server.create_database(extension=False)
        assert "plproxy" in old_server.run("psql", "-X", fleet.router.name, input=dump).stderr
        assert remove(fleet.client("acme")) == (5,)
