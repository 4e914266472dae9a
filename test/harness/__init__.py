"""Throwaway PostgreSQL servers with this checkout's extension, for tests, demos and benchmarks.

    with Server(max_connections=200) as server:        # builds, installs privately, starts
        db = server.create_database()                  # fresh, with the extension
        writer = db.create_role("eventloom_writer")    # a uniquely named login role
        conn = db.connect(user=writer)                 # psycopg, autocommit
        with raises_sqlstate("LM001") as raised:
            conn.execute("SELECT eventloom.append('s', 7, 'a', '{\\"type\\": \\"t\\"}')")
        raised.error.diag.message_detail
        db.value("SELECT count(*) FROM eventloom.events")    # one value, as superuser
        db.psql("\\\\dx")                                    # psql's output
        server.run("pg_dump", "-Fc", "-f", path, db.name)    # any client program

        server.kill(); server.start()                  # kill -9 of every process, then recovery
        standby = server.standby(synchronous=True)     # closed with its primary
        standby.connect(db.name); standby.promote()
        with PgBouncer(server) as pooler:
            pooler.connect(db.name, writer)

    Server(flush_delay=0.005)                          # slow storage; see set_flush_delay()
    Server(install(Variant(cflags="-DSOME_MACRO")))    # another build
    Server(install(pg_config=conda_pg_config(18)))     # another PostgreSQL

Everything lives in one temporary directory, which goes away with its servers however the program
ends. In test/cluster, use the fixtures `server`, `db` and `make_server` instead of Server().
"""

from .build import Variant
from .checks import raises_sqlstate, wait_until, wait_until_blocked
from .database import Connection, Database
from .installation import Installation, conda_pg_config, install
from .pgbouncer import PgBouncer
from .server import Server
from .workspace import BUILD, ROOT, HarnessError

__all__ = [
    "BUILD", "ROOT", "Connection", "Database", "HarnessError", "Installation", "PgBouncer",
    "Server", "Variant", "conda_pg_config", "install", "raises_sqlstate", "wait_until",
    "wait_until_blocked",
]
