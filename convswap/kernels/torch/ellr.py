"""Sparse convolution in torch operations: each output row is a weighted sum of input rows.

That is what `embedding_bag` computes, several times faster than torch's CSR product.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import Implementation, Step
from convswap.kernels.torch.common import decline_unless_float
from convswap.kernels.torch.taps import Accumulate, shifted_sum_step, tap_stacks


class EllrOps(Implementation):
    name, method, last_resort = "ellr", "ops", True

    def decline(self, spec: ConvSpec) -> str | None:
        return decline_unless_float(spec)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return [{}]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Step:
        stacks = [(taps, _sparse_product(matrix)) for taps, matrix in tap_stacks(spec, weight)]
        return shifted_sum_step(spec, bias, stacks)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


def _sparse_product(matrix: Tensor) -> Accumulate:
    kept = matrix != 0
    group, _, column = kept.nonzero(as_tuple=True)
    sources = (group * matrix.shape[2] + column).int()
    row_nnz = kept.sum(2).flatten()
    starts = (row_nnz.cumsum(0) - row_nnz).int()
    values = matrix[kept]

    def accumulate(sums: Tensor, stacked: Tensor) -> None:
        rows = stacked.flatten(0, 1)
        bags = F.embedding_bag(sources, rows, starts, mode="sum", per_sample_weights=values)
        sums.add_(bags.view_as(sums))

    return accumulate


IMPLEMENTATIONS = [EllrOps]
