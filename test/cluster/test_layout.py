"""The lint of the folders' order finds each kind of use that points the wrong way."""

import shutil

import pytest

from harness import ROOT
from harness.layout import check_layout

WRONG = {
    "include": ("log/x.c", '#include "projections/inline.h"', "uses projections/"),
    "query in C": ("store/x.c", 'Statement s = {"SELECT eventloom._wake($1)"};', "eventloom._wake"),
    "call in SQL": ("tenancy/x.sql", "SELECT eventloom.validate_tenancy();", "in admin/"),
    "table in SQL": ("log/x.sql", "EXECUTE 'TABLE eventloom.checkpoints';", "in projections/"),
    "router": ("admin/x.sql", "TABLE eventloom_router.moves;", "in router/"),
    "binding": ("base/x.sql", "AS 'MODULE_PATHNAME', 'eventloom_append';", "in log/"),
    "new folder": ("utils/x.c", "", "missing from the map"),
}
PROSE = {
    "log/x.c": '/* eventloom.checkpoints */ errhint("Call " "eventloom.validate_tenancy().")',
    "log/x.sql": "-- eventloom.checkpoints\nRAISE USING HINT = 'See eventloom.metrics.';",
}


@pytest.fixture
def extension(tmp_path):
    return shutil.copytree(ROOT / "extension", tmp_path / "extension")


@pytest.mark.parametrize("kind", WRONG)
def test_a_use_of_a_lower_folder_is_found(extension, kind):
    name, text, complaint = WRONG[kind]
    (extension / name).parent.mkdir(exist_ok=True)
    (extension / name).write_text(text)
    assert complaint in check_layout(extension)


def test_comments_and_messages_may_name_anything(extension):
    for name, text in PROSE.items():
        (extension / name).write_text(text)
    assert check_layout(extension) == ""
