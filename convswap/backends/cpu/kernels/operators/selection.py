"""Kernels that pick values by a table, by rank, or by computed indices."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.shuffles import gather
from convswap.backends.cpu.codegen.values import Flag, Index, Integers, Pointer, Value, Vector
from convswap.backends.cpu.kernels.access import per_channel
from convswap.backends.cpu.kernels.operators import OperatorKernel
from convswap.backends.cpu.kernels.operators.lines import Line, lines
from convswap.backends.cpu.kernels.operators.moves import copy
from convswap.ir.ops.moves import Axis
from convswap.ir.ops.selection import Move, Take, TopK

_PIECE = 128  # vectors of a long row, so that threads can share it
_SHORTEST_COPY = 4  # a strided copy of shorter rows is slower than gathering


def _move(op: Move, b: KernelBuilder) -> PackedKernel:
    """A strided copy where the indices allow one. Otherwise every channel follows one table."""
    index = op.index.numpy()
    axes = _as_axes(index.ravel()) if index.min() >= 0 else None
    if axes and (axes[-1].size >= _SHORTEST_COPY or len(axes) == 1):
        copy(b, axes, skip=int(index.flat[0]))
        return b.packed()
    rows = index.reshape(len(index), -1)
    step = rows[min(1, len(rows) - 1)] - rows[0]
    if not np.array_equal(rows, rows[0] + step * np.arange(len(rows), dtype=np.int32)[:, None]):
        rows, step = index.reshape(1, -1), np.zeros(index.size, np.int32)
    count, length = rows.shape
    firsts, steps = (
        np.pad(each, (0, -length % b.lanes), "edge").reshape(-1, b.lanes)
        for each in (rows[0], step)
    )
    # Whether a vector's values are adjacent in the input, in every row.
    adjacent = (np.diff(firsts) == 1).all(1) & (np.diff(steps) == 0).all(1)
    adjacent &= np.minimum(firsts, firsts + steps * (count - 1))[:, 0] >= 0
    first_table, step_table = b.carry(firsts), b.carry(steps)
    adjacent_table = b.carry(adjacent.astype(np.int32))
    constant = b.carry(per_channel(op.constant())) if op.constant and index.min() < 0 else None
    pieces = ceil_div(len(firsts), _PIECE)
    for image, row, piece in b.share_images(count, pieces):
        source, result = b.input(0, image), b.output(image) + row * length
        rows_down = b.spread(Integers, b.integer(row).cast("trunc", Value, "i32"))
        for vector in b.range(piece * _PIECE, b.min((piece + 1) * _PIECE, len(firsts))):
            x = vector * b.lanes
            for whole in b.either(adjacent_table[vector] > 0):
                if whole:
                    (result + x).store((source + (first_table[x] + row * step_table[x])).load())
                    continue
                first = (first_table + x).load_integers(b.lanes, 32)
                apart = (step_table + x).load_integers(b.lanes, 32)
                values = _gather_either(source, constant, first + apart * rows_down)
                (result + x).store(values, b.tail_mask(length, x))
    return b.packed()


def _gather_either(source: Pointer, constant: Pointer | None, index: Integers) -> Vector:
    if constant is None:
        return gather(source, index)
    sign = index >> 31
    inverted, in_constant = index ^ -1, sign.nonzero()
    return gather(constant, inverted, in_constant, gather(source, index, (sign ^ -1).nonzero()))


def _as_axes(index: NDArray) -> list[Axis] | None:
    """Loops with steps from 0 up that visit these indices in order, if there are such."""
    axes: list[Axis] = []
    while len(index) > 1:
        gaps = np.diff(index)
        size = int(np.argmax(gaps != gaps[0])) + 1 if (gaps != gaps[0]).any() else len(index)
        if gaps[0] < 0 or len(index) % size or (np.diff(index.reshape(-1, size)) != gaps[0]).any():
            return None
        axes.insert(0, Axis(size, int(gaps[0]), math.prod(axis.size for axis in axes)))
        index = index[::size]
    return axes if axes and axes[-1].source_step else None


def _top_k(op: TopK, b: KernelBuilder) -> PackedKernel:
    """Each round takes the best of what comes after the last winner, in order of key and place."""
    for line in lines(b, 2, 2):
        _rank(op, line)
    return b.packed()


def _rank(op: TopK, line: Line) -> None:
    b = line.b
    lane = b.steps(int(line.side_by_side)).to_floats()
    last_key, last_place = b.variable(b.splat(math.inf)), b.variable(b.splat(-1.0))

    def candidate(at: Index, mask: Flag | None) -> tuple[Vector, Vector, Flag]:
        x = line.load(at, mask)
        # torch ranks NaN above everything.
        key = b.select(x.compare("uno", x), b.splat(math.inf), x)
        key = key if op.largest else -key
        place = lane + b.spread(Vector, b.integer(at).cast("sitofp", Value, "float"))
        later = key.compare("oeq", last_key.value) & place.compare("ogt", last_place.value)
        return key, place, key.compare("olt", last_key.value) | later

    def key_at(at: Index, mask: Flag | None) -> Vector:
        key, _, free = candidate(at, mask)
        return b.select(free, key, b.splat(-math.inf))

    def place_at(best: Vector, at: Index, mask: Flag | None) -> Vector:
        key, place, free = candidate(at, mask)
        return b.select(free & key.compare("oeq", best), place, b.splat(math.inf))

    for rank in b.range(op.count):
        best = replace(line, load=key_at).fold(Vector.at_least, -math.inf)
        winner = replace(line, load=partial(place_at, best)).fold(Vector.at_most, math.inf)
        last_key.value, last_place.value = best, winner
        line.store(rank, winner, b.mask(0, 1))


def _take(op: Take, b: KernelBuilder) -> PackedKernel:
    (_, height, width), (channels, count, _) = b.input_types[0].shape, b.output_type.shape
    for image, line in b.share_images(channels * count):
        plane = b.input(0, image) + b.integer(line) // count * (height * width)
        for x in b.range(0, width, b.lanes):
            at, mask = line * width + x, b.tail_mask(width, x)
            rows = (b.input(1, image) + at).load(mask).at_least_number(0.0).at_most(height - 1.0)
            whole = rows.cast("fptosi", Integers, b.zeros().type)
            (b.output(image) + at).store(gather(plane + x, whole * width + b.steps(1), mask), mask)
    return b.packed()


KERNELS = [OperatorKernel(Move, _move), OperatorKernel(TopK, _top_k), OperatorKernel(Take, _take)]
