"""The `ellr` kernel for int8: each lane picks the four inputs that its next nonzero weights meet.

    sums[pixel][vector] += dot(pick(span of x[pixel + tap], positions[step]), w[step][vector])

A span is as many channels as one instruction can pick from. Within a span, a chunk takes as many
steps as its fullest row needs, so zeros gain most where every row has equally many in every span.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convswap.codegen.dot import dot_for, load_span, pick, picking_span
from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import host_target
from convswap.codegen.values import Index, Pointer
from convswap.ir.plan import Tiling
from convswap.ir.quantization import QUAD, SUM_BOUND
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.channel_lanes.segments import balanced
from convswap.kernels.cpu.generated import pad_axis
from convswap.kernels.cpu.int8.base import IntegerLayer
from convswap.kernels.cpu.int8.chunks import Chunks
from convswap.kernels.cpu.int8.direct import MOST_PIXELS, Block, Direct, Steps
from convswap.kernels.cpu.int8.product import best_length, narrow_sums
from convswap.kernels.cpu.int8.source import Source


def sparse_span() -> int:
    """On this processor."""
    return picking_span(host_target())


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
        offsets = source.offsets(layer.spec, padded.shape[2] // span, span)
        positions = np.argsort(spans == 0, kind="stable").astype(np.int8)  # the nonzeros first
        weights = np.take_along_axis(spans, positions, -1)
        narrow = dot_for(b.target).sum_width == 16
        if narrow and _loads(weights).max() > SUM_BOUND:  # half of a pair cannot saturate
            weights = np.concatenate([weights // 2, weights - weights // 2], 1)
            positions, offsets = np.tile(positions, (1, 2, 1, 1)), np.tile(offsets, 2)
        every_step = np.stack([weights, positions], 2).view(np.int32).transpose(0, 1, 4, 2, 3)
        needed = np.count_nonzero(every_step[..., 0, :], -1) > 0
        self._steps = b.carry(every_step[needed])
        self._offsets = b.carry(offsets[needed.nonzero()[1]])
        self._starts = b.carry(_starts(needed))
        self._runs = None
        if narrow:
            opens = _opens_run(_loads(weights), needed.reshape(chunks.count, -1))
            run_starts = np.append(np.flatnonzero(opens[needed.reshape(opens.shape)]), needed.sum())
            self._runs = b.carry(_starts(opens)), b.carry(run_starts)
        self.chunk_bytes = int(needed.sum()) * 2 * QUAD * chunks.width // chunks.count

    def weights(self, chunk: Index) -> Pointer:
        return self._steps + self._starts[chunk] * (2 * self._width)

    def add(self, block: Block) -> None:
        if self._runs is None:
            self._add_steps(block, self._starts[block.chunk], self._starts[block.chunk + 1])
            return
        first_runs, run_starts = self._runs
        for run in self._b.range(first_runs[block.chunk], first_runs[block.chunk + 1]):
            with narrow_sums(block.sums) as narrow:
                self._add_steps(replace(block, sums=narrow), run_starts[run], run_starts[run + 1])

    def _add_steps(self, block: Block, first: Index, end: Index) -> None:
        b, dot = self._b, dot_for(self._b.target)
        lanes = range(0, len(block.sums[0]) * b.lanes, b.lanes)
        for step in b.range(first, end):
            block.lookahead.advance(2 * QUAD * self._width)
            stored, offset = self._steps + step * (2 * self._width), self._offsets[step]
            weights = [(stored + lane).load_integers(b.lanes, 32) for lane in lanes]
            positions = [(stored + self._width + lane).load_integers(b.lanes, 32) for lane in lanes]
            for corner, totals in zip(block.corners, block.sums, strict=True):
                span = load_span(corner + offset)
                for total, weight, at in zip(totals, weights, positions, strict=True):
                    total.value = dot.of_bytes(total.value, pick(span, at), weight)


def _starts(stored: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Where each chunk's items begin, and where the last chunk's end."""
    return np.append(0, stored.reshape(len(stored), -1).sum(1).cumsum())


def _loads(weights: NDArray[np.int8]) -> NDArray[np.int16]:
    """[chunk][step][16-bit sum and sign]: the magnitude that the step's weights add to it."""
    chunks, spans, width, span = weights.shape
    quads = weights.reshape(chunks, spans, width, -1, QUAD).swapaxes(2, 3)
    by_step = quads.reshape(chunks, spans * span // QUAD, -1)
    by_sign = np.concatenate([by_step.clip(min=0), -by_step.clip(max=0)], 2).astype(np.int16)
    return by_sign[..., 0::2] + by_sign[..., 1::2]


def _opens_run(loads: NDArray[np.int16], needed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """[chunk][step]: whether the 16-bit sums start afresh. Each run is as long as is safe."""
    opens = np.zeros_like(needed)
    so_far = np.full_like(loads[:, 0], SUM_BOUND)
    for step in np.flatnonzero(needed.any(0)):
        so_far += loads[:, step]
        full = opens[:, step] = so_far.max(1) > SUM_BOUND
        so_far[full] = loads[full, step]
    return opens
