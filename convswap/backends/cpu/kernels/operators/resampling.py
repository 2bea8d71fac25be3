"""Resizes maps one axis after the other.

y[c, i, j] = sum over taps a, b of rows.weights[a, i] * columns.weights[b, j]
             * x[c, rows.sources[a, i], columns.sources[b, j]]
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.shuffles import gather, gather_nearby
from convswap.backends.cpu.codegen.values import Index, Pointer, Vector
from convswap.backends.cpu.kernels.access import Access
from convswap.backends.cpu.kernels.generated import Floats
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.ir.ops.resize import Resize
from convswap.ir.types import ImageShape

_BAND_FLOATS = 8192
# `_taps` relies on how far each of these reaches. Lanczos, for one, reaches further.
_MODES = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
_MOST_SHRINKAGE = 32  # taps are unrolled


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

    def blend(self, values: Sequence[Vector], weights: Sequence[Vector]) -> Vector:
        if self.only_picks:
            return values[0]
        return functools.reduce(operator.add, map(operator.mul, values, weights))

    def in_blocks(self, size: int) -> Taps:
        """As [block][tap][position], with the last position repeated to fill the last block."""
        tables = (np.pad(t, ((0, 0), (0, -t.shape[1] % size)), "edge") for t in vars(self).values())
        return Taps(*(t.reshape(len(self), -1, size).transpose(1, 0, 2).copy() for t in tables))


def planar(b: KernelBuilder, rows: Taps, columns: Taps) -> None:
    """The input rows of a band are stretched into scratch, and then blended a vector at a time."""
    channels, height, width = b.input_types[0].shape
    _, out_height, out_width = b.output_type.shape
    pitch = round_up(out_width, b.lanes)
    band = min(max(_BAND_FLOATS // pitch * out_height // height, 1), out_height)
    by_band = rows.in_blocks(band).sources
    tops, ends = by_band.min((1, 2)), by_band.max((1, 2)) + 1
    stretched = b.scratch(int((ends - tops).max()) * pitch)
    stretch = _stretcher(b, columns, width, pitch)
    top_table, end_table, sources, weights = map(b.carry, (tops, ends, rows.sources, rows.weights))
    bands = ceil_div(out_height, band)
    for image, channel, number in b.share_images(channels, bands):
        top = top_table[number]
        first_row = b.input(0, image) + (channel * height + top) * width
        stretch(first_row, stretched, end_table[number] - top)
        for y in b.range(number * band, b.min((number + 1) * band, out_height)):
            taps = [t * out_height + y for t in range(len(rows))]
            starts = [stretched + (sources[tap] - top) * pitch for tap in taps]
            shares = [(weights + tap).broadcast() for tap in taps]
            result = b.output(image) + (channel * out_height + y) * out_width
            for x in b.range(0, out_width, b.lanes):
                # The last vector overlaps the one before, if there is one.
                at = b.min(x, max(out_width - b.lanes, 0))
                loaded = [(start + at).load() for start in starts]
                blended = rows.blend(loaded, shares)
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
                blended = columns.blend(values, shares)
                (result + (y * pitch + block * b.lanes)).store(blended)

    return stretch


def channels_last(b: KernelBuilder, rows: Taps, columns: Taps) -> None:
    source, result = b.input_types[0], b.output_type
    reader, writer = Access(b, source), Access(b, result)
    channels, out_height, out_width = result.shape
    ys, xs = b.carry(rows.sources), b.carry(columns.sources)
    row_weights, column_weights = b.carry(rows.weights), b.carry(columns.weights)
    for image, pixel in b.share_images(result.pixels):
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


def _resize(op: Resize, b: KernelBuilder) -> PackedKernel:
    read_off = _picks if op.mode.startswith("nearest") else _taps
    taps = (read_off(op, b.input_types[0].shape, axis) for axis in (0, 1))
    (channels_last if b.output_type.channels_last else planar)(b, *taps)
    return b.packed()


def _picks(op: Resize, image: ImageShape, axis: int) -> Taps:
    """Read off a whole map, as its size decides which of torch's kernels rounds positions."""
    positions = torch.arange(image[axis + 1], dtype=torch.float32, device="cpu")
    numbered = (positions if axis else positions[:, None]).expand(1, 1, *image[1:])
    picks = op(numbered.contiguous())[0, 0].select(1 - axis, 0)[None]
    return Taps(picks.int().numpy(), np.ones(picks.shape, np.float32))


def _taps(op: Resize, image: ImageShape, axis: int) -> Taps:
    """Read off what torch does to combs, so that every mode rounds positions as it does there.

    The teeth are too far apart for any output to meet two. One set of combs gives each weight.
    Another, whose teeth are as high as their number, then tells which tooth it was.
    """
    # An antialiased cubic spans four steps, and aligned corners can make a step twice as long.
    steps = 8 if op.align_corners and op.antialias else 4
    size, period = image[axis + 1], steps * op.shrinkage(image)[axis] + 2
    positions = torch.arange(size, device="cpu")
    teeth = (positions % period == torch.arange(period, device="cpu")[:, None]).float()
    combs = torch.stack([teeth, teeth * (positions // period)])[:, :, None].expand(-1, -1, 2, -1)
    along_rows = replace(
        op, size=op.size and (2, op.size[axis]), scale=op.scale and (1, op.scale[axis])
    )
    weights, numbered = along_rows(combs.contiguous())[:, :, 0]
    used, comb = (weights != 0).sort(dim=0, descending=True, stable=True)
    count = int(used.sum(0).max())
    used, comb = used[:count], comb[:count]
    weights = weights.gather(0, comb)
    sources = (numbered.gather(0, comb) / weights).nan_to_num(0).round().int() * period + comb
    # A weight of 0 would turn infinity into NaN, so spare taps share the first one's weight.
    sources = sources.where(used, sources[:1]).clamp(0, size - 1)
    for tap in range(1, count):
        weights[0] = weights[0].where(used[tap], weights[0] / 2)
        weights[tap] = weights[tap].where(used[tap], weights[0])
    return Taps(sources.int().contiguous().numpy(), weights.contiguous().numpy())


def _unsupported(op: Resize, shapes: Sequence[ImageShape]) -> str | None:
    if op.mode not in _MODES:
        return f"there is no kernel for the mode {op.mode!r}"
    if max(op.shrinkage(shapes[0])) > _MOST_SHRINKAGE:
        return f"it shrinks more than {_MOST_SHRINKAGE} times"
    for axis, (size, scale) in enumerate(zip(shapes[0][1:], op.scale or (1, 1), strict=True)):
        if scale != 1 and op.extent(size, axis) == size:
            return "torch's own kernels differ on a scale that leaves a size as it is"
    return None


KERNELS = [OperatorKernel(Resize, _resize, _unsupported)]
