"""The matrix product that sums over input channels, with output channels in the lanes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convswap.codegen.builder import Builder, Variable
from convswap.codegen.memory import CACHE_LINE, ceil_div, round_up
from convswap.codegen.target import Target
from convswap.codegen.values import Flag, Index, Int, Pointer, Vector
from convswap.kernels.cpu.generated import Floats, pad_axis
from convswap.kernels.cpu.pairing import (
    add_terms,
    channel_scales,
    divided,
    exponent,
    most_broadcasts,
    pixel_scales,
    scaled_filters,
    step_length,
)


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


# Where the sums of a pixel, a vector and a part are to go.
Places = Callable[[int, int, int], Pointer]
# A term of a sum over taps: its inputs, its weights, and whether it is the first.
Terms = Iterable[tuple[Pointer, Pointer, Flag | bool]]


class Product:
    """sums[pixel][vector] = sum over terms, c of inputs[pixel][c] * weights[part][c][vector]

    The weights usually come from memory once and are then used by several passes. Each pass
    prefetches its share of the next weights, which spreads that traffic evenly.
    """

    def __init__(self, b: Builder, shape: ProductShape) -> None:
        self._b, self._shape = b, shape
        self.weight_floats = shape.parts * self.rows(shape.channels, b.target) * self._row

    @property
    def _row(self) -> int:
        return self._shape.vectors * self._b.lanes

    @staticmethod
    def most_pixels(vectors: int, parts: int, target: Target) -> int:
        """The most pixels whose sums fit in registers beside one channel's operands."""
        return max((target.registers - 1) // (vectors * parts) - 1, 1)

    @staticmethod
    def rows(channels: int, target: Target) -> int:
        """Of one part's weights."""
        return channels

    @staticmethod
    def input_vectors(channels: int, target: Target) -> int:
        """That each pixel needs room for."""
        return ceil_div(channels, target.lanes)

    @staticmethod
    def pack(weights: NDArray, original: Floats, target: Target) -> tuple[NDArray, ...]:
        """From [..., channel, output] and the layer's own weights, with a table for `prepare`."""
        return weights, np.zeros(1, np.float32)

    def prepare(self, pixels: Pointer, count: Index, table: Pointer) -> None:
        """For neighbouring pixels, once all their channels have been staged."""

    def multiply(self, terms: Terms, upcoming: Variable[Pointer], places: Places) -> None:
        b, shape = self._b, self._shape
        sums = [
            [[b.variable(b.splat(0.0)) for _ in range(shape.parts)] for _ in range(shape.vectors)]
            for _ in shape.pixel_offsets
        ]
        share = ceil_div(self._row * shape.parts, shape.passes)
        for inputs, weights, _ in terms:
            ahead = upcoming.value
            for first in b.range(0, shape.channels, b.lanes):
                channel_vector = inputs + first // b.lanes * shape.channel_vector_step
                whole = shape.channels % b.lanes == 0
                for lane in b.range(b.lanes if whole else b.min(b.lanes, shape.channels - first)):
                    _prefetch(ahead + (first + lane) * share, share)
                    self._add_channel(
                        sums, channel_vector + lane, weights + (first + lane) * self._row
                    )
            upcoming.value = ahead + shape.channels * share
        for i, v, part in itertools.product(*map(range, (len(sums), shape.vectors, shape.parts))):
            places(i, v, part).store(sums[i][v][part].value)

    def _add_channel(self, all_sums: Any, inputs: Pointer, weights: Pointer) -> None:
        b, shape = self._b, self._shape
        part_floats = shape.channels * self._row
        loaded = [
            [(weights + (part * part_floats + v * b.lanes)).load() for part in range(shape.parts)]
            for v in range(shape.vectors)
        ]
        for offset, pixel_sums in zip(shape.pixel_offsets, all_sums, strict=True):
            for i in range(shape.parts):
                value = (inputs + (offset + i * shape.part_step)).broadcast()
                for weight_parts, sums in zip(loaded, pixel_sums, strict=True):
                    for j, weight in enumerate(weight_parts):
                        total, signed = sums[i ^ j], -value if i & j else value
                        total.value = b.multiply_add(signed, weight, total.value)


class PairedProduct(Product):
    """See `pairing.py`. Pairs lie within a vector of channels.

    A pixel has one more vector, which begins with its correction and the factor that undoes its
    scale. Each term has scales of its own, so terms and parts are added up in their places.
    """

    @staticmethod
    def most_pixels(vectors: int, parts: int, target: Target) -> int:
        return most_broadcasts(vectors, target)

    @staticmethod
    def rows(channels: int, target: Target) -> int:
        return round_up(channels, target.lanes) + 2

    @staticmethod
    def input_vectors(channels: int, target: Target) -> int:
        return ceil_div(channels, target.lanes) + 1

    @staticmethod
    def pack(weights: NDArray, original: Floats, target: Target) -> tuple[NDArray, ...]:
        scales = channel_scales(original)
        padded = pad_axis(divided(weights, scales[:, None]), weights.ndim - 2, target.lanes)
        vectors = range(0, padded.shape[-2], target.lanes)
        firsts = [vector + lane for vector in vectors for lane in _first_lanes(target)]
        return scaled_filters(padded, firsts), pad_axis(scales, 0, target.lanes)

    def prepare(self, pixels: Pointer, count: Index, table: Pointer) -> None:
        for pixel in self._b.range(count):
            self._scale(pixels + pixel * self._b.lanes, table)

    def _scale(self, pixel: Pointer, channel_scales: Pointer) -> None:
        b, shape = self._b, self._shape
        vectors, firsts = ceil_div(shape.channels, b.lanes), _first_lanes(b.target)

        def balanced(vector: Index) -> Vector:
            value = (pixel + vector * shape.channel_vector_step).load()
            return value * (channel_scales + vector * b.lanes).load()

        largest, correction = b.variable(b.zeros()), b.variable(b.splat(0.0))
        for vector in b.range(vectors):
            largest.value = largest.value.intrinsic("umax", exponent(balanced(vector)))
        scale, undo = pixel_scales(largest.value.largest_lane())
        partners = [lane + 1 if lane in firsts else b.lanes for lane in range(b.lanes)]
        for vector in b.range(vectors):
            (pixel + vector * shape.channel_vector_step).store(value := balanced(vector) * scale)
            correction.value += value * value.shuffle(partners, b.splat(0.0))
        both = correction.value.sum_lanes().shuffle([0, *range(b.lanes + 1, 2 * b.lanes)], undo)
        (pixel + vectors * shape.channel_vector_step).store(both)

    def multiply(self, terms: Terms, upcoming: Variable[Pointer], places: Places) -> None:
        b, shape = self._b, self._shape
        part_floats, vectors = self.weight_floats // shape.parts, ceil_div(shape.channels, b.lanes)
        for inputs, weights, in_first in terms:
            for i, j in itertools.product(range(shape.parts), repeat=2):
                x, w = inputs + i * shape.part_step, weights + j * part_floats
                sums = self._scaled_sums(x, w, upcoming)
                notes, scales = (
                    x + vectors * shape.channel_vector_step,
                    w + (part_floats - self._row),
                )
                for first in b.either(in_first if i == 0 else False):
                    for pixel, offset in enumerate(shape.pixel_offsets):
                        undo = (notes + (offset + 1)).broadcast() * (-1 if i & j else 1)
                        for v, total in enumerate(sums[pixel]):
                            place = places(pixel, v, i ^ j)
                            term = total.value * undo * (scales + v * b.lanes).load()
                            place.store(term if first else term + place.load())

    def _scaled_sums(
        self, inputs: Pointer, weights: Pointer, upcoming: Variable[Pointer]
    ) -> list[list[Variable[Vector]]]:
        b, shape, step = self._b, self._shape, step_length(self._b.target)
        vectors, row = ceil_div(shape.channels, b.lanes), self._row
        notes, ends = (
            inputs + vectors * shape.channel_vector_step,
            weights + vectors * b.lanes * row,
        )
        of_filters = [(ends + v * b.lanes).load() for v in range(shape.vectors)]
        of_pixels = [(notes + offset).broadcast() for offset in shape.pixel_offsets]
        sums = [[b.variable(each - own) for each in of_filters] for own in of_pixels]
        share, in_steps = ceil_div(row, shape.passes * shape.parts), b.lanes - b.lanes % step

        def add(vector: Int, lane: Index, length: int) -> None:
            channel = vector * b.lanes + lane
            x, w = inputs + (vector * shape.channel_vector_step + lane), weights + channel * row
            _prefetch(upcoming.value + channel * share, length * share)
            add_terms(
                sums,
                lambda pixel, term: (x + (shape.pixel_offsets[pixel] + term)).broadcast(),
                lambda term, v: (w + (term * row + v * b.lanes)).load(),
                length,
            )

        for vector in b.range(vectors):
            for lane in b.range(0, in_steps, step):
                add(vector, lane, step)
            for rest in range(in_steps, b.lanes):
                add(vector, rest, 1)
        upcoming.value += (vectors * b.lanes + 2) * share
        return sums


def _first_lanes(target: Target) -> range:
    """Those at which a pair begins."""
    return range(step_length(target) - 2, target.lanes - 1, step_length(target))


def _prefetch(start: Pointer, floats: int) -> None:
    for line in range(0, floats, CACHE_LINE // 4):
        (start + line).prefetch(level=2)


def in_chunks(weight: Floats, width: int) -> NDArray:
    """(out, in, rows, columns) as [chunk of `width` outputs][tap][in][output]."""
    chunks = pad_axis(weight, 0, width).reshape(-1, width, weight.shape[1], weight[0, 0].size)
    return chunks.transpose(0, 3, 2, 1)
