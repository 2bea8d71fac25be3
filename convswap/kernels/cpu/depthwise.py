"""Direct convolution for depthwise layers and for groups no wider than a vector.

    y[c, p] = epilogue(bias[c] + sum over taps t, members j of w[c, j, t] * x[group(c) + j, p + t])

Channels are in the lanes, so every tap is an aligned load. In a narrow group, a shuffle brings
member j of each lane's group into that lane. Weights are [vector][row][member][column][lane].
The method `strips` has pixels in the lanes instead.
"""

from __future__ import annotations

import math

from numpy.typing import NDArray

from convswap.codegen.kernel import Kernel, KernelBuilder
from convswap.codegen.values import Pointer, Vector
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.channel_lanes import sliding
from convswap.kernels.cpu.channel_lanes.segments import balanced
from convswap.kernels.cpu.channel_lanes.sliding import Run, SlidingLayout
from convswap.kernels.cpu.generated import Floats, Generated, distinct, pad_axis, tiling_number
from convswap.kernels.cpu.pixel_lanes import depthwise as strips
from convswap.kernels.cpu.pixel_lanes.layout import Grouping, StripLayout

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
        rows = sliding.segment_rows(spec, target)
        return distinct([{"run": balanced(spec.out_size[1], run), "rows": rows} for run in runs])

    def layout(self, spec: ConvSpec, tiling: Tiling) -> SlidingLayout:
        run, rows = (
            tiling_number(tiling, "run", 16),
            tiling_number(tiling, "rows", spec.out_size[0]),
        )
        return SlidingLayout.fitting(spec, self.target, run, rows)

    def pack(self, layout: SlidingLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        lanes = layout.target.lanes
        vectors = pad_axis(weight, 0, lanes).reshape(-1, lanes, *weight.shape[1:])
        return vectors.transpose(0, 3, 2, 4, 1), pad_axis(bias, 0, lanes)

    def generate(self, layout: SlidingLayout) -> Kernel:
        return sliding.generate(layout, _convolve_run)


def _convolve_run(b: KernelBuilder, layout: SlidingLayout, run: Run) -> list[Vector]:
    spec = layout.segments.spec
    _, members, rows, columns = spec.weight_shape
    bias = (b.constant(1) + run.vector * b.lanes).load()
    sums = [b.variable(bias) for _ in range(layout.run)]
    top, row_step = run.y * spec.stride[0] - spec.padding[0], spec.dilation[0]
    # Kernel rows that lie in the padding add nothing.
    first_row = b.max(row_step - 1 - top, 0) // row_step
    end_row = b.min(b.max(spec.in_size[0] - top + row_step - 1, 0) // row_step, rows)
    for r in b.range(first_row, end_row):
        inputs = run.corner + r * (row_step * layout.segments.window[1] * b.lanes)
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
        vectors = tiling_number(tiling, "vectors", 16)
        return StripLayout(spec, self.target, vectors, 1, Grouping.DENSE, panel_bytes=0)

    def pack(self, layout: StripLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        return strips.pack(layout, weight, bias)

    def generate(self, layout: StripLayout) -> Kernel:
        return strips.generate(layout)


IMPLEMENTATIONS = [Depthwise, DepthwiseStrips]
