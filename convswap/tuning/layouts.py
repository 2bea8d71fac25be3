"""Chooses among each layer's best candidates, counting what a change of layout costs."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from functools import cache

import torch

from convswap.ir.plan import Choice
from convswap.kernels import registry
from convswap.kernels.cpu.generated import Native
from convswap.runtime.cuda_graph import without_launch_cost
from convswap.support.timer import time_interleaved
from convswap.tuning.race import wants_channels_last

# Leaving a native stretch and entering the next costs about this much Python.
_CALL_SECONDS = 20e-6


class Kind(enum.Enum):
    NATIVE = enum.auto()
    NCHW = enum.auto()
    CHANNELS_LAST = enum.auto()


def kind_of(choice: Choice) -> Kind:
    if isinstance(registry.find(choice.implementation, choice.method), Native):
        return Kind.NATIVE
    return Kind.CHANNELS_LAST if wants_channels_last(choice) else Kind.NCHW


def cheapest_path(
    contenders: Sequence[Sequence[tuple[float, Choice]]],
    conversions: Sequence[float],
    outside: Kind,
) -> list[Choice]:
    """One choice for each layer, in execution order, by dynamic programming.

    `conversions` has the seconds to change the layout of everything that is live before each
    layer and after the last. `outside` is the layout of the region's inputs and outputs.
    """

    def edge(before: Kind, after: Kind, conversion: float) -> float:
        converts = (before is Kind.CHANNELS_LAST) != (after is Kind.CHANNELS_LAST)
        enters = after is Kind.NATIVE and before is not Kind.NATIVE
        return converts * conversion + enters * _CALL_SECONDS

    totals = {outside: 0.0}
    history: list[Mapping[Kind, tuple[float, Kind, Choice]]] = []
    for ranked, conversion in zip(contenders, conversions, strict=False):
        best: dict[Kind, tuple[float, Kind, Choice]] = {}
        for seconds, choice in ranked:
            if (kind := kind_of(choice)) not in best:
                costs = {k: total + edge(k, kind, conversion) for k, total in totals.items()}
                before = min(costs, key=costs.__getitem__)
                best[kind] = (costs[before] + seconds, before, choice)
        history.append(best)
        totals = {kind: entry[0] for kind, entry in best.items()}
    kind = min(totals, key=lambda last: totals[last] + edge(last, outside, conversions[-1]))
    path = []
    for layer in reversed(history):
        _, kind, choice = layer[kind]
        path.append(choice)
    return path[::-1]


@cache
def conversion_seconds(dtype: torch.dtype, device: str, threads: int) -> float:
    """For one element, averaged over both directions. `threads` is only part of the key."""
    planar = torch.ones((1, 128, 56, 56), dtype=dtype, device=device)

    def there_and_back() -> None:
        planar.contiguous(memory_format=torch.channels_last).contiguous()

    call = without_launch_cost(there_and_back, device)
    spread = time_interleaved({0: call}, budget=0, device=device)[0]
    return spread.median / (2 * planar.numel())
