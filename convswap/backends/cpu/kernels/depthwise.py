"""Direct convolution for depthwise layers and for groups no wider than a vector.

    y[c, p] = epilogue(bias[c] + sum over taps t, members j of w[c, j, t] * x[group(c) + j, p + t])

Channels are in the lanes, so every tap is an aligned load. In a narrow group, a shuffle brings
member j of each lane's group into that lane. Weights are [vector][row][member][column][lane].

The method `strips` has pixels in the lanes instead, and so needs no transposes:

    y[c, strip] = epilogue(bias[c] + sum over taps t of w[c, t] * x[c, strip + t])

It stages nothing, as only one output channel reads each plane. A vector of input is loaded once for
each column of the kernel, and added to every output row that it reaches.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.values import Pointer, Vector
from convswap.backends.cpu.kernels.channel_lanes.sections import (
    Run,
    SlidingLayout,
    section_rows,
    slide,
)
from convswap.backends.cpu.kernels.generated import (
    Floats,
    Generated,
    balanced,
    distinct,
    pad_axis,
    store_result,
    tiling_number,
)
from convswap.backends.cpu.kernels.pixel_lanes import StripLayout
from convswap.backends.cpu.kernels.pixel_lanes.panel import Strip
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec

_MOST_STRIP_TAPS = 49
_MOST_UNROLLED_TAPS = 128


class Depthwise(Generated[SlidingLayout]):
    name = "depthwise"
    method = "channels"

    def decline_shape(self, spec: ConvSpec) -> str | None:
        members, lanes = spec.weight_shape[1], self.target.lanes
        if spec.in_channels != spec.out_channels:
            return "needs as many output as input channels"
        if lanes % members:
            return f"groups of {members} channels do not divide a vector of {lanes}"
        if members * spec.kernel[1] > _MOST_UNROLLED_TAPS:
            return f"a kernel row has more than {_MOST_UNROLLED_TAPS} weights per channel"
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        target = self.target
        # Registers hold the run's sums and the inputs that the next taps use again.
        runs = [(target.registers - 4) // (1 + min(spec.stride[1], 2)), 8]
        rows = section_rows(spec, target)
        return distinct([{"run": balanced(spec.out_size[1], run), "rows": rows} for run in runs])

    def layout(self, spec: ConvSpec, tiling: Tiling) -> SlidingLayout:
        run = tiling_number(tiling, "run", 16)
        rows = tiling_number(tiling, "rows", spec.out_size[0])
        return SlidingLayout(spec, self.target.lanes, run, rows)

    def pack(self, layout: SlidingLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        lanes = self.target.lanes
        vectors = pad_axis(weight, 0, lanes).reshape(-1, lanes, *weight.shape[1:])
        return vectors.transpose(0, 3, 2, 4, 1), pad_axis(bias, 0, lanes)

    def generate(self, b: KernelBuilder, layout: SlidingLayout) -> None:
        slide(b, layout, partial(_convolve_run, b, layout), fill=0.0)


def _convolve_run(b: KernelBuilder, layout: SlidingLayout, run: Run) -> list[Vector]:
    spec = layout.spec
    _, members, rows, columns = spec.weight_shape
    bias = (b.constant(1) + run.vector * b.lanes).load()
    sums = [b.variable(bias) for _ in range(layout.run)]
    top, row_step = run.y * spec.stride[0] - spec.padding[0], spec.dilation[0]
    # Kernel rows that lie in the padding add nothing.
    first_row = b.max(row_step - 1 - top, 0) // row_step
    end_row = b.min(b.max(spec.in_size[0] - top + row_step - 1, 0) // row_step, rows)
    for r in b.range(first_row, end_row):
        inputs = run.corner + r * (row_step * layout.window[1] * b.lanes)
        weights = b.constant(0) + (run.vector * rows + r) * (members * columns * b.lanes)
        for member in range(members):
            loaded: dict[int, Vector] = {}
            for s in range(columns):
                weight = (weights + (member * columns + s) * b.lanes).load()
                for i, total in enumerate(sums):
                    x = i * spec.stride[1] + s * spec.dilation[1]
                    if x not in loaded:
                        loaded[x] = _group_member(inputs + x * b.lanes, member, members)
                    total.value = b.multiply_add(weight, loaded[x], total.value)
    return [total.value for total in sums]


def _group_member(pixel: Pointer, member: int, members: int) -> Vector:
    lanes = pixel.builder.lanes
    if members == lanes:
        return (pixel + member).broadcast()
    return pixel.load().shuffle([lane - lane % members + member for lane in range(lanes)])


class DepthwiseStrips(Generated[StripLayout]):
    name = "depthwise"
    method = "strips"

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if not spec.groups == spec.in_channels == spec.out_channels or spec.pointwise:
            return "pixels in the lanes need groups of one channel, and more than one tap"
        if math.prod(spec.kernel) > _MOST_STRIP_TAPS:
            return f"pixels in the lanes need at most {_MOST_STRIP_TAPS} taps"
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        longest = min(max(self.target.registers - spec.kernel[0] - 3, 1), 10)
        return [{"vectors": self.layout(spec, {"vectors": longest}).vectors}]

    def layout(self, spec: ConvSpec, tiling: Tiling) -> StripLayout:
        return StripLayout(spec, self.target, tiling_number(tiling, "vectors", 16))

    def pack(self, layout: StripLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        """With a row of zeros, which is read in place of rows that are padding."""
        return weight, bias, np.zeros(layout.spec.in_size[1], np.float32)

    def generate(self, b: KernelBuilder, layout: StripLayout) -> None:
        spec, (height, width) = layout.spec, layout.spec.kernel
        all_weights, bias, zeros = map(b.constant, range(3))
        for image, level, channel in b.share_images(layout.stack_strips, spec.in_channels):
            plane = b.input(0, image) + channel * math.prod(spec.in_size)
            weights = all_weights + channel * (height * width)
            for stack in b.range(layout.stacks):
                strip = Strip(b, layout, level * layout.stacks + stack)
                rows = [strip.input_rows(plane, row, zeros) for row in layout.panel_rows]
                sums = [(bias + channel).broadcast()] * layout.vectors
                for s, reader in enumerate(strip.column_readers()):
                    taps = [(weights + (r * width + s)).broadcast() for r in range(height)]
                    for slot, sources in enumerate(rows):
                        pixels = reader.read(sources)
                        for tap, first in zip(taps, layout.first_slots, strict=True):
                            if 0 <= slot - first < layout.vectors:
                                sums[slot - first] = b.multiply_add(tap, pixels, sums[slot - first])
                for vectors in strip.lengths():
                    for v in range(vectors):
                        start, mask = strip.output(v, vectors)
                        at = channel * math.prod(spec.out_size) + start
                        store_result(b, spec, image, at, sums[v], mask)


IMPLEMENTATIONS = [Depthwise, DepthwiseStrips]
