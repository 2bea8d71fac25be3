"""The narrow `shift` kernel.

    sums[pixel][vector] += dot(a quad of x[pixel + tap], w[tap, quad][vector])

A step is a quad of bytes at one tap. A chunk of a grouped layer reads every group that it
spans, with zeros for the weights between groups. In a stem, a quad may run across taps.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.backends.cpu.codegen.dot import dot_for
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.values import Index, Pointer
from convswap.backends.cpu.kernels.generated import balanced
from convswap.backends.cpu.kernels.narrow.base import (
    Chunks,
    Operands,
    add_products,
    block_length,
    sums_of_run,
    unrolling,
)
from convswap.backends.cpu.kernels.narrow.direct import MOST_PIXELS, Block, Direct, Source
from convswap.ir.precision import QUAD, in_quads, longest_run
from convswap.ir.spec import ConvSpec

# Each column of taps that leaves out the padding is code of its own.
_WIDEST_TRIMMED_KERNEL = 3


class _DenseSteps:
    def __init__(self, b: KernelBuilder, layer: Operands, chunks: Chunks, source: Source) -> None:
        self._b, self._dot, self._spec = b, dot_for(b.target, layer.spec.operands), layer.spec
        quads, first_channels = _ungrouped(layer, chunks)
        self._per_tap = quads.shape[1] // math.prod(layer.spec.kernel)
        offsets = source.offsets(layer.spec, self._per_tap, QUAD)
        if source.abutting_taps > 1:
            quads, offsets = _across_taps(layer, offsets, source.abutting_taps)
        self._run = len(offsets) if self._dot.sum_width == 32 else longest_run(quads)
        if not self._run:  # even one pair could saturate, but half of one cannot
            quads = torch.cat([quads // 2, quads - quads // 2], 1)
            offsets, self._run = np.tile(offsets, 2), longest_run(quads)
        self._count = len(offsets)
        plain = np.array_equal(offsets, np.arange(self._count) * QUAD)
        self._offsets = None if plain else b.carry(offsets)
        self._first_channels = b.carry(np.array(first_channels)) if any(first_channels) else None
        self._weights = b.carry(chunks.interleave(quads.numpy())).of("i8")
        self._step_bytes = chunks.width * QUAD
        self.chunk_bytes = self._count * self._step_bytes
        rounding = layer.rounding.input
        self._can_skip_padding = (
            not (rounding and (rounding.zero - self._dot.flip).any())
            and layer.spec.kernel[1] <= _WIDEST_TRIMMED_KERNEL
            and source.abutting_taps == 1
        )

    def weights(self, chunk: Index) -> Pointer:
        return self._weights + chunk * self.chunk_bytes

    def add(self, block: Block) -> None:
        spec = self._spec
        if self._first_channels is not None:
            skip = self._first_channels[block.chunk]
            block = replace(block, corners=[corner + skip for corner in block.corners])
        one_row = len(block.corners) == spec.out_size[1] and any(spec.padding)
        if self._dot.sum_width == 16:
            for first, count in self._b.pieces(self._count, self._run):
                with sums_of_run(block.sums, self._dot) as narrow:
                    self._add_unrolled(replace(block, sums=narrow), first, count)
        elif one_row and self._can_skip_padding:
            self._add_inside_map(block)
        else:
            self._add_steps(block, 0, self._count)

    def _add_inside_map(self, block: Block) -> None:
        """For a block that is a whole row. On maps that small, much of the work is padding."""
        b, spec = self._b, self._spec
        (height, width), (rows, columns) = spec.out_size, spec.kernel
        top = block.first_pixel // width % height * spec.stride[0] - spec.padding[0]
        for row in b.range(rows):
            with b.when((top + row * spec.dilation[0]).within(spec.in_size[0])):
                for column in range(columns):
                    left = column * spec.dilation[1] - spec.padding[2]
                    read = [left + x * spec.stride[1] for x in range(width)]
                    xs = [x for x in range(width) if 0 <= read[x] < spec.in_size[1]]
                    sums, corners = [block.sums[x] for x in xs], [block.corners[x] for x in xs]
                    first = (row * columns + column) * self._per_tap
                    if xs:
                        inside = replace(block, sums=sums, corners=corners)
                        self._add_steps(inside, first, first + self._per_tap)

    def _add_steps(self, block: Block, first: Index, end: Index) -> None:
        count = unrolling(block.sums, self._per_tap)
        for step in self._b.range(first, end, count):
            self._add_unrolled(block, step, count)

    def _add_unrolled(self, block: Block, first: Index, count: int) -> None:
        """`first` is a multiple of the run, or of `count`."""
        weights = self.weights(block.chunk) + first * self._step_bytes
        neighbours = math.gcd(self._per_tap, self._run, count)
        block.lookahead.advance(count * self._step_bytes)
        for start in range(0, count, neighbours):
            step = first + start
            offset = step * QUAD if self._offsets is None else self._offsets[step]
            for i in range(neighbours):
                quads = [corner + offset + i * QUAD for corner in block.corners]
                row = weights + (start + i) * self._step_bytes
                add_products(block.sums, quads, row, self._dot, self._dot.of_elements)


class Int8Shift(Direct):
    name, method = "shift", "quads"
    steps = _DenseSteps

    def block(self, spec: ConvSpec, area: int) -> tuple[int, int]:
        group_vectors = ceil_div(spec.out_channels // spec.groups, self.target.lanes)
        widest = 4 if self.target.registers > 16 or area <= 2 else 2
        if spec.linear:  # its weights come from memory, so one pass should take many images
            widest = min(widest, (self.target.registers - 2) // (min(area, MOST_PIXELS) + 1))
        vectors = balanced(group_vectors, widest)
        return block_length(area, vectors, MOST_PIXELS, self.target, self.dot), vectors


class Bfloat16Shift(Int8Shift):
    method, operands = "bfloat16", ("bfloat16",)


def _across_taps(
    layer: Operands, tap_offsets: NDArray[np.int64], taps: int
) -> tuple[Tensor, NDArray[np.int64]]:
    """Weights and offsets, when each run of `taps` is read as one tap with all their channels."""
    length = taps * layer.spec.in_channels
    runs = layer.weights.flatten(2).mT.reshape(len(layer.weights), -1, length)
    return in_quads(runs.mT), (tap_offsets[::taps, None] + np.arange(0, length, QUAD)).ravel()


def _ungrouped(layer: Operands, chunks: Chunks) -> tuple[Tensor, list[int]]:
    """Weights as [output][step][channel], and the first byte of a pixel that each chunk reads."""
    spec, weights, per_word = layer.spec, layer.stored(layer.weights), QUAD // layer.element_bytes
    if spec.groups == 1:
        return in_quads(weights, per_word), [0]
    outputs, inputs = torch.arange(spec.out_channels), weights.shape[1]
    starts = outputs // (spec.out_channels // spec.groups) * inputs
    firsts = starts[:: chunks.width] // per_word * per_word
    span = round_up(int((starts - firsts[outputs // chunks.width]).max()) + inputs, per_word)
    firsts = firsts.clamp(max=round_up(spec.in_channels, per_word) - span)
    places = (starts - firsts[outputs // chunks.width])[:, None] + torch.arange(inputs)
    spread = weights.new_zeros((spec.out_channels, span, *spec.kernel))
    spread[outputs[:, None], places] = weights
    return in_quads(spread, per_word), (firsts * layer.element_bytes).tolist()
