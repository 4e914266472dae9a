"""The archive beside what users have added, in other places, and with unusual payloads."""

import psycopg
import pytest

from harness import Database, raises_sqlstate
from harness.workspace import workspace

from .store import ARCHIVE, MAINTAIN, UNARCHIVE, column, rows, value

HEAR = """
    CREATE TABLE heard (operation text, tenant_offset bigint, transaction xid8);
    GRANT ALL ON heard TO PUBLIC;
    CREATE FUNCTION hear() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
        INSERT INTO public.heard VALUES (TG_OP, coalesce(OLD.tenant_offset, NEW.tenant_offset),
                                         pg_current_xact_id());
        RETURN NULL; END$$;
    CREATE TRIGGER hear AFTER INSERT OR DELETE ON eventloom.events
        FOR EACH ROW EXECUTE FUNCTION hear()"""
DIGEST = "SELECT md5(e::text) FROM read_log(0, NULL) e"


def test_triggers_hear_of_expiry_but_not_of_archiving(store):
    store.fill(10)
    store.db.execute(HEAR)
    store.archive()
    store.admin.execute(UNARCHIVE)
    assert store.db.execute("TABLE heard") == []
    store.keep(1)
    store.admin.execute("SELECT set_archiving('0', 'a')")
    store.admin.execute(MAINTAIN)
    assert store.in_table() == 0
    assert store.db.execute("SELECT operation, tenant_offset FROM heard ORDER BY 2") == [
        ("DELETE", n) for n in range(1, 6)]


@pytest.mark.parametrize("call", [ARCHIVE, MAINTAIN])
def test_a_trigger_that_keeps_rows_is_an_error(store, call):
    store.fill(10)
    store.keep(1)
    store.db.execute("""
        CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER veto BEFORE DELETE ON eventloom.events FOR EACH ROW EXECUTE FUNCTION veto();
        ALTER TABLE eventloom.events ENABLE ALWAYS TRIGGER veto""")
    store.admin.execute("SET statement_timeout = '5s'")
    with raises_sqlstate("LM009", "trigger"):
        store.admin.execute(call)
    assert store.offsets() == list(range(1, 11))


@pytest.mark.parametrize("name, addition", [
    ("refers", """CREATE TABLE notes (tenant text, at bigint,
                      CONSTRAINT refers FOREIGN KEY (tenant, at) REFERENCES eventloom.events)"""),
    ("one_id", "CREATE UNIQUE INDEX one_id ON eventloom.events (event_id)")])
def test_what_would_not_follow_the_events_is_refused(store, name, addition):
    store.fill(10)
    store.admin.execute("SELECT set_archiving('0', 'a')")
    store.db.execute(addition)
    for call in (ARCHIVE, MAINTAIN, "SELECT set_archiving('1 day')"):
        with raises_sqlstate("LM009", name):
            store.admin.execute(call)
    assert store.in_table() == 10


@pytest.mark.parametrize("action", ["NO ACTION", "CASCADE", "NO ACTION INITIALLY DEFERRED"])
def test_expiry_obeys_a_foreign_key(store, action):
    for tenant in "ac":
        store.fill(10, tenant)
        store.keep(1, tenant)
    store.db.execute(f"""
        CREATE TABLE notes (tenant text, at bigint,
            FOREIGN KEY (tenant, at) REFERENCES eventloom.events ON DELETE {action});
        INSERT INTO notes VALUES ('a', 1), ('a', 10)""")
    if action == "CASCADE":
        store.admin.execute(MAINTAIN)
        assert (store.db.value("SELECT at FROM notes"), store.in_table()) == (10, 5)
    else:
        with raises_sqlstate("23503"):
            store.admin.execute(MAINTAIN)
        assert store.in_table() == 10
    assert store.in_table("c") == 5


def test_a_plain_index_is_no_obstacle(store):
    store.fill(10)
    store.db.execute("CREATE INDEX ON eventloom.events USING gin (data)")
    store.archive()
    assert store.in_table() == 0


def test_another_tablespace(store):
    store.fill(300)
    before = store.log()
    store.archive(100)
    assert value(store.writer, "SELECT count(*) FROM read_stream('s1')") == 60
    store.db.execute(f"CREATE TABLESPACE archive LOCATION '{workspace().daemon_directory('cold')}'")
    for table in ("archive_segments", "archive_keys"):
        store.db.execute(f"""ALTER TABLE eventloom.{table} SET TABLESPACE archive;
                             ALTER INDEX eventloom.{table}_pkey SET TABLESPACE archive""")
    size = store.db.value("SELECT pg_tablespace_size('archive')")
    store.archive()
    assert store.db.value("SELECT pg_tablespace_size('archive')") > size
    assert value(store.writer, "SELECT count(*) FROM read_stream('s1')") == 60
    assert (store.log(), store.in_table()) == (before, 0)


def copy_of(db, encoding):
    name = f"{db.name}_{encoding.lower()}"
    db.server.postgres.execute(
        f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding} LOCALE 'C'")
    copy = Database(db.server, name)
    copy.psql(db.server.run("pg_dump", "--encoding=UTF8", db.name).stdout)
    return copy


@pytest.mark.slow
def test_a_dump_restored_in_another_encoding(store):
    append = """
        SELECT was_idempotent_replay FROM append('café', 'any', %s::text, '{"type": "Geöffnet",
            "data": {"ééé": "ß", "abcd": 1.50}, "metadata": {"à": 1}, "tags": ["thé"]}')"""
    reads = """SELECT (SELECT count(*) FROM read_stream('café') WHERE data ->> 'ééé' = 'ß'),
                      (SELECT count(*) FROM read_query('{"tags": ["thé"], "types": ["Geöffnet"]}')
                       WHERE metadata ? 'à' AND data ->> 'abcd' = '1.50')"""
    store.writer.execute(append, ["nº1"])
    store.archive()
    source = store.db
    for count, encoding in enumerate(["LATIN1", "UTF8"], 1):
        source = copy_of(source, encoding)
        writer, admin = store.connect(db=source), store.connect(store.admin_role, db=source)
        assert rows(writer, reads) == [(count, count)]
        assert value(writer, append, ["nº1"]) and not value(writer, append, [f"nº{count + 1}"])
        admin.execute(ARCHIVE)
        assert rows(writer, reads) == [(count + 1, count + 1)]
    admin.execute(UNARCHIVE)
    assert rows(writer, reads) == [(3, 3)]
    assert source.value("SELECT count(*) FROM eventloom.archive_keys") == 0


@pytest.mark.parametrize("megabytes", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_huge_payloads(store, megabytes):
    for size in (1, megabytes << 20, 1, 3 << 20, 3 << 20, 1):
        store.writer.execute("""SELECT append('s', 'any', NULL, jsonb_build_object(
                                    'type', 'T', 'data', repeat('x', %s)))""", [size])
    before = column(store.writer, DIGEST)
    store.archive()
    assert store.db.execute("SELECT events FROM eventloom.archive_segments ORDER BY last_offset"
                            ) == [(2,), (3,), (1,)]
    assert column(store.writer, DIGEST) == before
    store.admin.execute(UNARCHIVE)
    assert column(store.writer, DIGEST) == before


@pytest.mark.parametrize("field", ["data", "metadata"])
@pytest.mark.parametrize("streams", [1, 10])
def test_a_step_of_expiry_holds_few_large_payloads(store, field, streams):
    """They compress to almost nothing, and each stream begins with a small one."""
    store.writer.execute("""
        SELECT count(*) FROM generate_series(0, 29) n, append('s' || n %% %(streams)s, 'any', NULL,
            jsonb_build_object('type', 'T', %(field)s::text, jsonb_build_object(
                'text', repeat('x', CASE WHEN n < 10 THEN 1 ELSE 1000000 END))))
        """, {"streams": streams, "field": field})
    store.db.execute(HEAR)
    store.keep(0)
    store.admin.execute(MAINTAIN)
    assert store.offsets() == []
    assert store.db.value("""SELECT count(*) FROM heard WHERE tenant_offset > 10
                             GROUP BY transaction ORDER BY 1 DESC LIMIT 1""") <= 13


@pytest.mark.parametrize("opening, closing", [("[", "]"), ('{"k":', "}")])
def test_the_deepest_payload_that_can_be_appended(store, opening, closing):
    depth = 0
    for step in (2 ** n for n in range(16, -1, -1)):
        nested = opening * (depth + step) + "1" + closing * (depth + step)
        try:
            store.writer.execute("SELECT append('s', 'any', NULL, %s::jsonb)",
                                 [f'{{"type": "T", "data": {nested}}}'])
            depth += step
        except (psycopg.errors.StatementTooComplex, psycopg.errors.ProgramLimitExceeded):
            pass
    before = column(store.writer, DIGEST)
    assert depth >= 100
    store.archive()
    assert (column(store.writer, DIGEST), store.in_table()) == (before, 0)
    store.admin.execute(UNARCHIVE)
    assert column(store.writer, DIGEST) == before
