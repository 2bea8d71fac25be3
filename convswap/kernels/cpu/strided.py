"""Copies between planar values whose elements lie a fixed step apart along each axis."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div
from convswap.codegen.transpose import transpose
from convswap.codegen.values import Index, Int, Pointer, Vector
from convswap.kernels.cpu.lanes import gather, pick, steps

_PIECE = 4096  # of a long row, so that threads can share it
_WIDEST_SHUFFLED_STEP = 4


class Axis(NamedTuple):
    size: int
    source_step: int
    result_step: int


def dense_steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order. There is at least one."""
    kept: list[Axis] = []
    for axis in (each for each in axes if each.size > 1):
        if kept and kept[-1][1:] == (axis.size * axis.source_step, axis.size * axis.result_step):
            axis = axis._replace(size=kept.pop().size * axis.size)
        kept.append(axis)
    return kept or [Axis(1, 1, 1)]


def is_one_run(axes: Iterable[Axis]) -> bool:
    return [axis[1:] for axis in merged(axes)] == [(1, 1)]


def copy(
    b: KernelBuilder, axes: Iterable[Axis], position: int = 0, skip: int = 0, at: int = 0
) -> None:
    """From `skip` floats into that input to `at` floats into the output. `axes` go inwards."""
    *outer, row = merged(axes)
    if row.result_step > 1:
        outer, row = [*outer, row], Axis(1, 1, 1)

    def places(others: Sequence[Axis], pieces: int) -> Iterator[tuple[Pointer, Pointer, Index]]:
        for item in b.share(b.batch * (math.prod(axis.size for axis in others) * pieces)):
            rest, piece = item.split(pieces)
            source_at: Index = skip
            result_at: Index = at
            for axis in reversed(others):
                rest, index = rest.split(axis.size)
                source_at += index * axis.source_step
                result_at += index * axis.result_step
            yield b.input(position, rest) + source_at, b.output(rest) + result_at, piece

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
        return gather(source, steps(b, step), b.mask(0, count))
    span = (count - 1) * step + 1
    parts = [(source + x).load(b.mask(0, span - x)) for x in range(0, span, b.lanes)]
    return pick(parts, [divmod(min(lane * step, span - 1), b.lanes) for lane in range(b.lanes)])


def _transpose_band(
    b: KernelBuilder, source: Pointer, result: Pointer, row: Axis, column: Axis, first: Int
) -> None:
    """Rows of the result from `first` on, in squares. Those that overhang repeat their edge."""
    exist = b.mask(0, column.size - first) if column.size % b.lanes else None
    rows = [b.min(first + i, column.size - 1) for i in range(min(b.lanes, column.size))]
    for x in b.range(0, row.size, b.lanes):
        columns = [b.min(x + i, row.size - 1) * row.source_step for i in range(b.lanes)]
        square = transpose([(source + (start + first)).load(exist) for start in columns])
        mask = b.mask(0, row.size - x) if row.size % b.lanes else None
        # Backwards, so that the true last row is stored after those that stand in for it.
        for y, vector in reversed(list(zip(rows, square, strict=False))):
            (result + (y * column.result_step + x)).store(vector, mask)
