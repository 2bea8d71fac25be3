"""The fastest model within a given loss, from a menu of options for each layer.

The menus rank the options well, but say only roughly how much accuracy their errors will cost.
So the search has one unknown, the total error to allow, and measures a few candidates to find it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from torch import nn

from convswap.compress.analysis.frontier import Menus, Selection, Setting, fastest_within
from convswap.compress.analysis.judges import Judge, Verdict, within
from convswap.compress.analysis.stopwatch import Stopwatch
from convswap.compress.analysis.summary import Accuracy, Search, SearchPoint

_ERROR_PER_POINT = 0.2  # a first guess, from ImageNet classifiers
_LEAST_GUESS = 0.002
_AIM, _CLOSE_ENOUGH = 0.9, 0.75  # of the limit; time is so flat in the error that more gains little
_LEAST_GAIN = 0.03  # of the time; less is within the timing's noise, and not worth any accuracy
_MOST_SPENT = 0.7  # of the limit, that counts as gone before any layer is changed
_LONGEST_STEP = 8.0
_CAUTION = 0.85  # the power of each step, as losses grow a little faster than the error
_TRIES, _TRIES_WHILE_NONE_PASSES = 4, 8
# Of the error, after each failed confirmation. Near the limit a count often fails by chance.
_RETREATS = (0.88, 0.88, 0.88, 0.7, 0.5, 0.25)
# Statistics make up for the errors that they were gathered with. This factor away, they are stale.
_FAR = 1.5
_MOST_GATHERINGS = 2  # unless the search has yet to find a model that passes


@dataclass
class Candidate(Generic[Setting]):
    selection: Selection[Setting]
    amount: float
    verdict: Verdict
    model: nn.Module | None  # not held if it lost too much


def first_error(judge: Judge) -> float:
    return max(_ERROR_PER_POINT * judge.limit_in_points(), _LEAST_GUESS)


class Searcher(Generic[Setting]):
    """`build(settings, afresh)` makes a model, and unless `afresh` reuses its last statistics."""

    def __init__(
        self,
        original: nn.Module,
        menus: Menus[Setting],
        build: Callable[[dict[str, Setting], bool], nn.Module],
        amount_of: Callable[[nn.Module], float],
        judge: Judge,
        stopwatch: Stopwatch,
        start: Verdict,
    ) -> None:
        """`start` is the verdict on `original`, which an earlier lossy step may have changed."""
        self._start, self._spent = start, min(max(start.expected, 0), _MOST_SPENT * judge.limit)
        self._original, self._menus, self._build = original, menus, build
        self._judge, self._stopwatch = judge, stopwatch
        self._amount_of = amount_of
        self._tried: list[Candidate[Setting]] = []
        self._gathered_at: list[float] = []
        self.warnings: list[str] = []

    def run(self) -> tuple[Candidate[Setting] | None, Search]:
        """There is no candidate if none was both clearly faster and within the limit."""
        self._explore()
        chosen, confirmation = self._confirm()
        models = [self._original, chosen.model if chosen else None]
        seconds = self._stopwatch.models([each for each in models if each is not None])
        pays = seconds[-1] < (1 - _LEAST_GAIN) * seconds[0]
        points = self._points(seconds, chosen, pays)
        if not pays:
            chosen, confirmation = None, None
            self.warnings.append(
                f"No pruned model was both {_LEAST_GAIN:.0%} faster and within a drop of "
                f"{self._judge.limit:g}, so nothing was pruned."
            )
        confirmed = None if confirmation is None else True
        return chosen, Search(
            self._judge.limit, self._judge.metric, points, confirmation, confirmed
        )

    def _explore(self) -> None:
        errors = [option.error for menu in self._menus.values() for option in menu[1:]]
        left = 1 - self._spent / self._judge.limit if self._spent else 1
        error = max(left * first_error(self._judge), min(errors, default=0))
        while latest := self._try(error):
            enough = _TRIES if self._best() else _TRIES_WHILE_NONE_PASSES
            close = (
                latest.model is not None
                and latest.verdict.expected > _CLOSE_ENOUGH * self._judge.limit
            )
            if close or len(self._tried) >= enough:
                return
            error = self._next_error(latest, error)
            if best := self._best():
                promised = fastest_within(self._menus, error).seconds
                if promised > (1 - _LEAST_GAIN) * best.selection.seconds:
                    return

    def _next_error(self, latest: Candidate[Setting], allowed: float) -> float:
        """Between a pass and a failure by a power law through both, and else in proportion."""
        aim = _AIM * self._judge.limit
        passed = self._best()
        failures = [one for one in self._tried if one.model is None]
        failed = min(failures, key=lambda one: one.selection.error, default=None)
        if passed and failed:
            low, high = (one.selection.error for one in (passed, failed))
            least, most = passed.verdict.expected, failed.verdict.expected
            share = math.log(aim / least) / math.log(most / least) if least > 0 < aim else 0.5
            share = min(max(share, 0.15), 0.85)
            return low ** (1 - share) * high**share
        added = latest.verdict.expected - self._spent
        step = (aim - self._spent) / added if added > 0 else _LONGEST_STEP
        if self._judge.metric == "agreement":  # predictions change with the error's square root
            step *= step
        step = min(max(step**_CAUTION, 1 / _LONGEST_STEP), _LONGEST_STEP)
        return step * (allowed if passed else latest.selection.error)

    def _try(self, error: float) -> Candidate[Setting] | None:
        """None if this error allows nothing new."""
        selection = fastest_within(self._menus, error)
        if not selection.seconds_saved or any(selection == one.selection for one in self._tried):
            return None
        gathered, error = self._gathered_at, selection.error
        afresh = not gathered or (
            (len(gathered) < _MOST_GATHERINGS or not self._best())
            and not gathered[-1] / _FAR <= error <= gathered[-1] * _FAR
        )
        if afresh:
            gathered.append(error)
        model = self._build(selection.settings, afresh)
        verdict = self._judge.weigh(model)
        passes = within(verdict.expected, self._judge.limit)
        amount = self._amount_of(model)
        self._tried.append(Candidate(selection, amount, verdict, model if passes else None))
        return self._tried[-1]

    def _best(self) -> Candidate[Setting] | None:
        passed = (one for one in self._tried if one.model is not None)
        return max(passed, key=lambda one: one.selection.seconds_saved, default=None)

    def _confirm(self) -> tuple[Candidate[Setting] | None, Accuracy | None]:
        retreats = iter(_RETREATS)
        while (best := self._best()) and best.model is not None:
            accuracy, objection = self._judge.confirm(best.model, best.verdict)
            if not objection:
                return best, accuracy
            self.warnings.append(
                f"Pruning {best.amount:.0%} passed the search but {objection}, so it was rejected."
            )
            best.model, error = None, best.selection.error
            for retreat in retreats:
                error *= retreat
                fallback = self._best()
                if fallback and fallback.selection.error >= retreat * error:
                    break
                if (latest := self._try(error)) and latest.model is not None:
                    break
        return None, None

    def _points(
        self, seconds: list[float], best: Candidate[Setting] | None, pays: bool
    ) -> tuple[SearchPoint, ...]:
        """The unchanged model and the best are timed. The layers' times place the others."""
        whole, saved = seconds[0], seconds[0] - seconds[-1]
        scale = saved / best.selection.seconds_saved if best else 1.0
        start = self._amount_of(self._original)
        points = [
            SearchPoint(start, self._start.measured, whole, 1.0, within_limit=True, chosen=not pays)
        ]
        for one in sorted(self._tried, key=lambda one: one.amount):
            # Layers timed alone may add up to more than the whole.
            own = max(whole - scale * one.selection.seconds_saved, min(seconds) / 4)
            expected = one.verdict.expected
            points.append(
                SearchPoint(
                    one.amount,
                    one.verdict.measured,
                    own,
                    whole / own,
                    within_limit=one.model is not None,
                    chosen=one is best and pays,
                    expected_drop=None if one.verdict.score or math.isinf(expected) else expected,
                    timed=one is best,
                )
            )
        return tuple(points)
