"""Times layers and models for a search, under the caller's example and preferences."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from torch import nn

from convswap.compress.analysis.stopwatch import LayerSeconds
from convswap.ir.plan import Candidate
from convswap.pipeline.optimiser import Optimiser, Quantized
from convswap.pipeline.swap import prepare
from convswap.pipeline.timing import time_models
from convswap.support.gpu import on_device

_SPARSE = "ellr"
_LABEL = "for the search"


class PipelineStopwatch:
    def __init__(self, optimiser: Optimiser) -> None:
        self._optimiser, self._preferences = optimiser, optimiser.preferences
        self._example = optimiser.examples[0]

    def layers(
        self, model: nn.Module, quantized: Quantized | None = None
    ) -> dict[int, LayerSeconds]:
        progress = self._optimiser.labelled(_LABEL)
        planned = prepare(model, [self._example], self._preferences, progress, quantized)
        weights = dict(model.named_parameters(remove_duplicate=False))
        totals: dict[int, LayerSeconds] = {}
        for decision in planned.plan.decisions[0]:
            if decision.weight_name not in weights:
                continue
            candidates = list(decision.candidates)
            if self._preferences.insist_on(decision):
                insisted = decision.choice.implementation
                candidates = [each for each in candidates if each.implementation == insisted]
            key = id(weights[decision.weight_name])
            earlier = totals.get(key, LayerSeconds(0, 0))
            totals[key] = LayerSeconds(
                earlier.sparse + _least(c for c in candidates if c.implementation == _SPARSE),
                earlier.dense + _least(c for c in candidates if c.implementation != _SPARSE),
            )
        return totals

    def models(
        self, models: Sequence[nn.Module], quantized: Sequence[Quantized] = ()
    ) -> list[float]:
        """The first is only compared with. Another may be returned, and is made ready for that."""
        fast = {
            str(number): self._optimiser.swap(
                model, layers, label=_LABEL, every_size=number > 0
            ).fast
            for number, (model, layers) in enumerate(zip_longest(models, quantized))
        }
        with on_device(self._example.image.device):
            times = list(time_models(fast, self._example).values())
        return [times[0].median / each.speedup_over(times[0]).median for each in times]


def _least(candidates: Iterable[Candidate]) -> float:
    return min((each.seconds for each in candidates if each.seconds), default=math.inf)
