"""Measures what a candidate has lost against the original, on whatever data the caller gave."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from convswap.compress.calibration.outputs import float_tensors
from convswap.compress.compressed import CompressedModel
from convswap.compress.data.batches import Batch
from convswap.compress.data.evaluation import REPORT_PART, UserMeasure
from convswap.compress.job import CompressionJob
from convswap.report.steps import Accuracy, OutputChange, Score
from convswap.search.candidates import Run, in_torch
from convswap.search.comparison import Comparison
from convswap.support.errors import InputError

_MOST_KNOWN_BYTES = 1 << 30


class Evaluator:
    """The original sees each batch only once, for as many as its outputs fit in memory."""

    def __init__(
        self, job: CompressionJob, run: Callable[[CompressedModel], Run] = in_torch
    ) -> None:
        self.job, self.original, self._run = job, CompressedModel.in_float(job.original), run
        self.searched = False  # whether the evaluation data has steered a search
        self._known: dict[int, Any] = {}
        self._known_bytes = 0

    @cached_property
    def user_measure(self) -> UserMeasure | None:
        """Its first use scores the original, so use it before slow work to find mistakes early."""
        evaluate = self.job.recipe.evaluate
        return None if evaluate is None else UserMeasure(evaluate, self.job.original)

    def compare(
        self,
        candidate: CompressedModel,
        part: int | None = None,
        *others: Comparison,
        with_baseline: Comparison | None = None,
    ) -> Comparison:
        """On one part of repeatable data, or on all of any. `others` take in the same outputs."""
        if self.job.recipe.calibration is not None:
            _ = self.job.calibration  # which decides what is left to evaluate on
        comparison, _ = Comparison(), self._run_original
        run = None if candidate.model is self.job.original else self._run(candidate)
        for batch, before in self._with_original_outputs(part):
            after = run(batch) if run else before
            for each in (comparison, *others):
                each.add(batch, before, after)
            if with_baseline is not None and (baseline := self.job.recipe.baseline) is not None:
                with_baseline.add(batch, batch.matching(baseline).call(baseline), after)
        return comparison

    def assess(
        self,
        candidate: CompressedModel,
        score: Score | None = None,
        native: nn.Module | None = None,
    ) -> tuple[OutputChange, Accuracy | None]:
        """On the evaluation data that no search has seen, or else on held-out calibration data.

        `score` is the user's measure of it, if known. `native` is a spare copy of it on its
        kernels, if those compute otherwise than torch.
        """
        accuracy, against = None, Comparison()
        if data := self.job.evaluation:
            part = REPORT_PART if self.searched else None
            comparison = self.compare(candidate, part, with_baseline=against)
            if not comparison.images:
                raise InputError("every evaluation input is a calibration input too: give others")
            unseen = "the last third, which the search did not use, of " * self.searched
            accuracy = comparison.accuracy(unseen + data.description)
            change = comparison.change("evaluation inputs")
        else:
            comparison, before = Comparison(), in_torch(self.original)
            after = in_torch(CompressedModel.in_float(native) if native else candidate)
            for batch in (load() for load in self.job.calibration.checks):
                comparison.add(batch, before(batch), after(batch))
            comparison.widen((b := load(), before(b)) for load in self.job.calibration.batches)
            change = comparison.change(self.job.calibration.checks_description)
        if measure := self.user_measure:
            score = measure.score(native, copied=True) if native else score
            accuracy = accuracy or Accuracy("the caller's evaluate function", 0)
            accuracy = dataclasses.replace(
                accuracy, score=score or measure.score(candidate.simulation())
            )
        if accuracy and self.job.recipe.baseline is not None:
            own = replace(
                against.accuracy(accuracy.data), score=self._from_baseline(accuracy.score)
            )
            accuracy = replace(accuracy, baseline=own)
        return change, accuracy

    def _from_baseline(self, score: Score | None) -> Score | None:
        if score is None or self.user_measure is None:
            return None
        before = self.user_measure.score(self.job.recipe.baseline).after
        return Score(before, score.after, before - score.after)

    @cached_property
    def _run_original(self) -> Run:
        """Made before any other, so that kernels are planned for this model and not for those."""
        return self._run(self.original)

    def _with_original_outputs(self, part: int | None) -> Iterator[tuple[Batch, Any]]:
        data = self.job.evaluation
        assert data is not None
        for index, batch in data.numbered_batches(part):
            output = self._known.get(index)
            if output is None:
                output = self._run_original(batch)
                self._known_bytes += sum(tensor.nbytes for tensor in float_tensors(output))
                if data.repeatable and self._known_bytes <= _MOST_KNOWN_BYTES:
                    self._known[index] = output
            yield batch, output
