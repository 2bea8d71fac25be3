"""The `shift` kernel for int8, with output channels in the lanes.

    sums[pixel][vector] += dot(four channels of x[pixel + tap], w[tap, quad][vector])

A step is one quad of channels at one tap. A block of pixels keeps its sums in registers through
all the steps. A chunk of a grouped layer reads every group that it spans, with zeros for the rest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from convswap.codegen.builder import Variable
from convswap.codegen.dot import dot_for, widened
from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div, round_up
from convswap.codegen.values import Index, Integers, Pointer
from convswap.ir.plan import Tiling
from convswap.ir.quantization import QUAD, in_quads, longest_run
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.channel_lanes.segments import balanced
from convswap.kernels.cpu.generated import distinct, tiling_number
from convswap.kernels.cpu.int8.bands import Band, Bands, Window, band_tiling
from convswap.kernels.cpu.int8.base import Int8Native, IntegerLayer
from convswap.kernels.cpu.int8.chunks import Chunks, Lookahead
from convswap.kernels.cpu.int8.epilogue import Epilogue

_MOST_PIXELS = 10  # each has its address in a general register
_MOST_VECTORS = 8

Sums = list[list[Variable[Integers]]]


class Int8Direct(Int8Native):
    name, method = "shift", "quads"

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        target = self.target
        pixels, vectors = self._block(spec)
        weight_bytes, pixel_bytes = math.prod(spec.weight_shape), spec.in_channels
        # Long bands go over the weights less often; short ones keep pixels in the nearest cache.
        long = target.l2_bytes // 4 // (pixel_bytes * math.prod(map(min, spec.stride, spec.kernel)))
        short = target.l1_bytes // 2 // pixel_bytes
        total = max(spec.batch, 1) * math.prod(spec.out_size)
        shared = ceil_div(total, target.threads)
        lengths = [min(long, shared), long]
        if weight_bytes <= target.l2_bytes // 2:
            lengths = [min(short, shared), min(4 * pixels, shared), min(long, shared)]
        multiple = pixels if spec.pointwise else 1
        block = {"pixels": pixels, "vectors": vectors}
        return distinct([{**block, **band_tiling(spec, max(n, pixels), multiple)} for n in lengths])

    def _block(self, spec: ConvSpec) -> tuple[int, int]:
        """The pixels and vectors that fill the registers best."""
        target = self.target
        group_vectors = ceil_div(spec.out_channels // spec.groups, target.lanes)
        spare = 1 if dot_for(target).sum_width == 32 else 2
        area = math.prod(spec.out_size) * (max(spec.batch, 1) if spec.linear else 1)
        vectors = balanced(group_vectors, 4 if target.registers > 16 or area <= 2 else 2)
        most = min((target.registers - spare) // vectors - 1, _MOST_PIXELS, area)
        return min(
            range(most, (most - 1) // 2, -1), key=lambda n: ceil_div(area, n) * (n + 1)
        ), vectors

    def generate(self, b: KernelBuilder, layer: IntegerLayer, tiling: Tiling) -> None:
        spec, bands = layer.spec, Bands.of(layer.spec, tiling)
        block = tiling_number(tiling, "pixels", _MOST_PIXELS)
        chunks = Chunks(spec.out_channels, tiling_number(tiling, "vectors", _MOST_VECTORS), b.lanes)
        source = _Source(b, bands, layer, self.flip)
        steps, epilogue = _Steps(b, layer, chunks, source), Epilogue(b, layer, chunks.width)
        ragged = any(count % block for count in bands.pixel_counts)
        passes = ceil_div(bands.images * bands.rows * bands.columns, block)

        for number, first_chunk, end_chunk in b.share_rows(
            bands.count(b.batch), chunks.count, source.cost, steps.chunk_bytes
        ):
            band = Band(b, bands, number)
            origin = source.stage(band)
            for chunk in b.range(first_chunk, end_chunk):
                channel = chunk * chunks.width
                weights = steps.weights + chunk * steps.chunk_bytes
                lookahead = Lookahead(b, weights + steps.chunk_bytes, passes)
                inputs = origin + steps.first_channel(chunk)
                for vectors in chunks.vectors_in(b, chunk):
                    for first in b.range(0, band.pixels, block):
                        pixels = [first + i for i in range(block)]
                        read = [b.min(p, band.pixels - 1) for p in pixels] if ragged else pixels
                        for pixel in pixels:
                            epilogue.prefetch(band.first_pixel + pixel, channel)
                        starts = [epilogue.start(channel + v * b.lanes) for v in range(vectors)]
                        sums = [[b.variable(start) for start in starts] for _ in pixels]
                        steps.add(
                            sums, [inputs + source.corner(p) for p in read], weights, lookahead
                        )
                        for pixel, totals in zip(pixels, sums, strict=True):
                            with b.when(not ragged or pixel < band.pixels):
                                values = [total.value for total in totals]
                                epilogue.store(band.first_pixel + pixel, channel, values)


class _Source:
    """A band's bytes: in a window, or where they lie if they need no staging."""

    def __init__(self, b: KernelBuilder, bands: Bands, layer: IntegerLayer, flip: int) -> None:
        self._b, spec, stored = b, bands.spec, b.input_types[0]
        self._window, stride = None, spec.stride
        self.pixel_step, self.row_step = stored.pitch, stored.pitch * spec.in_size[1]
        image_step = stored.image_bytes
        # In bytes fetched, for sharing out: each thread that has part of a band stages all of it.
        self.cost = bands.images * math.prod(bands.window) * spec.in_channels
        if stored.element != torch.uint8 or any(spec.padding) or flip:
            window = self._window = Window(b, bands, layer.rounding.input, flip)
            self.pixel_step, self.row_step = window.pixel_step, window.row_step
            image_step, stride = window.image_step, bands.stride
            self.cost *= stored.element.itemsize**2
        self._band_row_step = stride[0] * self.row_step
        self._corners = None
        if not spec.pointwise:
            images, rows, columns = np.ogrid[: bands.images, : bands.rows, : bands.columns]
            across = columns * (stride[1] * self.pixel_step)
            self._corners = b.carry(
                (images * image_step + rows * self._band_row_step + across).ravel()
            )

    def stage(self, band: Band) -> Pointer:
        if self._window is None:
            return self._b.input(0, band.first_image) + band.top * self._band_row_step
        self._window.stage(band)
        return self._window.start

    def corner(self, pixel: Index) -> Index:
        """Where the first tap of one of the band's pixels is."""
        return pixel * self.pixel_step if self._corners is None else self._corners[pixel]


@dataclass(frozen=True)
class _Matrix:
    quads: Tensor  # [output][step][channel]
    first_channels: list[int]  # that each chunk reads


class _Steps:
    def __init__(
        self, b: KernelBuilder, layer: IntegerLayer, chunks: Chunks, source: _Source
    ) -> None:
        self._b, self._dot, self._width, spec = b, dot_for(b.target), chunks.width, layer.spec
        matrix = _ungrouped(layer, chunks)
        quads, per_tap = matrix.quads, matrix.quads.shape[1] // math.prod(spec.kernel)
        rows, columns, numbers = np.ogrid[: spec.kernel[0], : spec.kernel[1], :per_tap]
        offsets = rows * spec.dilation[0] * source.row_step + numbers * QUAD
        offsets = (offsets + columns * spec.dilation[1] * source.pixel_step).ravel()
        self._run = len(offsets) if self._dot.sum_width == 32 else longest_run(quads)
        if not self._run:  # even one pair could saturate, but half of one cannot
            quads = torch.cat([quads // 2, quads - quads // 2], 1)
            offsets, self._run = np.tile(offsets, 2), longest_run(quads)
        self._count, self._together = len(offsets), math.gcd(per_tap, self._run, 2)
        plain = np.array_equal(offsets, np.arange(self._count) * QUAD)
        self._offsets = None if plain else b.carry(offsets)
        grouped = any(matrix.first_channels)
        self._first_channels = b.carry(np.array(matrix.first_channels)) if grouped else None
        self.weights = b.carry(chunks.interleave(quads.numpy())).of("i8")
        self.chunk_bytes = self._count * chunks.width * QUAD

    def first_channel(self, chunk: Index) -> Index:
        return 0 if self._first_channels is None else self._first_channels[chunk]

    def add(self, sums: Sums, corners: list[Pointer], weights: Pointer, ahead: Lookahead) -> None:
        b = self._b
        if self._dot.sum_width == 32:
            self._add_run(sums, corners, weights, ahead, 0, self._count)
            return
        for first in b.range(0, self._count, self._run):
            narrow = [[b.variable(b.zeros(16)) for _ in totals] for totals in sums]
            whole = first + self._run
            end = b.min(whole, self._count) if self._count % self._run else whole
            self._add_run(narrow, corners, weights, ahead, first, end)
            for totals, parts in zip(sums, narrow, strict=True):
                for total, part in zip(totals, parts, strict=True):
                    total.value += widened(part.value)

    def _add_run(
        self,
        sums: Sums,
        corners: list[Pointer],
        weights: Pointer,
        ahead: Lookahead,
        first: Index,
        end: Index,
    ) -> None:
        b, step_bytes = self._b, self._width * QUAD
        for step in b.range(first, end, self._together):
            offset = step * QUAD if self._offsets is None else self._offsets[step]
            ahead.advance(self._together * step_bytes)
            for i in range(self._together):
                row = weights + (step + i) * step_bytes
                vectors = range(len(sums[0]))
                loaded = [(row + v * b.lanes * QUAD).load_integers(b.lanes, 32) for v in vectors]
                for corner, totals in zip(corners, sums, strict=True):
                    quad = (corner + offset + i * QUAD).broadcast_word()
                    for total, weight in zip(totals, loaded, strict=True):
                        total.value = self._dot.of_bytes(total.value, quad, weight)


def _ungrouped(layer: IntegerLayer, chunks: Chunks) -> _Matrix:
    spec, weights = layer.spec, layer.weights
    if spec.groups == 1:
        return _Matrix(in_quads(weights), [0])
    outputs, inputs = torch.arange(spec.out_channels), weights.shape[1]
    starts = outputs // (spec.out_channels // spec.groups) * inputs
    firsts = starts[:: chunks.width] // QUAD * QUAD
    span = round_up(int((starts - firsts[outputs // chunks.width]).max()) + inputs, QUAD)
    firsts = firsts.clamp(max=round_up(spec.in_channels, QUAD) - span)
    places = (starts - firsts[outputs // chunks.width])[:, None] + torch.arange(inputs)
    spread = weights.new_zeros((spec.out_channels, span, *spec.kernel))
    spread[outputs[:, None], places] = weights
    return _Matrix(in_quads(spread), firsts.tolist())
