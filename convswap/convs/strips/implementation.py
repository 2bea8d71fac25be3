"""The part of an implementation that `ellr` and `shift` share."""

from __future__ import annotations

from numpy.typing import NDArray

from convswap.convs.base import Tiling
from convswap.convs.generated import Floats, Generated, tiling_number
from convswap.convs.strips import kernel, packing
from convswap.convs.strips.layout import MAX_PANEL_BYTES, StripLayout
from convswap.jit.kernel import Kernel
from convswap.jit.target import Target, current_target
from convswap.spec import ConvSpec

_MOST_VECTORS = 16


class Strips(Generated[StripLayout]):
    method = "strips"
    dense: bool
    most_rows: int

    def decline_shape(self, spec: ConvSpec) -> str | None:
        longest = StripLayout(spec, current_target(), _MOST_VECTORS, 1, self.dense, 0)
        if longest.channel_bytes > MAX_PANEL_BYTES:
            return "the kernel is too large for 16-bit offsets"
        return None

    def tiling(self, spec: ConvSpec, rows: int, vectors: int, panel_bytes: int) -> Tiling:
        """With each number cut to what the layer can use, so that equal kernels compare equal."""
        rows = min(rows, spec.out_channels // spec.groups)
        vectors = min(vectors, _MOST_VECTORS)
        layout = StripLayout(spec, current_target(), vectors, rows, self.dense, panel_bytes)
        panel_bytes = layout.block_channels * layout.channel_bytes
        return {"rows": rows, "vectors": layout.vectors, "panel_bytes": panel_bytes}

    def layout(self, spec: ConvSpec, tiling: Tiling, target: Target) -> StripLayout:
        vectors = tiling_number(tiling, "vectors", _MOST_VECTORS)
        rows = tiling_number(tiling, "rows", self.most_rows)
        panel_bytes = tiling_number(tiling, "panel_bytes", MAX_PANEL_BYTES)
        return StripLayout(spec, target, vectors, rows, self.dense, panel_bytes)

    def pack(self, layout: StripLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        return packing.pack(layout, weight, bias)

    def generate(self, layout: StripLayout) -> Kernel:
        return kernel.generate(layout)


def most_vectors(rows: int, target: Target) -> int:
    """The longest strip whose sums fit in registers beside one column's operands."""
    return max(v for v in range(1, target.registers) if rows * v + min(rows, v) < target.registers)
