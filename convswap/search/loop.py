"""The one search behind `max_drop`: the fastest model within a given loss.

A lossy step can rank its options well, but says only roughly how much accuracy their errors will
cost. So the search has one unknown, the error to allow, and measures a few candidates to find it.
Errors are squared, over the variance of the outputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from convswap.compress.compressed import CompressedModel
from convswap.compress.data.evaluation import CONFIRMATION_PART, SEARCH_PART, UserMeasure
from convswap.report.steps import Accuracy, Score
from convswap.search.evaluator import Comparison, Evaluator
from convswap.support.errors import InputError

# A judge decides whether a changed model stays within a given loss.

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


def within(drop: float, limit: float) -> bool:
    return drop <= limit + _ROUNDING


class MeasureJudge:
    """Takes the user's own measure at its word."""

    metric = "score"

    def __init__(self, measure: UserMeasure, limit: float) -> None:
        self._measure, self.limit = measure, limit
        self.limit_in_points = 100 * limit / (abs(measure.before) or 1)  # of the whole scale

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
        self.limit_in_points = limit
        # Without labels, every changed prediction counts as lost.
        labelled = self._compare(original, SEARCH_PART).accuracy("").top1
        self.metric = "top-1" if labelled else "agreement"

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
        accuracy = comparison.accuracy("")
        top1 = accuracy.top1 if self.metric == "top-1" else None
        return top1.drop if top1 else 100 * (1 - (accuracy.agreement or 0))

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
        accuracy = comparison.accuracy("")
        if (divergence := accuracy.kl_divergence) is None:
            return math.inf, 0.0
        if (top1 := accuracy.top1) and top1.drop_interval:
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


Judge = MeasureJudge | DataJudge


def judge_for(evaluator: Evaluator, max_drop: float) -> Judge:
    """By the user's measure if there is one, else by the evaluation data."""
    evaluator.job.make_evaluation_repeatable()
    if evaluator.user_measure:
        return MeasureJudge(evaluator.user_measure, float(max_drop))
    evaluator.searched = True
    return DataJudge(evaluator, float(max_drop))


_ERROR_PER_POINT = 0.2  # a first guess, from ImageNet classifiers
_LEAST_GUESS = 0.002
_AIM, _CLOSE_ENOUGH = 0.9, 0.75  # of the limit; time is so flat in the error that more gains little
_MOST_SPENT = 0.7  # of the limit, that counts as gone before this step changes anything
_LONGEST_STEP = 8.0
_CAUTION = 0.85  # the power of each step, as losses grow a little faster than the error
_TRIES, _TRIES_WHILE_NONE_PASSES = 4, 8
# The most of the error that is kept after each failed confirmation. Near the limit, a count often
# fails by chance.
_RETREATS = (0.88, 0.88, 0.88, 0.7, 0.5, 0.25)


class Offer(NamedTuple):
    """What a lossy step can do within some error."""

    error: float
    gain: float  # time saved, in any unit; equal offers are taken for the same model
    build: Callable[[], CompressedModel]


# From the error allowed, and the best trial so far, to an offer. None if there is no better one.
Offers = Callable[[float, "Trial | None"], Offer | None]


@dataclass
class Trial:
    offer: Offer
    allowed: float
    verdict: Verdict
    model: CompressedModel | None  # not held if it lost too much
    confirmation: Confirmation | None = None


def first_error(judge: Judge) -> float:
    return max(_ERROR_PER_POINT * judge.limit_in_points, _LEAST_GUESS)


class Searcher:
    def __init__(self, offers: Offers, judge: Judge, start: Verdict = UNCHANGED) -> None:
        """`start` is the verdict on the model before this step, which another may have changed."""
        self._offers, self._judge = offers, judge
        self._spent = min(max(start.expected, 0), _MOST_SPENT * judge.limit)
        self.trials: list[Trial] = []

    @property
    def share_left(self) -> float:
        return 1 - self._spent / self._judge.limit if self._spent else 1

    def run(self, error: float) -> Trial | None:
        """The best trial that is confirmed, from a first guess at the error."""
        while latest := self._try(error, self._best()):
            enough = _TRIES if self._best() else _TRIES_WHILE_NONE_PASSES
            close = latest.model and latest.verdict.expected > _CLOSE_ENOUGH * self._judge.limit
            if close or len(self.trials) >= enough:
                break
            error = self._next_error(latest)
        return self._confirm()

    def _next_error(self, latest: Trial) -> float:
        """Between a pass and a failure by a power law through both, and else in proportion."""
        aim, passed = _AIM * self._judge.limit, self._best()
        failures = [one for one in self.trials if one.model is None]
        failed = min(failures, key=lambda one: one.offer.error, default=None)
        if passed and failed:
            least, most = passed.verdict.expected, failed.verdict.expected
            share = math.log(aim / least) / math.log(most / least) if least > 0 < aim else 0.5
            share = min(max(share, 0.15), 0.85)
            return passed.offer.error ** (1 - share) * failed.offer.error**share
        return self._step(latest.verdict.expected) * (
            latest.allowed if passed else latest.offer.error
        )

    def _step(self, expected: float) -> float:
        """The factor on the error that should bring this drop to the aim."""
        added = expected - self._spent
        step = (_AIM * self._judge.limit - self._spent) / added if added > 0 else _LONGEST_STEP
        if self._judge.metric == "agreement":  # predictions change with the error's square root
            step *= step
        return min(max(step**_CAUTION, 1 / _LONGEST_STEP), _LONGEST_STEP)

    def _try(self, error: float, best: Trial | None) -> Trial | None:
        """None if this error allows nothing new."""
        offer = self._offers(error, best)
        if not (offer and offer.gain) or any(offer[:2] == one.offer[:2] for one in self.trials):
            return None
        verdict = self._judge.weigh(model := offer.build())
        passes = within(verdict.expected, self._judge.limit)
        self.trials.append(Trial(offer, error, verdict, model if passes else None))
        return self.trials[-1]

    def _best(self) -> Trial | None:
        passed = (one for one in self.trials if one.model is not None)
        return max(passed, key=lambda one: (one.offer.gain, -one.offer.error), default=None)

    def _confirm(self) -> Trial | None:
        retreats = iter(_RETREATS)
        while (best := self._best()) and best.model is not None:
            best.confirmation = confirmation = self._judge.confirm(best.model, best.verdict)
            if not confirmation.objection:
                return best
            best.model, error, expected = None, best.offer.error, confirmation.expected
            for retreat in retreats:
                error *= min(retreat, self._step(expected))
                for one in self.trials:  # these were weighed before the judge knew better
                    one.model = None if one.offer.error * retreat > error else one.model
                if (fallback := self._best()) and fallback.offer.error >= retreat * error:
                    break
                if (latest := self._try(error, None)) and latest.model is not None:
                    break
                expected = latest.verdict.expected if latest else 0.0
        return None
