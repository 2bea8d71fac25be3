"""Winograd's F(m, r): m x m outputs from (m + r - 1)**2 products instead of (m * r)**2.

A stride of 2, as in a stem, becomes a stride of 1 on four times the channels with half the kernel.
A kernel of one row, such as a Conv1d's, takes m + 2 products instead of 3 * m for every three taps.
"""

from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.kernels.channel_lanes.cook_toom import CookToom, RowCookToom, tiles_for
from convswap.backends.cpu.kernels.channel_lanes.transformed import Transform, Transformed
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
    widest_segment = 132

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
        if spec.kernel[0] == 1:
            return RowCookToom(tile, spec.kernel[1], spec.stride[1], spec.dilation[1])
        return CookToom(tile, taps)

    def unshuffle(self, spec: ConvSpec) -> int:
        return 1 if spec.kernel[0] == 1 else spec.stride[0]

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        cache = self.target.l2_bytes
        # A short band stays in cache beside small weights; a long one streams large weights less.
        shapes = [(2, cache // 4), (4, cache), (2, cache)]
        if spec.in_channels < 8:  # a stem's products are so short that storing them is the cost
            shapes = [(1, 0), (2, 0)]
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

        tiles = tiles_for(_taps(spec))
        fitting = [t for t in tiles if self.weight_bytes(spec, {"tile": t}) <= MEMORY_BOUND]
        least = min(map(cost, fitting), default=0)
        return sorted((tile for tile in fitting if cost(tile) <= 1.5 * least), key=cost)


def _taps(spec: ConvSpec) -> int:
    """That one transform takes along an axis."""
    return 3 if spec.kernel[0] == 1 else ceil_div(spec.kernel[0], spec.stride[0])


IMPLEMENTATIONS = [Winograd]
