"""Overlap-save convolution with generated real FFTs. `backends/torch/fft` takes other cases."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.values import Index, Vector
from convswap.backends.cpu.kernels.channel_lanes.sections import Section, Sections
from convswap.backends.cpu.kernels.channel_lanes.transformed import Grid, Transform, Transformed
from convswap.backends.cpu.kernels.generated import Floats, Generated, distinct, pad_axis
from convswap.backends.implementation import MEMORY_BOUND
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

# Even, with small prime factors. Longer transforms compile slowly and spill their registers.
_SIZES = (2, 4, 6, 8, 10, 12, 16, 20, 24, 30, 32, 36, 40, 48, 60, 64, 72)
_NO_TILE = f"no generated tile both holds the kernel and fits in {MEMORY_BOUND >> 20} MiB"


# Straight-line Fourier transforms of a tile, with one channel in each lane.


@dataclass(frozen=True)
class Complex:
    real: Vector
    imag: Vector

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def scaled(self, factor: float) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def rotated(self, turns: int, of: int) -> Complex:
        """Times exp(2 pi i * turns / of)."""
        if 4 * turns % of == 0:
            return self.times_i().rotated(4 * turns // of % 4 - 1, 4) if turns % of else self
        unit = cmath.exp(2j * math.pi * turns / of)
        return Complex(
            self.real * unit.real - self.imag * unit.imag,
            self.real * unit.imag + self.imag * unit.real,
        )


def dft(values: list[Complex], sign: int) -> list[Complex]:
    """X[k] = sum of values[n] * exp(sign * 2 pi i * n * k / N), by mixed-radix Cooley-Tukey."""
    size = len(values)
    if size == 1:
        return values
    if size == 2:
        return [values[0] + values[1], values[0] - values[1]]
    least_factor = next(p for p in range(2, size + 1) if size % p == 0)
    radix = 4 if size % 4 == 0 and size > 4 else least_factor
    if radix == size:
        return _odd_dft(values, sign)
    parts = [dft(values[first::radix], sign) for first in range(radix)]
    columns = [
        dft([part[k].rotated(sign * j * k, size) for j, part in enumerate(parts)], sign)
        for k in range(size // radix)
    ]
    return [column[j] for j in range(radix) for column in columns]


def _odd_dft(values: list[Complex], sign: int) -> list[Complex]:
    """By the definition, pairing n with -n so that every factor is real."""
    size, half = len(values), range(1, len(values) // 2 + 1)
    sums = {n: values[n] + values[-n] for n in half}
    differences = {n: values[n] - values[-n] for n in half}
    results = [sum(sums.values(), values[0])] * size
    for k in half:
        angles = {n: 2 * math.pi * n * k / size for n in half}
        even = sum((sums[n].scaled(math.cos(angles[n])) for n in half), values[0])
        sines = [differences[n].scaled(sign * math.sin(angles[n])) for n in half]
        odd = sum(sines[1:], sines[0]).times_i()
        results[k], results[-k] = even + odd, even - odd
    return results


def whole_size(spec: ConvSpec, axis: int) -> int:
    """The shortest transform of a whole axis. It wraps round, so both ends share their padding."""
    size, before = spec.in_size[axis], spec.padding[2 * axis]
    reach = (spec.out_size[axis] - 1) * spec.stride[axis] + spec.span[axis]
    return max(min(before + size, reach), reach - before, reach - spec.span[axis] + 1)


class RealFourier(Transform):
    """Point `k * rows + j` is frequency k along a row and j down a column.

    Two real rows go through one complex transform, as its real and imaginary parts.
    """

    parts = 2
    widest_segment = 64

    def __init__(self, spec: ConvSpec, tiling: Tiling) -> None:
        rows, columns = tiling.get("rows"), tiling.get("columns")
        if rows not in _sizes(spec, 0) or columns not in _sizes(spec, 1):
            raise InputError(f"no generated FFT of size {rows!r} x {columns!r} suits this kernel")
        self.spec, self.in_size = spec, (int(str(rows)), int(str(columns)))
        self.out_size = self._outputs(0), self._outputs(1)
        self.frequencies = self.in_size[1] // 2 + 1  # along a row; the others are their conjugates
        self.points = self.in_size[0] * self.frequencies

    def _outputs(self, axis: int) -> int:
        spec, size = self.spec, self.in_size[axis]
        if size >= whole_size(spec, axis):
            return spec.out_size[axis]
        return (size - spec.span[axis]) // spec.stride[axis] + 1

    def weight_matrix(self) -> NDArray:
        """Conjugated, which makes the product a correlation, and with both transforms' scales."""
        spec, (rows, columns) = self.spec, self.in_size
        ys, xs = (range(0, spec.span[axis], spec.dilation[axis]) for axis in (0, 1))
        down = np.exp(2j * np.pi * np.outer(range(rows), ys) / rows)
        along = np.exp(2j * np.pi * np.outer(range(self.frequencies), xs) / columns)
        matrix = np.einsum("jr,ks->kjrs", down, along).reshape(self.points, -1)
        matrix /= 2 * rows * columns
        return np.stack([matrix.real, matrix.imag], 1).reshape(2 * self.points, -1)

    def forward(self, b: KernelBuilder, pixels: Grid, planes: Grid) -> None:
        rows, columns = self.in_size
        between = self._between(b, rows)
        for row in b.range(0, rows, 2):
            line = [
                Complex(pixels.at(row, x).load(), pixels.at(row + 1, x).load())
                for x in range(columns)
            ]
            both = dft(line, -1)
            for k in range(self.frequencies):
                mirror = both[-k].conjugate()
                _store(between, k, row, both[k] + mirror)
                _store(between, k, row + 1, (mirror - both[k]).times_i())
        for column in b.range(self.frequencies):
            for j, value in enumerate(dft([_load(between, column, y) for y in range(rows)], -1)):
                planes.at(2 * (column * rows + j)).store(value.real)
                planes.at(2 * (column * rows + j) + 1).store(value.imag)

    def inverse(self, b: KernelBuilder, planes: Grid, pixels: Grid) -> None:
        (rows, columns), (out_rows, out_columns) = self.in_size, self.out_size
        paired_rows = round_up(out_rows, 2)
        between = self._between(b, paired_rows)
        for column in b.range(self.frequencies):
            first = 2 * column * rows
            line = [
                Complex(planes.at(first + 2 * j).load(), planes.at(first + 2 * j + 1).load())
                for j in range(rows)
            ]
            kept = dft(line, 1)[:: self.spec.stride[0]]
            for y in range(paired_rows):
                _store(between, column, y, kept[min(y, out_rows - 1)])
        for row in b.range(0, out_rows, 2):
            halves = [[_load(between, k, row + i) for k in range(self.frequencies)] for i in (0, 1)]
            upper, lower = (half + [z.conjugate() for z in half[-2:0:-1]] for half in halves)
            both = dft([upper[k] + lower[k].times_i() for k in range(columns)], 1)
            kept = both[:: self.spec.stride[1]][:out_columns]
            # The second row goes first: in an odd tile's last pair it is a repeat of the first.
            second = b.min(row + 1, out_rows - 1)
            for x, value in enumerate(kept):
                pixels.at(second, x).store(value.imag)
                pixels.at(row, x).store(value.real)

    def _between(self, b: KernelBuilder, rows: int) -> Grid:
        """Scratch for a half-transformed tile, as [frequency][row][part]."""
        step = (2 * rows + 1) * b.lanes
        return Grid(b.scratch(self.frequencies * step), step)


def _load(grid: Grid, frequency: Index, row: Index) -> Complex:
    return Complex(grid.at(frequency, 2 * row).load(), grid.at(frequency, 2 * row + 1).load())


def _store(grid: Grid, frequency: Index, row: Index, value: Complex) -> None:
    grid.at(frequency, 2 * row).store(value.real)
    grid.at(frequency, 2 * row + 1).store(value.imag)


class TiledFourier(Transformed):
    """The channel sum is a complex matrix product at each frequency."""

    name = "fft"
    rank = 4

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if spec.groups != 1:
            return "generated tiles need groups of 1, or a depthwise layer"
        return None if _cheapest_shapes(spec, self) else _NO_TILE

    def transform(self, spec: ConvSpec, tiling: Tiling) -> RealFourier:
        return RealFourier(spec, tiling)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        cache = self.target.l2_bytes
        return [self.tiling(spec, shape, 2, cache) for shape in _cheapest_shapes(spec, self)[:3]]


class DepthwiseFourier(Generated[RealFourier]):
    """Each channel's spectrum is multiplied by its own weights, as [vector][plane][lane]."""

    name = "fft"
    method = "channels"
    rank = 4

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if not spec.groups == spec.in_channels == spec.out_channels:
            return "generated tiles need groups of 1, or a depthwise layer"
        return None if self.tilings(spec, 1.0) else _NO_TILE

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return _cheapest_shapes(spec, self)[:2]

    def weight_bytes(self, spec: ConvSpec, shape: Tiling) -> int:
        return 8 * RealFourier(spec, shape).points * round_up(spec.in_channels, self.target.lanes)

    def layout(self, spec: ConvSpec, tiling: Tiling) -> RealFourier:
        return RealFourier(spec, tiling)

    def pack(self, transform: RealFourier, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        lanes = self.target.lanes
        taps = torch.from_numpy(pad_axis(weight, 0, lanes)).flatten(1).double()
        planes = (taps @ torch.from_numpy(transform.weight_matrix()).T).float().numpy()
        vectors = planes.reshape(-1, lanes, planes.shape[1])
        return vectors.transpose(0, 2, 1), pad_axis(bias, 0, lanes)

    def generate(self, b: KernelBuilder, transform: RealFourier) -> None:
        spec = transform.spec
        sections = Sections(spec, b.lanes, transform.out_size, transform.in_size)
        window = b.scratch(max(sections.input_floats, sections.output_floats))
        spectrum = Grid(b.scratch(2 * transform.points * b.lanes), b.lanes)
        vectors = ceil_div(spec.in_channels, b.lanes)
        for image, number, vector in b.share_images(sections.per_image, vectors):
            section = Section(b, sections, image * sections.per_image + number)
            weights = Grid(b.constant(0) + vector * (2 * transform.points * b.lanes), b.lanes)
            section.read(window, vector * b.lanes)
            transform.forward(b, Grid(window, sections.window[1] * b.lanes), spectrum)
            for plane in b.range(0, 2 * transform.points, 2):
                x, y, u, v = (g.at(plane + i).load() for g in (spectrum, weights) for i in (0, 1))
                spectrum.at(plane).store(x * u - y * v)
                spectrum.at(plane + 1).store(x * v + y * u)
            transform.inverse(b, spectrum, Grid(window, sections.size[1] * b.lanes))
            section.write(window, vector * b.lanes, (b.constant(1) + vector * b.lanes).load())

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        transform = RealFourier(spec, tiling)
        return 4 * transform.points * transform.tiles * spec.in_channels


def _sizes(spec: ConvSpec, axis: int) -> Sequence[int]:
    """From the first that gives an output to the first that takes the whole axis."""
    whole = whole_size(spec, axis)
    largest = next((size for size in _SIZES if size >= whole), _SIZES[-1])
    return [size for size in _SIZES if min(spec.span[axis], whole) <= size <= largest]


def _cheapest_shapes(spec: ConvSpec, method: TiledFourier | DepthwiseFourier) -> list[Tiling]:
    """Tiles that are as square as the layer allows and within the memory bound."""

    def cost(shape: Tiling) -> float:
        transform = RealFourier(spec, shape)
        area = math.prod(transform.in_size)
        planes = transform.tiles * (spec.in_channels + spec.out_channels)
        products = method.multiply_adds(spec, 1.0, shape)
        return products + 4 * planes * area * math.log2(area) + 4 * method.weight_bytes(spec, shape)

    rows, columns = _sizes(spec, 0), _sizes(spec, 1)
    if not rows or not columns:
        return []
    nearest = (np.clip(_SIZES, sizes[0], sizes[-1]).tolist() for sizes in (rows, columns))
    shapes = distinct([{"rows": y, "columns": x} for y, x in zip(*nearest, strict=True)])
    return sorted((s for s in shapes if method.weight_bytes(spec, s) <= MEMORY_BOUND), key=cost)


IMPLEMENTATIONS = [TiledFourier, DepthwiseFourier]
