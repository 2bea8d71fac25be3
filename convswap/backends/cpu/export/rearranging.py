"""A program that only moves values, for the views and copies that a model makes outside regions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.program import Place, Program
from convswap.ir.types import ValueType

_LONGEST_RUN = 1024  # so that threads can share a plain copy


class Move(NamedTuple):
    """For each image, `result[to] = source[picks]`."""

    source_size: int
    picks: NDArray[np.integer]
    to: NDArray[np.integer]


def rearranging(moves: Sequence[Move], target: Target) -> Program:
    """It takes each move's source, and gives the one buffer that they fill together."""
    result = ValueType((sum(len(move.to) for move in moves), 1, 1))
    sources = [ValueType((move.source_size, 1, 1)) for move in moves]
    written = Place(len(moves), result.image_bytes)
    placed = [
        (_kernel(move, source, result, target), [Place(number, source.image_bytes), written], 1)
        for number, (move, source) in enumerate(zip(moves, sources, strict=True))
    ]
    return Program.of(placed, sources, [result])


def _kernel(move: Move, source: ValueType, result: ValueType, target: Target) -> PackedKernel:
    """Neighbours in the result that lie the commonest step apart in the source form a run."""
    steps, count = np.diff(move.picks), len(move.picks)
    distinct, uses = np.unique(steps, return_counts=True)
    step = int(distinct[uses.argmax()]) if count > 1 else 1
    starts = np.append(True, (steps != step) | (np.diff(move.to) != 1))
    starts[::_LONGEST_RUN] = True
    firsts = np.flatnonzero(starts)
    lengths = np.diff(firsts, append=count)

    b = KernelBuilder(target, [source], result)
    runs = b.carry(np.stack([move.picks[firsts], move.to[firsts], lengths], 1).astype(np.int32))
    for item in b.share(b.batch * len(firsts)):
        image, number = item.split(len(firsts))
        run = runs + number * 3
        read, written, length = b.input(0, image) + run[0], b.output(image) + run[1], run[2]
        for i in b.range(length):
            b.do(f"store float {b.assign(f'load float, {read + i * step}')}, {written + i}")
    return b.packed()
