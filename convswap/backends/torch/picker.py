"""Picker convolution: y = sum over taps of P(tap) @ x @ W(tap), with pixels as the rows of x.

P is a sparse 0/1 matrix, `[output pixels, input pixels]`, that holds a tap's shift, stride and
padding. A row is empty where the tap sees padding, so the input is never padded.
"""

import math
import warnings
from collections.abc import Iterator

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
from convswap.backends.torch.shifted import pixels_per_piece, tap_stacks
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec, Pair


class Picker(TorchOps):
    name, rank = "picker", 2

    def decline(self, spec: ConvSpec) -> str | None:
        entry_bytes = 2 * torch.int32.itemsize + working_dtype(spec.dtype).itemsize
        size = math.prod(spec.kernel) * math.prod(spec.out_size) * entry_bytes
        if size > MEMORY_BOUND:
            return f"its picker matrices need {size >> 20} MiB, over {MEMORY_BOUND >> 20} MiB"
        return super().decline(spec)

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        dtype = working_dtype(spec.dtype)
        height, width = spec.out_size
        groups, group_channels = spec.groups, spec.weight_shape[1]
        stacks = [
            (picker_matrix(spec, taps, weight.device), matrix.mT)
            for taps, matrix in tap_stacks(spec, weight)
        ]
        # A picker spans the whole map, so a piece is never less than an image.
        rows_per_piece = max(pixels_per_piece(spec) // width, height)

        def convolve(x: Tensor) -> Iterator[tuple[Piece, Tensor]]:
            for images, rows in split_into_pieces(len(x), height, rows_per_piece):
                count = images.stop - images.start
                pixels = x[images].flatten(2).flatten(0, 1).T.to(dtype).contiguous()
                y = pixels.new_zeros((groups, height * width * count, spec.out_channels // groups))
                for picker, matrix in stacks:
                    picked = torch.mm(picker, pixels)
                    picked = picked.reshape(height * width, -1, count, groups, group_channels)
                    by_group = picked.permute(3, 0, 2, 1, 4).reshape(*y.shape[:2], -1)
                    y.baddbmm_(by_group, matrix)
                y = y.view(groups, height, width, count, -1).permute(3, 0, 4, 1, 2)
                yield (images, rows), y.flatten(1, 2)

        return piecewise_routine(spec, bias, convolve)


def picker_matrix(spec: ConvSpec, taps: list[Pair], device: torch.device) -> Tensor:
    """The CSR matrix whose row `(output pixel, tap)` picks the input pixel under that tap."""
    offsets = torch.tensor(taps, device=device)
    rows, columns = (
        torch.arange(spec.out_size[axis], device=device)[:, None] * spec.stride[axis]
        + offsets[:, axis] * spec.dilation[axis]
        - spec.padding[2 * axis]
        for axis in (0, 1)
    )
    rows = rows[:, None]
    height, width = spec.in_size
    inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)).flatten()
    sources = (rows * width + columns).flatten()[inside].int()
    starts = F.pad(inside.cumsum(0), (1, 0)).int()
    ones = torch.ones(len(sources), dtype=working_dtype(spec.dtype), device=device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        size = (len(inside), height * width)
        return torch.sparse_csr_tensor(starts, sources, ones, size, check_invariants=True)


IMPLEMENTATIONS = [Picker]
