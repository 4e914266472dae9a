"""Tables that the release protected are guarded after the update."""

import pytest

from harness import raises_sqlstate, release

from .versions import install_version, update


@pytest.mark.slow
def test_the_update_guards_old_tables_and_old_sessions_cannot_expose_them(old_server):
    db = install_version(old_server, ["eventloom"])
    owner = db.create_role("eventloom_admin")
    db.execute(f"GRANT CREATE ON SCHEMA public TO {owner}")
    old, warnings = db.connect(owner), []
    old.execute("""CREATE TABLE notes (tenant text); INSERT INTO notes VALUES ('default'), ('b');
                   SELECT eventloom.protect_table('notes')""")
    release.install_checkout_over(old_server.installation)
    with old.transaction():
        old.execute("LOCK notes")
        update(db)
    expose = "ALTER TABLE notes NO FORCE ROW LEVEL SECURITY"
    with raises_sqlstate("42883", "could not find function"):
        old.execute(expose)
    new = db.connect(owner)
    new.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    with new.transaction(force_rollback=True):
        new.execute(expose)
    assert warnings == ["protected table public.notes is exposed: row-level security is not forced"]
    with raises_sqlstate("55000", "lacks the library"):
        old.execute("DROP EXTENSION eventloom CASCADE")

    db.execute("DROP EXTENSION eventloom CASCADE")
    assert old.execute("TABLE notes").fetchall() == []
