"""Deciding whether a changed model stays within a given loss."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

from torch import nn

from convswap.compress.analysis.comparison import Comparison
from convswap.compress.analysis.evaluation import CONFIRMATION_PART, SEARCH_PART, UserMeasure
from convswap.compress.analysis.examiner import Examiner
from convswap.compress.analysis.summary import Accuracy, Score
from convswap.support.errors import InputError

# ImageNet classifiers lose about this many points of top-1 for each nat of divergence.
_POINTS_PER_NAT = 20.0
_DOUBT = 0.35  # the standard deviation of a drop foretold from the scores, as a share of it
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Verdict:
    measured: float
    expected: float  # on more data of the same kind
    score: Score | None = None
    comparison: Comparison | None = None


UNCHANGED = Verdict(0.0, 0.0)


class Judge(Protocol):
    limit: float
    metric: str

    def limit_in_points(self) -> float:
        """The limit as a percentage of the whole scale."""

    def weigh(self, model: nn.Module) -> Verdict: ...

    def confirm(self, model: nn.Module, verdict: Verdict) -> tuple[Accuracy | None, str]:
        """The result on data that `weigh` never sees, and any objection."""


def within(drop: float, limit: float) -> bool:
    return drop <= limit + _ROUNDING


class MeasureJudge:
    """Takes the user's own measure at its word."""

    metric = "score"

    def __init__(self, measure: UserMeasure, limit: float) -> None:
        self._measure, self.limit = measure, limit

    def limit_in_points(self) -> float:
        return 100 * self.limit / (abs(self._measure.score(None).before) or 1)

    def weigh(self, model: nn.Module) -> Verdict:
        score = self._measure.score(model)
        return Verdict(score.drop, score.drop, score)

    def confirm(self, model: nn.Module, verdict: Verdict) -> tuple[Accuracy | None, str]:
        return None, ""


class DataJudge:
    """Weighs on a third of the evaluation data, confirms on another, and never sees the last."""

    def __init__(self, examiner: Examiner, limit: float) -> None:
        data, original = examiner.data, examiner.original
        if not data.classes:
            raise InputError(
                "the model's output is not class scores, so max_drop needs your own "
                "evaluate(model) -> float"
            )
        if not data.divisible:
            raise InputError("max_drop needs more evaluation images, to hold some back")
        self._examiner, self._data, self.limit = examiner, data, limit
        # Without labels, every changed prediction counts as lost.
        self.metric = "top-1" if self._compare(original, SEARCH_PART).top1() else "agreement"

    def limit_in_points(self) -> float:
        return self.limit

    def weigh(self, model: nn.Module) -> Verdict:
        comparison = self._compare(model, SEARCH_PART)
        return Verdict(self._drop(comparison), self._expected(comparison), None, comparison)

    def confirm(self, model: nn.Module, verdict: Verdict) -> tuple[Accuracy | None, str]:
        """Afterwards the verdict's comparison covers both thirds."""
        assert verdict.comparison is not None
        held_back = self._compare(model, CONFIRMATION_PART, verdict.comparison)
        accuracy = held_back.accuracy(f"a second third of {self._data.description}")
        for images, comparison in (("further", held_back), ("all its", verdict.comparison)):
            if not within(drop := self._drop(comparison), self.limit):
                return accuracy, f"lost {drop:.2f} points on {images} images"
        # Among many candidates, one would pass the counts by luck.
        if not within(expected := self._expected(verdict.comparison), self.limit):
            return accuracy, f"was expected to lose {expected:.2f} points on more images"
        return accuracy, ""

    def _drop(self, comparison: Comparison) -> float:
        top1 = comparison.top1() if self.metric == "top-1" else None
        return top1.drop if top1 else 100 * (1 - (comparison.accuracy("").agreement or 0))

    def _expected(self, comparison: Comparison) -> float:
        """The counted drop and the one that the scores foretell, each weighted by its precision.

        A few hundred images hardly move the second, and many thousands overrule it.
        """
        counted, divergence = self._drop(comparison), comparison.accuracy("").kl_divergence
        if divergence is None:
            return math.inf
        if (top1 := comparison.top1()) and top1.drop_interval:
            low, high = top1.drop_interval
            foretold, noise = _POINTS_PER_NAT * divergence, (high - low) / 3.92
        else:
            one_image = 100 / comparison.images
            foretold, noise = 100 * comparison.swing(), math.sqrt(one_image * (counted + one_image))
        doubt = _DOUBT * max(foretold, self.limit, counted - 2 * noise)
        return foretold + (counted - foretold) * doubt**2 / (doubt**2 + noise**2)

    def _compare(self, model: nn.Module, part: int, *others: Comparison) -> Comparison:
        comparison = self._examiner.compare(model, part, *others)
        if not comparison.images:
            raise InputError("max_drop needs more readable evaluation images, to hold some back")
        return comparison
