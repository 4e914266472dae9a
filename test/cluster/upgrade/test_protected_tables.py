"""Tables that the release protected are guarded after the update."""

import pytest

from harness import raises_sqlstate, release

from .versions import install_version, update


@pytest.mark.slow
def test_the_update_guards_old_tables_and_leaves_old_sessions_their_ddl(old_server):
    db = install_version(old_server, ["eventloom"])
    owner = db.create_role("eventloom_admin")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {owner}")
    old, warnings = db.connect(owner), []
    old.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    old.execute("""CREATE TABLE notes (tenant text); INSERT INTO notes VALUES ('default'), ('b');
                   SELECT eventloom.protect_table('notes')""")
    release.install_checkout_over(old_server.installation)
    with old.transaction():
        old.execute("LOCK notes")
        update(db)
    # Left out: these call the library directly, and so fail in a session that has the old one.
    db.execute("""ALTER EVENT TRIGGER eventloom_capture_before DISABLE;
                  ALTER EVENT TRIGGER eventloom_capture_after DISABLE""")

    old.execute("ALTER TABLE notes ADD body text")
    with old.transaction(force_rollback=True):
        old.execute("ALTER TABLE notes NO FORCE ROW LEVEL SECURITY")
    assert warnings == ["protected table public.notes is exposed: row-level security is not forced"]
    with raises_sqlstate("55000", "lacks the library"):
        old.execute("DROP EXTENSION eventloom CASCADE")

    db.execute("DROP EXTENSION eventloom CASCADE")
    assert old.execute("TABLE notes").fetchall() == []
