"""Winograd's F(m, 3): an m x m tile of outputs from (m + 2)**2 products instead of 9 * m**2."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.values import Vector
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec, Pair
from convswap.kernels.base import MEMORY_BOUND
from convswap.kernels.cpu.channel_lanes.transformed import Grid, Transformed
from convswap.kernels.cpu.generated import distinct
from convswap.support.errors import InputError

# Polynomials are evaluated at 0, at plus and minus each of these, and at infinity.
_POINT_PAIRS = {2: (1.0,), 4: (1.0, 2.0), 6: (1.0, 2.0, 0.5)}


@dataclass(frozen=True)
class CookToom:
    tile: int
    parts: int = 1

    @property
    def in_size(self) -> Pair:
        return self.tile + 2, self.tile + 2

    @property
    def out_size(self) -> Pair:
        return self.tile, self.tile

    @property
    def points(self) -> int:
        return (self.tile + 2) ** 2

    @property
    def _nodes(self) -> list[float]:
        return [0.0, *(sign * point for point in _POINT_PAIRS[self.tile] for sign in (1, -1))]

    def weight_matrix(self) -> NDArray:
        rows = [
            np.array([1, node, node**2]) / math.prod(node - other for other in self._others(node))
            for node in self._nodes
        ]
        one_axis = np.array([*rows, [0, 0, 1]])
        return np.kron(one_axis, one_axis)

    def forward(self, b: KernelBuilder, pixels: Grid, planes: Grid) -> None:
        size = self.tile + 2
        between = Grid(b.scratch(size * size * b.lanes), size * b.lanes)
        for column in b.range(size):
            line = self._forward_line([pixels.at(row, column).load() for row in range(size)])
            for row, value in enumerate(line):
                between.at(row, column).store(value)
        for index in b.range(size):
            line = self._forward_line([between.at(index, i).load() for i in range(size)])
            for i, value in enumerate(line):
                planes.at(index * size + i).store(value)

    def inverse(self, b: KernelBuilder, planes: Grid, pixels: Grid) -> None:
        size = self.tile + 2
        between = Grid(b.scratch(size * self.tile * b.lanes), self.tile * b.lanes)
        for index in b.range(size):
            line = self._inverse_line([planes.at(index * size + i).load() for i in range(size)])
            for i, value in enumerate(line):
                between.at(index, i).store(value)
        for column in b.range(self.tile):
            line = self._inverse_line([between.at(row, column).load() for row in range(size)])
            for row, value in enumerate(line):
                pixels.at(row, column).store(value)

    def _forward_line(self, line: list[Vector]) -> list[Vector]:
        """A result's coefficients are those of the polynomial that is zero at the other nodes."""

        def weighted(roots: list[float], keep: Callable[[int], bool] = lambda _: True) -> Vector:
            terms = enumerate(polynomial.polyfromroots(roots))
            return _sum((float(factor), line[i]) for i, factor in terms if keep(i))

        results = [weighted(self._others(0.0))]
        for point in _POINT_PAIRS[self.tile]:
            even = weighted(self._others(point), lambda i: i % 2 == 0)
            odd = weighted(self._others(point), lambda i: i % 2 == 1)
            results += [even + odd, even - odd]
        return [*results, weighted(self._nodes)]

    def _inverse_line(self, line: list[Vector]) -> list[Vector]:
        pairs = [
            (plus + minus, plus - minus)
            for plus, minus in zip(line[1:-1:2], line[2::2], strict=True)
        ]
        points = _POINT_PAIRS[self.tile]
        results = [
            _sum((point**i, pair[i % 2]) for point, pair in zip(points, pairs, strict=True))
            for i in range(self.tile)
        ]
        return [results[0] + line[0], *results[1:-1], results[-1] + line[-1]]

    def _others(self, node: float) -> list[float]:
        return [other for other in self._nodes if other != node]


def _sum(terms: Iterable[tuple[float, Vector]]) -> Vector:
    # A term with factor 1 goes first, so that every other costs one multiply-add.
    ordered = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, (vector * factor for factor, vector in ordered))


class Winograd(Transformed):
    name = "winograd"
    rank = 3
    widest_segment = 132

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if (spec.kernel, spec.stride, spec.dilation, spec.groups) != ((3, 3), (1, 1), (1, 1), 1):
            return "needs a 3x3 kernel with stride, dilation and groups of 1"
        if not self._tiles(spec):
            return f"the transformed weights would exceed {MEMORY_BOUND >> 20} MiB"
        return None

    def transform(self, spec: ConvSpec, tiling: Tiling) -> CookToom:
        tile = tiling.get("tile")
        if not isinstance(tile, int) or tile not in _POINT_PAIRS:
            raise InputError(f"a Winograd tile is one of {list(_POINT_PAIRS)}, got {tile!r}")
        return CookToom(tile)

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        cache = self.target.l2_bytes
        # A short band stays in cache beside small weights; a long one streams large weights less.
        shapes = [(2, cache // 4), (4, cache), (2, cache)]
        return distinct(
            [
                self.tiling(spec, {"tile": tile}, vectors, band_bytes)
                for tile in self._tiles(spec)[:2]
                for vectors, band_bytes in shapes
            ]
        )

    def _tiles(self, spec: ConvSpec) -> list[int]:
        """Tile sizes within the memory bound, the cheapest first, without the hopeless ones."""

        def cost(tile: int) -> float:
            # Fetching a byte of weights from memory takes about as long as 4 multiply-adds.
            shape = {"tile": tile}
            return self.multiply_adds(spec, 1.0, shape) + 4 * self.weight_bytes(spec, shape)

        fitting = [t for t in _POINT_PAIRS if self.weight_bytes(spec, {"tile": t}) <= MEMORY_BOUND]
        least = min(map(cost, fitting), default=0)
        return sorted((tile for tile in fitting if cost(tile) <= 1.5 * least), key=cost)


IMPLEMENTATIONS = [Winograd]
