"""Shift convolution on a GPU: an implicit GEMM over the live taps, on tensor cores."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import MEMORY_BOUND, Implementation, Step
from convswap.kernels.torch.taps import live_taps
from convswap.kernels.triton import launch
from convswap.support import gpu
from convswap.support.errors import InputError

_SIZES = (16, 32, 64, 128)
# Pixels and output channels per program, largest first.
_BLOCKS = ((128, 128), (64, 64), (32, 32))
_STAGES = 3


class TritonShift(Implementation):
    name, method = "shift", "triton"

    def decline(self, spec: ConvSpec) -> str | None:
        if reason := launch.decline(spec):
            return reason
        return "a depthwise layer has no matrix product" if _is_depthwise(spec) else None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        outputs = spec.out_channels // spec.groups
        pixels = spec.batch * math.prod(spec.out_size)
        blocks = [(rows, launch.covering_block(outputs, 16, most)) for rows, most in _BLOCKS]
        blocks.sort(key=lambda block: launch.idle_share(block, (pixels, spec.out_channels)))
        return [{"layout": "channels_last", "pixels": m, "outputs": n} for m, n in blocks]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Step:
        from convswap.kernels.triton.kernels import shift_conv

        pixel_block = launch.block_size(tiling, "pixels", _SIZES)
        output_block = launch.block_size(tiling, "outputs", _SIZES)
        device, channels = weight.device, spec.weight_shape[1]
        outputs = spec.out_channels // spec.groups
        depth = _depth(spec)
        taps = live_taps(spec, weight) or [(0, 0)]
        places = torch.tensor([r * spec.kernel[1] + s for r, s in taps], dtype=torch.int32)
        live = None if len(taps) == math.prod(spec.kernel) else places.to(device)
        matrix = torch.cat([weight[:, :, r, s] for r, s in taps], 1).unflatten(0, (spec.groups, -1))
        padding = (0, -matrix.shape[2] % depth, 0, -outputs % output_block)
        exact = F.pad(matrix.to(spec.dtype), padding).contiguous()
        if exact.nbytes > MEMORY_BOUND:
            raise InputError(f"its padded weights would take {exact.nbytes >> 20} MiB")
        rounded = round_to_tf32(exact) if gpu.uses_tf32(spec.dtype, device) else None
        biases = launch.float_bias(spec, bias, device)
        sizes = (*spec.in_size, *spec.out_size, *spec.stride, *spec.dilation, *spec.padding[::2])
        scalars = (*sizes, outputs, *launch.activation_arguments(spec.activation))
        constants = {
            "GROUPS": spec.groups,
            "CHANNELS": channels,
            "TAPS": len(taps),
            "KERNEL_WIDTH": spec.kernel[1],
            "ACTIVATION": spec.activation.kind,
            "PIXELS": pixel_block,
            "OUTPUTS": output_block,
            "DEPTH": depth,
            "num_warps": 8 if pixel_block * output_block > 64 * 64 else 4,
            "num_stages": _STAGES,
        }
        programs_per_block = spec.groups * exact.shape[1] // output_block

        def run(x: Tensor, out: Tensor, residual: Tensor | None) -> None:
            # Asked on every call, so that turning TF32 off takes effect as it does in eager.
            tf32 = rounded is not None and gpu.uses_tf32(spec.dtype, device)
            pixels = out.numel() // spec.out_channels
            tensors = (x, out, residual, rounded if tf32 else exact, live, biases)
            grid = (-(-pixels // pixel_block) * programs_per_block,)
            shift_conv[grid](*tensors, pixels, *scalars, TF32=tf32, **constants)

        return launch.launching_step(spec, device, torch.channels_last, run)


def round_to_tf32(values: Tensor) -> Tensor:
    """To the nearest float32 with 10 bits of mantissa."""
    rounded = ((values.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return rounded.masked_fill(values.isnan(), math.nan)


def _is_depthwise(spec: ConvSpec) -> bool:
    return spec.groups == spec.in_channels > 1


def _depth(spec: ConvSpec) -> int:
    """The terms summed per step: 128 bytes of channels, or fewer if that divides them."""
    channels = spec.weight_shape[1]
    dividing = math.gcd(channels, 128 // spec.dtype.itemsize)
    return dividing if dividing >= 16 else 32
