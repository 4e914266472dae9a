"""A released version, once updated, is defined exactly as a fresh install is."""

import shutil

import pytest

from harness import ROOT
from harness.marks import runs_once

from .versions import add_next_version, catalog, install_version, require_same_lines

FROZEN = [script for script in sorted(ROOT.glob("extension/versions/*.sql"))
          if script.stem.count("--") == 1]

CHANGES = {
    "column": "ALTER TABLE eventloom.audit ADD note text",
    "index": "CREATE INDEX ON eventloom.events (tenant, type)",
    "function": "ALTER FUNCTION eventloom.head_offset PARALLEL UNSAFE",
    "privilege": "GRANT SELECT ON eventloom.audit TO eventloom_reader",
    "policy": "ALTER POLICY eventloom_tenant ON eventloom.events USING (true)",
    "row security": "ALTER TABLE eventloom.events NO FORCE ROW LEVEL SECURITY",
    "trigger": "ALTER TABLE eventloom.store DISABLE TRIGGER invalidate",
    "comment": "COMMENT ON TYPE eventloom.envelope IS 'An event.'",
    "dump": "SELECT pg_extension_config_dump('eventloom.audit', 'WHERE false')",
    "member": "ALTER EXTENSION eventloom DROP FUNCTION eventloom.head_offset",
}


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda script: script.stem)
def test_a_released_version_updates_to_a_fresh_install(frozen, own_server, scripts):
    """For the current version, this shows that the schema has not changed since its release."""
    extension, version = frozen.stem.split("--")
    if extension == "eventloom_router" and not own_server.installation.has_extension("plproxy"):
        pytest.skip("PL/Proxy is not installed")
    extensions = sorted({"eventloom", extension})
    fresh = install_version(own_server, extensions)
    for script in FROZEN:
        shutil.copy(script, scripts)
    (scripts / "eventloom_router--0.1.0.control").write_text(
        "requires = 'eventloom, plproxy, dblink'")
    updated = install_version(own_server, extensions, version)
    for name in extensions:
        updated.execute(f"ALTER EXTENSION {name} UPDATE")
    updated.execute("DROP EXTENSION IF EXISTS plproxy")
    require_same_lines(catalog(updated), catalog(fresh))


def updated_and_fresh(server, scripts, change, upgrade):
    updated = add_next_version(server, scripts, change, upgrade)
    updated.execute("ALTER EXTENSION eventloom UPDATE TO next")
    return catalog(updated), catalog(install_version(server, ["eventloom"], "next"))


@runs_once
@pytest.mark.slow
def test_a_complete_upgrade_script_is_accepted(own_server, scripts):
    everything = ";\n".join(CHANGES.values())
    require_same_lines(*updated_and_fresh(own_server, scripts, everything, everything))


@runs_once
@pytest.mark.slow
@pytest.mark.parametrize("forgotten", CHANGES)
def test_a_change_missing_from_an_upgrade_script_is_noticed(forgotten, own_server, scripts):
    updated, fresh = updated_and_fresh(own_server, scripts, CHANGES[forgotten], "")
    assert updated != fresh
