"""A later release can give a function more arguments, as extension/README.md describes."""

from harness import raises_sqlstate

WIDER = """
    CREATE DOMAIN later_text AS text;
    CREATE FUNCTION eventloom.stream_version(stream later_text, tenant text DEFAULT NULL,
                                             added text DEFAULT NULL) RETURNS bigint
        LANGUAGE c STABLE AS '$libdir/eventloom', 'eventloom_stream_version'"""


def test_old_calls_and_the_tenant_argument_keep_their_meaning(db):
    db.execute("""SELECT eventloom.append('s', 'any', NULL, '{"type": "A"}');
                  CREATE VIEW kept AS SELECT eventloom.stream_version('s')""")
    db.execute(WIDER)
    for arguments in ("'s'", "'s'::varchar", "'s', 'default'", "stream => 's'", "'s', NULL, 'x'",
                      "'s', added => 'x'"):
        assert db.value(f"SELECT eventloom.stream_version({arguments})") == 1
    assert db.value("TABLE kept") == 1
    with raises_sqlstate("LM004"):
        db.execute("SELECT eventloom.stream_version('s', 'other', 'default')")
