"""The `shift` kernel for maps of one pixel, such as a classifier's.

    y[o] = activation(bias[o] + sum over k of w[o, k] * x[k])

Features are in the lanes, so weights stream in their own order. A few rows and images are summed
together, and their lanes are added up at the end.
"""

from __future__ import annotations

from numpy.typing import NDArray

from convswap.codegen.kernel import Kernel
from convswap.codegen.memory import ceil_div, round_up
from convswap.codegen.values import Int
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.generated import Floats, Generated, conv_builder, pad_axis, store_result

_ROWS = 4
_PREFETCH_FLOATS = 1024
# More inputs than this do not stay in cache while the weights go by.
_MOST_IMAGES = 16


class DenseFeatures(Generated[ConvSpec]):
    name = "shift"
    method = "features"

    def decline_shape(self, spec: ConvSpec) -> str | None:
        return None if spec.linear else "features in the lanes need a single pixel"

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return [{}]

    def layout(self, spec: ConvSpec, tiling: Tiling) -> ConvSpec:
        return spec

    def pack(self, layout: ConvSpec, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        lanes = self.target.lanes
        rows = pad_axis(pad_axis(weight[:, :, 0, 0], 0, _ROWS), 1, lanes)
        return rows.reshape(len(rows) // _ROWS, _ROWS, -1, lanes).transpose(0, 2, 1, 3), bias

    def generate(self, layout: ConvSpec) -> Kernel:
        outputs, features = layout.weight_shape[:2]
        b = conv_builder(layout, self.target)

        def multiply(row_set: Int, first_image: Int, images: int) -> None:
            weights = b.constant(0) + row_set * (_ROWS * round_up(features, b.lanes))
            sums = [[b.variable(b.splat(0.0)) for _ in range(_ROWS)] for _ in range(images)]
            for k in b.range(0, features, b.lanes):
                mask = b.mask(0, features - k) if features % b.lanes else None
                rows = [weights + (k * _ROWS + row * b.lanes) for row in range(_ROWS)]
                for start in rows:
                    (start + _PREFETCH_FLOATS).prefetch()
                loaded = [start.load() for start in rows]
                for i, totals in enumerate(sums):
                    x = (b.input(0, first_image + i) + k).load(mask)
                    for total, weight in zip(totals, loaded, strict=True):
                        total.value = b.multiply_add(weight, x, total.value)
            first_row = row_set * _ROWS
            exist = b.mask(0, b.min(outputs - first_row, _ROWS))
            for i, totals in enumerate(sums):
                result = b.splat(0.0)
                for row, total in enumerate(totals):
                    lanes = [b.lanes if lane == row else lane for lane in range(b.lanes)]
                    result = result.shuffle(lanes, total.value.sum_lanes())
                result += (b.constant(1) + first_row).load(exist)
                store_result(b, layout, first_image + i, first_row, result, exist)

        together = self.target.registers // (2 * _ROWS)
        for first in b.range(0, b.batch, _MOST_IMAGES):
            end = b.integer(b.min(first + _MOST_IMAGES, b.batch))
            whole = end - (end - first) % together
            for row_set in b.share(ceil_div(outputs, _ROWS)):
                for image in b.range(first, whole, together):
                    multiply(row_set, image, together)
                for image in b.range(whole, end):
                    multiply(row_set, image, 1)
        return b.finish()


IMPLEMENTATIONS = [DenseFeatures]
