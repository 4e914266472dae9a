"""Runs the exporter with docs/examples/sql_exporter.yml on a test's database."""

import contextlib
import re
import signal
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from typing import NamedTuple

import yaml

from harness import ROOT, Database, wait_until
from harness.workspace import reserve_port, workspace

CONFIGURATION = ROOT / "docs/examples/sql_exporter.yml"
READ_TIME = "sql_eventloom_read_timestamp_seconds"


class Series(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


def queries() -> dict[str, str]:
    """The SQL of each query, by the name of its series."""
    [job] = yaml.safe_load(CONFIGURATION.read_text())["jobs"]
    return {f"sql_{query['name']}": query["query"] for query in job["queries"]}


@contextlib.contextmanager
def exporter(db: Database, interval: str = "30s") -> Iterator[Callable[[], list[Series]]]:
    """Yields a function that scrapes the exporter, once that has run all of its queries."""
    configuration = yaml.safe_load(CONFIGURATION.read_text())
    configuration["jobs"][0].update(interval=interval, connections=[
        f"postgres://{db.create_role('pg_monitor')}@127.0.0.1:{db.server.port}/{db.name}"
        "?sslmode=disable"])
    directory = workspace().daemon_directory("exporter")
    (directory / "exporter.yml").write_text(yaml.safe_dump(configuration))
    port, token = reserve_port()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> list[Series]:
        try:
            page = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        except urllib.error.URLError:
            return []
        lines = re.findall(r"^(sql_eventloom_\w+)\{(.*)\} (\S+)$", page, re.MULTILINE)
        return [Series(name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
                for name, labels, value in lines]

    process = workspace().start_daemon(
        ["prometheus-sql-exporter", "-config.file", directory / "exporter.yml",
         "-web.listen-address", f"127.0.0.1:{port}"],
        directory / "exporter.log", signal.SIGKILL, {})
    try:
        # The queries run in order, and the read time is the last.
        wait_until(lambda: any(one.name == READ_TIME for one in scrape()), "the exporter's series")
        yield scrape
    finally:
        workspace().stop_daemon(process, signal.SIGKILL)
        token.close()
