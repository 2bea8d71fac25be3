"""The `ellr` kernel for int8: each lane picks the four inputs that its next nonzero weights meet.

    sums[pixel][vector] += dot(pick(span of x[pixel + tap], positions[step]), w[step][vector])

A span is as many channels as one instruction can pick from. Within a span, a chunk takes as many
steps as its fullest row needs, so zeros gain most where every row has equally many in every span.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.dot import dot_for, load_span, pick, picking_span
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Pointer
from convswap.backends.cpu.kernels.generated import balanced, pad_axis
from convswap.backends.cpu.kernels.narrow.base import (
    Chunks,
    Operands,
    Sums,
    best_length,
    sums_of_run,
)
from convswap.backends.cpu.kernels.narrow.direct import MOST_PIXELS, Block, Direct, Source
from convswap.ir.plan import Tiling
from convswap.ir.precision import QUAD, SUM_BOUND
from convswap.ir.spec import ConvSpec


class _SparseSteps:
    """A step is stored as a chunk's weights and then their positions."""

    def __init__(self, b: KernelBuilder, layer: Operands, chunks: Chunks, source: Source) -> None:
        self._b, self._dot, self._width = b, dot_for(b.target), chunks.width
        steps = _needed_steps(layer, chunks, source, picking_span(b.target))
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
                with sums_of_run(block.sums, self._dot) as sums:
                    for step in range(length):
                        self._add_step(sums, block.corners, first + step)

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


class Int8Ellr(Direct):
    name, method, rank = "ellr", "picks", 2
    steps = _SparseSteps

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.span = picking_span(target)

    def decline_shape(self, spec: ConvSpec) -> str | None:
        return None if spec.groups == 1 else "in int8, needs groups of 1"

    def block(self, spec: ConvSpec, area: int) -> tuple[int, int]:
        registers = self.target.registers
        vectors = balanced(ceil_div(spec.out_channels, self.target.lanes), registers // 8)
        # Each vector also holds its weights and their positions.
        return best_length(area, min((registers - 2) // vectors - 2, MOST_PIXELS, area)), vectors

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        return spec.multiply_adds * density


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


# Gathering the sparse kernel's steps into runs whose 16-bit sums are safe for any input.
#
# Without a dot-product instruction, a step's first two weights go to one 16-bit sum and its last
# two to another. A step brings its own positions and offset, so both the steps and the weights
# within each may come in any order. Runs have a few fixed lengths, so that each can be unrolled.

_LENGTHS = (8, 6, 4, 2, 1)  # longer runs are no faster
_LEAST_SHARE = 0.6  # of the steps still left, that a length must take to be worth its own loop
_PAIRINGS = np.array(
    [[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2], [1, 2, 0, 3], [1, 3, 0, 2], [2, 3, 0, 1]]
)


@dataclass(frozen=True)
class PickingSteps:
    """In order of their chunks."""

    chunks: NDArray[np.int64]  # [step]
    offsets: NDArray[np.int64]  # [step]
    weights: NDArray[np.int8]  # [step][row][4]
    positions: NDArray[np.int8]  # likewise

    def __getitem__(self, order: NDArray[np.int64]) -> PickingSteps:
        return PickingSteps(*(each[order] for each in vars(self).values()))


def in_safe_runs(steps: PickingSteps) -> tuple[PickingSteps, NDArray[np.int64]]:
    """The steps, with each chunk's longest runs first, and the length of each step's run."""
    steps = _with_safe_pairs(steps)
    lengths = np.zeros_like(steps.chunks)
    for length in _LENGTHS:
        left = np.flatnonzero(lengths == 0)
        runs = left[_in_whole_runs(steps.chunks[left], length)].reshape(-1, length)
        if length > 1 and runs.size < _LEAST_SHARE * len(left):
            continue
        runs = _made_safe(steps, runs)
        if runs.size >= _LEAST_SHARE * len(left):
            lengths[runs] = length
    order = np.lexsort((-lengths, steps.chunks))
    return steps[order], lengths[order]


def _with_safe_pairs(steps: PickingSteps) -> PickingSteps:
    """A step that could saturate however it is paired becomes two, since half of a pair cannot."""
    copies = np.full_like(steps.chunks, 2)
    copies[_made_safe(steps, np.arange(len(copies))[:, None])] = 1
    split = steps[np.arange(len(copies)).repeat(copies)]
    second = (copies.cumsum() - 1)[copies == 2]
    split.weights[second - 1] //= 2
    split.weights[second] -= split.weights[second - 1]
    return split


def _in_whole_runs(chunks: NDArray[np.int64], length: int) -> NDArray[np.bool_]:
    first, end = np.searchsorted(chunks, chunks), np.searchsorted(chunks, chunks, "right")
    return np.arange(len(chunks)) < end - (end - first) % length


def _made_safe(steps: PickingSteps, runs: NDArray[np.int64]) -> NDArray[np.int64]:
    """Those runs that are safe, once the rows that were not have had their weights paired anew."""
    loads = sum_loads(steps.weights[runs]).sum(1, dtype=np.int16)  # [run][row][sign][sum]
    hopeful = (loads[..., 0] + loads[..., 1] <= 2 * SUM_BOUND).all((1, 2))
    runs, loads = runs[hopeful], loads[hopeful]
    run, row = np.nonzero(loads.max((2, 3)) > SUM_BOUND)
    pairings, fits = _even_pairings(steps.weights[runs[run], row[:, None]])
    mended = runs[run[fits]], row[fits, None]
    for part in (steps.weights, steps.positions):
        part[mended] = np.take_along_axis(part[mended], pairings[fits], 2)
    return np.delete(runs, run[~fits], 0)


def _even_pairings(weights: NDArray[np.int8]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For `[row][step][4]`, greedily: the order of each step's weights, and whether a row fits."""
    # [row][step][pairing][sign][sum]
    options = sum_loads(weights[:, :, _PAIRINGS]).astype(np.int32)
    rows, chosen = np.arange(len(weights)), np.empty(weights.shape[:2], np.int64)
    so_far = np.zeros((len(weights), 2, 2), np.int32)
    for step in range(weights.shape[1]):
        totals = so_far[:, None] + options[:, step]
        chosen[:, step] = np.square(totals).sum((2, 3)).argmin(1)
        so_far = totals[rows, chosen[:, step]]
    return _PAIRINGS[chosen], so_far.max((1, 2)) <= SUM_BOUND


def sum_loads(weights: NDArray[np.int8]) -> NDArray[np.int16]:
    """`[...][sign][sum]`: the magnitude that each four weights add to the two 16-bit sums."""
    wide = weights.astype(np.int16)
    by_sign = np.stack([wide.clip(min=0), -wide.clip(max=0)], -2)
    return by_sign[..., 0::2] + by_sign[..., 1::2]
