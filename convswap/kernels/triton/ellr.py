"""Sparse convolution on a GPU: each nonzero multiplies a strip of neighbouring pixels."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.ellr import ELLR, stored_slots
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import MEMORY_BOUND, Implementation, Step
from convswap.kernels.triton import launch
from convswap.support.errors import InputError

_ROWS = (1, 2, 4, 8, 16)
_PIXELS = (32, 64, 128, 256)
# Rows and pixels per program. More rows share more of the input in L1; fewer make more programs.
_BLOCKS = ((16, 256), (8, 128), (4, 64))
_UNROLL = 4


class PackedRows(NamedTuple):
    """The constants of `kernels.ellr_conv`, in the order of its arguments."""

    values: Tensor
    offsets: Tensor
    starts: Tensor
    channels: Tensor


class TritonEllr(Implementation):
    name, method = "ellr", "triton"

    def decline(self, spec: ConvSpec) -> str | None:
        return launch.decline(spec)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        pixels = spec.batch * math.prod(spec.out_size)
        blocks = [(launch.covering_block(spec.out_channels, 1, rows), n) for rows, n in _BLOCKS]
        blocks.sort(key=lambda block: launch.idle_share(block, (spec.out_channels, pixels)))
        return [{"layout": "nchw", "rows": rows, "pixels": strip} for rows, strip in blocks]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Step:
        from convswap.kernels.triton.kernels import ellr_conv

        rows = launch.block_size(tiling, "rows", _ROWS)
        strip = launch.block_size(tiling, "pixels", _PIXELS)
        plane, pitch = math.prod(spec.out_size), spec.padded_size[1]
        same_size = spec.kernel == spec.stride == (1, 1)
        run_length = (
            math.gcd(plane, 16 // spec.dtype.itemsize, max(strip // 32, 1)) if same_size else 1
        )
        packed = pack_rows(spec, weight, rows, run_length)
        arguments = (*packed, launch.float_bias(spec, bias, weight.device))
        scalars = (
            spec.in_channels * math.prod(spec.padded_size) // run_length,
            plane // run_length,
            spec.out_size[1],
            spec.stride[0] * pitch,
            spec.stride[1],
            spec.out_channels,
            *launch.activation_arguments(spec.activation),
        )
        constants = {
            "ACTIVATION": spec.activation.kind,
            "RUN": run_length,
            "ROWS": rows,
            "PIXELS": strip,
            "UNROLL": _UNROLL,
            "num_warps": rows,
        }
        row_blocks = len(packed.starts) - 1

        def run(x: Tensor, out: Tensor, residual: Tensor | None) -> None:
            grid = (-(-len(x) * plane // strip) * row_blocks,)
            padded = spec.pad(x).contiguous()
            ellr_conv[grid](padded, out, residual, *arguments, len(x), *scalars, **constants)

        return launch.launching_step(spec, weight.device, torch.contiguous_format, run)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


def pack_rows(spec: ConvSpec, weight: Tensor, rows: int, run_length: int) -> PackedRows:
    """Sort rows by length, pad each block of `rows` to its longest, and decode the columns."""
    sparse = ELLR.from_dense(weight)
    lengths, channels = sparse.row_nnz.sort(descending=True, stable=True)
    columns = sparse.col_idx[channels].long()
    (kernel_height, kernel_width), (height, width) = spec.kernel, spec.padded_size
    group = channels[:, None] // (spec.out_channels // spec.groups)
    channel = group * spec.weight_shape[1] + columns // (kernel_height * kernel_width)
    down = columns // kernel_width % kernel_height * spec.dilation[0]
    across = columns % kernel_width * spec.dilation[1]
    offsets = ((channel * height + down) * width + across) // run_length
    offsets = offsets.where(stored_slots(lengths, columns.shape[1]), -1)

    entries = ((lengths[::rows] + _UNROLL - 1) // _UNROLL).clamp(min=1) * _UNROLL
    longest = int(entries[0])
    if (size := int(entries.sum()) * rows * 8) > MEMORY_BOUND:
        raise InputError(f"its packed weights would take {size >> 20} MiB")
    used = stored_slots(entries, longest)

    def interleave(array: Tensor, fill: int) -> Tensor:
        padded = F.pad(array, (0, longest - array.shape[1], 0, -len(array) % rows), value=fill)
        return padded.unflatten(0, (-1, rows)).mT[used].contiguous()

    values = interleave(sparse.values[channels].float(), 0)
    starts = F.pad(entries.cumsum(0), (1, 0))
    return PackedRows(values, interleave(offsets.int(), -1), starts.int(), channels.int())
