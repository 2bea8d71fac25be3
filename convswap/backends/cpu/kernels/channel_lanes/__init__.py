"""Kernels with channels in the vector lanes, which transpose a window of the map at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import NDArray

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.memory import CACHE_LINE, ceil_div
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Pointer, Vector
from convswap.backends.cpu.kernels.generated import Floats, pad_axis


@dataclass(frozen=True)
class ProductShape:
    """Distances are in floats. A number has one part if it is real, and two if it is complex."""

    channels: int
    pixel_offsets: Sequence[int]  # of the pixels or tiles that are computed together
    vectors: int  # of output channels
    channel_vector_step: int
    passes: int  # over the same weights
    parts: int = 1
    part_step: int = 0


class Product:
    """sums[pixel][vector] += sum over c of inputs[pixel][c] * weights[part][c][vector]

    The weights usually come from memory once and are then used by several passes. Each pass
    prefetches its share of the next weights, which spreads that traffic evenly.
    """

    def __init__(self, b: Builder, shape: ProductShape) -> None:
        self._b, self._shape = b, shape
        self._sums = [
            [[b.variable(b.splat(0.0)) for _ in range(shape.parts)] for _ in range(shape.vectors)]
            for _ in shape.pixel_offsets
        ]

    def add(self, inputs: Pointer, weights: Pointer, upcoming: Pointer) -> Pointer:
        """Returns `upcoming`, moved past what was prefetched."""
        b, shape = self._b, self._shape
        row = shape.vectors * b.lanes
        share = ceil_div(row * shape.parts, shape.passes)
        for first in b.range(0, shape.channels, b.lanes):
            channel_vector = inputs + first // b.lanes * shape.channel_vector_step
            whole = shape.channels % b.lanes == 0
            for lane in b.range(b.lanes if whole else b.min(b.lanes, shape.channels - first)):
                for line in range(0, share, CACHE_LINE // 4):
                    (upcoming + ((first + lane) * share + line)).prefetch(level=2)
                self._add_channel(channel_vector + lane, weights + (first + lane) * row)
        return upcoming + shape.channels * share

    def _add_channel(self, inputs: Pointer, weights: Pointer) -> None:
        b, shape = self._b, self._shape
        part_floats = shape.channels * shape.vectors * b.lanes
        loaded = [
            [(weights + (part * part_floats + v * b.lanes)).load() for part in range(shape.parts)]
            for v in range(shape.vectors)
        ]
        for offset, pixel_sums in zip(shape.pixel_offsets, self._sums, strict=True):
            for i in range(shape.parts):
                value = (inputs + (offset + i * shape.part_step)).broadcast()
                for weight_parts, sums in zip(loaded, pixel_sums, strict=True):
                    for j, weight in enumerate(weight_parts):
                        total, signed = sums[i ^ j], -value if i & j else value
                        total.value = b.multiply_add(signed, weight, total.value)

    def result(self, pixel: int, vector: int, part: int = 0) -> Vector:
        return self._sums[pixel][vector][part].value


def most_pixels(vectors: int, parts: int, target: Target) -> int:
    """The most pixels whose sums fit in registers beside one channel's operands."""
    return max((target.registers - 1) // (vectors * parts) - 1, 1)


def in_chunks(weight: Floats, width: int) -> NDArray:
    """(out, in, rows, columns) as [chunk of `width` outputs][tap][in][output]."""
    chunks = pad_axis(weight, 0, width).reshape(-1, width, weight.shape[1], weight[0, 0].size)
    return chunks.transpose(0, 3, 2, 1)
