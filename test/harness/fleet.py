"""A routing database with eventloom_router, and the servers that it places tenants on."""

import shutil
from typing import Any

from psycopg import sql

from .database import Connection, Database, unique_name
from .installation import install
from .server import Server

# The roles behind the user mappings. The passwords need every kind of quoting.
ADMINISTRATOR, SERVICE = "router_admin", "router_service"
PASSWORDS = {ADMINISTRATOR: r"ad min's \pass", SERVICE: r"ser vice's \pass"}

# An ordinary role on each target server, for the tables and projections that migrations create.
OWNER = "schema_owner"

# Moves use logical replication. PostgreSQL 15 starts one subscription in each retry interval.
REPLICATING: dict[str, Any] = {
    "wal_level": "logical", "max_wal_senders": 10, "max_replication_slots": 10,
    "wal_retrieve_retry_interval": "50ms"}


def as_owner(statements: str) -> str:
    """A migration that runs the statements as that role."""
    return f"GRANT CREATE ON SCHEMA public TO {OWNER}; SET LOCAL ROLE {OWNER}; {statements}"


def router_is_available() -> bool:
    return install().has_extension("dblink")


def old_router_is_available() -> bool:
    """eventloom_router 0.1.0 needs PL/Proxy as well."""
    return router_is_available() and install().has_extension("plproxy")


def target_server(**settings: Any) -> Server:
    """A server that asks the router's two roles for their passwords on its loopback port."""
    server = Server(start=False, **{**REPLICATING, **settings})
    rules = server.data / "pg_hba.conf"
    rules.write_text(f"host all {ADMINISTRATOR},{SERVICE} 127.0.0.1/32 scram-sha-256\n"
                     + rules.read_text())
    shutil.chown(rules, server.data.stat().st_uid)
    server.start()
    for role, kind in ((ADMINISTRATOR, "SUPERUSER"), (SERVICE, "NOSUPERUSER")):
        server.postgres.execute(sql.SQL("CREATE ROLE {} LOGIN {} PASSWORD {}").format(
            sql.Identifier(role), sql.SQL(kind), PASSWORDS[role]))
    server.postgres.execute(
        f"CREATE ROLE eventloom_admin; CREATE ROLE {OWNER} IN ROLE eventloom_admin")
    return server


class Fleet:
    """A routing database on `home`, by default a fresh one. Keywords are target servers."""

    def __init__(self, home: Server, router: Database | None = None, /, **targets: Server) -> None:
        self.targets: dict[str, Server] = {}
        self.router = router or home.create_database()
        self.router.execute("CREATE EXTENSION eventloom_router CASCADE")
        self.admin_role = self.router.create_role("eventloom_admin")
        self.app_role = self.router.create_role("eventloom_writer", "eventloom_service")
        self.admin = self.router.connect(self.admin_role)
        for name, server in targets.items():
            self.add_server(name, server)

    def add_server(self, name: str, server: Server) -> None:
        self.targets[name] = server
        self.define_server(name, server.port, server.settings["listen_addresses"] or server.host)
        self.router.execute("SELECT eventloom_router.add_server(%s, 20, 4)", [name])

    def define_server(self, name: str, port: int, host: str = "127.0.0.1") -> None:
        server = sql.Identifier(name)
        self.router.execute(sql.SQL(
            "CREATE SERVER {} FOREIGN DATA WRAPPER dblink_fdw "
            "OPTIONS (host {}, port {}, dbname 'postgres')").format(server, host, str(port)))
        for local, remote in (("eventloom_admin", ADMINISTRATOR), ("eventloom_service", SERVICE)):
            self.router.execute(
                sql.SQL("CREATE USER MAPPING FOR {} SERVER {} OPTIONS (user {}, password {})")
                .format(sql.Identifier(local), server, remote, PASSWORDS[remote]))

    def add_shard(self, shard: str, server: str) -> Database:
        dbname = unique_name(shard)
        self.admin.execute("SELECT eventloom_router.add_shard(%s, %s, %s)", [shard, server, dbname])
        return Database(self.targets[server], dbname)

    def create_tenant(self, tenant: str, shard: str | None = None) -> None:
        self.admin.execute("CALL eventloom_router.create_tenant(%s, %s)", [tenant, shard])

    def provision_tenant(self, tenant: str, server: str) -> Database:
        self.admin.execute("CALL eventloom_router.provision_tenant(%s, %s)", [tenant, server])
        return self.database_of(tenant)

    def database(self, name: str) -> Database:
        [(server, dbname)] = self.router.execute(
            "SELECT server, dbname FROM eventloom_router.databases WHERE database = %s", [name])
        return Database(self.targets[server], dbname)

    def database_of(self, tenant: str) -> Database:
        return self.database(self.router.value(
            "SELECT database FROM eventloom_router.placements WHERE tenant = %s", [tenant]))

    def client(self, tenant: str) -> Connection:
        """A connection of the application to the router, scoped to a tenant."""
        conn = self.router.connect(self.app_role)
        conn.execute("SELECT set_config('eventloom.tenant', %s, false)", [tenant])
        return conn
