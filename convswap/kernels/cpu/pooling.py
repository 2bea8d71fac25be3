"""Pooling of planar maps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.codegen.values import Vector
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.channel_lanes import sliding
from convswap.kernels.cpu.channel_lanes.sliding import Run, SlidingLayout
from convswap.kernels.cpu.generated import Floats

_RUN = 7


def largest(spec: ConvSpec, target: Target) -> PackedKernel:
    return PackedKernel(sliding.generate(_layout(spec, target), _largest, fill=-math.inf))


def average(spec: ConvSpec, shares: Sequence[Floats], target: Target) -> PackedKernel:
    """`shares` has, for each axis, one over the pixels that each window counts."""
    layout = _layout(spec, target)
    # The last segment computes pixels beyond the map, and drops them.
    padded = (np.pad(shares[axis], (0, layout.segments.size[axis])) for axis in (0, 1))
    return PackedKernel(sliding.generate(layout, _average), tuple(padded))


def _layout(spec: ConvSpec, target: Target) -> SlidingLayout:
    return SlidingLayout.fitting(spec, target, _RUN, sliding.segment_rows(spec, target))


def _largest(b: KernelBuilder, layout: SlidingLayout, run: Run) -> list[Vector]:
    return _reduce_windows(b, layout, run, Vector.maximum)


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
