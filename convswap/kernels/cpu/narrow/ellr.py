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
from convswap.kernels.cpu.narrow.base import Operands
from convswap.kernels.cpu.narrow.chunks import Chunks
from convswap.kernels.cpu.narrow.direct import MOST_PIXELS, Block, Direct, Steps
from convswap.kernels.cpu.narrow.product import Sums, best_length, narrow_sums
from convswap.kernels.cpu.narrow.source import Source
from convswap.kernels.cpu.narrow.sparse_runs import PickingSteps, in_safe_runs


def sparse_span() -> int:
    """On this processor."""
    return picking_span(host_target())


def sparse_step_cost() -> float:
    """In dense steps. Intel's cores pick 64 bytes on one of the two ports that multiply them."""
    target = host_target()
    return 2.0 if target.issue_bound and target.lanes == 16 else 1.4


class Int8Ellr(Direct):
    name, method, rank = "ellr", "picks", 2

    @property
    def span(self) -> int:
        return picking_span(self.target)

    def decline_shape(self, spec: ConvSpec) -> str | None:
        return None if spec.groups == 1 else "in int8, needs groups of 1"

    def block(self, spec: ConvSpec, area: int) -> tuple[int, int]:
        registers = self.target.registers
        vectors = balanced(ceil_div(spec.out_channels, self.target.lanes), registers // 8)
        # Each vector also holds its weights and their positions.
        return best_length(area, min((registers - 2) // vectors - 2, MOST_PIXELS, area)), vectors

    def steps(self, b: KernelBuilder, layer: Operands, chunks: Chunks, source: Source) -> Steps:
        return _SparseSteps(b, layer, chunks, source, self.span)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


class _SparseSteps:
    """A step is stored as a chunk's weights and then their positions."""

    def __init__(
        self, b: KernelBuilder, layer: Operands, chunks: Chunks, source: Source, span: int
    ) -> None:
        self._b, self._dot, self._width = b, dot_for(b.target), chunks.width
        steps = _needed_steps(layer, chunks, source, span)
        lengths = np.ones_like(steps.chunks)
        if self._dot.sum_width == 16:
            steps, lengths = in_safe_runs(steps)
        self._lengths = sorted(set(lengths.tolist()), reverse=True) or [1]
        counts = [
            np.bincount(steps.chunks[lengths == length], minlength=chunks.count)
            for length in self._lengths
        ]
        self._starts = b.carry(np.append(0, np.stack(counts, 1).cumsum()))  # [chunk][run length]
        self._steps = b.carry(np.stack([steps.weights, steps.positions], 1).view(np.int32))
        self._offsets = b.carry(steps.offsets)
        self.chunk_bytes = len(lengths) * 2 * QUAD * chunks.width // chunks.count

    def weights(self, chunk: Index) -> Pointer:
        return self._steps + self._starts[chunk * len(self._lengths)] * (2 * self._width)

    def add(self, block: Block) -> None:
        starts = self._starts + block.chunk * len(self._lengths)
        for number, length in enumerate(self._lengths):
            for first in self._b.range(starts[number], starts[number + 1], length):
                block.lookahead.advance(length * 2 * QUAD * self._width)
                if self._dot.sum_width == 32:
                    self._add_step(block.sums, block.corners, first)
                    continue
                with narrow_sums(block.sums) as narrow:
                    for step in range(length):
                        self._add_step(narrow, block.corners, first + step)

    def _add_step(self, sums: Sums, corners: list[Pointer], step: Index) -> None:
        b = self._b
        lanes = range(0, len(sums[0]) * b.lanes, b.lanes)
        stored, offset = self._steps + step * (2 * self._width), self._offsets[step]
        weights = [(stored + lane).load_integers(b.lanes, 32) for lane in lanes]
        positions = [(stored + self._width + lane).load_integers(b.lanes, 32) for lane in lanes]
        for corner, totals in zip(corners, sums, strict=True):
            span = load_span(corner + offset)
            for total, weight, at in zip(totals, weights, positions, strict=True):
                total.value = self._dot.of_elements(total.value, pick(span, at), weight)
                if self._dot.sum_width == 16:
                    total.value = total.value.settled()


def _needed_steps(layer: Operands, chunks: Chunks, source: Source, span: int) -> PickingSteps:
    by_tap = layer.weights.flatten(2).mT.numpy()
    padded = pad_axis(pad_axis(by_tap, 0, chunks.width), 2, span)
    spans = padded.reshape(chunks.count, chunks.width, -1, span).transpose(0, 2, 1, 3)
    offsets = source.offsets(layer.spec, padded.shape[2] // span, span)
    positions = np.argsort(spans == 0, kind="stable").astype(np.int8)  # the nonzeros first
    weights, positions = (
        each.reshape(*spans.shape[:3], -1, QUAD).swapaxes(2, 3)  # [chunk][span][step][row][4]
        for each in (np.take_along_axis(spans, positions, -1), positions)
    )
    needed = weights.any((3, 4))
    chunk, number, _ = np.nonzero(needed)
    return PickingSteps(chunk, offsets[number], weights[needed], positions[needed])
