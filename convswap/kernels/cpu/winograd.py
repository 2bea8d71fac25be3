"""Winograd's F(m, 3): an m x m tile of outputs from (m + 2)**2 products instead of 9 * m**2.

A kernel of one row, such as a Conv1d's, takes m + 2 products instead of 3 * m for every three taps.
"""

from __future__ import annotations

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import MEMORY_BOUND
from convswap.kernels.cpu.channel_lanes.cook_toom import POINT_PAIRS, CookToom, RowCookToom
from convswap.kernels.cpu.channel_lanes.transformed import Transform, Transformed
from convswap.kernels.cpu.generated import distinct
from convswap.support.errors import InputError

_LONGEST_ROW = 64  # taps are unrolled
_WIDEST_DILATION = 16  # a segment holds at least that many tiles


class Winograd(Transformed):
    name = "winograd"
    rank = 3
    widest_segment = 132

    def decline_shape(self, spec: ConvSpec) -> str | None:
        (rows, taps), stride, dilation = spec.kernel, spec.stride[1], spec.dilation[1]
        if rows == 1 and 2 * stride < taps <= _LONGEST_ROW and spec.groups == 1:
            if dilation > (_WIDEST_DILATION if stride == 1 else 1):
                return f"a row's dilation must be at most {_WIDEST_DILATION}, and 1 with a stride"
        elif (spec.kernel, spec.stride, spec.dilation, spec.groups) != ((3, 3), (1, 1), (1, 1), 1):
            return "needs a 3x3 kernel with stride, dilation and groups of 1, or a Conv1d's"
        if not self._tiles(spec):
            return f"the transformed weights would exceed {MEMORY_BOUND >> 20} MiB"
        return None

    def transform(self, spec: ConvSpec, tiling: Tiling) -> Transform:
        tile = tiling.get("tile")
        if not isinstance(tile, int) or tile not in POINT_PAIRS:
            raise InputError(f"a Winograd tile is one of {list(POINT_PAIRS)}, got {tile!r}")
        if spec.kernel[0] == 1:
            return RowCookToom(tile, spec.kernel[1], spec.stride[1], spec.dilation[1])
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

        fitting = [t for t in POINT_PAIRS if self.weight_bytes(spec, {"tile": t}) <= MEMORY_BOUND]
        least = min(map(cost, fitting), default=0)
        return sorted((tile for tile in fitting if cost(tile) <= 1.5 * least), key=cost)


IMPLEMENTATIONS = [Winograd]
