"""A convolution as a sum of 1x1 products over shifted, strided views of the input."""

from typing import ClassVar

from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Int
from convswap.backends.cpu.kernels.channel_lanes.direct import DenseChannels
from convswap.backends.cpu.kernels.ellr import Strips
from convswap.backends.cpu.kernels.generated import (
    Floats,
    Generated,
    distinct,
    pad_axis,
    store_result,
)
from convswap.backends.cpu.kernels.pixel_lanes import Grouping, paired
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec


class DenseStrips(Strips):
    """Pixels in the lanes."""

    name = "shift"
    most_rows: ClassVar = {Grouping.DENSE: 16}

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if spec.linear:
            return "a single pixel cannot fill the lanes"
        return super().decline_shape(spec)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        def loads_per_product(tiling: Tiling) -> float:
            layout = self.layout(spec, tiling)
            return layout.row_sets * (layout.rows + layout.vectors) / layout.vectors

        # A small map has few vectors, so only more rows fill the registers.
        rows = (4, 5, 6, 8) if self.target.registers > 16 else (4, 3, 6)
        tilings = distinct([self.tiling(spec, Grouping.DENSE, count, 7) for count in rows])
        return sorted(tilings, key=loads_per_product)


class PairedStrips(DenseStrips):
    """Pixels in the lanes, with a third of the multiplications done by the adders."""

    method = "paired"
    _LEAST_CHANNELS = 32  # with fewer, scaling costs more than pairing saves
    pack = staticmethod(paired.pack)
    generate = staticmethod(paired.generate)

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.last_resort = not target.has_spare_adders
        # While a core's other hardware thread is busy it only ties, and otherwise it gains 1.25x.
        self.discount = 0.9 if target.registers > 16 else 1.0

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if spec.kernel != (1, 1) or spec.groups > 1:
            return "paired products need a 1x1 kernel and groups of 1"
        if min(spec.in_channels, spec.out_channels) < self._LEAST_CHANNELS:
            return f"paired products need {self._LEAST_CHANNELS} channels on each side"
        return super().decline_shape(spec)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        shapes = ((4, 4), (6, 3)) if self.target.registers > 16 else ((4, 2), (3, 2))
        return distinct([self.tiling(spec, Grouping.DENSE, *shape) for shape in shapes])


# The `shift` kernel for maps of one pixel, such as a classifier's.
#
#     y[o] = activation(bias[o] + sum over k of w[o, k] * x[k])
#
# Features are in the lanes, so weights stream in their own order. A few rows and images are summed
# together, and their lanes are added up at the end.

_ROWS = 4
_PREFETCH_FLOATS = 1024
# More inputs than this do not stay in cache while the weights go by.
_MOST_IMAGES = 16


class DenseFeatures(Generated[ConvSpec]):
    name = "shift"
    method = "features"
    overwrites_residual = False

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

    def generate(self, b: KernelBuilder, layout: ConvSpec) -> None:
        outputs, features = layout.weight_shape[:2]

        def multiply(row_set: Int, first_image: Int, images: int) -> None:
            weights = b.constant(0) + row_set * (_ROWS * round_up(features, b.lanes))
            sums = [[b.variable(b.splat(0.0)) for _ in range(_ROWS)] for _ in range(images)]
            for k in b.range(0, features, b.lanes):
                mask = b.tail_mask(features, k)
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


IMPLEMENTATIONS = [DenseStrips, DenseChannels, PairedStrips, DenseFeatures]
