"""Offers the `max_drop` search the zeros that save the most time, by each layer's measured menu."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import nn

from convswap.compress.calibration.layer_calls import as_rows, as_weight
from convswap.compress.calibration.sensitivity import LEVELS
from convswap.compress.compressed import CompressedModel
from convswap.compress.job import CompressionJob
from convswap.compress.prune.budget import KernelCosts
from convswap.compress.prune.pruner import Pruner
from convswap.compress.prune.solver import survivors
from convswap.compress.weights import NamedConv, sparsity
from convswap.frontend.module.wrapper import plain_copy
from convswap.report.steps import Search, SearchPoint
from convswap.search.candidates import Candidates, LayerSeconds
from convswap.search.int8 import with_zeros_of
from convswap.search.loop import Judge, Offer, Searcher, Trial, Verdict, first_error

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
        errors = self.pruner.errors(first_error(judge))
        free = [layer for layer in job.layers(job.original) if not layer.exemption]

        def stopwatch(model: nn.Module) -> Mapping[int, LayerSeconds]:
            return timer.layer_seconds(with_zeros_of(model, base))

        self.menus = sparsity_menus(job.original, free, errors, stopwatch, kernels)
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
            own = max(whole - scale * one.offer.gain, min(seconds) / 4)
            expected = one.verdict.expected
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


_TIMED_SPARSITIES = (0.5, 0.75)  # the built-in rules time no direct dense kernel beyond 0.8
_OFFERED_SPARSITIES = np.arange(2, 20) / 20
_SLOPES = (0.85, 0.3)  # the sparse time goes with a power of the density between these
_LEAST_LAYER_GAIN = 0.05  # of a layer's time; less may be the timer's noise


Menus = Mapping[str, Sequence["Option"]]  # each begins with the layer as it is
Stopwatch = Callable[[nn.Module], Mapping[int, LayerSeconds]]  # by the id of each weight


@dataclass(frozen=True)
class _Timed:
    density: float
    seconds: LayerSeconds


def sparsity_menus(
    model: nn.Module,
    layers: Sequence[NamedConv],
    errors: Mapping[str, np.ndarray],
    stopwatch: Stopwatch,
    kernels: KernelCosts,
) -> Menus:
    """`errors` are at each of LEVELS, for those of the layers that may take zeros."""
    offered = [layer for layer in layers if layer.name in errors]
    fuller, emptier = (
        _time(model, offered, each, stopwatch, kernels) for each in _TIMED_SPARSITIES
    )
    sparsities = _OFFERED_SPARSITIES[kernels.least_sparsity <= _OFFERED_SPARSITIES]
    menus = {layer.name: [Option(layer.zeros)] for layer in layers}
    for layer in offered:
        if layer.name not in fuller or layer.name not in emptier:
            continue
        zeros = np.ceil(sparsities * layer.size).astype(int)
        zeros = np.array([layer.zeros, *zeros[(zeros > layer.zeros) & (zeros < layer.size)]])
        seconds = _seconds(fuller[layer.name], emptier[layer.name], 1 - zeros / layer.size)
        added = np.interp(zeros / layer.size, LEVELS, errors[layer.name])
        menus[layer.name] = [Option(layer.zeros, seconds=float(seconds[0]))] + [
            Option(int(count), float(error), float(own))
            for count, error, own in zip(zeros, added, seconds, strict=True)
            if own < (1 - _LEAST_LAYER_GAIN) * seconds[0]
        ]
    return menus


def _time(
    model: nn.Module,
    layers: Sequence[NamedConv],
    sparsity: float,
    stopwatch: Stopwatch,
    kernels: KernelCosts,
) -> dict[str, _Timed]:
    """Those layers that have a sparse kernel, with their smallest weights gone."""
    sparse = plain_copy(model)
    weights = {
        layer.name: sparse.get_parameter(f"{layer.name}.weight".lstrip(".")) for layer in layers
    }
    for layer, weight in zip(layers, weights.values(), strict=True):
        scores = as_rows(weight.detach().abs().float(), layer.conv.groups)
        quota = kernels.quota(layer.conv, int(sparsity * layer.size))
        weight.mul_(as_weight(survivors(scores, scores != 0, quota), weight))
    seconds = stopwatch(sparse)
    return {
        name: _Timed(int(weight.count_nonzero()) / weight.numel(), seconds[id(weight)])
        for name, weight in weights.items()
        if id(weight) in seconds and math.isfinite(seconds[id(weight)].sparse) and weight.any()
    }


def _seconds(fuller: _Timed, emptier: _Timed, densities: np.ndarray) -> np.ndarray:
    """The sparse kernel's time is a line in the density. The dense one runs where it is faster."""
    dense = min(fuller.seconds.dense, emptier.seconds.dense)
    # Zeros do not change the dense time, so it shows how the machine drifted between the two.
    comparable = math.isfinite(fuller.seconds.dense + emptier.seconds.dense)
    high, low = (
        each.seconds.sparse * (dense / each.seconds.dense if comparable else 1)
        for each in (fuller, emptier)
    )
    # It also shows that a dense kernel which is far behind gets less tuning, so the fuller timing
    # sets the level, and the other only a slope within reason. Noise only adds time.
    steepest, flattest = ((emptier.density / fuller.density) ** power for power in _SLOPES)
    high = min(high, emptier.seconds.sparse / steepest)
    low = min(max(low, steepest * high), flattest * high)
    span = fuller.density - emptier.density
    slope = (high - low) / span if span else high / fuller.density
    return np.minimum(high + slope * (densities - fuller.density), dense)


@dataclass(frozen=True)
class Option:
    """Errors are squared, over the outputs' variance, and add up. An untimed layer takes 0 s."""

    zeros: int
    error: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class Selection:
    zeros: dict[str, int]
    error: float
    seconds: float
    seconds_saved: float


def fastest_within(menus: Menus, error: float) -> Selection:
    """Greedily, by the change that adds the least error for each second that it saves."""
    chosen = {name: menu[0] for name, menu in menus.items()}
    while True:
        room = error - sum(option.error for option in chosen.values())
        changes = [
            (added / saved, name, option)
            for name, menu in menus.items()
            for option in menu
            if (saved := chosen[name].seconds - option.seconds) > 0
            and (added := option.error - chosen[name].error) <= room
        ]
        if not changes:
            return Selection(
                {name: option.zeros for name, option in chosen.items()},
                sum(option.error for option in chosen.values()),
                sum(option.seconds for option in chosen.values()),
                sum(menus[name][0].seconds - option.seconds for name, option in chosen.items()),
            )
        _, name, option = min(changes, key=lambda change: change[0])
        chosen[name] = option
