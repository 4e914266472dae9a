"""The fence holds for a table that 0.1.0 protected, before the update and after it."""

import pytest

from harness import raises_sqlstate, release


@pytest.mark.slow
def test_a_table_that_the_release_protected_refuses_deletes(old_server):
    db = old_server.create_database()
    app = db.create_role("eventloom_service")
    db.execute(f"""
        SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a');
        CREATE TABLE notes (tenant text); GRANT SELECT, DELETE ON notes TO {app};
        INSERT INTO notes VALUES ('a');
        SELECT eventloom.protect_table('notes'), eventloom._fence('a')""")
    release.install_checkout_over(old_server.installation)

    for step in ["SELECT", "ALTER EXTENSION eventloom UPDATE"]:
        db.connect().execute(step)
        service = db.connect(app, options="-c eventloom.tenant=a")
        with raises_sqlstate("LM005", "moved"):
            service.execute("DELETE FROM notes")
        assert service.execute("TABLE notes").fetchall() == [("a",)]
