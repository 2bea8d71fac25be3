"""A convolution as a sum of 1x1 products over shifted, strided views of the input."""

from __future__ import annotations

import math
from typing import ClassVar

from numpy.typing import NDArray

from convswap.codegen.kernel import Kernel
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import Target
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.channel_lanes import direct
from convswap.kernels.cpu.channel_lanes.direct import DirectLayout
from convswap.kernels.cpu.channel_lanes.segments import balanced
from convswap.kernels.cpu.generated import Floats, Generated, distinct, tiling_number
from convswap.kernels.cpu.pixel_lanes import paired
from convswap.kernels.cpu.pixel_lanes.implementation import Strips
from convswap.kernels.cpu.pixel_lanes.layout import Grouping, StripLayout


class DenseStrips(Strips):
    """Pixels in the lanes."""

    name = "shift"
    most_rows: ClassVar = {Grouping.DENSE: 16}

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if spec.linear:
            return "a single pixel cannot fill the lanes"
        return super().decline_shape(spec)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        rows = (4, 3, 8) if self.target.registers > 16 else (4, 3, 6)
        return distinct([self.tiling(spec, Grouping.DENSE, count, 7) for count in rows])


class DenseChannels(Generated[DirectLayout]):
    """Output channels in the lanes."""

    name = "shift"
    method = "channels"

    def decline_shape(self, spec: ConvSpec) -> str | None:
        return None if spec.groups == 1 else "channels in the lanes need groups of 1"

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        vectors = ceil_div(spec.out_channels, self.target.lanes)
        # With few pixels, only more vectors give enough independent sums.
        widths = (2, 3) if spec.batch * math.prod(spec.out_size) > 6 else (4,)
        return distinct([{"vectors": balanced(vectors, width)} for width in widths])

    def layout(self, spec: ConvSpec, tiling: Tiling) -> DirectLayout:
        return DirectLayout.fitting(spec, self.target, tiling_number(tiling, "vectors", 8))

    def pack(self, layout: DirectLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        return direct.pack(layout, weight, bias)

    def generate(self, layout: DirectLayout) -> Kernel:
        return direct.generate(layout)


class PairedStrips(DenseStrips):
    """Pixels in the lanes, with a third of the multiplications done by the adders."""

    method = "paired"
    _LEAST_CHANNELS = 32  # with fewer, scaling costs more than pairing saves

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

    def pack(self, layout: StripLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        return paired.pack(layout, weight, bias)

    def generate(self, layout: StripLayout) -> Kernel:
        return paired.generate(layout)


IMPLEMENTATIONS = [DenseStrips, DenseChannels, PairedStrips]
