"""What each public routine and view may grow with. Every one needs a case here.

A case is constant in each dimension of store.Size, but for those in which its job is `linear`: it
has that much input or result, or must look at each. Its memory is constant even then, but for those
in which it `holds` something for each.
"""

from dataclasses import dataclass

from .store import CONSUMER


@dataclass(frozen=True)
class Case:
    """The statement runs after `before`, which is not counted. Both are rolled back, unless
    the statement is a CALL. In both, NEW stands for a name that has not been used.
    """

    statement: str
    linear: str = ""
    holds: str = ""
    before: str = ""
    batch_memory: int = 0    # bytes for a batch of fixed size, which a small store does not fill
    prepared: bool = False   # before the rollback, so that the work of a commit counts too


def rows_of(source, **details):
    return Case(f"SELECT count(s.*) FROM {source} s", **details)


def call(function, **details):
    return Case(f"SELECT {function}", **details)


def leaving(contents):
    return f"""SELECT create_tenant('NEW'); {contents};
               SELECT suspend_tenant('NEW'), decide_retention('NEW', 'delete', 'left')"""


ONE = "batch(1, 'Common', 'common')"
LOG = "events tags"    # the whole log of `big`, with its tags
PROTECT = "SELECT protect_table('plain')"

APPEND = rows_of(f"append('long', 'any', 'second', {ONE})")
RARE_TYPE = rows_of("""read_query('[{"types": ["Rare"]}]')""", linear="events")
RARE_TYPE_COMMON_TAG = rows_of("""read_query('[{"types": ["Rare"], "tags": ["common"]}]')""",
                               linear="events")
COMMON_TAG = rows_of("""read_query('[{"tags": ["common"]}]')""", linear="events")
ABSENT_TAGS = """(SELECT jsonb_agg(jsonb_build_object('tags', ARRAY['absent-' || n]))
                  FROM generate_series(1, 999) n)"""
STATUS_OF_ONE = rows_of("(SELECT * FROM projection_status WHERE tenant = 'small')")
DELETION = Case("CALL delete_tenant('NEW')", before=leaving("CALL add_rows('NEW')"),
                linear="tables", holds="tables")

NEWS = f"SELECT append('short', 'any', NULL, {ONE})"
CLAIMED = f"{NEWS}; SELECT claim_one('couriers')"
TOKEN = "current_setting('claimed.token')::bigint"

UPCASTER = "SELECT create_upcaster('Common', 'Current', 'wrap')"
RULE = "SELECT define_event_type('Common', '$ > 0'), require_event_types(true)"

EXPIRY = "SELECT set_expiry('s', max_count => 1)"


def imported(source):
    return f"SELECT create_tenant('NEW'), import_events('NEW', '{source}')"


CASES = [
    # Appends
    APPEND,
    rows_of(f"append('new', 0, NULL, {ONE})"),
    rows_of("append('short', 0, 'first', batch(10, 'Rare', 'common', 'rare'))"),
    rows_of(f"append('short', 10, NULL, {ONE})"),
    rows_of(f"""append_many('many', jsonb_build_array(
                jsonb_build_object('stream', 'long', 'expected', 'any', 'events', {ONE}),
                jsonb_build_object('stream', 'new', 'expected', 0, 'events', {ONE})))"""),
    rows_of(f"""append_if('new', '{{"query": [{{"tags": ["absent"]}}]}}', NULL, {ONE})"""),
    rows_of(f"""append_if('new', jsonb_build_object('after', head_offset(), 'query',
                '[{{"tags": ["common"]}}, {{"types": ["Rare"]}}]'::jsonb), NULL, {ONE})"""),
    rows_of("close_stream('long', 'any')"),
    call("save_snapshot('short', 10, '1')"),
    Case("INSERT INTO table_2 (id) VALUES (1)", prepared=True),
    call(f"append_on_commit('long', 'any', 'second', {ONE})", prepared=True),
    call(f"append_on_commit('short', 10, NULL, {ONE})", prepared=True),
    call("append_on_commit('short', 0, 'first', batch(10, 'Rare', 'common', 'rare'))",
         prepared=True),
    call(f"""set_metadata('{{"user": 1}}'), append_on_commit('new', 0, NULL, {ONE})""",
         prepared=True),

    # Reads
    rows_of("read_stream('short')"),
    rows_of("read_stream('long')", linear="events"),
    rows_of("read_stream('long', max_count => 10, backward => true)"),
    rows_of("read_append('first')"),
    rows_of("read_append('absent')"),
    rows_of("load_stream('long')"),
    rows_of("read_log(100, 100)"),
    rows_of("read_log(head_offset() - 10)"),
    rows_of("read_log(0, NULL)", linear=LOG),
    rows_of("read_log(tags => '{rare}')"),
    rows_of("""read_query('[{"tags": ["common", "rare"]}]')"""),
    rows_of("""read_query('[{"tags": ["tag-7"]}]')"""),
    rows_of("""read_query('[{"tags": ["common"]}]', max_count => 10)"""),
    COMMON_TAG, RARE_TYPE, RARE_TYPE_COMMON_TAG,
    rows_of("list_streams(max_count => 3)"),
    rows_of("list_streams()", linear="events"),
    call("stream_version('short')"),
    call("head_offset()"),
    call("imported_offset(200)"),
    call("wait_for_events(0)"),
    call("offset_at('2001-01-01')"),
    rows_of("read_log(max_count => 1, backward => true)"),
    rows_of("read_log(tags => '{rare}', backward => true)"),
    rows_of("""read_query('[{"tags": ["common"]}]', max_count => 1, backward => true)"""),
    rows_of("read_log(100, 1, after_event_id => (SELECT event_id FROM read_log(99, 1)))"),

    # Rules, upcasters and redaction
    call("define_event_type('Common', '$ > 0')"),
    call("undefine_event_type('Common')", before=RULE),
    call("require_event_types(true)"),
    rows_of(f"append('long', 'any', NULL, {ONE})", before=RULE),
    call("create_upcaster('Common', 'Current', 'wrap')"),
    call("drop_upcaster('Common')", before=UPCASTER),
    rows_of("event_types", before=UPCASTER),
    rows_of("read_log(0, 10, types => '{Current}')", before=UPCASTER),
    rows_of("read_stream('long')", before=UPCASTER, linear="events"),
    # It looks into each of the tenant's timers.
    call("""redact_events('big', '{"tags": ["rare"]}', '{/data}', 'asked')""", linear="timers"),
    call("redact_events('big', NULL, '{/data}', 'asked', 'short', '{common}')"),

    # Expiry. test_past.py has the store with an archive.
    call("first_version('long')"),
    call("set_expiry('s', '1 day', tenant => 'big')"),
    call("set_archiving('1 day')"),
    call("drop_expiry('s')", before=EXPIRY),
    rows_of("maintenance_rules", before=EXPIRY),
    rows_of("(SELECT * FROM expiry_status WHERE tenant = 'small')", before=EXPIRY),
    rows_of("all_events", linear=LOG + " rolled_back tenants"),    # the planner may scan the table
    call("truncate_stream('big', 'long', 1, 'old')"),

    # Tenants
    call("current_tenant()"),
    call("set_tenant('small')"),
    call("enable_multi_tenancy()"),
    call("create_tenant('NEW')"),
    call("suspend_tenant('big')"),
    call("activate_tenant('resting')", linear="tables", holds="tables"),
    call(f"grant_tenant('big', '{CONSUMER}')"),
    call(f"revoke_tenant('asleep-1', '{CONSUMER}')"),
    call("decide_retention('big', 'retain', 'audit')"),
    call("erase_stream('big', 'short', 'asked')"),
    DELETION,

    # Tables
    call("protect_table('plain')"),
    call("unprotect_table('plain')", before=PROTECT),
    call("capture_table('table_1', 'row-')"),
    call("uncapture_table('table_2')"),
    call("declare_global_key('plain', 'plain_id_key', 'meant')", before=PROTECT),
    call("undeclare_global_key('plain', 'plain_id_key')",
         before="SELECT declare_global_key('plain', 'plain_id_key', 'meant')"),
    call("run_as_owner('table_1', 'ALTER TABLE public.table_1 ADD CHECK (id > 0)')"),

    # Projections. The runners look at every tenant, idle or not.
    call("create_projection('new', 1, 'ignore')"),
    call("create_projection('new', 1, 'ignore', 'inline')", linear="tenants events"),
    call("create_projection('new', 1, 'ignore', start => 'now')", linear="tenants"),
    call("create_projection('blocked', 2, mode => 'group', continue_from => 1)", linear="tenants"),
    call("alter_projection('copy', 1, skip_erased => true)"),
    call("pause_projection('big', 'copy', 1)"),
    call("retry_parked('big', 'blocked', 1)"),
    call("skip_parked('small', 'parking', 1, 1)"),
    call("apply_projections()", before=NEWS, linear="tenants"),
    Case("CALL rebuild_projection('in_bulk', 1, 'small')", linear="tables"),
    Case("CALL rebuild_projection('in_bulk', 1, 'big')", linear=f"tables {LOG}",
         batch_memory=8 * 2**20),
    rows_of("parked_events"),
    rows_of("projection_failures", linear="tenants"),
    call("adopt_projection('copy', 1)"),
    call("lock_projection('big', 'copy', 1)"),
    call("drop_projection('copy', 1)", linear="tenants"),
    call("resume_projection('small', 'stuck', 1)"),
    call("skip_event('small', 'stuck', 1)"),
    call("replay_projection('big', 'copy', 1)"),
    call("replay_projection('small', 'at_once', 1)"),
    call("replay_projection('big', 'at_once', 1)", linear=LOG),
    Case("CALL run_projections()", before="SELECT replay_projection('big', 'copy', 1)",
         linear="tenants " + LOG),
    call("checkpoint('copy', 1)"),
    call("save_checkpoint('mailer', 1, 0, 1)"),
    call("wait_for_projection('copy', 1, 1)"),
    rows_of("claim_tenant('mailer', 1)"),
    call("release_claim('mailer', 1, 1)", before="SELECT claim_tenant('mailer', 1)"),
    STATUS_OF_ONE,
    rows_of("projection_status", linear="tenants"),

    # Groups. test_claims.py has the claims that commit, and those that search all tenants.
    rows_of("claim_events('couriers', 1)"),
    call("claim_one('couriers')", before=NEWS),
    call("claim_one('blocked')", before=NEWS),
    call(f"ack_events('couriers', 1, {TOKEN})", before=CLAIMED),
    call(f"nack_event('couriers', 1, {TOKEN}, current_setting('claimed.offset')::bigint, 'no')",
         before=CLAIMED),

    # Timers
    call(f"schedule_append('new', now(), 'short', 'any', {ONE})"),
    call(f"schedule_append('timer-7', now(), 'short', 'any', {ONE})"),
    call("cancel_scheduled('timer-7')"),
    call("apply_projections()", linear="tenants",
         before=f"SELECT schedule_append('due', now(), 'short', 'any', {ONE})"),
    rows_of("(SELECT * FROM pending_timers WHERE tenant = 'big' AND key = 'timer-7')"),
    rows_of("pending_timers", linear="tenants timers"),
    rows_of("failed_timers"),

    # Moving in and out
    call("import_events('small', 'short_history')"),
    call("import_events('small', 'history')", linear="events"),
    rows_of("export_tenant('small')"),
    rows_of("export_tenant('big')", linear=LOG + " rolled_back timers"),
    call("import_tenant('NEW', 'small_export')"),
    call("import_tenant('NEW', 'big_export')", linear=LOG, batch_memory=8 * 2**20),
    rows_of("export_tenant('small', true, true)", linear="tables", holds="tables"),

    # Reports
    rows_of("validate_tenancy()", linear="tenants tables", holds="tables"),
    rows_of("metrics", linear="tenants timers"),
    rows_of("blockers", linear="tenants"),
    rows_of("move_status"),
    rows_of("(SELECT * FROM tenant_stats WHERE tenant = 'big')"),
    rows_of("tenant_stats", linear="tenants"),
    call("shard_readiness(4)", linear="tenants"),

    # Last, because others would pay for what these leave behind.
    call(f"count(append_on_commit(stream, 'any', position, {ONE})) FROM history",
         before="SELECT create_tenant('NEW'), set_tenant('NEW')",
         linear="events", batch_memory=10 * 2**20, prepared=True),
    call(f"""count(append_on_commit('s', 'any', NULL, {ONE}, set_tenant(tenant)))
             FROM tenants WHERE tenant ~ '^asleep'""",
         linear="tenants", holds="tenants", prepared=True),
    call("""redact_events('big', '{"types": ["Common"]}', '{/data}', 'asked', NULL, '{common}')""",
         linear=f"{LOG} timers", batch_memory=2 * 2**20),
    call("erase_stream('big', 'long', 'asked')", linear=LOG),
    Case("CALL archive_log('NEW', 20)", before=imported("short_history")),
    Case("CALL archive_log('NEW', 1000000)", before=imported("history"), linear="events",
         batch_memory=8 * 2**20),
    Case("CALL unarchive_log('big')"),
    Case("CALL run_maintenance()",
         before=imported("short_history") + ", set_archiving('0', 'NEW')"),
    # A restore reads the audit for erasures.
    Case("CALL restore_tenant('NEW', 'big_export')", linear=f"tenants tables {LOG}", holds="tables",
         batch_memory=8 * 2**20),
    Case("CALL delete_tenant('NEW')", before=leaving("SELECT import_events('NEW', 'history')"),
         linear="events tables", holds="tables"),
    # Its handler updates one row for every event, which in a single transaction is quadratic.
    # A tenant that is still provisioning, as the restored ones are, would be handled in one.
    Case("CALL create_inline_projection('NEW', 1, 'count_event')", linear="tenants events",
         before="SELECT activate_tenant(tenant) FROM tenants WHERE state = 'provisioning'"),
]

# A query costs at most twice what these others cost together.
COMPARISONS = [
    (RARE_TYPE_COMMON_TAG, [RARE_TYPE]),
    (rows_of(f"""read_query({ABSENT_TAGS} || '{{"tags": ["common"]}}')"""),
     [COMMON_TAG, rows_of(f"read_query({ABSENT_TAGS})")]),
]
