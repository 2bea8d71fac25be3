"""Files of the checkout that tests read."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    found = FENCE.findall(page.read_text(encoding="utf-8"))
    return [textwrap.dedent(code) for language, code in found if language in languages]


NETWORKS = ROOT / "bench" / "networks.py"
