"""A program that moves and converts values, for the views and casts at the edges of regions."""

from collections.abc import Sequence

import numpy as np
import torch

from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Pointer, Value
from convswap.backends.cpu.program import Place, Program
from convswap.ir.types import Copy, ValueType

_LONGEST_RUN = 1024  # so that threads can share a plain copy


def rearranging(moves: Sequence[Copy], dtype: torch.dtype, target: Target) -> Program:
    """It takes each move's source, and gives the one buffer that they fill together."""
    result = ValueType((sum(len(move.to) for move in moves), 1, 1), dtype)
    sources = [ValueType((move.source_size, 1, 1), move.source_dtype) for move in moves]
    written = Place(len(moves), result.image_bytes)
    placed = [
        (_kernel(move, source, result, target), [Place(number, source.image_bytes), written], 1)
        for number, (move, source) in enumerate(zip(moves, sources, strict=True))
    ]
    return Program.of(placed, sources, [result])


def _kernel(move: Copy, source: ValueType, result: ValueType, target: Target) -> PackedKernel:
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
    for image, number in b.share_images(len(firsts)):
        run = runs + number * 3
        read, written, length = b.input(0, image) + run[0], b.output(image) + run[1], run[2]
        whole = length // b.lanes * b.lanes if step == 1 else 0
        for i in b.range(0, whole, b.lanes):
            _copy(read + i, source.element, written + i, result.element, b.lanes)
        for i in b.range(whole, length):
            _copy(read + i * step, source.element, written + i, result.element, 1)
    return b.packed()


def _copy(
    read: Pointer, given: torch.dtype, written: Pointer, wanted: torch.dtype, count: int
) -> None:
    """Converts as torch does, by way of float32."""
    b, floats = read.builder, f"<{count} x float>"
    source, result = (f"<{count} x {each.element}>" for each in (read, written))
    x = b.emit(Value, source, f"load {source}, {read}, align 1")
    if given != torch.float32:
        x = b.emit(Value, floats, f"{'sitofp' if given.is_signed else 'uitofp'} {x} to {floats}")
    if wanted == torch.bool:
        x = b.emit(Value, f"<{count} x i1>", f"fcmp une {x}, zeroinitializer")
        x = b.emit(Value, result, f"zext {x} to {result}")
    elif wanted != torch.float32:
        x = b.emit(Value, f"<{count} x i64>", f"fptosi {x} to <{count} x i64>")
        x = x if x.type == result else b.emit(Value, result, f"trunc {x} to {result}")
    b.do(f"store {x}, {written}, align 1")
