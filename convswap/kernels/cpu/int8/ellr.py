"""The `ellr` kernel for int8: each lane picks the four inputs that its next nonzero weights meet.

    sums[pixel][vector] += dot(pick(span of x[pixel + tap], positions[step]), w[step][vector])

A span is as many channels as one instruction can pick from. Within a span, a chunk takes as many
steps as its fullest row needs, so zeros gain most where every row has equally many in every span.
"""

from __future__ import annotations

import numpy as np

from convswap.codegen.dot import dot_for, load_span, pick, picking_span
from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import host_target
from convswap.codegen.values import Index, Pointer
from convswap.ir.plan import Tiling
from convswap.ir.quantization import QUAD
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.channel_lanes.segments import balanced
from convswap.kernels.cpu.generated import pad_axis
from convswap.kernels.cpu.int8.base import IntegerLayer
from convswap.kernels.cpu.int8.chunks import Chunks
from convswap.kernels.cpu.int8.direct import MOST_PIXELS, Block, Direct, Steps
from convswap.kernels.cpu.int8.product import best_length
from convswap.kernels.cpu.int8.source import Source


def sparse_span() -> int | None:
    """On this processor, or None if the kernel does not run here."""
    target = host_target()
    return picking_span(target) if dot_for(target).sum_width == 32 else None


class Int8Ellr(Direct):
    name, method, rank = "ellr", "picks", 2

    @property
    def span(self) -> int:
        return picking_span(self.target)

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if dot_for(self.target).sum_width == 16:
            return "without a dot-product instruction, picking bytes costs more than zeros save"
        return None if spec.groups == 1 else "in int8, needs groups of 1"

    def block(self, spec: ConvSpec, area: int) -> tuple[int, int]:
        registers = self.target.registers
        vectors = balanced(ceil_div(spec.out_channels, self.target.lanes), registers // 8)
        # Each vector also holds its weights and their positions.
        return best_length(area, min((registers - 2) // vectors - 2, MOST_PIXELS, area)), vectors

    def steps(self, b: KernelBuilder, layer: IntegerLayer, chunks: Chunks, source: Source) -> Steps:
        return _SparseSteps(b, layer, chunks, source, self.span)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


class _SparseSteps:
    """A step is stored as a chunk's weights and then their positions."""

    def __init__(
        self, b: KernelBuilder, layer: IntegerLayer, chunks: Chunks, source: Source, span: int
    ) -> None:
        self._b, self._width = b, chunks.width
        by_tap = layer.weights.flatten(2).mT.numpy()
        padded = pad_axis(pad_axis(by_tap, 0, chunks.width), 2, span)
        spans = padded.reshape(chunks.count, chunks.width, -1, span).transpose(0, 2, 1, 3)
        positions = np.argsort(spans == 0, kind="stable")  # the nonzeros first
        both = np.stack([np.take_along_axis(spans, positions, -1), positions.astype(np.int8)], 2)
        every_step = both.view(np.int32).transpose(0, 1, 4, 2, 3)
        needed = np.arange(0, span, QUAD) < np.count_nonzero(spans, -1).max(-1)[..., None]
        offsets = source.offsets(layer.spec, padded.shape[2] // span, span)
        self._steps = b.carry(every_step[needed])
        self._offsets = b.carry(offsets[needed.nonzero()[1]])
        self._starts = b.carry(np.append(0, needed.sum((1, 2)).cumsum()))
        self.chunk_bytes = int(needed.sum()) * 2 * QUAD * chunks.width // chunks.count

    def weights(self, chunk: Index) -> Pointer:
        return self._steps + self._starts[chunk] * (2 * self._width)

    def add(self, block: Block) -> None:
        b, dot = self._b, dot_for(self._b.target)
        lanes = range(0, len(block.sums[0]) * b.lanes, b.lanes)
        for step in b.range(self._starts[block.chunk], self._starts[block.chunk + 1]):
            block.lookahead.advance(2 * QUAD * self._width)
            stored, offset = self._steps + step * (2 * self._width), self._offsets[step]
            weights = [(stored + lane).load_integers(b.lanes, 32) for lane in lanes]
            positions = [(stored + self._width + lane).load_integers(b.lanes, 32) for lane in lanes]
            for corner, totals in zip(block.corners, block.sums, strict=True):
                span = load_span(corner + offset)
                for total, weight, at in zip(totals, weights, positions, strict=True):
                    total.value = dot.of_bytes(total.value, pick(span, at), weight)
