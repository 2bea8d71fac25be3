"""Kernels with channels in the vector lanes, which transpose a window of the map at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import NDArray

from convswap.backends.cpu.codegen.builder import Builder, Variable
from convswap.backends.cpu.codegen.memory import CACHE_LINE, ceil_div
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Pointer, Vector
from convswap.backends.cpu.kernels.generated import Floats, pad_axis

Sums = list[list[list[Variable[Vector]]]]  # [pixel][vector][part]


@dataclass(frozen=True)
class Product:
    """sums[pixel][vector] += sum over c of inputs[pixel][c] * weights[part][c][vector]

    Distances are in floats. A number has one part if it is real, and two if it is complex.
    The weights usually come from memory once and are then used by several passes. Each pass
    prefetches its share of the next weights, which spreads that traffic evenly.
    """

    b: Builder
    channels: int
    pixel_offsets: Sequence[int]  # of the pixels or tiles that are computed together
    vectors: int  # of output channels
    channel_vector_step: int
    passes: int  # over the same weights
    parts: int = 1
    part_step: int = 0

    def zeros(self) -> Sums:
        b, zero = self.b, self.b.splat(0.0)
        return [
            [[b.variable(zero) for _ in range(self.parts)] for _ in range(self.vectors)]
            for _ in self.pixel_offsets
        ]

    def add(self, sums: Sums, inputs: Pointer, weights: Pointer, ahead: Variable[Pointer]) -> None:
        """Prefetches from `ahead`, and moves it on."""
        b, row = self.b, self.vectors * self.b.lanes
        share, own = ceil_div(row * self.parts, self.passes), b.variable(weights)
        for first in b.range(0, self.channels, b.lanes):
            channel_vector = inputs + first // b.lanes * self.channel_vector_step
            whole = self.channels % b.lanes == 0
            for lane in b.range(b.lanes if whole else b.min(b.lanes, self.channels - first)):
                for line in range(0, share, CACHE_LINE // 4):
                    (ahead.value + line).prefetch(level=2)
                self._add_channel(sums, channel_vector + lane, own.value)
                own.value, ahead.value = own.value + row, ahead.value + share

    def _add_channel(self, sums: Sums, inputs: Pointer, weights: Pointer) -> None:
        b, part_floats = self.b, self.channels * self.vectors * self.b.lanes
        loaded = [
            [(weights + (part * part_floats + v * b.lanes)).load() for part in range(self.parts)]
            for v in range(self.vectors)
        ]
        for offset, pixel_sums in zip(self.pixel_offsets, sums, strict=True):
            for i in range(self.parts):
                value = (inputs + (offset + i * self.part_step)).broadcast()
                for weight_parts, totals in zip(loaded, pixel_sums, strict=True):
                    for j, weight in enumerate(weight_parts):
                        total, signed = totals[i ^ j], -value if i & j else value
                        total.value = b.multiply_add(signed, weight, total.value)


def most_pixels(vectors: int, parts: int, target: Target) -> int:
    """The most pixels whose sums fit in registers beside one channel's operands."""
    return max((target.registers - 1) // (vectors * parts) - 1, 1)


def in_chunks(weight: Floats, width: int) -> NDArray:
    """(out, in, rows, columns) as [chunk of `width` outputs][tap][in][output]."""
    chunks = pad_axis(weight, 0, width).reshape(-1, width, weight.shape[1], weight[0, 0].size)
    return chunks.transpose(0, 3, 2, 1)
