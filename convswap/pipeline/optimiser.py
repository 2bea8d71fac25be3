"""The models that one call optimises, each only once, and their kernels lent to others."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from torch import nn

from convswap.compress.analysis.examiner import Run, in_torch
from convswap.compress.quantize.quantizer import QuantizedModel
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.ir.narrow import NarrowLayer
from convswap.pipeline.borrowing import as_served, on_borrowed_plan
from convswap.pipeline.planning import Preferences
from convswap.pipeline.swap import PlannedModel, finish, prepare
from convswap.support.errors import ParityError
from convswap.support.progress import Progress

Quantized = Mapping[str, NarrowLayer]


class Swap:
    """One model on its way through the pipeline. Each stage runs when it is first needed."""

    def __init__(self, planned: PlannedModel, quantized: Quantized, progress: Progress) -> None:
        self.planned, self.quantized, self._progress = planned, quantized, progress

    @cached_property
    def fast(self) -> OptimizedModel:
        return finish(self.planned, self._progress)


class Optimiser:
    """Without FFT's options. A model's weights must not change once it has been here."""

    def __init__(
        self, examples: Sequence[Example], preferences: Preferences, progress: Progress
    ) -> None:
        self.examples, self.preferences = examples, replace(preferences, options={})
        self._progress = progress
        self._swaps: list[Swap] = []
        self.simulated: WeakKeyDictionary[nn.Module, QuantizedModel] = WeakKeyDictionary()

    def swap(
        self,
        model: nn.Module,
        quantized: Quantized | None = None,
        *,
        label: str = "",
        every_size: bool = True,
    ) -> Swap:
        """A model that is only to be compared with needs no more than the first size."""
        examples = self.examples if every_size else self.examples[:1]
        for known in self._swaps:
            if known.planned.model is model and len(known.planned.examples) >= len(examples):
                return known
        progress = self.labelled(label)
        planned = prepare(model, examples, self.preferences, progress, quantized)
        self._swaps.append(Swap(planned, quantized or {}, progress))
        return self._swaps[-1]

    def baseline(self, original: nn.Module) -> nn.Module:
        """Optimised, unless a forced implementation fails on these weights."""
        try:
            return self.swap(original, label="without lossy steps", every_size=False).fast
        except ParityError:
            return original

    def simulate(self, quantized: QuantizedModel) -> nn.Module:
        """It computes the same in torch, and `run` knows what it stands for."""
        self.simulated[simulation := quantized.simulation()] = quantized
        return simulation

    def run(self, given: nn.Module) -> Run:
        """The outputs of a float model or a simulation, on generated kernels where possible.

        Planning takes longer than evaluating, so an earlier model's plan serves if it can.
        """
        known = self.simulated.get(given)
        model, layers = (known.model, known.layers) if known else (given, {})
        if self.examples[0].image.is_cpu or layers:
            with contextlib.suppress(ParityError):
                alike = [e for e in self._swaps if _precisions(e.quantized) == _precisions(layers)]
                own = [each for each in alike if each.planned.model is model]
                lender = next(iter(own + alike), None) or self.swap(
                    model, layers, label="to evaluate it", every_size=False
                )
                if not lender.fast.report.kept_original:
                    return as_served(on_borrowed_plan(model, layers, lender.planned))
        return in_torch(given)

    def labelled(self, label: str) -> Progress:
        if not label:
            return self._progress
        return lambda stage, done, total: self._progress(f"{stage}, {label}", done, total)


def _precisions(layers: Quantized) -> dict[str, str]:
    return {name: layer.precision for name, layer in layers.items()}
