"""Kernels for pooling and reductions, of planar maps and of channels-last ones."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.values import Index, Int, Integers, Pointer, Vector
from convswap.backends.cpu.kernels.access import Access
from convswap.backends.cpu.kernels.channel_lanes.sections import (
    Run,
    SlidingLayout,
    section_rows,
    slide,
)
from convswap.backends.cpu.kernels.generated import Floats
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.backends.cpu.kernels.operators.lines import Line, lines
from convswap.ir.ops.pool import Pool, Reduce
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ImageShape

_RUN = 7
# The kernel unrolls across a window and keeps several whole windows in scratch.
_LARGEST_WINDOW = 64
_MEAN_VECTORS = 4
_MINUS_INFINITY = 0xFF80
_REDUCTIONS = {
    "sum": Line.sum,
    "mean": Line.mean,
    "amax": lambda line: line.fold(Vector.maximum, -math.inf),
    "amin": lambda line: line.fold(Vector.minimum, math.inf),
}


def _pool(op: Pool, b: KernelBuilder) -> PackedKernel:
    channels, height, width = b.input_types[0].shape
    # With ceil_mode, the last window can reach beyond the padding.
    bottom, right = (
        max((op.extent(size, i) - 1) * op.stride[i] + op.window[i] - size - op.padding[i], 0)
        for i, size in enumerate((height, width))
    )
    padding = (op.padding[0], bottom, op.padding[1], right)
    spec = ConvSpec(1, channels, channels, (height, width), op.window, op.stride, padding)
    shares = [op.shares(axis, size) for axis, size in enumerate((height, width))]
    if b.output_type.channels_last:
        if op.kind == "max":
            return _largest_by_pixel(spec, b)
        return _average_by_pixel(spec, shares, b)
    layout = SlidingLayout(spec, b.lanes, _RUN, section_rows(spec, b.target))
    if op.kind == "max":
        slide(b, layout, lambda run: _reduce_windows(b, layout, run, Vector.maximum), -math.inf)
        return b.packed()

    def average(run: Run) -> list[Vector]:
        sums = _reduce_windows(b, layout, run, Vector.__add__)
        row_share = (b.constant(0) + run.y).broadcast()
        return [
            total * row_share * (b.constant(1) + (run.x + i)).broadcast()
            for i, total in enumerate(sums)
        ]

    slide(b, layout, average, 0.0)
    # The last section computes pixels beyond the map, and drops them.
    padded = (np.pad(shares[axis], (0, layout.size[axis])) for axis in (0, 1))
    return PackedKernel(b.finish(), tuple(padded))


def _reduce_windows(
    b: KernelBuilder, layout: SlidingLayout, run: Run, combine: Callable[[Vector, Vector], Vector]
) -> list[Vector]:
    """Down each column first, because neighbouring windows share columns."""
    spec, row_floats = layout.spec, layout.window[1] * b.lanes
    (height, width), stride = spec.kernel, spec.stride[1]
    windows = [range(i * stride, i * stride + width) for i in range(layout.run)]
    xs = sorted(set(itertools.chain(*windows)))
    columns = {x: b.variable((run.corner + x * b.lanes).load()) for x in xs}
    for row in b.range(1, height):
        for x, column in columns.items():
            so_far = column.value
            column.value = combine(so_far, (run.corner + (row * row_floats + x * b.lanes)).load())
    return [functools.reduce(combine, (columns[x].value for x in window)) for window in windows]


def _largest_by_pixel(spec: ConvSpec, b: KernelBuilder) -> PackedKernel:
    (source,), result = b.input_types, b.output_type
    reader, writer = Access(b, source), Access(b, result)

    for _, _, taps, output in _windows(b, spec):
        same = (source.element, source.quantization) == (result.element, result.quantization)
        if same and (size := source.element.itemsize) < 4:
            count = math.gcd(result.padded_channels, b.target.vector_bytes // size)
            for channel in b.range(0, result.padded_channels, count):
                values = [(pixel + channel).load_integers(count, 8 * size) for pixel, _ in taps]
                (output + channel).store_integers(_largest_stored(values))
        else:
            for channel in b.range(0, spec.in_channels, b.lanes):
                floats = [reader.load(pixel, channel) for pixel, _ in taps]
                writer.store(output, channel, functools.reduce(Vector.maximum, floats))
    return b.packed()


def _largest_stored(values: list[Integers]) -> Integers:
    """Of bytes, or of bfloat16, whose bits are in order but backwards among negative numbers."""

    def reduce(name: str) -> Integers:
        return functools.reduce(lambda a, other: a.intrinsic(name, other), values)

    if values[0].width == 8:
        return reduce("umax")
    highest = reduce("smax")
    all_negative = highest >> 15
    # A NaN with its sign set, as x86 makes them, lies beyond minus infinity.
    lowest = reduce("umax")
    nan = lowest.intrinsic("usub.sat", _MINUS_INFINITY).nonzero()
    largest = highest ^ (highest ^ reduce("smin")) & all_negative
    return lowest.builder.select(nan, lowest, largest)


def _average_by_pixel(spec: ConvSpec, shares: Sequence[Floats], b: KernelBuilder) -> PackedKernel:
    (source,), result = b.input_types, b.output_type
    reader, writer = Access(b, source), Access(b, result)
    row_shares, column_shares = map(b.carry, shares)
    for y, x, taps, output in _windows(b, spec):
        share = (row_shares + y).broadcast() * (column_shares + x).broadcast()
        for channel in b.range(0, spec.in_channels, b.lanes):
            total = b.splat(0.0)
            for pixel, outside in taps:
                total += b.select(outside.equals(0), reader.load(pixel, channel), b.splat(0.0))
            writer.store(output, channel, total * share)
    return b.packed()


def _mean_by_pixel(b: KernelBuilder) -> PackedKernel:
    (source,), result = b.input_types, b.output_type
    reader, writer = Access(b, source), Access(b, result)
    vectors, (_, height, width) = ceil_div(source.shape[0], b.lanes), source.shape
    together = math.gcd(vectors, _MEAN_VECTORS)
    for image, number in b.share_images(vectors // together):
        channels = [(number * together + i) * b.lanes for i in range(together)]
        # Summing row by row keeps the rounding error small on large maps.
        totals = [b.variable(b.splat(0.0)) for _ in channels]
        for y in b.range(height):
            parts = [b.variable(b.splat(0.0)) for _ in channels]
            for x in b.range(width):
                pixel = b.input(0, image) + (y * width + x) * source.pitch
                for part, channel in zip(parts, channels, strict=True):
                    part.value += reader.load(pixel, channel)
            for total, part in zip(totals, parts, strict=True):
                total.value += part.value
        for total, channel in zip(totals, channels, strict=True):
            writer.store(b.output(image), channel, total.value / float(source.pixels))
    return b.packed()


def _windows(
    b: KernelBuilder, spec: ConvSpec
) -> Iterator[tuple[Index, Index, list[tuple[Pointer, Int]], Pointer]]:
    """Each output's row, column, taps and address. A tap in the padding moves to the edge.

    A tap is its pixel, and a number that is 0 unless it had to move.
    """
    (rows, columns), width = spec.out_size, spec.in_size[1]

    def along(axis: int, position: Index) -> list[tuple[Int, Int]]:
        first = b.integer(position * spec.stride[axis] - spec.padding[2 * axis])
        wanted = [first + tap for tap in range(spec.kernel[axis])]
        nearest = [b.integer(b.min(b.max(at, 0), spec.in_size[axis] - 1)) for at in wanted]
        return [(near, (near - at) * (near - at)) for near, at in zip(nearest, wanted, strict=True)]

    for image, y in b.share_images(rows):
        ys = along(0, y)
        for x in b.range(columns):
            taps = [
                (b.input(0, image) + (row * width + column) * b.input_types[0].pitch, down + across)
                for (row, down), (column, across) in itertools.product(ys, along(1, x))
            ]
            yield y, x, taps, b.output(image) + (y * columns + x) * b.output_type.pitch


def _too_large(op: Pool, shapes: Sequence[ImageShape]) -> str | None:
    large = max(*op.window, *op.stride) > _LARGEST_WINDOW
    return f"its window or stride is above {_LARGEST_WINDOW}" if large else None


def _reduce(op: Reduce, b: KernelBuilder) -> PackedKernel:
    if b.output_type.channels_last:
        return _mean_by_pixel(b)
    for line in lines(b, op.axes[0], op.axes[-1]):
        line.store(0, _REDUCTIONS[op.kind](line), b.mask(0, 1))
    return b.packed()


KERNELS = [OperatorKernel(Pool, _pool, _too_large), OperatorKernel(Reduce, _reduce)]
