"""Compares any number of models with the original, on the evaluation data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn

from convswap.compress.analysis.comparison import Comparison
from convswap.compress.analysis.outputs import float_tensors
from convswap.compress.data.batches import Batch

if TYPE_CHECKING:
    from convswap.compress.analysis.evaluation import EvaluationData

Run = Callable[[Batch], Any]  # gives one model's outputs
Runner = Callable[[nn.Module], Run]
_MOST_KNOWN_BYTES = 1 << 30


def in_torch(model: nn.Module) -> Run:
    return lambda batch: batch.matching(model).call(model)


class Examiner:
    """The original sees each batch only once, for as many as its outputs fit in memory."""

    def __init__(self, original: nn.Module, data: EvaluationData, runner: Runner) -> None:
        self.original, self.data, self._runner = original, data, runner
        self._known: dict[int, Any] = {}
        self._known_bytes = 0

    def compare(self, model: nn.Module, part: int | None = None, *others: Comparison) -> Comparison:
        """On one part of repeatable data, or on all of any. `others` take in the same outputs."""
        comparison, _ = Comparison(self.original, model), self._run_original
        run = None if model is self.original else self._runner(model)
        for batch, before in self._with_original_outputs(part):
            after = run(batch) if run else before
            for each in (comparison, *others):
                each.add_outputs(batch, before, after)
        return comparison

    @cached_property
    def _run_original(self) -> Run:
        """Made before any other, so that a runner which plans kernels plans them for this one."""
        return self._runner(self.original)

    def _with_original_outputs(self, part: int | None) -> Iterator[tuple[Batch, Any]]:
        for index, batch in self.data.numbered_batches(part):
            output = self._known.get(index)
            if output is None:
                output = self._run_original(batch)
                self._known_bytes += sum(tensor.nbytes for tensor in float_tensors(output))
                if self.data.repeatable and self._known_bytes <= _MOST_KNOWN_BYTES:
                    self._known[index] = output
            yield batch, output
