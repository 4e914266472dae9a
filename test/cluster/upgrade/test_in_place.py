"""The release's store under the new files, before and after ALTER EXTENSION eventloom UPDATE."""

import pytest

from harness import Database, raises_sqlstate, release, wait_until

from . import old_store, user_objects
from .old_store import Original
from .versions import catalog, require_same_lines, update, version

pytestmark = pytest.mark.slow


@pytest.fixture
def store(old_server):
    return old_store.create(old_server)


def test_the_update_keeps_everything(store):
    original = Original.of(store)
    release.install_checkout_over(store.server.installation)
    original.check_reads(store)
    update(store)
    original.check_reads(store)
    old_store.check_writes(store)
    user_objects.check_additions_to_our_tables(store)


def test_the_release_reads_what_the_new_library_writes_before_the_update(store):
    old = store.connect("clerk")
    old.execute("SELECT eventloom.head_offset()")
    release.install_checkout_over(store.server.installation)
    old_store.check_writes(store)
    user_objects.check_additions_to_our_tables(store)
    assert version(store) == release.VERSION and release.holds_replaced_library(old)
    for query in old_store.READS:
        assert old.execute(query).fetchall() == store.execute(query, user="clerk"), query


def test_a_session_with_the_old_library_cannot_update(store):
    old = store.connect(options="-c eventloom.tenant=acme")
    old.execute("SELECT eventloom.head_offset()")
    original, definitions = Original.of(store), catalog(store)
    release.install_checkout_over(store.server.installation)
    with raises_sqlstate("55000") as raised:
        old.execute("ALTER EXTENSION eventloom UPDATE")
    assert raised.error.diag.message_hint
    require_same_lines(catalog(store), definitions)
    original.check_reads(store)
    assert old.execute("SELECT eventloom.stream_version('order-1')").fetchone() == (2,)
    update(store)


def test_a_standby_serves_before_and_after_the_update(store):
    primary = store.server
    copy, original = Database(primary.standby(), store.name), Original.of(store)
    release.install_checkout_over(primary.installation)
    original.check_reads(copy)
    survivor = copy.connect("clerk")
    log = survivor.execute("TABLE own.log").fetchall()

    update(store)
    primary.wait_for_replay(copy.server)
    assert version(copy) == version(store)
    original.check_reads(copy)
    assert survivor.execute("TABLE own.log").fetchall() == log
    primary.kill()
    copy.server.promote()
    old_store.check_writes(copy)


def test_workers_serve_before_and_after_the_update(store):
    def append_and_wait():
        """Nothing else runs the projections."""
        head = old_store.sample().append(store, "order-1")
        wait_until(lambda: store.value("SELECT eventloom.checkpoint('async', 1)", user="clerk")
                   == head, "a worker to handle the event")
        old_store.sample().check_projections(store, head)

    server = store.server
    release.install_checkout_over(server.installation)
    server.restart(shared_preload_libraries="eventloom")
    restarted = len(server.log_text())
    append_and_wait()
    update(store)
    append_and_wait()
    assert "ERROR" not in server.log_text()[restarted:]
