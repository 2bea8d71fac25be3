"""`shift` and `ellr` as Triton kernels: an implicit GEMM on tensor cores, and sparse rows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends import cuda as gpu
from convswap.backends.cuda import launch
from convswap.backends.implementation import MEMORY_BOUND, Implementation, Routine
from convswap.backends.torch.shifted import live_taps
from convswap.ir.ellr import ELLR, stored_slots
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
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
        depthwise = spec.groups == spec.in_channels > 1
        return "a depthwise layer has no matrix product" if depthwise else None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        outputs = spec.out_channels // spec.groups
        pixels = spec.batch * math.prod(spec.out_size)
        blocks = [(rows, launch.covering_block(outputs, 16, most)) for rows, most in _BLOCKS]
        blocks.sort(key=lambda block: launch.idle_share(block, (pixels, spec.out_channels)))
        return [{"layout": "channels_last", "pixels": m, "outputs": n} for m, n in blocks]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        from convswap.backends.cuda._triton import shift_conv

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

        return launch.launching_routine(spec, device, torch.channels_last, run)


def round_to_tf32(values: Tensor) -> Tensor:
    """To the nearest float32 with 10 bits of mantissa."""
    rounded = ((values.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return rounded.masked_fill(values.isnan(), math.nan)


def _depth(spec: ConvSpec) -> int:
    """The terms summed per step: 128 bytes of channels, or fewer if that divides them."""
    channels = spec.weight_shape[1]
    dividing = math.gcd(channels, 128 // spec.dtype.itemsize)
    return dividing if dividing >= 16 else 32


_ROWS = (1, 2, 4, 8, 16)
_PIXELS = (32, 64, 128, 256)
# Rows and pixels per program. More rows share more of the input in L1; fewer make more programs.
_ROW_BLOCKS = ((16, 256), (8, 128), (4, 64))
_UNROLL = 4


class TritonEllr(Implementation):
    name, method = "ellr", "triton"

    def decline(self, spec: ConvSpec) -> str | None:
        return launch.decline(spec)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        pixels = spec.batch * math.prod(spec.out_size)
        blocks = [(launch.covering_block(spec.out_channels, 1, rows), n) for rows, n in _ROW_BLOCKS]
        blocks.sort(key=lambda block: launch.idle_share(block, (spec.out_channels, pixels)))
        return [{"layout": "nchw", "rows": rows, "pixels": strip} for rows, strip in blocks]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        from convswap.backends.cuda._triton import ellr_conv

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
        row_blocks = -(-spec.out_channels // rows)

        def run(x: Tensor, out: Tensor, residual: Tensor | None) -> None:
            grid = (-(-len(x) * plane // strip) * row_blocks,)
            padded = spec.pad(x).contiguous()
            ellr_conv[grid](padded, out, residual, *arguments, len(x), *scalars, **constants)

        return launch.launching_routine(spec, weight.device, torch.contiguous_format, run)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


def pack_rows(spec: ConvSpec, weight: Tensor, rows: int, run_length: int) -> tuple[Tensor, ...]:
    """The values, offsets, starts and channels that `ellr_conv` takes.

    Rows are sorted by length, and each block of `rows` is padded to its longest.
    """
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
    return values, interleave(offsets.int(), -1), starts.int(), channels.int()


IMPLEMENTATIONS = [TritonEllr, TritonShift]
