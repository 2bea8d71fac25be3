"""Offers the `max_drop` search the zeros that save the most time, by each layer's measured menu."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from convswap.compress.compressed import CompressedModel
from convswap.compress.job import CompressionJob
from convswap.compress.prune.budget import KernelCosts
from convswap.compress.prune.pruner import Pruner
from convswap.compress.weights import sparsity
from convswap.report.steps import Search, SearchPoint
from convswap.search.candidates import Candidates, LayerSeconds
from convswap.search.int8 import with_zeros_of
from convswap.search.judges import Judge, Verdict
from convswap.search.loop import Offer, Searcher, Trial, first_error
from convswap.search.menus import Menus, Selection, fastest_within, sparsity_menus

_LEAST_GAIN = 0.03  # of the time; less is within the timing's noise, and not worth any accuracy
# Statistics make up for the errors that they were gathered with. This factor away, they are stale.
_FAR = 1.5
_MOST_GATHERINGS = 2  # unless the search has yet to find a model that passes


@dataclass
class PruningSearch:
    job: CompressionJob
    pruner: Pruner
    judge: Judge
    finished: Callable[[nn.Module], CompressedModel]
    start: Verdict
    menus: Menus = field(default_factory=dict)
    gathered_at: list[float] = field(default_factory=list)  # the errors of each walk
    amounts: dict[float, float] = field(default_factory=dict)  # by the error of each model built

    def run(
        self, base: CompressedModel, timer: Candidates, kernels: KernelCosts, notes: list[str]
    ) -> tuple[Trial | None, Search]:
        """There is no trial if none was both clearly faster than `base` and within the limit."""
        job, judge = self.job, self.judge
        self.pruner.expect_error(first_error(judge))
        free = [layer for layer in job.layers(job.original) if not layer.exemption]

        def stopwatch(model: nn.Module) -> Mapping[int, LayerSeconds]:
            return timer.layer_seconds(with_zeros_of(model, base))

        self.menus = sparsity_menus(job.original, free, self.pruner.errors(), stopwatch, kernels)
        searcher = Searcher(self._offer, judge, self.start)
        least = min((each.error for menu in self.menus.values() for each in menu[1:]), default=0)
        best = searcher.run(max(searcher.share_left * first_error(judge), least))
        notes += [
            f"Pruning {self.amounts[one.offer.error]:.0%} passed the search but {why}, "
            "so it was rejected."
            for one in searcher.trials
            if (why := one.confirmation and one.confirmation.objection)
        ]
        seconds = timer.seconds([base, best.model] if best and best.model else [base])
        chosen = best if seconds[-1] < (1 - _LEAST_GAIN) * seconds[0] else None
        if chosen is None:
            notes.append(
                f"No pruned model was both {_LEAST_GAIN:.0%} faster and within a drop of "
                f"{judge.limit:g}, so nothing was pruned."
            )
        points = self._points(searcher.trials, seconds, best, chosen)
        accuracy = chosen.confirmation.accuracy if chosen and chosen.confirmation else None
        return chosen, Search(
            judge.limit, judge.metric, points, accuracy, True if accuracy else None
        )

    def _offer(self, error: float, best: Trial | None) -> Offer | None:
        selection = fastest_within(self.menus, error)
        whole = selection.seconds + selection.seconds_saved
        if best and selection.seconds > (1 - _LEAST_GAIN) * (whole - best.offer.gain):
            return None
        return Offer(
            selection.error, selection.seconds_saved, partial(self._build, selection, best)
        )

    def _build(self, selection: Selection, best: Trial | None) -> CompressedModel:
        gathered, error = self.gathered_at, selection.error
        stale = not gathered or not gathered[-1] / _FAR <= error <= gathered[-1] * _FAR
        if afresh := stale and (len(gathered) < _MOST_GATHERINGS or not best):
            gathered.append(error)
        pruned = self.pruner.candidate(selection.zeros, afresh)
        self.amounts[error] = sparsity(self.job.layers(pruned))
        return self.finished(pruned)

    def _points(
        self,
        trials: Sequence[Trial],
        seconds: list[float],
        best: Trial | None,
        chosen: Trial | None,
    ) -> tuple[SearchPoint, ...]:
        """The unpruned model and the best are timed. The layers' times place the others."""
        whole, amount = seconds[0], sparsity(self.job.layers(self.job.original))
        scale = (whole - seconds[-1]) / best.offer.gain if best else 1.0
        points = [SearchPoint(amount, self.start.measured, whole, 1.0, True, chosen is None)]
        for one in sorted(trials, key=lambda one: self.amounts[one.offer.error]):
            # Layers timed alone may add up to more than the whole.
            own, expected = (
                max(whole - scale * one.offer.gain, min(seconds) / 4),
                one.verdict.expected,
            )
            points.append(
                SearchPoint(
                    self.amounts[one.offer.error],
                    one.verdict.measured,
                    own,
                    whole / own,
                    within_limit=one.model is not None,
                    chosen=one is chosen,
                    expected_drop=None if one.verdict.score or math.isinf(expected) else expected,
                    timed=one is best,
                )
            )
        return tuple(points)
