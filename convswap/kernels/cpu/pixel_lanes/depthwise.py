"""The depthwise kernel with pixels in the lanes, which needs no transposes.

    y[c, strip] = epilogue(bias[c] + sum over taps t of w[c, t] * x[c, strip + t])

Nothing is staged, as only one output channel reads each plane. A vector of input is loaded once
for each column of the kernel, and added to every output row that it reaches.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from convswap.codegen.kernel import Kernel
from convswap.kernels.cpu.generated import Floats, conv_builder, store_result
from convswap.kernels.cpu.pixel_lanes.layout import StripLayout
from convswap.kernels.cpu.pixel_lanes.panel import Strip


def pack(layout: StripLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
    """With a row of zeros, which is read in place of rows that are padding."""
    return weight, bias, np.zeros(layout.spec.in_size[1], np.float32)


def generate(layout: StripLayout) -> Kernel:
    spec, b = layout.spec, conv_builder(layout.spec, layout.target)
    all_weights, bias, zeros = map(b.constant, range(3))
    input_rows, first_slots = layout.panel_rows
    for item in b.share(b.batch * (layout.stack_strips * spec.in_channels)):
        image_and_level, channel = item.split(spec.in_channels)
        image, level = image_and_level.split(layout.stack_strips)
        plane = b.input(0, image) + channel * math.prod(spec.in_size)
        weights = all_weights + channel * math.prod(spec.kernel)
        for stack in b.range(layout.stacks):
            strip = Strip(b, layout, level * layout.stacks + stack)
            rows = [strip.input_rows(plane, row, zeros) for row in input_rows]
            sums = [(bias + channel).broadcast()] * layout.vectors
            for s, reader in enumerate(strip.column_readers()):
                taps = [
                    (weights + (r * spec.kernel[1] + s)).broadcast() for r in range(spec.kernel[0])
                ]
                for slot, sources in enumerate(rows):
                    pixels = reader.read(sources)
                    for tap, v in zip(taps, (slot - first for first in first_slots), strict=True):
                        if 0 <= v < layout.vectors:
                            sums[v] = b.multiply_add(tap, pixels, sums[v])
            for long in b.either(strip.is_long):
                vectors = layout.vectors if long else layout.vectors - 1
                for v in range(vectors):
                    start, mask = strip.output(v, vectors)
                    at = channel * math.prod(spec.out_size) + start
                    store_result(b, spec, image, at, sums[v], mask)
    return b.finish(overwrites=1 if spec.residual else None)
