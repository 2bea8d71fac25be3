"""Sparse convolution: only the nonzero weights are stored and multiplied."""

from __future__ import annotations

from typing import ClassVar

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.generated import distinct
from convswap.kernels.cpu.pixel_lanes.implementation import Strips
from convswap.kernels.cpu.pixel_lanes.layout import OFFSETS_PER_LOAD, Grouping

# Rows and vectors, and the densities at which they can win. Sharing loads needs rows that overlap.
_SHAPES = (
    (Grouping.PATTERNS, 3, 7, 0.15, 1.0),
    (Grouping.PATTERNS, 4, 6, 0.35, 1.0),
    (Grouping.PATTERNS, 2, 7, 0.15, 0.35),
    (Grouping.SORTED, 2, 7, 0.0, 0.45),
    (Grouping.SORTED, 4, 4, 0.0, 0.25),
    (Grouping.PATTERNS, 1, 7, 0.0, 0.15),
)


class SparseStrips(Strips):
    name = "ellr"
    rank = 2
    most_rows: ClassVar = {Grouping.PATTERNS: 4, Grouping.SORTED: OFFSETS_PER_LOAD}

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        return distinct(
            [
                self.tiling(spec, grouping, rows, vectors)
                for grouping, rows, vectors, lowest, highest in _SHAPES
                if lowest <= density <= highest
            ]
        )

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


IMPLEMENTATIONS = [SparseStrips]
