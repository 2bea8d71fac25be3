"""What the caller asks of pruning, checked before any slow work."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from convswap.compress.analysis.stopwatch import Stopwatch
from convswap.compress.options import CompressionOptions
from convswap.compress.prune.masks import Pattern
from convswap.support.errors import InputError


@dataclass(frozen=True, kw_only=True)
class PruningRequest(CompressionOptions):
    amount: Any = None
    pattern: str | None = None
    max_drop: Any = None
    stopwatch: Stopwatch | None = None

    def __post_init__(self) -> None:
        if self.max_drop is not None:
            self._check_search()
        elif self.amount is None and self.pattern is None:
            raise InputError("say how much to prune: an amount such as 0.5, or a pattern")
        if self.amount is not None and not (_is_number(self.amount) and 0 <= self.amount < 1):
            percent = _is_number(self.amount) and 2 <= self.amount < 100
            raise InputError(
                f"the amount to prune must be at least 0 and below 1, got {self.amount!r}"
                + (f"; for {self.amount:g}% give {self.amount / 100:g}" if percent else "")
            )
        goal = self.goal()
        both = isinstance(goal, Pattern) and self.amount is not None
        if isinstance(goal, Pattern) and both and abs(self.amount - goal.sparsity) > 0.005:
            raise InputError(
                f"the pattern {goal} prunes {goal.sparsity:.3g} of a layer, not {self.amount:g}; "
                "give only one of the two"
            )
        super().__post_init__()

    def _check_search(self) -> None:
        if not _is_number(self.max_drop) or self.max_drop < 0:
            raise InputError(f"max_drop must be a number from 0 up, got {self.max_drop!r}")
        if self.amount is not None or self.pattern is not None:
            raise InputError("max_drop chooses how much to prune, so give no amount or pattern")
        if self.eval_data is None and self.evaluate is None:
            raise InputError("max_drop needs evaluation data (--eval) or an evaluate function")

    def goal(self) -> float | Pattern:
        return float(self.amount or 0) if self.pattern is None else Pattern.parse(self.pattern)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
