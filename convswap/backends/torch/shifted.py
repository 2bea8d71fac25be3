"""A convolution as a sum over taps, the kernel's positions: y = sum of W[:, :, r, s] @ x(r, s).

x(r, s) is a shifted, strided view of the padded input. Where a tap has few channels, several taps
are stacked into one product, since each product costs a pass over the output.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.implementation import MEMORY_BOUND, Routine
from convswap.backends.torch import (
    Piece,
    TorchOps,
    piecewise_routine,
    split_into_pieces,
    working_dtype,
)
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec, Pair

# Adds weights times `[groups, taps * group channels, pixels]` to `[groups, outputs, pixels]`.
Accumulate = Callable[[Tensor, Tensor], object]

_STACKED_CHANNELS = 64
_CACHED_BYTES = 2 * 2**20


def reaching_taps(spec: ConvSpec, axis: int) -> list[int]:
    """The taps along one axis that see a pixel of the input, and not only padding."""
    stride, outputs = spec.stride[axis], spec.out_size[axis]

    def reaches(tap: int) -> bool:
        start = tap * spec.dilation[axis] - spec.padding[2 * axis]
        first_inside = max(-(start // stride), 0)
        return first_inside < outputs and start + first_inside * stride < spec.in_size[axis]

    return [tap for tap in range(spec.kernel[axis]) if reaches(tap)]


def live_taps(spec: ConvSpec, weight: Tensor) -> list[Pair]:
    """The taps that see the input and have a nonzero weight."""
    live = (weight[:8] != 0).flatten(0, 1).any(0)  # which nearly always settles it
    nonzero = (live if live.all() else (weight != 0).flatten(0, 1).any(0)).tolist()
    rows, columns = reaching_taps(spec, 0), reaching_taps(spec, 1)
    return [(row, column) for row in rows for column in columns if nonzero[row][column]]


def tap_stacks(spec: ConvSpec, weight: Tensor) -> list[tuple[list[Pair], Tensor]]:
    """The live taps in stacks, each with its `[groups, outputs, taps * group channels]` matrix."""
    taps = live_taps(spec, weight)
    grouped = weight.to(working_dtype(spec.dtype)).unflatten(0, (spec.groups, -1))
    depth = _stack_depth(spec)
    stacks = [taps[first : first + depth] for first in range(0, len(taps), depth)]
    return [(stack, torch.cat([grouped[..., r, s] for r, s in stack], 2)) for stack in stacks]


def pixels_per_piece(spec: ConvSpec) -> int:
    """Few enough that a stack and its sums stay in a CPU's cache; a GPU wants few launches."""
    stacked = min(_stack_depth(spec), spec.kernel[0] * spec.kernel[1]) * spec.in_channels
    pixel_bytes = (stacked + spec.out_channels) * working_dtype(spec.dtype).itemsize
    if spec.device == "cpu":
        return min(max(_CACHED_BYTES // pixel_bytes, 512), 4096)
    return MEMORY_BOUND // pixel_bytes


def _stack_depth(spec: ConvSpec) -> int:
    return max(_STACKED_CHANNELS // spec.in_channels, 1)


class ShiftOps(TorchOps):
    name, last_resort = "shift", True

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        """The routine feeds each stack's shifted views to its product."""
        stacks = [(taps, self.product(matrix)) for taps, matrix in tap_stacks(spec, weight)]
        dtype = working_dtype(spec.dtype)
        height, width = spec.out_size
        rows_per_piece = pixels_per_piece(spec) // width

        def shifted(padded: Tensor, rows: slice, tap: Pair) -> Tensor:
            top, left = (tap[axis] * spec.dilation[axis] for axis in (0, 1))
            return padded[..., top :: spec.stride[0], left :: spec.stride[1]][..., rows, :width]

        def convolve(x: Tensor) -> Iterator[tuple[Piece, Tensor]]:
            for images, rows in split_into_pieces(len(x), height, rows_per_piece):
                if rows.start == 0:
                    padded = spec.pad(x[images]).to(dtype).transpose(0, 1)
                    padded = padded.unflatten(0, (spec.groups, -1))
                shape = (
                    spec.out_channels,
                    images.stop - images.start,
                    rows.stop - rows.start,
                    width,
                )
                y = padded.new_zeros(shape)
                sums = y.view(spec.groups, spec.out_channels // spec.groups, -1)
                for taps, accumulate in stacks:
                    stacked = torch.cat([shifted(padded, rows, tap) for tap in taps], 1)
                    accumulate(sums, stacked.flatten(2).contiguous())
                yield (images, rows), y.transpose(0, 1)

        return piecewise_routine(spec, bias, convolve)

    def product(self, matrix: Tensor) -> Accumulate:
        if matrix.shape[2] == 1:
            return lambda sums, stacked: sums.addcmul_(matrix, stacked)
        return lambda sums, stacked: sums.baddbmm_(matrix, stacked)


class EllrOps(ShiftOps):
    """The same sum with sparse products: each output row is a weighted sum of input rows.

    That is what `embedding_bag` computes, several times faster than torch's CSR product.
    """

    name = "ellr"

    def product(self, matrix: Tensor) -> Accumulate:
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

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


IMPLEMENTATIONS = [ShiftOps, EllrOps]
