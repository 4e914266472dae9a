"""Three servers: the router's, "east" and "west". Each of the two has a shard of its name."""

import contextlib
from pathlib import Path

from crossing import store
from harness import Database, Server
from harness.database import unique_name
from harness.fleet import Fleet, target_server

SHARDS = ("east", "west")
WAL_LEVELS = {"replication": "logical", "fence": "replica"}

SETTINGS = {"jit": "off", "full_page_writes": "off", "wal_keep_size": 0, "shared_buffers": "16MB",
            "max_connections": 150}

APPLICATION = "".join([f"GRANT CREATE ON SCHEMA public TO {', '.join(store.OWNERS)};",
                       Path(store.__file__).with_suffix(".sql").read_text(),
                       Path(__file__).with_name("store.sql").read_text()])


class Deployment:
    def __init__(self, stack, method):
        """The stack closes the servers. The method is the one that moves will have to use."""
        self.method = method
        self.home = stack.enter_context(Server(**SETTINGS))
        self.targets = {
            name: stack.enter_context(target_server(**SETTINGS, wal_level=WAL_LEVELS[method]))
            for name in SHARDS}
        self.servers = [self.home, *self.targets.values()]
        # How often an outage has begun or ended: odd while there is one.
        self.changes = dict.fromkeys(self.servers, 0)
        self.fleet = Fleet(self.home, **self.targets)
        self.router = self.fleet.router
        self.shards = {name: self._add_shard(name) for name in SHARDS}
        self.router.execute("SELECT eventloom_router.migrate('application', %s)", [APPLICATION])
        for residue, (name, shard) in enumerate(self.shards.items(), start=1):
            shard.execute(f"ALTER SEQUENCE tickets_id_seq RESTART {residue}")
            self.fleet.admin.execute("SELECT eventloom_router.shard_readiness(%s, 2)", [name])

    @contextlib.contextmanager
    def outage(self, server):
        self.changes[server] += 1
        yield
        self.changes[server] += 1

    def dump_router(self):
        return self.home.run("pg_dump", self.router.name).stdout

    def restore_router(self, dump):
        restored = self.home.create_database(unique_name("restored"), extension=False)
        restored.psql(dump)
        self.home.postgres.execute(f"DROP DATABASE {self.router.name} WITH (FORCE)")
        self.home.postgres.execute(f"ALTER DATABASE {restored.name} RENAME TO {self.router.name}")

    def databases(self):
        """All on the two servers, whatever the router knows of them."""
        return [Database(server, name) for server in self.targets.values()
                for (name,) in server.postgres.execute(
                    """SELECT datname FROM pg_database
                       WHERE NOT datistemplate AND datname <> 'postgres' ORDER BY 1""")]

    def _add_shard(self, name):
        """The long timeout lets routed calls outwait a switch that a test holds up."""
        self.router.execute("SELECT eventloom_router.add_server(%s, 20, 16, '5 min')", [name])
        shard = self.fleet.add_shard(name, name)
        shard.execute("".join(f"CREATE ROLE {role} LOGIN IN ROLE {member_of};"
                              for role, member_of in store.ROLES.items()))
        return shard


class Outages:
    """Those of some servers since a client last connected, which excuse the errors that it gets."""

    def __init__(self, deployment, servers):
        self._changes = lambda: [deployment.changes[server] for server in servers]
        self._at_connection = self._changes()

    def any(self):
        now = self._changes()
        return now != self._at_connection or any(count % 2 for count in now)

    def forget_past(self, link):
        if (now := self._changes()) != self._at_connection:
            self._at_connection = now
            link.close()
