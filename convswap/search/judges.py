"""Deciding whether a changed model stays within a given loss."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from convswap.compress.compressed import CompressedModel
from convswap.compress.data.evaluation import CONFIRMATION_PART, SEARCH_PART, UserMeasure
from convswap.report.steps import Accuracy, Score
from convswap.search.comparison import Comparison
from convswap.search.evaluator import Evaluator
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


class Confirmation(NamedTuple):
    """A candidate's result on data that the search has not weighed it on."""

    accuracy: Accuracy | None = None
    objection: str = ""
    expected: float = 0.0  # its drop, in the light of all its images


class Judge(Protocol):
    limit: float
    metric: str

    def limit_in_points(self) -> float:
        """The limit as a percentage of the whole scale."""

    def weigh(self, model: CompressedModel) -> Verdict: ...

    def confirm(self, model: CompressedModel, verdict: Verdict) -> Confirmation: ...


def judge_for(evaluator: Evaluator, max_drop: float) -> Judge:
    """By the user's measure if there is one, else by the evaluation data."""
    evaluator.job.make_evaluation_repeatable()
    if evaluator.user_measure:
        return MeasureJudge(evaluator.user_measure, float(max_drop))
    evaluator.searched = True
    return DataJudge(evaluator, float(max_drop))


def within(drop: float, limit: float) -> bool:
    return drop <= limit + _ROUNDING


class MeasureJudge:
    """Takes the user's own measure at its word."""

    metric = "score"

    def __init__(self, measure: UserMeasure, limit: float) -> None:
        self._measure, self.limit = measure, limit

    def limit_in_points(self) -> float:
        return 100 * self.limit / (abs(self._measure.score(None).before) or 1)

    def weigh(self, model: CompressedModel) -> Verdict:
        score = self._measure.score(model.simulation())
        return Verdict(score.drop, score.drop, score)

    def confirm(self, model: CompressedModel, verdict: Verdict) -> Confirmation:
        return Confirmation()


class DataJudge:
    """Weighs on a third of the evaluation data, confirms on another, and never sees the last."""

    def __init__(self, evaluator: Evaluator, limit: float) -> None:
        data, original = evaluator.job.evaluation, evaluator.original
        assert data is not None
        self._correction = 1.0  # of what the scores foretell, from the drops that were counted
        if not data.classes:
            raise InputError(
                "the model's output is not class scores, so max_drop needs your own "
                "evaluate(model) -> float"
            )
        if not data.divisible:
            raise InputError("max_drop needs more evaluation images, to hold some back")
        self._evaluator, self._data, self.limit = evaluator, data, limit
        # Without labels, every changed prediction counts as lost.
        self.metric = "top-1" if self._compare(original, SEARCH_PART).top1() else "agreement"

    def limit_in_points(self) -> float:
        return self.limit

    def weigh(self, model: CompressedModel) -> Verdict:
        comparison = self._compare(model, SEARCH_PART)
        return Verdict(self._drop(comparison), self._expected(comparison), None, comparison)

    def confirm(self, model: CompressedModel, verdict: Verdict) -> Confirmation:
        """Afterwards the verdict's comparison covers both thirds."""
        both = verdict.comparison
        assert both is not None
        held_back = self._compare(model, CONFIRMATION_PART, both)
        accuracy = held_back.accuracy(f"a second third of {self._data.description}")
        counts = ((self._drop(held_back), "further"), (self._drop(both), "all its"))
        over = [
            f"lost {n:.2f} points on {of} images" for n, of in counts if not within(n, self.limit)
        ]
        if over:  # a count beyond its own noise shows that the scores foretell too little here
            foretold, noise = self._foretold(both)
            if 0 < foretold < math.inf:
                self._correction *= max((self._drop(both) - noise) / foretold, 1)
        # Among many candidates, one would pass the counts by luck.
        if not within(expected := self._expected(both), self.limit):
            over.append(f"was expected to lose {expected:.2f} points on more images")
        return Confirmation(accuracy, next(iter(over), ""), expected)

    def _drop(self, comparison: Comparison) -> float:
        top1 = comparison.top1() if self.metric == "top-1" else None
        return top1.drop if top1 else 100 * (1 - (comparison.accuracy("").agreement or 0))

    def _expected(self, comparison: Comparison) -> float:
        """The counted drop and the one that the scores foretell, each weighted by its precision.

        A few hundred images hardly move the second, and many thousands overrule it.
        """
        counted, (foretold, noise) = self._drop(comparison), self._foretold(comparison)
        if math.isinf(foretold):
            return math.inf
        doubt = _DOUBT * max(foretold, self.limit, counted - 2 * noise)
        return foretold + (counted - foretold) * doubt**2 / (doubt**2 + noise**2)

    def _foretold(self, comparison: Comparison) -> tuple[float, float]:
        """The drop that the change in scores suggests, and the standard error of a counted one."""
        if (divergence := comparison.accuracy("").kl_divergence) is None:
            return math.inf, 0.0
        if (top1 := comparison.top1()) and top1.drop_interval:
            low, high = top1.drop_interval
            return self._correction * _POINTS_PER_NAT * divergence, (high - low) / 3.92
        one_image = 100 / comparison.images
        noise = math.sqrt(one_image * (self._drop(comparison) + one_image))
        return self._correction * 100 * comparison.swing(), noise

    def _compare(self, model: CompressedModel, part: int, *others: Comparison) -> Comparison:
        comparison = self._evaluator.compare(model, part, *others)
        if not comparison.images:
            raise InputError("max_drop needs more readable evaluation images, to hold some back")
        return comparison
