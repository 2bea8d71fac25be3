"""Divides the zeros among layers, by their errors and a fixed model of each layer's time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from convswap.compress.calibration.sensitivity import LEVELS
from convswap.compress.prune.solver import Quads, Quota
from convswap.compress.weights import NamedConv

_WINOGRAD_MIN_CHANNELS = 16
_SPARSE_MIN_CHANNELS = 8
# A 1x1 layer on a large map waits for memory, however few its weights.
_POINTWISE_FLOOR_BY_MAP_SIDE: dict[float, float] = {28: 0.0, 56: 0.3}


@dataclass(frozen=True)
class KernelCosts:
    """In units of the layer's time as a dense, direct convolution."""

    sparse_overhead: float
    sparse_per_density: float
    winograd_by_map_side: Mapping[float, float]
    span: int | None = None  # of channels, if the sparse kernel needs its zeros in `Quads`
    row_winograd: float = 1.0  # for a Conv1d
    least_sparsity: float = 0.1  # at which the built-in rules propose the sparse kernel

    def of(self, conv: nn.Conv1d | nn.Conv2d, pixels: float, sparsity: np.ndarray) -> np.ndarray:
        """The time of the fastest implementation at each sparsity, in dense multiply-adds."""
        dense = 1.0
        if _suits_winograd(conv):
            in_row = isinstance(conv, nn.Conv1d)
            dense = self.row_winograd if in_row else _look_up(self.winograd_by_map_side, pixels)
        share = np.full_like(sparsity, dense, dtype=float)
        if gains_from_zeros(conv) and (self.span is None or conv.groups == 1):
            sparse = self.sparse_overhead + self.sparse_per_density * (1 - sparsity)
            share = np.minimum(share, sparse)
        if math.prod(conv.kernel_size) == 1:
            share = np.maximum(share, _look_up(_POINTWISE_FLOOR_BY_MAP_SIDE, pixels))
        return share * conv.weight.numel() * pixels

    def quota(self, conv: nn.Conv1d | nn.Conv2d, zeros: int) -> Quota:
        """These zeros, placed so that the sparse kernel can use them."""
        if self.span is None or conv.groups > 1:
            return zeros
        return Quads(zeros, self.span, conv.in_channels)


FLOAT_COSTS = KernelCosts(0.12, 1.15, {4: 1.0, 7: 0.65, 14: 0.42, 28: 0.37}, row_winograd=0.52)


def int8_costs(span: int | None, step_cost: float) -> KernelCosts:
    """`step_cost` is a sparse step's time over a dense one's."""
    return KernelCosts(0.08, step_cost, {7: 1.0, 14: 0.75, 28: 0.62}, span, least_sparsity=0.36)


def interpolate(table: Mapping[float, float], at: float) -> float:
    """Linearly between the table's rising keys, and level beyond them."""
    return float(np.interp(at, list(table), list(table.values())))


def gains_from_zeros(conv: nn.Conv1d | nn.Conv2d) -> bool:
    """False for stems and for depthwise and narrow-group layers, whose rows are too short."""
    return conv.in_channels // conv.groups >= _SPARSE_MIN_CHANNELS


def _suits_winograd(conv: nn.Conv1d | nn.Conv2d) -> bool:
    if isinstance(conv, nn.Conv1d):
        fits = conv.kernel_size[0] > 2 * conv.stride[0]
    else:
        fits = conv.kernel_size == (3, 3) and conv.stride == conv.dilation == (1, 1)
    channels = min(conv.in_channels, conv.out_channels)
    return fits and conv.groups == 1 and channels >= _WINOGRAD_MIN_CHANNELS


def _look_up(by_map_side: Mapping[float, float], pixels: float) -> float:
    return interpolate(by_map_side, math.sqrt(pixels))


# The result may take this multiple of the time that the same sparsity in every layer would.
# Moving zeros to where they save time costs little accuracy at first, and several points later.
_TIME_GOAL_BY_SPARSITY = {0.5: 0.9, 0.7: 1.1}
# No layer is left with less than this share of the average density.
_LEAST_DENSITY = 0.25


@dataclass(frozen=True)
class Tradeoff:
    """A layer that can take zeros: the error that they cause, and the time that they save."""

    layer: NamedConv
    pixels: Sequence[int]  # in the output of each of its calls
    errors: np.ndarray  # at each of LEVELS
    kernels: KernelCosts = FLOAT_COSTS

    def cost(self, sparsity: np.ndarray) -> np.ndarray:
        costs = (self.kernels.of(self.layer.conv, pixels, sparsity) for pixels in self.pixels)
        return sum(costs, np.zeros_like(sparsity))


def divide(tradeoffs: Sequence[Tradeoff], zeros: int) -> list[int]:
    """Each layer's number of zeros, those it has included. They add up to exactly `zeros`."""
    sizes = np.array([tradeoff.layer.size for tradeoff in tradeoffs])
    least = np.array([tradeoff.layer.zeros for tradeoff in tradeoffs])
    if zeros <= least.sum():
        return least.tolist()
    most = _ceilings(tradeoffs, sizes, least, zeros)
    options = np.clip(np.round(LEVELS * sizes[:, None]), least[:, None], most[:, None])
    shares = options / sizes[:, None]
    errors = np.stack(
        [np.interp(s, LEVELS, t.errors) for t, s in zip(tradeoffs, shares, strict=True)]
    )
    errors = errors / (errors.max() or 1) + 1e-12 * shares**2  # ties go to an even spread
    costs = np.stack(
        [tradeoff.cost(share) for tradeoff, share in zip(tradeoffs, shares, strict=True)]
    )

    def time(counts: np.ndarray) -> float:
        return float(sum(t.cost(s) for t, s in zip(tradeoffs, counts / sizes, strict=True)))

    def even(among: np.ndarray) -> np.ndarray:
        return _cheapest(
            options, np.where(among, options**2 / sizes[:, None], 1e6 * options), zeros
        )

    uniform = even(np.ones((len(tradeoffs), 1), dtype=bool))
    pays = [t.cost(s) < t.cost(0 * s) for t, s in zip(tradeoffs, uniform / sizes, strict=True)]
    # Where every layer gains from zeros, there are none to move to a better place.
    within_reach = min(time(uniform), time(even(np.array(pays)[:, None])))
    multiple = interpolate(_TIME_GOAL_BY_SPARSITY, zeros / sizes.sum())
    goal = max(multiple * time(uniform), within_reach)

    best = _cheapest(options, errors, zeros)
    if time(best) > goal:
        best, low, high = uniform, -30.0, 15.0
        for _ in range(24):  # the lowest price of time at which the goal is met
            price = (low + high) / 2
            counts = _cheapest(options, errors + math.exp(price) * costs / costs.max(), zeros)
            if time(counts) <= goal:
                best, high = counts, price
            else:
                low = price
    return best.tolist()


def _ceilings(
    tradeoffs: Sequence[Tradeoff], sizes: np.ndarray, least: np.ndarray, zeros: int
) -> np.ndarray:
    """The most zeros for each layer. Those that gain nothing are spared if the rest suffice."""
    gains = np.array([gains_from_zeros(tradeoff.layer.conv) for tradeoff in tradeoffs])
    for among in (gains, np.ones_like(gains)):
        density = 1 - (zeros - least[~among].sum()) / max(sizes[among].sum(), 1)
        if density >= 0.5 * (1 - zeros / sizes.sum()):
            break
    ceiling = np.ceil(sizes * (1 - _LEAST_DENSITY * density)).astype(int)
    return np.where(among, np.maximum(ceiling, least), least)


def _cheapest(options: np.ndarray, penalties: np.ndarray, zeros: int) -> np.ndarray:
    """One count per layer, adding up to `zeros`, found by bisecting on a reward for each zero."""
    layers = np.arange(len(options))

    def choose(level: float) -> np.ndarray:
        reward = 1e-24 * math.sinh(level)  # spans both signs and many magnitudes
        return options[layers, (penalties - reward * options).argmin(1)].astype(int)

    low, high = -90.0, 90.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if choose(middle).sum() < zeros else (low, middle)
    counts = choose(low)
    # The layers that waver at the final reward make up the difference.
    for layer, room in enumerate(choose(high) - counts):
        counts[layer] += max(min(room, zeros - counts.sum()), 0)
    return counts
