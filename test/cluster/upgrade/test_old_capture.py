"""A table that 0.1.0 captured, beside queued appends and metadata."""

import pytest

from harness import release

from .versions import update

CAPTURE = "SELECT eventloom.capture_table('users', 'user-', 'org')"
WRITE = """
    SELECT eventloom.set_metadata('{{"at": "write"}}');
    INSERT INTO users VALUES ('a', {0});
    SELECT eventloom.append_on_commit('s', 'any', {0}, '{{"type": "T"}}',
                                      eventloom.set_tenant('a'));
    SELECT eventloom.set_metadata('{{"at": "commit"}}')"""


@pytest.mark.slow
def test_it_has_the_metadata_of_the_commit_until_it_is_captured_again(old_server):
    db = old_server.create_database()
    app = db.create_role("eventloom_writer", "eventloom_service")
    db.execute(f"""SELECT eventloom.enable_multi_tenancy(), eventloom.create_tenant('a');
                   CREATE TABLE users (org text, id int PRIMARY KEY);
                   GRANT INSERT ON users TO {app}; {CAPTURE}""")
    release.install_checkout_over(old_server.installation)
    update(db)
    db.execute(WRITE.format(1), user=app)
    db.execute(CAPTURE)
    db.execute(WRITE.format(2), user=app)
    assert db.execute("""SELECT stream, metadata ->> 'at' FROM eventloom.events
                         ORDER BY tenant_offset""") == [
        ("s", "write"), ("user-1", "commit"), ("s", "write"), ("user-2", "write")]
