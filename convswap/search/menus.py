"""The numbers of zeros that would make each layer faster on this machine, and their errors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from convswap.compress.calibration.layer_calls import as_rows, as_weight
from convswap.compress.calibration.sensitivity import LEVELS
from convswap.compress.prune.budget import KernelCosts
from convswap.compress.prune.masks import survivors
from convswap.compress.weights import NamedConv
from convswap.frontend.module.wrapper import plain_copy
from convswap.search.candidates import LayerSeconds

_TIMED_SPARSITIES = (0.5, 0.75)  # the built-in rules time no direct dense kernel beyond 0.8
_OFFERED_SPARSITIES = np.arange(2, 20) / 20
_SLOPES = (0.85, 0.3)  # the sparse time goes with a power of the density between these
_LEAST_GAIN = 0.05  # of a layer's time; less may be the timer's noise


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
            if own < (1 - _LEAST_GAIN) * seconds[0]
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
