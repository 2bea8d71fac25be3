"""Times layers and models for a search, under the caller's example and preferences."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from torch import nn

from convswap.compress.analysis.stopwatch import LayerSeconds
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import plain_copy
from convswap.ir.plan import Candidate
from convswap.ir.quantization import QuantizedLayer
from convswap.pipeline.planning import Preferences
from convswap.pipeline.swap import prepare, swap_convolutions
from convswap.pipeline.timing import time_models
from convswap.support.gpu import on_device
from convswap.support.progress import Progress

_SPARSE = "ellr"

Quantized = Mapping[str, QuantizedLayer]


class PipelineStopwatch:
    def __init__(self, example: Example, preferences: Preferences, progress: Progress) -> None:
        self._example, self._preferences = example, replace(preferences, options={})
        self._progress = progress

    def layers(
        self, model: nn.Module, quantized: Quantized | None = None
    ) -> dict[int, LayerSeconds]:
        planned = prepare(model, [self._example], self._preferences, self._advance, quantized)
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
        settings = [self._example], self._preferences, self._advance
        fast = {
            str(number): swap_convolutions(plain_copy(model), *settings, layers)
            for number, (model, layers) in enumerate(zip_longest(models, quantized))
        }
        with on_device(self._example.image.device):
            times = list(time_models(fast, self._example).values())
        return [times[0].median / each.speedup_over(times[0]).median for each in times]

    def _advance(self, stage: str, done: int, total: int) -> None:
        self._progress(f"{stage}, for the search", done, total)


def _least(candidates: Iterable[Candidate]) -> float:
    return min((each.seconds for each in candidates if each.seconds), default=math.inf)
