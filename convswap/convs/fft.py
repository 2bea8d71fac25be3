"""Overlap-save convolution with generated real FFTs of small tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convswap.convs.base import MEMORY_BOUND, Tiling
from convswap.convs.generated import distinct
from convswap.convs.windows.transformed import Grid, Transformed
from convswap.errors import InputError
from convswap.jit.fourier import Complex, dft
from convswap.jit.kernel import KernelBuilder
from convswap.jit.memory import ceil_div, round_up
from convswap.jit.target import current_target
from convswap.jit.values import Index
from convswap.spec import ConvSpec, Pair

# Even, with small prime factors. Longer transforms compile slowly and spill their registers.
_SIZES = (2, 4, 6, 8, 10, 12, 16, 20, 24, 30, 32, 36, 40, 48)


@dataclass(frozen=True)
class RealFourier:
    """Point `k * rows + j` is frequency k along a row and j down a column.

    Two real rows go through one complex transform, as its real and imaginary parts.
    """

    spec: ConvSpec
    in_size: Pair
    parts: int = 2

    @property
    def out_size(self) -> Pair:
        rows, columns = (
            min(
                (self.in_size[i] - self.spec.span[i]) // self.spec.stride[i] + 1,
                self.spec.out_size[i],
            )
            for i in (0, 1)
        )
        return rows, columns

    @property
    def frequencies(self) -> int:
        """Along a row. The others are their conjugates."""
        return self.in_size[1] // 2 + 1

    @property
    def points(self) -> int:
        return self.in_size[0] * self.frequencies

    def weight_matrix(self) -> NDArray:
        """Conjugated, which makes the product a correlation, and with both transforms' scales."""
        down, along = (
            np.exp(2j * np.pi * np.outer(range(count), range(0, span, step)) / size)
            for count, size, span, step in zip(
                (self.in_size[0], self.frequencies),
                self.in_size,
                self.spec.span,
                self.spec.dilation,
                strict=True,
            )
        )
        matrix = np.einsum("jr,ks->kjrs", down, along).reshape(self.points, -1)
        matrix /= 2 * math.prod(self.in_size)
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
    name = "fft"
    rank = 4

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if spec.groups != 1:
            return "generated tiles need groups of 1"
        if max(spec.span) > _SIZES[-1]:
            return f"the kernel spans more than the largest generated tile, {_SIZES[-1]}"
        if not self._shapes(spec):
            return f"the weight spectra would exceed {MEMORY_BOUND >> 20} MiB"
        return None

    def transform(self, spec: ConvSpec, tiling: Tiling) -> RealFourier:
        rows, columns = tiling.get("rows"), tiling.get("columns")
        if not (
            isinstance(rows, int) and isinstance(columns, int) and {rows, columns} <= set(_SIZES)
        ):
            raise InputError(f"no generated FFT of size {rows!r} x {columns!r}")
        if rows < spec.span[0] or columns < spec.span[1]:
            raise InputError(f"a {rows} x {columns} tile is smaller than the kernel")
        return RealFourier(spec, (rows, columns))

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        cache = current_target().l2_bytes
        return distinct([self.tiling(spec, shape, 2, cache) for shape in self._shapes(spec)[:2]])

    def _shapes(self, spec: ConvSpec) -> list[Tiling]:
        """Tile shapes within the memory bound, the cheapest first."""

        def side(axis: int, limit: int) -> int:
            needed = min(max(limit, spec.span[axis]), spec.padded_size[axis])
            return next(size for size in _SIZES if size >= needed)

        def cost(shape: Tiling) -> float:
            transform = self.transform(spec, shape)
            tiles = spec.batch * math.prod(map(ceil_div, spec.out_size, transform.out_size))
            area = math.prod(transform.in_size)
            channels = spec.in_channels + spec.out_channels
            transforms = 4 * tiles * channels * area * math.log2(area)
            return (
                self.multiply_adds(spec, 1.0, shape)
                + transforms
                + 4 * self.weight_bytes(spec, shape)
            )

        shapes = distinct([{"rows": side(0, size), "columns": side(1, size)} for size in _SIZES])
        return sorted((s for s in shapes if self.weight_bytes(spec, s) <= MEMORY_BOUND), key=cost)


IMPLEMENTATIONS = [TiledFourier()]
