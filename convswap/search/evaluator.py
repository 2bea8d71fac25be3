"""Measures what a candidate has lost against the original, on whatever data the caller gave."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from convswap.compress.calibration.outputs import (
    ENOUGH_IMAGES,
    OutputSpread,
    class_scores,
    comparable,
    float_tensors,
)
from convswap.compress.compressed import CompressedModel
from convswap.compress.data.batches import Batch
from convswap.compress.data.evaluation import NO_LABEL, REPORT_PART, UserMeasure, class_labels
from convswap.compress.data.sampling import LazyBatch
from convswap.compress.job import CompressionJob
from convswap.report.steps import Accuracy, OutputChange, Score
from convswap.search.candidates import Run, in_torch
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
            comparison.widen(self.job.calibration.batches, before)
            change = comparison.change(self.job.calibration.checks_description)
        baseline, from_baseline = self.job.recipe.baseline, None
        if measure := self.user_measure:
            score = measure.score(native, copied=True) if native else score
            score = score or measure.score(candidate.simulation())
            accuracy = accuracy or Accuracy("the caller's evaluate function", 0)
            accuracy = replace(accuracy, score=score)
            if baseline is not None:
                own = measure.score(baseline).after
                from_baseline = Score(own, score.after, own - score.after)
        if accuracy and baseline is not None:
            compared = replace(against.accuracy(accuracy.data), score=from_baseline)
            accuracy = replace(accuracy, baseline=compared)
        return change, accuracy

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


@dataclass
class PairedCounts:
    """Labelled images by which of the two models got them right."""

    both: int = 0
    lost: int = 0
    gained: int = 0
    neither: int = 0

    def add(self, before: Tensor, after: Tensor) -> None:
        self.both += int((before & after).sum())
        self.lost += int((before & ~after).sum())
        self.gained += int((~before & after).sum())
        self.neither += int((~before & ~after).sum())

    def score(self) -> Score | None:
        count = sum(astuple(self))
        if not count:
            return None
        # Agresti and Min's interval: half an image in each cell keeps it honest for small counts.
        padded, difference = count + 2, self.lost - self.gained
        variance = self.lost + self.gained + 1 - difference**2 / padded
        centre, margin = 100 * difference / padded, 196 * math.sqrt(variance) / padded
        drop = 100 * difference / count
        return Score(
            100 * (self.both + self.lost) / count,
            100 * (self.both + self.gained) / count,
            drop,
            (max(min(centre - margin, drop), -100), min(max(centre + margin, drop), 100)),
        )


class Comparison:
    def __init__(self) -> None:
        self.images = 0
        self._top = {1: PairedCounts(), 5: PairedCounts()}
        self._classified = self._agreeing = 0
        self._divergence, self._swing, self._spread = 0.0, 0.0, OutputSpread()

    def add(self, batch: Batch, before: Any, after: Any) -> None:
        self.images += len(batch)
        old_scores, new_scores = (class_scores(out, len(batch)) for out in (before, after))
        if old_scores is not None and new_scores is not None:
            self._add_predictions(old_scores, new_scores, batch)
        self._spread.add(len(batch), comparable(before), comparable(after))

    def widen(self, batches: Sequence[LazyBatch], original: Run) -> None:
        """Learn the outputs' spread from further inputs, where too few have been compared."""
        images = self.images
        for load in batches:
            if images >= ENOUGH_IMAGES:
                break
            batch = load()
            self._spread.add(len(batch), comparable(original(batch)))
            images += len(batch)

    def _add_predictions(self, before: Tensor, after: Tensor, batch: Batch) -> None:
        self._classified += len(before)
        self._agreeing += int((before.argmax(1) == after.argmax(1)).sum())
        terms = before.exp() * (before - after)
        self._divergence += float(terms.where(before > -math.inf, 0).sum())
        winners = before.argmax(1, keepdim=True)
        self._swing += float((_lead(before, winners) - _lead(after, winners)).abs().sum())
        labels = class_labels(batch, before.shape[1])
        if labels is not None:
            known = labels != NO_LABEL
            for k in (k for k in self._top if k == 1 or k < before.shape[1]):
                tops = (scores.topk(k).indices for scores in (before, after))
                self._top[k].add(*((top == labels[:, None]).any(1)[known] for top in tops))

    def change(self, data: str) -> OutputChange:
        relative = self._spread.relative_error()
        return OutputChange(f"{self.images} {data}", self.images, relative, *self._predictions())

    def accuracy(self, data: str) -> Accuracy:
        top1, top5 = (hits.score() for hits in self._top.values())
        return Accuracy(data, self.images, top1, top5, None, *self._predictions())

    def swing(self) -> float:
        """A smooth estimate of the share of predictions that change, to which every image adds."""
        return self._swing / max(self._classified, 1)

    def _predictions(self) -> tuple[float | None, float | None]:
        if not self._classified:
            return None, None
        divergence = max(self._divergence, 0) / self._classified
        return self._agreeing / self._classified, divergence if math.isfinite(divergence) else None


def _lead(scores: Tensor, classes: Tensor) -> Tensor:
    """The probability of each image's given class, against its strongest rival alone."""
    rivals = scores.scatter(1, classes, -math.inf).amax(1, keepdim=True)
    return (scores.gather(1, classes) - rivals).sigmoid()
