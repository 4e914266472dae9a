"""pytest marks that skip a test, with the reason, where it cannot or need not run."""

import shutil

import pytest

from .build import PgConfig

runs_once = pytest.mark.skipif(
    PgConfig.find().conda_prefix is not None,
    reason="independent of the server's version, so run with the system's PostgreSQL only")


def needs(*programs: str) -> pytest.MarkDecorator:
    missing = [program for program in programs if shutil.which(program) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")
