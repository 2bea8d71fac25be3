"""Finds the layers that gain nothing from narrow operands, and so need not lose accuracy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from convswap.ir.plan import LayerDecision

# A float32 layer among narrow ones also has its input and output converted, at about this rate.
_CONVERTED_PER_SECOND = 4e9


def no_faster_when_narrow(
    in_float: Iterable[LayerDecision], in_narrow: Iterable[LayerDecision]
) -> set[str]:
    """The names of their weights. Both arguments are decisions for the same calls."""
    saved: dict[str, float] = defaultdict(float)
    by_call = {(each.name, each.spec.in_shape): each for each in in_float}
    for narrow in in_narrow:
        if narrow.spec.narrow is None or not (
            wide := by_call.get((narrow.name, narrow.spec.in_shape))
        ):
            continue
        if narrow.seconds is None or narrow.choice.method == "eager":
            saved[narrow.weight_name] = -float("inf")
        elif wide.seconds is not None:
            types = (*narrow.spec.narrow.inputs, narrow.spec.narrow.output)
            converted = narrow.spec.batch * sum(t.shape[0] * t.pixels for t in types)
            conversion = converted / _CONVERTED_PER_SECOND
            saved[narrow.weight_name] += wide.seconds + conversion - narrow.seconds
    return {name for name, seconds in saved.items() if seconds <= 0}
