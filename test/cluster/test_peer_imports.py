"""The views of docs/moving-in.md, on stores that their own packages installed and filled."""

import json
import re
import shutil
import uuid

import pytest

from harness import ROOT, raises_sqlstate
from harness.npm import EMMETT_PACKAGE, MESSAGE_DB_PACKAGE, npm_package

needs_npm = pytest.mark.skipif(shutil.which("npm") is None, reason="npm is not installed")

LOG = "SELECT stream, stream_version, type, data FROM eventloom.read_log()"

EMMETT_APPENDS = """
    import { getPostgreSQLEventStore } from '@event-driven-io/emmett-postgresql';
    const store = getPostgreSQLEventStore(process.env.STORE_URL);
    await store.schema.migrate();
    for (const [stream, events] of JSON.parse(process.env.APPENDS))
        await store.appendToStream(stream, events);
    await store.close();"""


def create_documented_view(db, name):
    page = (ROOT / "docs/moving-in.md").read_text()
    db.execute(re.search(rf"CREATE VIEW public\.{name} AS.*?;", page, re.DOTALL)[0])


def import_from(db, view):
    return db.value("SELECT eventloom.import_events('default', %s)", [view])


@pytest.mark.slow
@needs_npm
def test_message_db(db):
    db.server.run("bash", npm_package(MESSAGE_DB_PACKAGE) / "database/install.sh",
                  env={"DATABASE_NAME": db.name, "CREATE_DATABASE": "off"})
    create_documented_view(db, "from_message_db")
    db.execute(f"ALTER DATABASE {db.name} SET timezone = 'Asia/Tokyo'")
    old = db.connect(options="-c search_path=message_store")

    def write(stream, kind, data, metadata=None):
        event_id = uuid.uuid4()
        old.execute("SELECT write_message(%s, %s, %s, %s, %s)",
                    [str(event_id), stream, kind, data, metadata])
        return event_id

    first = write("order-1", "Placed", '{"n": 1}', '{"trace": "t"}')
    with old.transaction(force_rollback=True):
        write("order-1", "RolledBack", "{}")
    write("order-2", "Placed", None)
    assert import_from(db, "from_message_db") == 2
    write("order-1", "Paid", '{"note": "é \\\\ \\" \\n"}')
    assert import_from(db, "from_message_db") == 1

    assert db.execute(LOG) == [("order-1", 1, "Placed", {"n": 1}), ("order-2", 1, "Placed", {}),
                               ("order-1", 2, "Paid", {"note": 'é \\ " \n'})]
    assert db.execute("""SELECT event_id, metadata, age(now(), recorded_at) BETWEEN '0' AND '1 h'
                         FROM eventloom.read_log(max_count => 1)""") == [
        (first, {"trace": "t"}, True)]
    assert db.value("SELECT array_agg(eventloom.imported_offset(p)) FROM generate_series(0, 4) p"
                    ) == [0, 1, 1, 2, 3]


@pytest.mark.slow
@needs_npm
def test_emmett(db):
    def append(*appends):
        url = f"postgresql://postgres@localhost:{db.server.port}/{db.name}?host={db.server.host}"
        db.server.run("node", "--input-type=module", input=EMMETT_APPENDS,
                      cwd=npm_package(EMMETT_PACKAGE),
                      env={"STORE_URL": url, "APPENDS": json.dumps(appends)})

    append(("cart-1", [{"type": "Opened", "data": {"n": 1}}, {"type": "Added", "data": {"n": 2}}]),
           ("cart-2", [{"type": "Opened", "data": {"n": 3}, "metadata": {"trace": "t"}}]))
    create_documented_view(db, "from_emmett")
    assert import_from(db, "from_emmett") == 3
    append(("cart-1", [{"type": "Paid", "data": {}}]))
    assert import_from(db, "from_emmett") == 1

    assert db.execute(LOG) == [("cart-1", 1, "Opened", {"n": 1}), ("cart-1", 2, "Added", {"n": 2}),
                               ("cart-2", 1, "Opened", {"n": 3}), ("cart-1", 3, "Paid", {})]
    assert db.execute("SELECT event_id::text, metadata, recorded_at FROM eventloom.read_log()") == (
        db.execute("SELECT message_id, message_metadata, created FROM emt_messages "
                   "ORDER BY global_position"))


@pytest.mark.slow
@pytest.mark.parametrize("skipping", [False, True], ids=["plain", "with skipping enabled"])
def test_marten(db, skipping):
    db.execute("""
        CREATE TABLE mt_events (seq_id bigint, stream_id varchar, version bigint, type varchar(500),
            tenant_id varchar DEFAULT '*DEFAULT*', data jsonb DEFAULT '1',
            id uuid DEFAULT gen_random_uuid(), "timestamp" timestamptz DEFAULT now(),
            is_archived boolean DEFAULT false);
        INSERT INTO mt_events VALUES (1, 'a', 1, 'opened'), (3, 'mt_tombstone', 1, 'tombstone'),
            (4, 'a', 2, 'wrong'), (7, 'b', 3, 'summary'), (8, 'b', 4, 'paid'), (9, 'a', 3, 'paid');
        INSERT INTO mt_events VALUES (2, 'a', 1, 'opened', 'other')""")
    if skipping:
        db.execute("""ALTER TABLE mt_events ADD is_skipped boolean DEFAULT false;
                      UPDATE mt_events SET is_skipped = type = 'wrong'""")
    create_documented_view(db, "from_marten")
    import_from(db, "from_marten")
    db.execute("""INSERT INTO mt_events VALUES (10, 'b', 5, 'sent');
                  UPDATE mt_events SET is_archived = true WHERE stream_id = 'a'""")
    assert import_from(db, "from_marten") == 1
    assert sorted(db.execute(LOG)) == [
        ("a", 1, "opened", 1), ("a", 2, *(("marten_skipped", {}) if skipping else ("wrong", 1))),
        ("a", 3, "paid", 1), ("a", 4, "$closed", {}),
        ("b", 1, "marten_compacted", {}), ("b", 2, "marten_compacted", {}), ("b", 3, "summary", 1),
        ("b", 4, "paid", 1), ("b", 5, "sent", 1)]

    db.execute("INSERT INTO mt_events VALUES (11, 'b', 7, 'after_a_gap')")
    with raises_sqlstate("22023", "source_version"):
        import_from(db, "from_marten")
