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
from convswap.search.judges import UNCHANGED, Confirmation, Judge, Verdict, within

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
    return max(_ERROR_PER_POINT * judge.limit_in_points(), _LEAST_GUESS)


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
