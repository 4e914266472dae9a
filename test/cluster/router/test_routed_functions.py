"""Each data function is routed or listed as local, and routed calls pass arguments by name."""

from harness import raises_sqlstate

UNDECIDED = """
    SELECT p.proname FROM pg_proc p, aclexplode(p.proacl) a
    WHERE p.pronamespace = 'eventloom'::regnamespace AND p.proname !~ '^_'
      AND a.grantee IN ('eventloom_reader'::regrole, 'eventloom_writer'::regrole)
      AND p.proname NOT IN (SELECT name FROM eventloom_router._data_functions
                            WHERE routing = 'local')
      AND NOT EXISTS (SELECT FROM pg_proc r, aclexplode(r.proacl) b
                      WHERE r.pronamespace = 'eventloom_router'::regnamespace
                        AND (r.proname, r.proargtypes, r.proargnames, b.grantee)
                          = (p.proname, p.proargtypes, p.proargnames, a.grantee))"""


def test_every_data_function_is_routed_or_listed_as_local(fleet):
    assert fleet.router.execute(UNDECIDED) == []
    fleet.router.execute("""CREATE FUNCTION eventloom.newer(tenant text) RETURNS int RETURN 1;
                            GRANT EXECUTE ON FUNCTION eventloom.newer TO eventloom_reader""")
    assert fleet.router.execute(UNDECIDED) == [("newer",)]


def test_arguments_are_passed_by_name(fleet):
    shard = fleet.add_shard("one", "east")
    fleet.create_tenant("acme")
    shard.execute("""
        ALTER FUNCTION eventloom.stream_version RENAME TO _stream_version;
        CREATE FUNCTION eventloom.stream_version(added int DEFAULT 100, tenant text DEFAULT NULL,
                                                 stream text DEFAULT NULL) RETURNS bigint
            RETURN added + eventloom._stream_version(stream, tenant)""")
    client = fleet.client("acme")
    client.execute("""SELECT eventloom_router.append('s', 'any', NULL, '{"type": "A"}')""")
    assert client.execute("SELECT eventloom_router.stream_version('s')").fetchone() == (101,)


def test_metadata_is_passed_on_and_an_append_cannot_wait_for_the_commit(fleet):
    fleet.add_shard("one", "east")
    fleet.create_tenant("acme")
    client = fleet.client("acme")
    append = """SELECT eventloom_router.append('s', 'any', {}, '{{"type": "A"}}')"""
    client.execute(f"""{append.format(1)} FROM eventloom.set_metadata('{{"user": "é"}}')""")
    client.execute(append.format(2))
    assert [client.execute("SELECT metadata FROM eventloom_router.read_append(%s)", [n]).fetchall()
            for n in (1, 2, 3)] == [[({"user": "é"},)], [({},)], []]
    with raises_sqlstate("0A000", "locate()"):
        client.execute(append.format(3).replace("append", "append_on_commit"))
