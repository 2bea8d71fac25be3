"""Kernels that only move values."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.shuffles import gather, pick, transpose
from convswap.backends.cpu.codegen.values import Index, Int, Integers, Pointer, Vector
from convswap.backends.cpu.kernels.access import Access
from convswap.backends.cpu.kernels.generated import offset_of
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.ir.ops.base import Operation
from convswap.ir.ops.moves import Axis, Gather, Join, Rearrange, Slice, dense_steps, merged
from convswap.ir.ops.planes import WIDEST_BLOCK, Pad, PixelShuffle, Restack
from convswap.ir.types import ImageShape

_PIECE = 4096  # of a long row, so that threads can share it
_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_CONSTANT = -1  # in place of the row or column that padding copies
_WIDEST_SHUFFLED_STEP = 4


def copy(
    b: KernelBuilder, axes: Iterable[Axis], position: int = 0, skip: int = 0, at: int = 0
) -> None:
    """From `skip` floats into that input to `at` floats into the output. `axes` go inwards."""
    *outer, row = merged(axes)
    if row.result_step > 1:
        outer, row = [*outer, row], Axis(1, 1, 1)

    def places(others: Sequence[Axis], pieces: int) -> Iterator[tuple[Pointer, Pointer, Index]]:
        for image, *indices, piece in b.share_images(*(axis.size for axis in others), pieces):
            source_at = skip + offset_of(indices, (axis.source_step for axis in others))
            result_at = at + offset_of(indices, (axis.result_step for axis in others))
            yield b.input(position, image) + source_at, b.output(image) + result_at, piece

    column = next((axis for axis in outer if axis.source_step == 1), None)
    if column is not None and row.source_step > _WIDEST_SHUFFLED_STEP:
        outer.remove(column)
        for source, result, piece in places(outer, ceil_div(column.size, b.lanes)):
            _transpose_band(b, source, result, row, column, b.integer(piece * b.lanes))
        return
    for source, result, piece in places(outer, ceil_div(row.size, _PIECE)):
        for x in b.range(piece * _PIECE, b.min((piece + 1) * _PIECE, row.size), b.lanes):
            if row.size < b.lanes:
                (result + x).store(_load(b, source, row.source_step, row.size), b.mask(0, row.size))
            else:  # the last vector overlaps the one before, and so needs no mask
                start = b.min(x, row.size - b.lanes)
                values = _load(b, source + start * row.source_step, row.source_step, b.lanes)
                (result + start).store(values)


def _load(b: KernelBuilder, source: Pointer, step: int, count: int) -> Vector:
    if step > _WIDEST_SHUFFLED_STEP:
        return gather(source, b.steps(step), b.mask(0, count))
    span = (count - 1) * step + 1
    parts = [(source + x).load(b.mask(0, span - x)) for x in range(0, span, b.lanes)]
    return pick(parts, [divmod(min(lane * step, span - 1), b.lanes) for lane in range(b.lanes)])


def _transpose_band(
    b: KernelBuilder, source: Pointer, result: Pointer, row: Axis, column: Axis, first: Int
) -> None:
    """Rows of the result from `first` on, in squares. Those that overhang repeat their edge."""
    exist = b.tail_mask(column.size, first)
    rows = [b.min(first + i, column.size - 1) for i in range(min(b.lanes, column.size))]
    for x in b.range(0, row.size, b.lanes):
        columns = [b.min(x + i, row.size - 1) * row.source_step for i in range(b.lanes)]
        square = transpose([(source + (start + first)).load(exist) for start in columns])
        mask = b.tail_mask(row.size, x)
        # Backwards, so that the true last row is stored after those that stand in for it.
        for y, vector in reversed(list(zip(rows, square, strict=False))):
            (result + (y * column.result_step + x)).store(vector, mask)


@dataclass(frozen=True)
class _Verbatim:
    """In place of an `Access`, where the stored bits need no converting."""

    bits: int

    def load(self, pixel: Pointer, channel: Index) -> Integers:
        return (pixel + channel).load_integers(pixel.builder.lanes, self.bits)

    def store(self, pixel: Pointer, channel: Index, value: Integers) -> None:
        (pixel + channel).store_integers(value)


def _accesses(op: Operation, b: KernelBuilder) -> list[Any]:
    """For each input and the output."""
    matching = op.matching_bytes(b.input_types, b.output_type)
    types, element = [*b.input_types, b.output_type], b.output_type.element
    roundings = [type_.quantization for type_ in b.input_types]
    same_bytes = b.output_type.quantization is None or roundings == matching
    if same_bytes and all(type_.element == element for type_ in types):
        return [_Verbatim(8 * element.itemsize)] * len(types)
    return [Access(b, type_) for type_ in types]


def _gather(op: Gather, b: KernelBuilder) -> PackedKernel:
    sources = op.sources
    *readers, writer = _accesses(op, b)
    result, lanes = b.output_type, b.lanes
    padded = [*sources, *[sources[-1]] * (-len(sources) % lanes)]
    for image, pixel in b.share_images(result.pixels):
        starts = [b.input(i, image) + pixel * type_.pitch for i, type_ in enumerate(b.input_types)]
        for first in range(0, len(padded), lanes):
            wanted = [((i, c - c % lanes), c % lanes) for i, c in padded[first : first + lanes]]
            read = sorted({vector for vector, _ in wanted})
            vectors = [readers[i].load(starts[i], channel) for i, channel in read]
            picked = pick(vectors, [(read.index(vector), lane) for vector, lane in wanted])
            writer.store(b.output(image) + pixel * result.pitch, first, picked)
    return b.packed()


def _spread(op: PixelShuffle, b: KernelBuilder) -> None:
    """A pixel shuffle of channels-last maps, to whole vectors of channels."""
    block, corner = op.block, op.crop[::2]
    reader, writer = _accesses(op, b)
    (source,), result, places = b.input_types, b.output_type, math.prod(block)
    (_, height, width), (channels, rows, columns) = source.shape, result.shape
    cropped = (rows, columns) != (height * block[0], width * block[1])
    for image, pixel in b.share_images(source.pixels):
        y, x = b.integer(pixel).split(width)
        start = b.input(0, image) + pixel * source.pitch
        for channel in b.range(0, channels, b.lanes):
            vectors = [reader.load(start, channel * places + i * b.lanes) for i in range(places)]
            for place, (down, across) in enumerate(itertools.product(*map(range, block))):
                row = y * block[0] + (down - corner[0])
                column = b.integer(x * block[1] + (across - corner[1]))
                picks = [divmod(lane * places + place, b.lanes) for lane in range(b.lanes)]
                with b.when(not cropped or row.within(rows) & column.within(columns)):
                    at = b.output(image) + (row * columns + column) * result.pitch
                    writer.store(at, channel, pick(vectors, picks))


def _join(op: Join, b: KernelBuilder) -> PackedKernel:
    steps = dense_steps(b.output_type.shape)
    second = b.input_types[0].shape[op.axis - 1] * steps[op.axis - 1]
    for position, part in enumerate(b.input_types):
        axes = map(Axis, part.shape, dense_steps(part.shape), steps)
        copy(b, axes, position, at=position * second)
    return b.packed()


def _rearrange(op: Rearrange, b: KernelBuilder) -> PackedKernel:
    copy(b, op.axes(b.input_types[0].shape))
    return b.packed()


def _slice(op: Slice, b: KernelBuilder) -> PackedKernel:
    axes, start = op.axes(b.input_types[0].shape)
    copy(b, axes, skip=start)
    return b.packed()


def _pad(op: Pad, b: KernelBuilder) -> PackedKernel:
    (channels, height, width), (_, rows, columns) = b.input_types[0].shape, b.output_type.shape
    left = op.padding[2]
    source_rows = b.carry(_pad_sources(op, height, op.padding[:2]))
    source_columns = b.carry(_pad_sources(op, width, op.padding[2:]))
    fill, one_lane = b.splat(op.value), b.mask(0, 1)
    for image, channel, y in b.share_images(channels, rows):
        row = b.input(0, image) + (channel * height + source_rows[y]) * width
        copy = b.output(image) + (channel * rows + y) * columns
        for copied in b.either(source_rows[y] > _CONSTANT):
            for x in b.range(0, width, b.lanes):
                mask = b.tail_mask(width, x)
                (copy + (left + x)).store((row + x).load(mask) if copied else fill, mask)
            for margin in ((0, left), (left + width, columns)):
                for x in b.range(*margin):
                    constant = op.mode == "constant"
                    edge = fill if constant else (row + source_columns[x]).broadcast()
                    (copy + x).store(edge, one_lane)
    return b.packed()


def _pad_sources(op: Pad, size: int, sides: tuple[int, int]) -> NDArray[np.int64]:
    positions = np.arange(size, dtype=np.int64)
    if op.mode == "constant":
        return np.pad(positions, sides, constant_values=_CONSTANT)
    return np.pad(positions, sides, _NUMPY_MODES[op.mode])  # type: ignore[call-overload]


def _pixel_shuffle(op: PixelShuffle, b: KernelBuilder) -> PackedKernel:
    (_, height, width), (channels, rows, columns) = b.input_types[0].shape, b.output_type.shape
    (down, across), (top, _, left, _) = op.block, op.crop
    if b.output_type.channels_last:
        _spread(op, b)
        return b.packed()
    for image, channel, out_y in b.share_images(channels, rows):
        y, phase = b.integer(out_y + top).split(down)
        first = b.input(0, image) + ((channel * down + phase) * (across * height) + y) * width
        result = b.output(image) + (channel * rows + out_y) * columns
        for x in b.range(0, width, b.lanes):
            exist = b.tail_mask(width, x)
            planes = [(first + (i * height * width + x)).load(exist) for i in range(across)]
            for start in range(0, across * b.lanes, b.lanes):
                places = [divmod(start + lane, across)[::-1] for lane in range(b.lanes)]
                at = x * across + (start - left)
                whole = width % b.lanes == 0 and columns == width * across
                mask = None if whole else b.mask(-at, columns - at)
                (result + at).store(pick(planes, places), mask)
    return b.packed()


def _too_wide(op: PixelShuffle, shapes: Sequence[ImageShape]) -> str | None:
    return f"its blocks are wider than {WIDEST_BLOCK}" if op.block[1] > WIDEST_BLOCK else None


def _restack(op: Restack, b: KernelBuilder) -> PackedKernel:
    (_, rows, width), planes = b.input_types[0].shape, b.output_type.shape[0] * op.new_depth
    floats, room = op.height * width, op.new_pitch * width
    for image, plane in b.share_images(planes):
        new_channel, new_z = b.integer(plane).split(op.new_depth)
        channel, tap = new_channel.split(op.taps)
        z = b.integer(new_z * op.stride + tap * op.dilation - op.padding)
        source = b.input(0, image) + (channel * rows + z * op.pitch) * width
        result = b.output(image) + plane * room
        copied = b.select(z.within(op.depth), b.integer(floats), b.integer(0))
        for x in b.range(0, room, b.lanes):
            for whole in b.either(x + b.lanes <= copied):
                values = (source + x).load(None if whole else b.mask(0, copied - x))
                (result + x).store(values, None if whole else b.mask(0, room - x))
    return b.packed()


KERNELS = [
    OperatorKernel(Gather, _gather),
    OperatorKernel(Join, _join),
    OperatorKernel(Rearrange, _rearrange),
    OperatorKernel(Slice, _slice),
    OperatorKernel(Pad, _pad),
    OperatorKernel(PixelShuffle, _pixel_shuffle, _too_wide),
    OperatorKernel(Restack, _restack),
]
