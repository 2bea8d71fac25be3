"""Winograd's F(m, r): m x m outputs from (m + r - 1)**2 products instead of (m * r)**2.

A stride of 2, as in a stem, becomes a stride of 1 on four times the channels with half the kernel.
A kernel of one row, such as a Conv1d's, takes m + 2 products instead of 3 * m for every three taps.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.values import Vector
from convswap.backends.cpu.kernels.channel_lanes.transformed import Grid, Transform, Transformed
from convswap.backends.cpu.kernels.generated import distinct
from convswap.backends.implementation import MEMORY_BOUND
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

_LONGEST_ROW = 64  # taps are unrolled
_WIDEST_DILATION = 16  # a section holds at least that many tiles
# Kernel, stride, dilation and groups.
_SQUARES = [
    ((side, side), (stride, stride), (1, 1), 1)
    for stride, sides in {1: (3, 5), 2: (5, 6, 7, 8)}.items()
    for side in sides
]


class Winograd(Transformed):
    name = "winograd"
    rank = 3

    def decline_shape(self, spec: ConvSpec) -> str | None:
        (rows, taps), stride, dilation = spec.kernel, spec.stride[1], spec.dilation[1]
        if rows == 1 and 2 * stride < taps <= _LONGEST_ROW and spec.groups == 1:
            if dilation > (_WIDEST_DILATION if stride == 1 else 1):
                return f"a row's dilation must be at most {_WIDEST_DILATION}, and 1 with a stride"
        elif (spec.kernel, spec.stride, spec.dilation, spec.groups) not in _SQUARES:
            return (
                "needs a 3x3 kernel or a 5x5, or a 5x5 to 8x8 with a stride of 2, "
                "with dilation and groups of 1; or a Conv1d's"
            )
        if not self._tiles(spec):
            return f"the transformed weights would exceed {MEMORY_BOUND >> 20} MiB"
        return None

    def transform(self, spec: ConvSpec, tiling: Tiling) -> Transform:
        tile, taps = tiling.get("tile"), _taps(spec)
        if not isinstance(tile, int) or tile not in tiles_for(taps):
            raise InputError(f"a Winograd tile is one of {tiles_for(taps)}, got {tile!r}")
        return RowCookToom(spec, tile) if spec.kernel[0] == 1 else CookToom(spec, tile)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        cache, widths = self.target.l2_bytes, (4, 2) if self.target.registers > 16 else (2, 4)
        shapes = [(2, cache // 4), *((vectors, cache) for vectors in widths)]
        if spec.in_channels < 8:  # a stem's products are so short that storing them is the cost
            shapes = [(1, 0), (2, 0)]
        first: list[Tiling] = []
        last: list[Tiling] = []
        # A short band stays in cache beside small weights; a long one streams large weights less.
        for tile in self._tiles(spec)[:2]:
            streamed = self.streams(self.weight_bytes(spec, {"tile": tile}))
            for vectors, band_bytes in shapes:
                tiling = self.tiling(spec, {"tile": tile}, vectors, band_bytes)
                (last if streamed and band_bytes < cache else first).append(tiling)
        return distinct(first + last)

    def _tiles(self, spec: ConvSpec) -> list[int]:
        """Tile sizes within the memory bound, the cheapest first, without the hopeless ones."""

        def cost(tile: int) -> float:
            # Fetching a byte of weights from memory takes about as long as 4 multiply-adds.
            shape = {"tile": tile}
            return self.multiply_adds(spec, 1.0, shape) + 4 * self.weight_bytes(spec, shape)

        tiles = tiles_for(_taps(spec))
        fitting = [t for t in tiles if self.weight_bytes(spec, {"tile": t}) <= MEMORY_BOUND]
        least = min(map(cost, fitting), default=0)
        return sorted((tile for tile in fitting if cost(tile) <= 1.5 * least), key=cost)


def _taps(spec: ConvSpec) -> int:
    """That one transform takes along an axis."""
    return 3 if spec.kernel[0] == 1 else ceil_div(spec.kernel[0], spec.stride[0])


IMPLEMENTATIONS = [Winograd]


# Polynomials are evaluated at 0, at plus and minus each of these, and at infinity.
_POINT_PAIRS = {4: (1.0,), 6: (1.0, 2.0), 8: (1.0, 2.0, 0.5)}


def tiles_for(taps: int) -> list[int]:
    return [size - taps + 1 for size in _POINT_PAIRS if size > taps]


class CookToom(Transform):
    widest_segment = 132

    def __init__(self, spec: ConvSpec, tile: int) -> None:
        self.spec, self.tile = spec, tile
        self.taps, self.unshuffle = _taps(spec), spec.stride[0]
        self._size = size = tile + self.taps - 1
        self.in_size, self.out_size = (size, size), (tile, tile)
        self.points = size**2
        self._nodes = [0.0, *(sign * point for point in _POINT_PAIRS[size] for sign in (1, -1))]

    def weight_matrix(self) -> NDArray:
        return np.kron(self.line_matrix(), self.line_matrix())

    def line_matrix(self) -> NDArray:
        """From the taps to their points along one axis."""
        rows = [
            node ** np.arange(self.taps) / math.prod(node - other for other in self._others(node))
            for node in self._nodes
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def forward(self, b: KernelBuilder, pixels: Grid, planes: Grid) -> None:
        size = self._size
        between = Grid(b.scratch(size * size * b.lanes), size * b.lanes)
        for column in b.range(size):
            line = self.forward_line([pixels.at(row, column).load() for row in range(size)])
            for row, value in enumerate(line):
                between.at(row, column).store(value)
        for index in b.range(size):
            line = self.forward_line([between.at(index, i).load() for i in range(size)])
            for i, value in enumerate(line):
                planes.at(index * size + i).store(value)

    def inverse(self, b: KernelBuilder, planes: Grid, pixels: Grid) -> None:
        size = self._size
        between = Grid(b.scratch(size * self.tile * b.lanes), self.tile * b.lanes)
        for index in b.range(size):
            line = self.inverse_line([planes.at(index * size + i).load() for i in range(size)])
            for i, value in enumerate(line):
                between.at(index, i).store(value)
        for column in b.range(self.tile):
            line = self.inverse_line([between.at(row, column).load() for row in range(size)])
            for row, value in enumerate(line):
                pixels.at(row, column).store(value)

    def forward_line(self, line: list[Vector]) -> list[Vector]:
        """A result's coefficients are those of the polynomial that is zero at the other nodes."""

        def weighted(roots: list[float], keep: Callable[[int], bool] = lambda _: True) -> Vector:
            terms = enumerate(polynomial.polyfromroots(roots))
            return _sum((float(factor), line[i]) for i, factor in terms if keep(i))

        results = [weighted(self._others(0.0))]
        for point in _POINT_PAIRS[self._size]:
            even = weighted(self._others(point), lambda i: i % 2 == 0)
            odd = weighted(self._others(point), lambda i: i % 2 == 1)
            results += [even + odd, even - odd]
        return [*results, weighted(self._nodes)]

    def inverse_line(self, line: list[Vector]) -> list[Vector]:
        pairs = [
            (plus + minus, plus - minus)
            for plus, minus in zip(line[1:-1:2], line[2::2], strict=True)
        ]
        points = _POINT_PAIRS[self._size]
        results = [
            _sum((point**i, pair[i % 2]) for point, pair in zip(points, pairs, strict=True))
            for i in range(self.tile)
        ]
        return [results[0] + line[0], *results[1:-1], results[-1] + line[-1]]

    def _others(self, node: float) -> list[float]:
        return [other for other in self._nodes if other != node]


class RowCookToom(CookToom):
    """For a kernel of one row, cut into groups of three taps that lie as far apart as outputs do.

    With a dilation, a tile's outputs are that far apart, and as many tiles interleave.
    """

    def __init__(self, spec: ConvSpec, tile: int) -> None:
        super().__init__(spec, tile)
        self.phases, self.unshuffle = spec.dilation[1], 1  # the dilation or the stride is 1
        taps, stride = range(spec.kernel[1]), spec.stride[1]
        self._groups = [taps[first::stride][:3] for first in taps if first // stride % 3 == 0]
        self.in_size = 1, max(self._columns(group)[-1] for group in self._groups) + self.phases
        self.out_size = 1, tile * self.phases
        self.points = sum(map(self._points_of, self._groups))

    def _points_of(self, group: range) -> int:
        """The point at infinity belongs to the third tap alone."""
        return self.tile + 1 + (len(group) == 3)

    def _columns(self, group: range) -> list[int]:
        return [(group[0] + i * group.step) * self.phases for i in range(self._points_of(group))]

    def weight_matrix(self) -> NDArray:
        line, taps = self.line_matrix(), np.eye(self.spec.kernel[1])
        return np.concatenate(
            [line[: self._points_of(group), : len(group)] @ taps[group] for group in self._groups]
        )

    def forward(self, b: KernelBuilder, pixels: Grid, planes: Grid) -> None:
        plane = itertools.count()
        for group in self._groups:
            line = [pixels.at(0, column).load() for column in self._columns(group)]
            for value in self.forward_line([*line, b.splat(0.0)])[: len(line)]:
                planes.at(next(plane)).store(value)

    def inverse(self, b: KernelBuilder, planes: Grid, pixels: Grid) -> None:
        plane, sums = itertools.count(), dict[int, Vector]()
        for group in self._groups:
            for point in range(self._points_of(group)):
                value = planes.at(next(plane)).load()
                sums[point] = sums[point] + value if point in sums else value
        line = [sums.get(point, b.splat(0.0)) for point in range(self.tile + 2)]
        for i, value in enumerate(self.inverse_line(line)):
            pixels.at(0, i * self.phases).store(value)


def _sum(terms: Iterable[tuple[float, Vector]]) -> Vector:
    # A term with factor 1 goes first, so that every other costs one multiply-add.
    ordered = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, (vector * factor for factor, vector in ordered))
