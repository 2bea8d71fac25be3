"""Generated pooling, so that it need not break a stretch of kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from convswap.codegen.kernel import ImageShape, KernelBuilder
from convswap.codegen.target import Target
from convswap.codegen.values import Value, Vector
from convswap.ir.region import Pool
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.channel_lanes import sliding
from convswap.kernels.cpu.channel_lanes.sliding import Run, SlidingLayout
from convswap.runtime.program import NativeStep

_RUN = 7
_MAX_WINDOW = 64


def can_pool(pool: Pool) -> bool:
    """The kernel unrolls across a window and keeps several whole windows in scratch."""
    return max(*pool.kernel, *pool.stride) <= _MAX_WINDOW


def pool_step(pool: Pool, shape: ImageShape, target: Target) -> NativeStep:
    channels, height, width = shape
    out_size = pool.out_shape((1, *shape))[2:]
    # With ceil_mode, the last window can reach beyond the padding.
    bottom, right = (
        max((out_size[i] - 1) * pool.stride[i] + pool.kernel[i] - size - pool.padding[i], 0)
        for i, size in enumerate((height, width))
    )
    padding = (pool.padding[0], bottom, pool.padding[1], right)
    spec = ConvSpec(1, channels, channels, (height, width), pool.kernel, pool.stride, padding)
    layout = SlidingLayout.fitting(spec, target, _RUN, sliding.segment_rows(spec, target))
    if pool.kind == "max":
        return NativeStep(sliding.generate(layout, _largest, fill=-math.inf))
    # Long enough for the pixels beyond the map that the last segment computes and drops.
    shares = [
        _shares(pool, axis, size, out_size[axis] + layout.segments.size[axis])
        for axis, size in enumerate((height, width))
    ]
    return NativeStep(sliding.generate(layout, _average), tuple(shares))


def global_mean_step(shape: ImageShape, target: Target) -> NativeStep:
    channels, pixels = shape[0], shape[1] * shape[2]
    b = KernelBuilder(target, [shape], (channels, 1, 1))
    for item in b.share(b.batch * channels):
        image, channel = item.split(channels)
        plane = b.input(0, image) + channel * pixels
        # Summing in blocks keeps the rounding error small on large maps.
        block = b.lanes * max(math.isqrt(pixels // b.lanes), 16)
        total = b.variable(b.splat(0.0))
        for start in b.range(0, pixels, block):
            part = b.variable(b.splat(0.0))
            for x in b.range(start, b.min(start + block, pixels), b.lanes):
                part.value += (plane + x).load(b.mask(0, pixels - x) if pixels % b.lanes else None)
            total.value += part.value
        mean = total.value.sum_lanes() / float(pixels)
        first = b.emit(Value, "float", f"extractelement {mean}, i32 0")
        b.do(f"store {first}, {b.output(image) + channel}")
    return NativeStep(b.finish())


def _largest(b: KernelBuilder, layout: SlidingLayout, run: Run) -> list[Vector]:
    def larger(a: Vector, other: Vector) -> Vector:
        return b.select(other.compare("uno", other), other, a.at_least(other))

    return _reduce_windows(b, layout, run, larger)


def _average(b: KernelBuilder, layout: SlidingLayout, run: Run) -> list[Vector]:
    sums = _reduce_windows(b, layout, run, Vector.__add__)
    row_share = (b.constant(0) + run.y).broadcast()
    return [
        total * row_share * (b.constant(1) + (run.x + i)).broadcast()
        for i, total in enumerate(sums)
    ]


def _reduce_windows(
    b: KernelBuilder, layout: SlidingLayout, run: Run, combine: Callable[[Vector, Vector], Vector]
) -> list[Vector]:
    """Down each column first, because neighbouring windows share columns."""
    spec, row_floats = layout.segments.spec, layout.segments.window[1] * b.lanes
    windows = [
        range(i * spec.stride[1], i * spec.stride[1] + spec.kernel[1]) for i in range(layout.run)
    ]
    columns = {
        x: b.variable((run.corner + x * b.lanes).load())
        for x in sorted(set(itertools.chain(*windows)))
    }
    for row in b.range(1, spec.kernel[0]):
        for x, column in columns.items():
            column.value = combine(
                column.value, (run.corner + (row * row_floats + x * b.lanes)).load()
            )
    return [functools.reduce(combine, (columns[x].value for x in window)) for window in windows]


def _shares(pool: Pool, axis: int, size: int, count: int) -> np.ndarray:
    """One over the number of pixels that each window averages along `axis`."""
    starts = np.arange(count) * pool.stride[axis] - pool.padding[axis]
    margin = pool.padding[axis] if pool.count_include_pad else 0
    pixels = np.minimum(starts + pool.kernel[axis], size + margin) - np.maximum(starts, -margin)
    return (1 / np.maximum(pixels, 1)).astype(np.float32)
