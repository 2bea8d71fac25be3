"""Implementations with pixels in the lanes, and the sparse one, which stores only nonzeros."""

import math
from typing import ClassVar

from numpy.typing import NDArray

from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.kernels.generated import Floats, Generated, distinct, tiling_number
from convswap.backends.cpu.kernels.pixel_lanes import (
    MAX_PANEL_BYTES,
    OFFSETS_PER_LOAD,
    Grouping,
    StripLayout,
    kernel,
    packing,
)
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

_MOST_VECTORS = 16
_SORTED_ROWS = 128


class Strips(Generated[StripLayout]):
    method = "strips"
    most_rows: ClassVar[dict[Grouping, int]]
    generate = staticmethod(kernel.generate)

    def decline_shape(self, spec: ConvSpec) -> str | None:
        longest = StripLayout(spec, self.target, _MOST_VECTORS)
        if longest.channel_bytes > MAX_PANEL_BYTES:
            return "the kernel is too large for 16-bit offsets"
        return None

    def tiling(self, spec: ConvSpec, grouping: Grouping, rows: int, vectors: int) -> Tiling:
        """With each number cut to what the layer can use, so that equal kernels compare equal."""
        target, outputs = self.target, spec.out_channels // spec.groups
        rows = min(rows, outputs)
        vectors = min(vectors, _MOST_VECTORS, _most_vectors(rows, target))
        # The rest of the nearest cache is for the weights and sums that pass through.
        eighths = {Grouping.MATCHED: 5, Grouping.SORTED: 7}.get(grouping, 6 if rows > 1 else 7)
        panel_bytes = target.l1_bytes * eighths // 8
        layout = StripLayout(spec, target, vectors, rows, grouping, panel_bytes)
        chunk_sets = 1
        if grouping is Grouping.MATCHED and rows < 3:
            return self.tiling(spec, Grouping.SORTED, rows, vectors)
        if grouping.sorts:
            # Threads share out strips times chunks, which should come out even.
            strips = max(spec.batch, 1) * spec.groups * layout.strips
            threads = self.target.threads
            step = 1 if strips >= 8 * threads else threads // math.gcd(strips, threads)
            chunk_sets = ceil_div(layout.row_sets, round_up(ceil_div(outputs, _SORTED_ROWS), step))
        return {
            "grouping": grouping.value,
            "rows": rows,
            "vectors": layout.vectors,
            "panel_bytes": layout.block_channels * layout.channel_bytes,
            "chunk_sets": chunk_sets,
        }

    def layout(self, spec: ConvSpec, tiling: Tiling) -> StripLayout:
        if tiling.get("grouping") not in self.most_rows:
            raise InputError(f"unknown grouping of rows {tiling.get('grouping')!r}")
        grouping = Grouping(str(tiling["grouping"]))
        if grouping is Grouping.MATCHED and tiling.get("rows") != 3:
            raise InputError("matched rows come in threes")
        return StripLayout(
            spec,
            self.target,
            most_vectors=tiling_number(tiling, "vectors", _MOST_VECTORS),
            rows=tiling_number(tiling, "rows", self.most_rows[grouping]),
            grouping=grouping,
            panel_bytes=tiling_number(tiling, "panel_bytes", MAX_PANEL_BYTES),
            chunk_sets=tiling_number(tiling, "chunk_sets", _SORTED_ROWS if grouping.sorts else 1),
        )

    def pack(self, layout: StripLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        return packing.pack(layout, weight, bias)


def _most_vectors(rows: int, target: Target) -> int:
    """The longest strip whose sums fit in registers beside one column's operands."""
    return max(v for v in range(1, target.registers) if rows * v + min(rows, v) < target.registers)


# Rows and vectors, and the densities at which they can win. Sharing loads needs rows that overlap.
_SHAPES = (
    (Grouping.MATCHED, 3, 7, 0.12, 1.0),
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
    most_rows: ClassVar = {
        Grouping.PATTERNS: 4,
        Grouping.SORTED: OFFSETS_PER_LOAD,
        Grouping.MATCHED: 3,
    }

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        # With 32 registers, even a pattern of one row has enough sums to keep the units busy.
        shapes = (_SHAPES[1], *_SHAPES) if self.target.registers > 16 else _SHAPES
        return distinct(
            [
                self.tiling(spec, grouping, rows, vectors)
                for grouping, rows, vectors, lowest, highest in shapes
                if lowest <= density <= highest
            ]
        )

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


IMPLEMENTATIONS = [SparseStrips]
