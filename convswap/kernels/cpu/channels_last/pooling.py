"""Pooling of channels-last maps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import Target
from convswap.codegen.values import Index, Int, Integers, Pointer, Vector
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.kernels.cpu.channels_last.access import Access
from convswap.kernels.cpu.generated import Floats

MOST_TAPS = 256  # a window is unrolled
_MEAN_VECTORS = 4
_MINUS_INFINITY = 0xFF80


def largest(spec: ConvSpec, source: ValueType, result: ValueType, target: Target) -> PackedKernel:
    b = KernelBuilder(target, [source], result)
    reader, writer = Access.carried(b, source), Access.carried(b, result)

    def larger(a: Vector, other: Vector) -> Vector:
        return b.select(other.compare("uno", other), other, a.at_least(other))

    for _, _, taps, output in _windows(b, spec):
        same = (source.element, source.quantization) == (result.element, result.quantization)
        if same and (size := source.element.itemsize) < 4:
            count = math.gcd(result.padded_channels, target.vector_bytes // size)
            for channel in b.range(0, result.padded_channels, count):
                values = [(pixel + channel).load_integers(count, 8 * size) for pixel, _ in taps]
                (output + channel).store_integers(_largest_stored(values))
        else:
            for channel in b.range(0, spec.in_channels, b.lanes):
                floats = [reader.load(pixel, channel) for pixel, _ in taps]
                writer.store(output, channel, functools.reduce(larger, floats))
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


def average(
    spec: ConvSpec, shares: Sequence[Floats], source: ValueType, result: ValueType, target: Target
) -> PackedKernel:
    b = KernelBuilder(target, [source], result)
    reader, writer = Access.carried(b, source), Access.carried(b, result)
    row_shares, column_shares = map(b.carry, shares)
    for y, x, taps, output in _windows(b, spec):
        share = (row_shares + y).broadcast() * (column_shares + x).broadcast()
        for channel in b.range(0, spec.in_channels, b.lanes):
            total = b.splat(0.0)
            for pixel, outside in taps:
                total += b.select(outside.equals(0), reader.load(pixel, channel), b.splat(0.0))
            writer.store(output, channel, total * share)
    return b.packed()


def mean(source: ValueType, result: ValueType, target: Target) -> PackedKernel:
    b = KernelBuilder(target, [source], result)
    reader, writer = Access.carried(b, source), Access.carried(b, result)
    vectors, (_, height, width) = ceil_div(source.shape[0], b.lanes), source.shape
    together = math.gcd(vectors, _MEAN_VECTORS)
    for item in b.share(b.batch * (vectors // together)):
        image, number = item.split(vectors // together)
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

    for line in b.share(b.batch * rows):
        image, y = line.split(rows)
        ys = along(0, y)
        for x in b.range(columns):
            taps = [
                (b.input(0, image) + (row * width + column) * b.input_types[0].pitch, down + across)
                for (row, down), (column, across) in itertools.product(ys, along(1, x))
            ]
            yield y, x, taps, b.output(image) + (y * columns + x) * b.output_type.pitch
