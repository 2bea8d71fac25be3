"""Rounding weights one tap at a time, each so as to cancel the errors of those before it.

This is GPTQ (Frantar et al., 2022) in the form of LDLQ (Chee et al., 2023), which needs one
Cholesky factorisation and no inverse.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from convswap.compress.calibration.layer_calls import as_rows, as_weight
from convswap.compress.calibration.observer import Block
from convswap.compress.calibration.regression import product
from convswap.ir.filters import Phases, from_filters, to_filters
from convswap.ir.precision import (
    LARGEST_WEIGHT,
    QUAD,
    RUNS,
    SUM_BOUND,
    Quantization,
    QuantizedLayer,
)

_DAMPING, _SCARCITY_DAMPING = 0.002, 0.04
_ROUNDING_VARIANCE = 1 / 12
_PANEL, _STRIP = 128, 16  # errors reach later taps in matrix products of these widths


class Feedback:
    """How the errors of one block of taps are best passed on.

    `gains` are rough ones for the whole row, `[group, 1, tap]`. The block's moments are used up.
    """

    def __init__(self, block: Block, gains: Tensor) -> None:
        own = gains[:, :, block.taps]
        hessian = block.moments.mul_(own.mT).mul_(own)
        energy = hessian.diagonal(dim1=1, dim2=2)
        # The strongest taps go first, while there are many left to make up for them.
        order = energy.sum(0).argsort(descending=True, stable=True)
        self.taps, self._gains = block.taps[order], own[:, :, order]
        # The mean squares of the inputs, and of what later taps cannot make up for, `[group, tap]`.
        self.energy = energy[:, order] / self._gains[:, 0].square()
        damping = _DAMPING + _SCARCITY_DAMPING * len(order) / block.samples
        energy += damping * energy.mean(1, keepdim=True) + _ROUNDING_VARIANCE
        backwards = order.flip(0)
        hessian = hessian.index_select(1, backwards).gather(2, backwards.expand_as(hessian))
        lower = torch.linalg.cholesky(hessian)
        pivots = lower.diagonal(dim1=1, dim2=2).clone()
        self.own_energy = (pivots.flip(1) / self._gains[:, 0]).square()
        self._carry = lower.div_(pivots[:, None]).mT.flip(1, 2)  # [group, later tap, earlier tap]

    def set_gains(self, gains: Tensor) -> None:
        ratio = gains[:, :, self.taps] / self._gains
        self._carry.mul_(ratio).div_(ratio.mT)
        self._gains = gains[:, :, self.taps]

    def round(self, wanted: Tensor, limit: Callable[[int, np.ndarray], None]) -> Tensor:
        """Both are `[group, tap, output channel]`, in the order of `taps`. Zeros stay zero.

        `limit` may change a tap's integers in place, given its place in the row.
        """
        whole, errors, places = wanted.clone(), wanted.clone(), self.taps.tolist()
        # NumPy, because this loop's time goes into starting small operations.
        carry, values, gaps = self._carry.numpy(), whole.numpy(), errors.numpy()
        free = None if wanted.all() else wanted.numpy() != 0
        for first in range(0, len(places), _PANEL):
            panel = slice(first, first + _PANEL)
            if first:
                whole[:, panel] += product(self._carry[:, panel, :first], errors[:, :first].mT)
            for start in range(first, min(first + _PANEL, len(places)), _STRIP):
                strip = slice(start, start + _STRIP)
                whole[:, strip].baddbmm_(self._carry[:, strip, first:start], errors[:, first:start])
                for tap, place in enumerate(places[strip], start):
                    value = values[:, tap]
                    value += np.einsum("gt,gto->go", carry[:, tap, start:tap], gaps[:, start:tap])
                    np.rint(value, out=value)
                    if free is not None:
                        value *= free[:, tap]
                    limit(place, value)
                    gaps[:, tap] -= value
        return whole


UNBOUNDED = 0  # in place of a run
_SMALLEST_STEP = 2.0**-60


def coarse(values: Tensor) -> Tensor:
    """With 8 significant bits: a gain times a step times a byte is then exact in float32."""
    return values.bfloat16().float()


class WeightRounding:
    """Made with rough gains for its input. Call `set_input` with the real ones before rounding."""

    def __init__(
        self,
        weight: Tensor,
        blocks: Sequence[Block],
        rough_gain: Tensor,
        phases: Phases | None = None,
    ) -> None:
        self._weight, self._phases, self._groups = weight, phases, len(blocks[0].moments)
        self.filters = filters = to_filters(weight, phases)
        self._positions, self._channels = filters[0, 0].numel(), filters.shape[1]
        self._feedbacks = [Feedback(block, self._by_tap(rough_gain)) for block in blocks]
        # Fastest first. A stem or a depthwise layer sums no quads.
        self.runs: tuple[int, ...] = (UNBOUNDED,) if self._channels < QUAD else RUNS

    def typical_integer(self) -> float:
        """Their root mean square with the longest run, roughly, if the weights are bell-shaped."""
        run = min(self.runs[0], self._positions * self._channels / QUAD)
        return SUM_BOUND / (0.8 * run + 2 * run**0.5) if run else LARGEST_WEIGHT / 3.5

    def leverage(self) -> Tensor:
        """The squared error, relative to the outputs, that a unit error in each input causes."""
        energy = self._by_channel([feedback.energy for feedback in self._feedbacks])
        squares = self._rows().unflatten(2, (-1, self._channels)).double().square().sum(2)
        outputs = squares @ energy[:, :, None]
        return (squares / outputs).where(outputs > 0, 0).mean(1).flatten()

    def own_energy(self) -> Tensor:
        """The mean square of the part of each input channel that others cannot stand in for."""
        return self._by_channel([feedback.own_energy for feedback in self._feedbacks]).flatten()

    def set_input(self, quantization: Quantization) -> None:
        self._quantization, self._gains = quantization, self._by_tap(quantization.gain)
        for feedback in self._feedbacks:
            feedback.set_gains(self._gains)
        self.steps = self._finest_steps()  # by run, `[group, output channel]`

    def change_weight(self, weight: Tensor) -> bool:
        """Whether it differs. The input's ranges stay."""
        if torch.equal(weight, self._weight):
            return False
        self._weight, self.filters = weight, to_filters(weight, self._phases)
        self.steps = self._finest_steps()
        return True

    def round(self, run: int) -> tuple[Tensor, QuantizedLayer]:
        """The weight on its grid, with runs of this many quads safe to sum in 16 bits."""
        step = self.steps[run][:, :, None]
        wanted = (self._rows() / self._gains / step).mT.contiguous()
        limit = _to_a_byte if run == UNBOUNDED else _Room(self._lanes(run), step.shape[:2]).take
        whole = torch.empty_like(wanted)
        for feedback in self._feedbacks:
            whole[:, feedback.taps] = feedback.round(wanted[:, feedback.taps], limit)
        layer = QuantizedLayer(self._quantization, whole.abs().amax(1).flatten(), self._phases)
        whole.add_(0).mul_(step.mT).mul_(self._gains.mT)  # adding zero turns -0 into 0
        return from_filters(as_weight(whole.mT, self.filters), self._weight, self._phases), layer

    def _finest_steps(self) -> dict[int, Tensor]:
        rows = self._rows() / self._gains
        least = (rows.abs().amax(2) / LARGEST_WEIGHT).clamp_min(_SMALLEST_STEP)
        if self.runs == (UNBOUNDED,):
            return {UNBOUNDED: coarse(least)}
        lanes, steps = self._lanes(1), {}
        # [sign, quad, pair, group, output channel], padded to a whole number of the longest runs
        quads = -(-(int(lanes.max()) // 2 + 1) // RUNS[0]) * RUNS[0]
        sums, by_tap = (
            rows.new_zeros(2, 2 * quads, *least.shape),
            rows.permute(2, 0, 1).contiguous(),
        )
        sums[0].index_add_(0, lanes, by_tap.clamp(min=0))
        sums[1].index_add_(0, lanes, by_tap.clamp_(max=0), alpha=-1)
        sums = sums.unflatten(1, (quads, 2))
        for run in reversed(RUNS):
            sums = sums if run == 1 else sums[:, 0::2] + sums[:, 1::2]
            steps[run] = coarse(torch.maximum(least, sums.flatten(0, 2).amax(0) / SUM_BOUND))
        return steps

    def _rows(self) -> Tensor:
        return as_rows(self.filters, self._groups)

    def _by_tap(self, gain: Tensor) -> Tensor:
        return gain.view(self._groups, 1, -1).repeat(1, 1, self._positions)

    def _by_channel(self, by_block: Sequence[Tensor]) -> Tensor:
        taps = torch.cat([feedback.taps for feedback in self._feedbacks])
        row = torch.cat(list(by_block), 1)[:, taps.argsort()]
        return row.view(self._groups, -1, self._channels).mean(1).clamp_min(0).double()

    def _lanes(self, run: int) -> Tensor:
        """For each tap of a row, the 16-bit sum that it goes to."""
        padded = self._channels + -self._channels % QUAD
        place = torch.arange(self._positions)[:, None] * padded + torch.arange(self._channels)
        return (place // (run * QUAD) * 2 + place % QUAD // 2).flatten()


def _to_a_byte(tap: int, whole: np.ndarray) -> None:
    np.minimum(whole, LARGEST_WEIGHT, out=whole)
    np.maximum(whole, -LARGEST_WEIGHT, out=whole)


class _Room:
    """What is left of each 16-bit sum, below zero and above."""

    def __init__(self, lanes: Tensor, outputs: torch.Size) -> None:
        # One short of the bound, which then keeps every single weight within a byte too.
        room = np.full((int(lanes.max()) + 1, *outputs), LARGEST_WEIGHT, dtype=np.float32)
        sides = list(zip(-room, room, strict=True))
        self._sides = [sides[lane] for lane in lanes.tolist()]

    def take(self, tap: int, whole: np.ndarray) -> None:
        below, above = self._sides[tap]
        np.minimum(whole, above, out=whole)
        np.maximum(whole, below, out=whole)
        np.maximum(below, below - whole, out=below)
        np.minimum(above, above - whole, out=above)
