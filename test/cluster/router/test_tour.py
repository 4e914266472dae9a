"""The script of `make demo-router`."""

import re

import pytest

from harness import demo_router


@pytest.mark.slow
def test_the_tour_ends_in_its_one_refusal(servers, capfd):
    assert demo_router.main() == 0
    output = capfd.readouterr().out
    assert re.findall("^ERROR: +(.*)", output, re.MULTILINE) == [
        'server "west" has no budget for another dedicated database']
    assert "WARNING" not in output
    assert re.search(r"^ west +\| tenant_acme", output, re.MULTILINE)
    assert re.search(r"^ +1 \| t$", output, re.MULTILINE)
