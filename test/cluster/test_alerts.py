"""The alert rules and the dashboard, evaluated by promtool on what the exporter really serves."""

import json
import re
import subprocess

import pytest
import yaml

from harness import ROOT
from harness.marks import needs, runs_once
from sql_exporter import READ_TIME, exporter

pytestmark = [needs("promtool", "prometheus-sql-exporter"), runs_once]

RULES_FILE = ROOT / "docs/examples/alerts.yml"
[RULES] = [group["rules"] for group in yaml.safe_load(RULES_FILE.read_text())["groups"]]
DASHBOARD = json.loads((ROOT / "docs/examples/grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
SELECTOR = re.compile(r"\bsql_\w+(?:\{[^}]*\})?")
LOCK_WAIT = "sql_eventloom_lock_wait_seconds_total"

# An hour of one series in promtool's notation: "a+bxn" is a, then n steps of b, a minute apart.
# A series is named by its label `name` if it has one.
FAULTS = {
    "EventloomProjectionPaused": ("checkpoints_paused", "0x50 1x9"),
    "EventloomProjectionRetrying": ("checkpoints_retrying", "0x40 1x19"),
    "EventloomLagGrowing": ("projection_lag", "0x15 0+200x44"),
    "EventloomEventsParked": ("events_parked", "0x50 1x9"),
    "EventloomTimersOverdue": ("timers_overdue", "0x50 1x9"),
    "EventloomTimersFailed": ("timers_failed", "0x50 1x9"),
    "EventloomMoveStalled": ("moves_stalled", "0x50 1x9"),
    "EventloomMoveHoldsWal": ("move_wal_bytes_held", "0+100000000x60"),
    "EventloomLockWaits": (LOCK_WAIT, "0x40 0+600x19"),
    "EventloomMetricsStale": (READ_TIME, "0+60x50 3000x9"),
    "EventloomMetricsMissing": (READ_TIME, "0+60x50 stale"),
}
HARMLESS = {
    "an idle store": {},
    "a busy store": {
        "appends": "0+60000x60", "events_in_flight": "800x60", "timers_pending": "0+1000x60",
        "projection_lag": "0+10x60", "move_wal_bytes_held": "1000000000x60", LOCK_WAIT: "0+120x60"},
    "faults that pass": {
        "checkpoints_paused": "0x20 1 0x38", "checkpoints_retrying": "0x20 3x9 0x29",
        "events_parked": "0x20 1x2 0x36", "timers_overdue": "0x20 900x2 0x36",
        "timers_failed": "0x20 1 0x38", "moves_stalled": "0x20 1x2 0x36",
        "projection_lag": "0x20 0+50000x8 0x30", LOCK_WAIT: "0x20 9000x39"},
    "a rebuild": {"projection_lag": "0x20 9000000-100000x39"},
    "a high lag that wavers": {"projection_lag": " ".join(f"{5000 + i} 9000" for i in range(31))},
    "a restart": {LOCK_WAIT: "90000+60x30 0+60x29", READ_TIME: "0+60x30 stale _ _ 2040+60x26"},
}


@pytest.fixture(scope="module")
def series(server):
    db = server.create_database()
    with exporter(db) as scrape:
        found = scrape()
    db.drop()
    return found


@pytest.fixture
def promtool_test(tmp_path):
    """Checks the samples that each expression gives at the end of the hour."""
    def run(inputs, expected, rule_files=()):
        checks = [{"expr": expression, "eval_time": "1h",
                   "exp_samples": [{"labels": labels, "value": 1} for labels in samples]}
                  for expression, samples in expected.items()]
        (tmp_path / "test.yml").write_text(yaml.safe_dump({
            "rule_files": [str(path) for path in rule_files],
            "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]}))
        promtool("test", "rules", tmp_path / "test.yml")

    return run


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def an_hour(series, database, changes=()):
    """The store's series as promtool's input. Those without a change keep their values."""
    changes = {READ_TIME: "0+60x60", **dict(changes)}
    inputs = []
    for name, labels, value in series:
        labels = {**labels, "host": "primary", "database": database}
        pairs = ",".join(f'{label}="{text}"' for label, text in labels.items())
        inputs.append({"series": f"{name}{{{pairs}}}",
                       "values": changes.pop(labels.get("name", name), f"{value:f}x60")})
    assert not changes, "the exporter has no such series"
    return inputs


def ever_fired(*labels):
    """What promtool_test expects if just these alerts have fired during the hour."""
    return {'group by (alertname, database) (last_over_time(ALERTS{alertstate="firing"}[1h]))':
            labels}


def with_variables(expression):
    return expression.replace("$host", "primary").replace("$database", "shop")


def test_the_rules_are_valid():
    promtool("check", "rules", "--lint-fatal", RULES_FILE)


def test_each_alert_has_a_test_a_summary_and_a_runbook():
    assert [rule["alert"] for rule in RULES] == list(FAULTS)
    manual = (ROOT / "docs/monitoring.md").read_text()
    for rule in RULES:
        page, anchor = rule["annotations"]["runbook"].split("#")
        headings = re.findall(r"^#+ (.*)$", (ROOT / page).read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
        assert "$labels.database" in rule["annotations"]["summary"]
        assert f"`{rule['alert']}`" in manual


@pytest.mark.slow
@pytest.mark.parametrize("alert", FAULTS)
def test_a_fault_fires_its_alert_for_its_database_alone(series, promtool_test, alert):
    promtool_test(an_hour(series, "shop", [FAULTS[alert]]) + an_hour(series, "healthy"),
                  ever_fired(f'{{alertname="{alert}", database="shop"}}'), [RULES_FILE])


@pytest.mark.slow
@pytest.mark.parametrize("scene", HARMLESS)
def test_nothing_fires_for(series, promtool_test, scene):
    promtool_test(an_hour(series, "shop", HARMLESS[scene]), ever_fired(), [RULES_FILE])


@pytest.mark.slow
def test_an_exporter_that_is_down_or_was_never_scraped_fires_once(series, promtool_test):
    alert = "EventloomMetricsMissing"
    promtool_test(an_hour(series, "shop", [FAULTS[alert]]),
                  ever_fired(f'{{alertname="{alert}", database="shop"}}'), [RULES_FILE])
    promtool_test([], ever_fired(f'{{alertname="{alert}"}}'), [RULES_FILE])


def test_every_panel_has_data_and_every_named_series_exists(series, promtool_test):
    expressions = [with_variables(target["expr"]) for target in TARGETS]
    for text in [*expressions, *(rule["expr"] for rule in RULES)]:
        expressions += SELECTOR.findall(text)
    promtool_test(an_hour(series, "shop"), {f"group({one})": ["{}"] for one in expressions})


def test_the_dashboard_shows_the_chosen_database_of_the_chosen_source(series):
    source, *variables = DASHBOARD["templating"]["list"]
    assert (source["name"], source["type"]) == ("datasource", "datasource")
    for user in [*variables, *DASHBOARD["panels"]]:
        assert user["datasource"]["uid"] == "${datasource}"

    labels = {one.name: set(one.labels) for one in series}
    assert [variable["name"] for variable in variables] == ["host", "database"]
    for variable in variables:
        name, label = re.fullmatch(r"label_values\((\w+).*, (\w+)\)", variable["query"]).groups()
        assert label == variable["name"] and label in labels[name]
    for target in TARGETS:
        for selector in SELECTOR.findall(target["expr"]):
            name, matchers = selector.split("{")
            assert matchers.startswith('host="$host", database="$database"')
            assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= labels[name]
