"""Resizes maps one axis after the other.

y[c, i, j] = sum over taps a, b of rows.weights[a, i] * columns.weights[b, j]
             * x[c, rows.sources[a, i], columns.sources[b, j]]
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div, round_up
from convswap.codegen.values import Index, Pointer, Vector
from convswap.kernels.cpu.channels_last.access import Access
from convswap.kernels.cpu.generated import Floats
from convswap.kernels.cpu.lanes import gather, gather_nearby

_BAND_FLOATS = 8192


@dataclass(frozen=True)
class Taps:
    """Along one axis, as [tap][output position]."""

    sources: NDArray[np.int32]
    weights: Floats

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def only_picks(self) -> bool:
        return len(self) == 1 and bool((self.weights == 1).all())

    def blend(self, value: Callable[[int], Vector], weight: Callable[[int], Vector]) -> Vector:
        if self.only_picks:
            return value(0)
        return functools.reduce(operator.add, (value(t) * weight(t) for t in range(len(self))))

    def in_blocks(self, size: int) -> Taps:
        """As [block][tap][position], with the last position repeated to fill the last block."""
        tables = (np.pad(t, ((0, 0), (0, -t.shape[1] % size)), "edge") for t in vars(self).values())
        return Taps(*(t.reshape(len(self), -1, size).transpose(1, 0, 2).copy() for t in tables))


def planar(b: KernelBuilder, rows: Taps, columns: Taps) -> None:
    """The input rows of a band are stretched into scratch, and then blended a vector at a time."""
    (channels, height, width), (_, out_height, out_width) = (
        b.input_types[0].shape,
        b.output_type.shape,
    )
    pitch = round_up(out_width, b.lanes)
    band = min(max(_BAND_FLOATS // pitch * out_height // height, 1), out_height)
    by_band = rows.in_blocks(band).sources
    tops, ends = by_band.min((1, 2)), by_band.max((1, 2)) + 1
    stretched = b.scratch(int((ends - tops).max()) * pitch)
    stretch = _stretcher(b, columns, width, pitch)
    top_table, end_table, sources, weights = map(b.carry, (tops, ends, rows.sources, rows.weights))
    bands = ceil_div(out_height, band)
    for item in b.share(b.batch * (channels * bands)):
        plane, number = item.split(bands)
        (image, channel), top = plane.split(channels), top_table[number]
        stretch(
            b.input(0, image) + (channel * height + top) * width, stretched, end_table[number] - top
        )
        for y in b.range(number * band, b.min((number + 1) * band, out_height)):
            taps = [t * out_height + y for t in range(len(rows))]
            starts = [stretched + (sources[tap] - top) * pitch for tap in taps]
            shares = [(weights + tap).broadcast() for tap in taps]
            result = b.output(image) + (channel * out_height + y) * out_width
            for x in b.range(0, out_width, b.lanes):
                # The last vector overlaps the one before, if there is one.
                at = b.min(x, max(out_width - b.lanes, 0))
                loaded = [(start + at).load() for start in starts]
                blended = rows.blend(loaded.__getitem__, shares.__getitem__)
                (result + at).store(blended, b.mask(0, out_width))


def _stretcher(
    b: KernelBuilder, columns: Taps, width: int, pitch: int
) -> Callable[[Pointer, Pointer, Index], None]:
    """A function that brings some rows to their new width."""
    blocks = columns.in_blocks(b.lanes)
    lefts = blocks.sources.min((1, 2))
    relative = blocks.sources - lefts[:, None, None]
    nearby = relative.max() < b.lanes
    left_table, offset_table, weight_table = map(b.carry, (lefts, relative, blocks.weights))

    def stretch(source: Pointer, result: Pointer, count: Index) -> None:
        for block in b.range(pitch // b.lanes):
            left, taps = left_table[block], range(len(columns))
            entries = [(block * len(columns) + t) * b.lanes for t in taps]
            offsets = [(offset_table + entry).load_integers(b.lanes, 32) for entry in entries]
            shares = [(weight_table + entry).load() for entry in entries]
            exist = b.mask(0, width - left)
            for y in b.range(count):
                row = source + (y * width + left)
                values = [
                    gather_nearby(row, o, exist) if nearby else gather(row, o) for o in offsets
                ]
                blended = columns.blend(values.__getitem__, shares.__getitem__)
                (result + (y * pitch + block * b.lanes)).store(blended)

    return stretch


def channels_last(b: KernelBuilder, rows: Taps, columns: Taps) -> None:
    source, result = b.input_types[0], b.output_type
    reader, writer = Access.carried(b, source), Access.carried(b, result)
    channels, out_height, out_width = result.shape
    ys, xs, row_weights, column_weights = map(
        b.carry, (rows.sources, columns.sources, rows.weights, columns.weights)
    )
    for item in b.share(b.batch * result.pixels):
        image, pixel = item.split(result.pixels)
        y, x = b.integer(pixel).split(out_width)
        taps = [
            (down * out_height + y, across * out_width + x)
            for down, across in itertools.product(range(len(rows)), range(len(columns)))
        ]
        starts = [
            b.input(0, image) + (ys[i] * source.shape[2] + xs[j]) * source.pitch for i, j in taps
        ]
        shares = [(row_weights + i).broadcast() * (column_weights + j).broadcast() for i, j in taps]
        for channel in b.range(0, channels, b.lanes):
            values = [reader.load(start, channel) for start in starts]
            if not (rows.only_picks and columns.only_picks):
                values = [value * share for value, share in zip(values, shares, strict=True)]
            total = functools.reduce(operator.add, values)
            writer.store(b.output(image) + pixel * result.pitch, channel, total)
