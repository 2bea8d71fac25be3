"""A dense convolution that reads its sizes at run time, so that one packing serves every image.

    y[p, o] = epilogue(bias[o] + sum over taps t, channels c of x[p + t, c] * w[t, c, o])

Maps are channels-last with unpadded channels, as torch stores them. A block of pixels keeps the
sums of one chunk of output channels in registers. A band of blocks meets every chunk in turn.
It is no implementation: it stands in for those until they are built for a new size.
"""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.backends.base import GeneralLayer
from convswap.backends.cpu.codegen.kernel import Kernel, KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import CACHE_LINE, ceil_div
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Int, Pointer
from convswap.backends.cpu.kernels.channel_lanes import in_chunks, most_pixels
from convswap.backends.cpu.kernels.generated import balanced, pad_axis
from convswap.backends.cpu.loading import LoadedProgram
from convswap.backends.cpu.program import Program
from convswap.backends.implementation import Routine
from convswap.ir.activations import Activation
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType

_MOST_PIXELS = 8  # each has its address in a register
_SHORTEST_BAND, _LONGEST_BAND = 12, 48  # in blocks


class _Sizes(NamedTuple):
    """The kernel's last constant: numbers here, and run-time integers in the generator."""

    channels: Any
    outputs: Any
    height: Any
    width: Any
    out_height: Any
    out_width: Any
    rows: Any
    columns: Any
    row_stride: Any
    column_stride: Any
    row_dilation: Any
    column_dilation: Any
    top: Any
    left: Any
    band: Any


def takes(spec: ConvSpec) -> bool:
    """A single pixel would leave the rest of a block empty."""
    dense = spec.groups == 1 and not spec.linear
    return dense and spec.dtype == torch.float32


def layer(spec: ConvSpec, weight: Tensor, bias: Tensor | None, target: Target) -> GeneralLayer:
    """Packs the weights once. Each size then needs only its own `_types` and `_sizes`."""
    return partial(_at_size, LoadedProgram(Program.alone(pack(spec, weight, bias, target))), target)


def pack(spec: ConvSpec, weight: Tensor, bias: Tensor | None, target: Target) -> PackedKernel:
    width, (*inputs, output) = _vectors(spec, target) * target.lanes, _types(spec)
    biases = np.zeros(spec.out_channels, np.float32) if bias is None else bias.detach().numpy()
    chunks = torch.from_numpy(in_chunks(weight.detach().contiguous().numpy(), width))
    constants = (
        chunks.contiguous().numpy(),  # torch transposes faster, and on all threads
        pad_axis(biases, 0, width),
        np.zeros(spec.in_channels, np.float32),  # read in place of padding
        _sizes(spec, target),
    )
    unsized = kernel(spec, target)
    return PackedKernel(replace(unsized, inputs=tuple(inputs), output=output), constants)


def _at_size(program: LoadedProgram, target: Target, spec: ConvSpec) -> Routine:
    sized = program.resized(_types(spec), _sizes(spec, target))
    return lambda *inputs: sized([x.permute(0, 2, 3, 1) for x in inputs])[0].permute(0, 3, 1, 2)


def kernel(spec: ConvSpec, target: Target) -> Kernel:
    """Its source depends on little but the epilogue, so a model needs only a few."""
    return _generate(target, _vectors(spec, target), spec.residual, spec.activation)


def _vectors(spec: ConvSpec, target: Target) -> int:
    return balanced(ceil_div(spec.out_channels, target.lanes), 4 if target.registers > 16 else 2)


def _types(spec: ConvSpec) -> list[ValueType]:
    """Of the inputs and then the output."""
    source, result = (ValueType(s[1:], pitch=s[1]) for s in (spec.in_shape, spec.out_shape))
    return [source, *[result] * (1 + spec.residual)]


def _sizes(spec: ConvSpec, target: Target) -> NDArray[np.int64]:
    block_bytes = 4 * _MOST_PIXELS * spec.in_channels * spec.stride[0] * spec.stride[1]
    band = min(max(target.l2_bytes // 4 // block_bytes, _SHORTEST_BAND), _LONGEST_BAND)
    maps = (spec.in_channels, spec.out_channels, *spec.in_size, *spec.out_size)
    window = (*spec.kernel, *spec.stride, *spec.dilation, *spec.padding[::2])
    return np.array([*maps, *window, band], np.int64)


@lru_cache(maxsize=32)
def _generate(target: Target, vectors: int, residual: bool, activation: Activation) -> Kernel:
    unsized = ValueType((1, 1, 1), pitch=1)
    b = KernelBuilder(target, [unsized] * (1 + residual), unsized)
    all_weights, bias, zeros = (b.constant(position) for position in range(3))
    s = _Sizes(*(b.constant(3, "i64")[field] for field in range(len(_Sizes._fields))))
    length, width = min(most_pixels(vectors, 1, target), _MOST_PIXELS), vectors * b.lanes
    chunks = (s.outputs + (width - 1)) // width
    chunk_floats = s.rows * s.columns * s.channels * width
    blocks = (b.batch * s.out_height * s.out_width + (length - 1)) // length
    bands = (blocks + s.band - 1) // s.band
    for item in b.share(bands * chunks):
        band, chunk = item // chunks, item % chunks
        first_channel, first_weight = chunk * width, all_weights + chunk * chunk_floats
        # The next chunk's weights are fetched a little at a time, while this one's are used.
        upcoming = b.variable(first_weight + chunk_floats)
        for block in b.range(band * blocks // bands, (band + 1) * blocks // bands):
            pixels = _pixels(b, s, block * length, length)
            starts = [(y * s.out_width + x) * s.outputs + first_channel for _, y, x in pixels]
            for (image, _, _), start in zip(pixels, starts, strict=True):
                for line in range(0, width, CACHE_LINE // 4):
                    (b.output(image) + (start + line)).prefetch(write=True)
                    if residual:
                        (b.input(1, image) + (start + line)).prefetch()
            biases = [(bias + (first_channel + v * b.lanes)).load() for v in range(vectors)]
            sums = [[b.variable(each) for each in biases] for _ in pixels]
            for row in b.range(s.rows):
                for column in b.range(s.columns):
                    weights = first_weight + (row * s.columns + column) * s.channels * width
                    sources = [_source(b, s, pixel, row, column, zeros) for pixel in pixels]
                    for channel in b.range(s.channels):
                        upcoming.value.prefetch(level=2)
                        upcoming.value += width // 8
                        loaded = [
                            (weights + (channel * width + v * b.lanes)).load()
                            for v in range(vectors)
                        ]
                        for source, totals in zip(sources, sums, strict=True):
                            value = (source + channel).broadcast()
                            for total, weight in zip(totals, loaded, strict=True):
                                total.value = b.multiply_add(value, weight, total.value)
            left = b.min(s.outputs - first_channel, width)
            masks = [b.mask(0, left - v * b.lanes) for v in range(vectors)]
            for (image, _, _), start, totals in zip(pixels, starts, sums, strict=True):
                for v, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    at, result = start + v * b.lanes, total.value
                    if residual:
                        result += (b.input(1, image) + at).load(mask)
                    (b.output(image) + at).store(activation.emit(result), mask)
    return b.finish()


def _pixels(b: KernelBuilder, s: _Sizes, first: Int, count: int) -> list[tuple[Int, Int, Int]]:
    """(image, row, column) of consecutive outputs. Past the batch's end, the last one again."""
    line, zero = first // s.out_width, b.integer(0)
    pixels = [(line // s.out_height, line % s.out_height, first % s.out_width)]
    for _ in range(count - 1):
        image, y, x = pixels[-1]
        row_ends = (x + 1).equals(s.out_width)
        image_ends = row_ends & (y + 1).equals(s.out_height)
        following = (
            b.select(image_ends, image + 1, image),
            b.select(image_ends, zero, b.select(row_ends, y + 1, y)),
            b.select(row_ends, zero, x + 1),
        )
        past = following[0].equals(b.batch)
        image, y, x = (b.select(past, *pair) for pair in zip(pixels[-1], following, strict=True))
        pixels.append((image, y, x))
    return pixels


def _source(
    b: KernelBuilder, s: _Sizes, pixel: tuple[Int, Int, Int], row: Int, column: Int, zeros: Pointer
) -> Pointer:
    image, out_y, out_x = pixel
    y = out_y * s.row_stride - s.top + row * s.row_dilation
    x = out_x * s.column_stride - s.left + column * s.column_dilation
    inside = y.within(s.height) & x.within(s.width)
    return b.select(inside, b.input(0, image) + (y * s.width + x) * s.channels, zeros)
