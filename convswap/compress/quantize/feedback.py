"""Rounding weights one tap at a time, each so as to cancel the errors of those before it.

This is GPTQ (Frantar et al., 2022) in the form of LDLQ (Chee et al., 2023), which needs one
Cholesky factorisation and no inverse.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from convswap.compress.analysis.moments import product
from convswap.compress.quantize.statistics import Block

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
