"""Sparse convolution: only the nonzero weights are stored and multiplied."""

from __future__ import annotations

from convswap.convs.base import Tiling
from convswap.convs.generated import distinct
from convswap.convs.strips.implementation import Strips, most_vectors
from convswap.jit.target import current_target
from convswap.spec import ConvSpec


class SparseStrips(Strips):
    name = "ellr"
    rank = 2
    dense = False
    most_rows = 4

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        target = current_target()
        panel = target.l1_bytes * 3 // 4
        shapes = [(1, 8), (2, 8), (3, 8), (1, 14)]
        return distinct(
            [
                self.tiling(spec, rows, min(v, most_vectors(rows, target)), panel)
                for rows, v in shapes
            ]
        )

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


IMPLEMENTATIONS = [SparseStrips()]
