"""The models that one call optimises, each only once, and their kernels lent to others."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from torch import nn

from convswap.compress.analysis.examiner import Run, in_torch
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.ir.quantization import QuantizedLayer
from convswap.pipeline.borrowing import as_served, on_borrowed_plan
from convswap.pipeline.planning import Preferences
from convswap.pipeline.swap import PlannedModel, finish, prepare
from convswap.support.errors import ParityError
from convswap.support.progress import Progress

Quantized = Mapping[str, QuantizedLayer]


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

    def run(self, model: nn.Module) -> Run:
        """A float model's outputs, on generated kernels wherever those can give them."""
        return self.run_quantized(model, {}, model)

    def run_quantized(self, model: nn.Module, quantized: Quantized, simulation: nn.Module) -> Run:
        """Planning takes longer than evaluating, so an earlier model's plan serves if it can."""
        if self.examples[0].image.is_cpu:
            with contextlib.suppress(ParityError):
                alike = [each for each in self._swaps if each.quantized.keys() == quantized.keys()]
                own = [each for each in alike if each.planned.model is model]
                lender = next(iter(own + alike), None) or self.swap(
                    model, quantized, label="to evaluate it", every_size=False
                )
                if not lender.fast.report.kept_original:
                    return as_served(on_borrowed_plan(model, quantized, lender.planned))
        return in_torch(simulation)

    def labelled(self, label: str) -> Progress:
        if not label:
            return self._progress
        return lambda stage, done, total: self._progress(f"{stage}, {label}", done, total)
