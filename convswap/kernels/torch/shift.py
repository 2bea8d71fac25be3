"""Shift convolution in torch operations: one dense product for each stack of taps."""

from __future__ import annotations

from torch import Tensor

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import Implementation, Step
from convswap.kernels.torch.common import decline_unless_float
from convswap.kernels.torch.taps import Accumulate, shifted_sum_step, tap_stacks


class ShiftOps(Implementation):
    name, method, last_resort = "shift", "ops", True

    def decline(self, spec: ConvSpec) -> str | None:
        return decline_unless_float(spec)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return [{}]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Step:
        stacks = [(taps, _dense_product(matrix)) for taps, matrix in tap_stacks(spec, weight)]
        return shifted_sum_step(spec, bias, stacks)


def _dense_product(matrix: Tensor) -> Accumulate:
    if matrix.shape[2] == 1:
        return lambda sums, stacked: sums.addcmul_(matrix, stacked)
    return lambda sums, stacked: sums.baddbmm_(matrix, stacked)


IMPLEMENTATIONS = [ShiftOps]
