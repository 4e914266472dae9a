"""Running a fleet whose shard still has the release's schema."""

import pytest

from harness import raises_sqlstate, release
from harness.fleet import OWNER, Fleet, router_is_available, target_server
from harness.marks import runs_once

from .versions import version

pytestmark = [pytest.mark.slow, runs_once]


def test_status_migrations_and_removal(git_history, make_server):
    if not router_is_available():
        pytest.skip("dblink is not installed")
    with target_server(installation=release.install_release()) as behind:
        fleet = Fleet(make_server(), behind=behind)
        shard, spare = fleet.add_shard("one", "behind"), fleet.add_shard("spare", "behind")
        fleet.create_tenant("acme")

        def migrate(name, statements, role=None):
            return fleet.router.execute("""SELECT DISTINCT coalesce(error_code, outcome)
                FROM eventloom_router.migrate(%s, %s, %s)""", [name, statements, role])

        mailer = "SELECT eventloom.create_projection('mailer', 1, mode => 'external')"
        assert migrate("mailer", mailer, OWNER) == [("55000",)]
        fleet.router.execute("SELECT eventloom_router.withdraw_migration('mailer')")
        assert migrate("mailer", mailer) == [("applied",)]
        fleet.client("acme").execute(
            """SELECT eventloom_router.append('s', 0, 'first', '{"type": "A"}')""")
        assert fleet.admin.execute("""
            SELECT reachable, version, lag, paused_projections, move_wal_bytes
            FROM eventloom_router.database_status WHERE database = 'one'""").fetchall() == [
            (True, release.VERSION, 1, [], 0)]

        with raises_sqlstate("55000"):
            fleet.admin.execute("CALL eventloom_router.drain_shard('one')")
        with raises_sqlstate("LM009", "acme"):
            fleet.admin.execute("SELECT eventloom_router.remove_shard('one')")
        fleet.admin.execute("SELECT eventloom_router.remove_shard('spare')")
        fleet.router.execute("SELECT eventloom_router.mark_applied('old', 'behind', %s, 'FAILS')",
                             [shard.name])
        fleet.router.execute("SELECT eventloom_router.withdraw_migration('old')")

        # Once it can, the shard keeps the text of what it recorded before.
        release.install_checkout_over(behind.installation)
        assert migrate("update", "ALTER EXTENSION eventloom UPDATE") == [("applied",)]
        assert version(spare) == release.VERSION != version(shard)
        assert shard.execute("""SELECT statements, options FROM eventloom.migrations
                                ORDER BY applied_at""") == [
            (mailer, {"position": 1}), ("FAILS", {"position": 2, "withdrawn": True}),
            ("ALTER EXTENSION eventloom UPDATE", {"position": 3})]
        assert behind.take_faults() == []
