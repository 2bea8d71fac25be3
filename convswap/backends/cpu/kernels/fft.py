"""Overlap-save convolution with generated real FFTs. `fft_ops` has the cases that these decline."""

import math
from collections.abc import Callable, Sequence

import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import Kernel
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.kernels.channel_lanes.fourier import RealFourier, whole_size
from convswap.backends.cpu.kernels.channel_lanes.sections import Section, Sections
from convswap.backends.cpu.kernels.channel_lanes.transformed import Grid, Transformed
from convswap.backends.cpu.kernels.generated import (
    Floats,
    Generated,
    conv_builder,
    distinct,
    pad_axis,
)
from convswap.backends.implementation import MEMORY_BOUND
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

# Even, with small prime factors. Longer transforms compile slowly and spill their registers.
_SIZES = (2, 4, 6, 8, 10, 12, 16, 20, 24, 30, 32, 36, 40, 48, 60, 64, 72)
_NO_TILE = f"no generated tile both holds the kernel and fits in {MEMORY_BOUND >> 20} MiB"


class TiledFourier(Transformed):
    """The channel sum is a complex matrix product at each frequency."""

    name = "fft"
    rank = 4
    widest_segment = 64

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if spec.groups != 1:
            return "generated tiles need groups of 1, or a depthwise layer"
        return None if self._shapes(spec) else _NO_TILE

    def transform(self, spec: ConvSpec, tiling: Tiling) -> RealFourier:
        return _transform(spec, tiling)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        cache = self.target.l2_bytes
        return [self.tiling(spec, shape, 2, cache) for shape in self._shapes(spec)[:3]]

    def _shapes(self, spec: ConvSpec) -> list[Tiling]:
        return _cheapest_shapes(spec, self, lambda shape: self.weight_bytes(spec, shape))


class DepthwiseFourier(Generated[tuple[RealFourier, Target]]):
    """Each channel's spectrum is multiplied by its own weights, as [vector][plane][lane]."""

    name = "fft"
    method = "channels"
    rank = 4

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if not spec.groups == spec.in_channels == spec.out_channels:
            return "generated tiles need groups of 1, or a depthwise layer"
        return None if self.tilings(spec, 1.0) else _NO_TILE

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        channels = round_up(spec.in_channels, self.target.lanes)
        return _cheapest_shapes(spec, self, lambda s: 8 * _transform(spec, s).points * channels)[:2]

    def layout(self, spec: ConvSpec, tiling: Tiling) -> tuple[RealFourier, Target]:
        return _transform(spec, tiling), self.target

    def pack(
        self, layout: tuple[RealFourier, Target], weight: Floats, bias: Floats
    ) -> tuple[NDArray, ...]:
        transform, lanes = layout[0], layout[1].lanes
        taps = torch.from_numpy(pad_axis(weight, 0, lanes)).flatten(1).double()
        planes = (taps @ torch.from_numpy(transform.weight_matrix()).T).float().numpy()
        return planes.reshape(-1, lanes, planes.shape[1]).transpose(0, 2, 1), pad_axis(
            bias, 0, lanes
        )

    def generate(self, layout: tuple[RealFourier, Target]) -> Kernel:
        transform, spec = layout[0], layout[0].spec
        b = conv_builder(spec, layout[1])
        sections = Sections(spec, transform.out_size, transform.in_size)
        window = b.scratch(max(sections.input_floats(b.lanes), sections.output_floats(b.lanes)))
        spectrum = Grid(b.scratch(2 * transform.points * b.lanes), b.lanes)
        vectors = ceil_div(spec.in_channels, b.lanes)
        for item in b.share(b.batch * (sections.per_image * vectors)):
            number, vector = item.split(vectors)
            section = Section(b, sections, number)
            weights = Grid(b.constant(0) + vector * (2 * transform.points * b.lanes), b.lanes)
            section.read(window, vector * b.lanes)
            transform.forward(b, Grid(window, sections.window[1] * b.lanes), spectrum)
            for plane in b.range(0, 2 * transform.points, 2):
                x, y, u, v = (g.at(plane + i).load() for g in (spectrum, weights) for i in (0, 1))
                spectrum.at(plane).store(x * u - y * v)
                spectrum.at(plane + 1).store(x * v + y * u)
            transform.inverse(b, spectrum, Grid(window, sections.size[1] * b.lanes))
            section.write(window, vector * b.lanes, (b.constant(1) + vector * b.lanes).load())
        return b.finish(overwrites=1 if spec.residual else None)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        transform = _transform(spec, tiling)
        return 4 * transform.points * _tiles(transform) * spec.in_channels


def _transform(spec: ConvSpec, tiling: Tiling) -> RealFourier:
    rows, columns = tiling.get("rows"), tiling.get("columns")
    if rows not in _sizes(spec, 0) or columns not in _sizes(spec, 1):
        raise InputError(f"no generated FFT of size {rows!r} x {columns!r} suits this kernel")
    return RealFourier(spec, (int(str(rows)), int(str(columns))))


def _sizes(spec: ConvSpec, axis: int) -> Sequence[int]:
    """From the first that gives an output to the first that takes the whole axis."""
    whole = whole_size(spec, axis)
    largest = next((size for size in _SIZES if size >= whole), _SIZES[-1])
    return [size for size in _SIZES if min(spec.span[axis], whole) <= size <= largest]


def _tiles(transform: RealFourier) -> int:
    return transform.spec.batch * math.prod(
        map(ceil_div, transform.spec.out_size, transform.out_size)
    )


def _cheapest_shapes(
    spec: ConvSpec, implementation: Generated, weight_bytes: Callable[[Tiling], int]
) -> list[Tiling]:
    """Tiles that are as square as the layer allows and within the memory bound."""

    def cost(shape: Tiling) -> float:
        transform = _transform(spec, shape)
        area = math.prod(transform.in_size)
        planes = _tiles(transform) * (spec.in_channels + spec.out_channels)
        products = implementation.multiply_adds(spec, 1.0, shape)
        return products + 4 * planes * area * math.log2(area) + 4 * weight_bytes(shape)

    rows, columns = _sizes(spec, 0), _sizes(spec, 1)
    if not rows or not columns:
        return []
    shapes: list[Tiling] = [
        {
            "rows": min(max(size, rows[0]), rows[-1]),
            "columns": min(max(size, columns[0]), columns[-1]),
        }
        for size in _SIZES
    ]
    return sorted((s for s in distinct(shapes) if weight_bytes(s) <= MEMORY_BOUND), key=cost)


IMPLEMENTATIONS = [TiledFourier, DepthwiseFourier]
