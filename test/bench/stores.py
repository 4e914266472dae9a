"""The contenders: how each is installed, and its statements for appending and reading.

Statements take pgbench variables: :expected (0 for a new stream), :id (rising; the batch may use
the numbers that follow it), :type, and the payload as :data or, wrapped for eventloom, :events.
Payloads are parameters, so every store parses every one. Reads return the same eight fields.
"""

import abc
import copy
from typing import Iterable, TypeVar

from psycopg import sql

from harness import Database, Server
from harness.database import unique_name
from harness.npm import EMMETT_PACKAGE, MESSAGE_DB_PACKAGE, npm_package

EVENTLOOM = "eventloom"
MESSAGE_DB = "Message DB"
EMMETT = "Emmett"
FLOOR = "plain INSERT"

TENANT = "'tenant' || :tenant"
STREAM = "'order-' || :stream"

S = TypeVar("S", bound="Store")


class Store(abc.ABC):
    """An empty store in a database of its own, and the ordinary role that uses it."""

    name: str
    table: str

    def __init__(self, server: Server) -> None:
        self.database = server.create_database(extension=isinstance(self, (Eventloom, Floor)))
        self.user = self.install()
        self.loads = 0    # each load takes its own range of streams and ids

    @abc.abstractmethod
    def install(self) -> str:
        """Create the schema, and return the role."""

    @abc.abstractmethod
    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        """Appends `batch` events at an exact version. Tenant and stream are SQL expressions."""

    def create_tenants(self, names: Iterable[str]) -> None:
        """Only eventloom has to be told."""

    def count(self) -> int:
        return int(self.database.value(f"SELECT count(*) FROM {self.table}"))

    def clone(self: S) -> S:
        """The same contents in a new database. Copying files also makes a checkpoint."""
        clone = copy.copy(self)
        clone.database = Database(self.database.server, unique_name("trial"))
        self.database.server.postgres.execute(
            f"CREATE DATABASE {clone.database.name} TEMPLATE {self.database.name} "
            "STRATEGY file_copy")
        return clone

    def configure(self, setting: str, value: str) -> None:
        """Set a parameter for this database's later connections."""
        self.database.execute(sql.SQL("ALTER DATABASE {} SET {} = {}").format(
            sql.Identifier(self.database.name), sql.SQL(setting), value))


class ReadableStore(Store):
    """A store that is compared for reads too."""

    @abc.abstractmethod
    def read_stream(self) -> str:
        """Reads all of the stream :stream."""

    @abc.abstractmethod
    def read_log(self, page: int) -> str:
        """Reads a page of the log, after the position :after."""

    def prepare_for_reads(self) -> None:
        """Only Emmett needs something."""


def _uuid(number: str) -> str:
    """A rising UUID as text: as kind to an index as version 7, and cheaper to make."""
    return f"lpad(({number})::text, 32, '0')"


def _array(element: str, count: int, element_type: str) -> str:
    return f"ARRAY[{', '.join([element] * count)}]::{element_type}[]"


def _each_payload(batch: int) -> tuple[str, str, str]:
    """For a statement that handles one event a row: its payload, its position from 1, its FROM."""
    if batch == 1:
        return ":data::jsonb", "1", ""
    return "data", "i", f"FROM unnest({_array(':data', batch, 'jsonb')}) WITH ORDINALITY e(data, i)"


class Eventloom(ReadableStore):
    """Multi-tenant, as a service role under row-level security, with append ids."""

    name = EVENTLOOM
    table = "eventloom.events"
    FIELDS = "event_id, stream, type, stream_version, tenant_offset, data, metadata, recorded_at"

    def install(self) -> str:
        self.database.execute("SELECT eventloom.enable_multi_tenancy()")
        return self.database.create_role("eventloom_writer", "eventloom_service")

    def create_tenants(self, names: Iterable[str]) -> None:
        self.database.execute("SELECT eventloom.create_tenant(name) FROM unnest(%s::text[]) name",
                              [list(names)])

    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        return f"""SELECT stream_version FROM eventloom.append(eventloom.set_tenant({tenant}),
                       {stream}, :expected::bigint, {_uuid(':id::bigint')}, :events::jsonb)"""

    def read_stream(self) -> str:
        return f"""SELECT {self.FIELDS}
                   FROM eventloom.read_stream({STREAM}, tenant => eventloom.set_tenant({TENANT}))"""

    def read_log(self, page: int) -> str:
        return f"""SELECT {self.FIELDS} FROM eventloom.read_log(:after::bigint, {page},
                       tenant => eventloom.set_tenant({TENANT}))"""


class OnCommit(Eventloom):
    name = "append_on_commit"

    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        return f"""SELECT eventloom.append_on_commit({stream}, :expected::bigint,
                       {_uuid(':id::bigint')}, :events::jsonb, eventloom.set_tenant({tenant}))"""


class Floor(Store):
    """The cost of storing the row at all: eventloom's columns and indexes, and no other work."""

    name = FLOOR
    table = "floor_events"

    def install(self) -> str:
        user = self.database.create_role()
        self.database.execute(f"""CREATE TABLE floor_events (LIKE eventloom.events INCLUDING ALL);
                                  GRANT SELECT, INSERT ON floor_events TO {user}""")
        return user

    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        data, position, source = _each_payload(batch)
        return f"""INSERT INTO floor_events (tenant, stream, stream_version, tenant_offset,
                       event_id, type, data, metadata, tags, append_id, recorded_at,
                       append_position)
                   SELECT {tenant}, {stream}, :expected::bigint + {position},
                       :id::bigint + {position}, '0192f3a4-5b6c-7d8e-9fa0-b1c2d3e4f506', :type,
                       {data}, '{{}}', '{{}}', {_uuid(':id::bigint')}, now(), {position} {source}
                   RETURNING stream_version"""


class MessageDB(ReadableStore):
    """A tenant is a category, the unit that Message DB locks and orders. It has no batch call."""

    name = MESSAGE_DB
    table = "message_store.messages"

    def install(self) -> str:
        self.database.server.run(
            "bash", npm_package(MESSAGE_DB_PACKAGE) / "database/install.sh",
            env={"DATABASE_NAME": self.database.name, "CREATE_DATABASE": "off"})
        self.configure("search_path", "message_store")    # for VACUUM of its expression index
        return "message_store"

    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        data, position, source = _each_payload(batch)
        return f"""SELECT write_message({_uuid(f':id::bigint + {position}')},
                       {tenant} || '-' || {stream}, :type, {data}, NULL,
                       :expected::bigint + {position} - 2) {source}"""

    def read_stream(self) -> str:
        return f"SELECT * FROM get_stream_messages({TENANT} || '-' || {STREAM})"

    def read_log(self, page: int) -> str:
        return f"SELECT * FROM get_category_messages({TENANT}, :after::bigint + 1, {page})"


class Emmett(ReadableStore):
    """A tenant is a prefix of the stream's name: Emmett neither orders nor locks across streams."""

    name = EMMETT
    table = "emt_messages"
    FIELDS = """message_id, stream_id, message_type, stream_position, global_position,
                message_data, message_metadata, created"""
    # Its default partition. The colon is escaped, or pgbench would see a variable.
    PARTITION = r"E'emt\072default'"
    MIGRATE = """import { getPostgreSQLEventStore } from '@event-driven-io/emmett-postgresql';
                 const store = getPostgreSQLEventStore(process.env.STORE_URL);
                 await store.schema.migrate();
                 await store.close();"""

    def install(self) -> str:
        server = self.database.server
        url = f"postgresql://postgres@localhost:{server.port}/{self.database.name}"
        server.run("node", "--input-type=module", input=self.MIGRATE,
                   cwd=npm_package(EMMETT_PACKAGE), env={"STORE_URL": f"{url}?host={server.host}"})
        user = self.database.create_role()
        self.database.execute(f"""GRANT ALL ON ALL TABLES IN SCHEMA public TO {user};
                                  GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {user}""")
        return user

    def prepare_for_reads(self) -> None:
        self.database.execute("CREATE INDEX ON emt_messages (global_position)")

    def append(self, batch: int, tenant: str = TENANT, stream: str = STREAM) -> str:
        # Emmett does not index message ids, so the events of a batch can share one.
        return f"""SELECT next_stream_position FROM emt_append_to_stream(
                       array_fill({_uuid(':id::bigint')}, ARRAY[{batch}]),
                       {_array(':data', batch, 'jsonb')}, {_array("'{}'", batch, 'jsonb')},
                       {_array("'1'", batch, 'text')}, array_fill(:type::text, ARRAY[{batch}]),
                       {_array("'E'", batch, 'text')}, {tenant} || '-' || {stream}, 'order',
                       :expected::bigint, {self.PARTITION})"""

    def read_stream(self) -> str:
        return f"""SELECT {self.FIELDS} FROM emt_messages
                   WHERE stream_id = {TENANT} || '-' || {STREAM} AND partition = {self.PARTITION}
                       AND NOT is_archived
                   ORDER BY stream_position"""

    def read_log(self, page: int) -> str:
        return f"""SELECT {self.FIELDS} FROM emt_messages
                   WHERE partition = {self.PARTITION} AND NOT is_archived
                       AND transaction_id < pg_snapshot_xmin(pg_current_snapshot())
                       AND global_position > :after
                   ORDER BY global_position LIMIT {page}"""


ALL_STORES: tuple[type[Store], ...] = (Eventloom, MessageDB, Emmett, Floor)
