"""The operators. `base.py` says what one provides, and any module here may list `OPERATORS`."""

from functools import cache

from convswap.ir.ops.base import Operation
from convswap.support import listed


@cache
def operators() -> tuple[type[Operation], ...]:
    return tuple(listed(__name__, "OPERATORS"))
