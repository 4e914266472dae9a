"""The SQL blocks of docs/fleet.md, for the tests that run them."""

import re

from harness import ROOT
from harness.fleet import OWNER

BLOCKS = re.findall(r"^```sql\n-- as \w+\n(.*?)^```$", (ROOT / "docs/fleet.md").read_text(),
                    re.MULTILINE | re.DOTALL)


def recipe(words):
    """The one block that has these words, with the target servers' role for the manual's."""
    [block] = [block for block in BLOCKS if words in block]
    return block.replace("shop_owner", OWNER)


# A migration with a protected read model, which sums each event's amount.
BALANCES = recipe("CREATE TABLE balances")
