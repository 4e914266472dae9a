"""Exports, imports and restores."""

from ..past_invariants import LOG
from ..sessions import Broken, call
from ..store import ADMINS
from ..turn import step
from ..work_invariants import DONE
from .lifecycle import LIVING
from .positions import check_rewinding_is_told, position
from .redaction import check_still_redacted, redact_events, redacted

REMOVED = "(SELECT coalesce(sum(stream_version), 0) FROM eventloom.removed_streams)"


def export_table(turn):
    """Its rows are locked as a tenant's are."""
    table = turn.pick("export_1", "export_2")
    turn.touches.add(table)
    return table


@step(1, ADMINS, "LM005", prefers=LIVING)
def export_tenant(turn):
    table = export_table(turn)
    turn.run(f"DELETE FROM {table}",
             f"INSERT INTO {table} SELECT {call('export_tenant', turn.tenant)}")


@step(4, ("shop",), "LM009 22023", needs_read_committed=True, prefers=("deleted", None),
      stops_runners=True)
def import_tenant(turn):
    """Under its old name or another. The read models do not come with it, and are rebuilt."""
    table = export_table(turn)
    differences = turn.run_in_scope(
        f"SELECT set_config('imported.events', "
        f"{call('import_tenant', turn.tenant, table)}::text, true)",
        f"INSERT INTO imports (head) SELECT current_setting('imported.events')::bigint + {REMOVED}",
        f"SELECT eventloom.replay_projection('{turn.tenant}', name, version) "
        "FROM eventloom.projections WHERE name IN ('tally', 'bulk', 'recent') "
        "ORDER BY version, name",
        "SELECT take_stock()",
        f"SELECT {call('grant_tenant', turn.tenant, 'clerk')}",
        f"SELECT record FROM (TABLE {table} UNION ALL SELECT {call('export_tenant', turn.tenant)}) "
        "r WHERE record ->> 'kind' IN ('event', 'snapshot', 'positions', 'timer', "
        "'removed_stream', 'log_start') "
        "GROUP BY record HAVING count(*) <> 2")
    if differences:
        raise Broken("import_equals_export", differences)


@step(1, ADMINS, "LM005 LM006 22023", needs_read_committed=True,
      prefers=("active", "provisioning"))
def import_events(turn):
    turn.run(f"SET LOCAL old.events = {turn.random.randrange(1, 8)}",
             f"SELECT {call('import_events', turn.tenant, 'old_events')}")


@step(1.5, ADMINS, "LM005", prefers=LIVING)
def back_up(turn):
    export = call("export_tenant", turn.tenant, protected_rows=turn.random.random() < 0.7,
                  grants=turn.pick(True, False))
    turn.run(f"DELETE FROM backups WHERE owner = '{turn.tenant}'",
             f"INSERT INTO backups SELECT '{turn.tenant}', {turn.campaign.taken}, {export}")


@step(1.5, ("shop",), "LM009 23503", needs_read_committed=True, commits=True,
      prefers=(*LIVING, "deleted"), clears_way=0.6)
def restore_tenant(turn):
    """An export without rows leaves the application's, which must then fit the new log."""
    if not turn.look(f"SELECT 1 FROM backups WHERE owner = '{turn.tenant}' LIMIT 1"):
        return False
    before, blanked, head = delivered(turn), redacted(turn), position(turn, "1 DESC")
    turn.run(f"SET LOCAL backup.of = '{turn.tenant}'",
             f"CALL {call('restore_tenant', turn.tenant, 'backup')}",
             f"SELECT {call('set_tenant', turn.tenant)}",
             "UPDATE imports SET head = "
             f"least(head, (SELECT count(*) FROM eventloom.all_events) + {REMOVED})",
             "SELECT take_stock() FROM backup WHERE record ->> 'kind' = 'header' "
             "AND NOT record ? 'tables'",
             f"SELECT {call('grant_tenant', turn.tenant, 'clerk')}")
    adopt_place_of_group(turn, before | delivered(turn))
    check_still_redacted(turn, blanked)
    if head:
        check_rewinding_is_told(turn, *head)


@step(0.6, ("shop",), "LM005 LM009 23503", needs_read_committed=True, commits=True, clears_way=0.8)
def restore_across_redaction(turn):
    """Single steps seldom line up to this."""
    back_up(turn)
    redact_events(turn)
    restore_tenant(turn)


def delivered(turn):
    """No event is removed before it has been delivered, so all up to that count too."""
    return set(turn.look(f"""
        SELECT stream, unnest(offsets) FROM deliveries WHERE tenant = '{turn.tenant}'
        UNION SELECT stream COLLATE "default", generate_series(1, tenant_offset)
        FROM eventloom.removed_streams WHERE tenant = '{turn.tenant}'"""))


def adopt_place_of_group(turn, known):
    """A restore leaves a group where it was, or where the export had it. Neither skips an event."""
    done = f"{LOG} SELECT * FROM ({DONE}) d".replace("$1", f"'{turn.tenant}'")
    turn.look(f"""SELECT {call('set_tenant', turn.tenant)};
                  DELETE FROM deliveries WHERE tenant = '{turn.tenant}';
                  INSERT INTO deliveries (stream, offsets) {done}""")
    if skipped := delivered(turn) - known:
        raise Broken("restore_skips_no_delivery", sorted(skipped))
