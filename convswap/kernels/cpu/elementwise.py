"""Kernels in which each result depends on the same position of each input alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import Target
from convswap.codegen.values import Index, Pointer, Vector
from convswap.ir.types import ValueType
from convswap.kernels.cpu.channels_last.access import Access, per_channel
from convswap.kernels.cpu.strided import dense_steps

_FLAT_RUN = 1024


def elementwise(
    inputs: Sequence[ValueType],
    output: ValueType,
    target: Target,
    compute: Callable[..., Vector],
    constants: Sequence[Tensor] = (),
) -> PackedKernel:
    """compute(inputs..., constants...). Each broadcasts, and a 1-D constant is per channel.

    If they are channels-last, inputs may only be whole or 1x1, and constants only per channel.
    """
    b = KernelBuilder(target, inputs, output)
    (_channels_last if output.channels_last else _planar)(b, compute, constants)
    shapes = [type_.shape for type_ in inputs]
    return b.packed(overwrites=shapes.index(output.shape) if output.shape in shapes else None)


def _planar(b: KernelBuilder, compute: Callable[..., Vector], constants: Sequence[Tensor]) -> None:
    tables = [b.carry(per_channel(constant.flatten())) for constant in constants]
    shapes = [type_.shape for type_ in (b.output_type, *b.input_types)]
    shapes += [(*constant.shape, 1, 1)[:3] for constant in constants]
    *outer, (length, along_row) = _axes(shapes)
    pieces = ceil_div(length, _FLAT_RUN)
    for item in b.share(b.batch * (math.prod(size for size, _ in outer) * pieces)):
        image, piece = item.split(pieces)
        offsets: list[Index] = [0] * len(shapes)
        for size, steps in reversed(outer):
            image, index = image.split(size)
            offsets = [offset + index * step for offset, step in zip(offsets, steps, strict=True)]
        starts = [b.output(image), *(b.input(i, image) for i in range(len(b.input_types))), *tables]
        result, *sources = map(Pointer.__add__, starts, offsets)
        fixed = {i: each.broadcast() for i, each in enumerate(sources) if not along_row[i + 1]}
        for x in b.range(piece * _FLAT_RUN, b.min((piece + 1) * _FLAT_RUN, length), b.lanes):
            mask = b.mask(0, length - x) if length % b.lanes else None
            values = [fixed[i] if i in fixed else (s + x).load(mask) for i, s in enumerate(sources)]
            (result + x).store(compute(*values), mask)


def _axes(shapes: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
    """The fewest axes of the first shape, each with every shape's step: 0 where it broadcasts."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shapes[0]):
        steps = [dense_steps(shape)[axis] * (shape[axis] > 1) for shape in shapes]
        if size > 1 and axes and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size > 1:
            axes.append((size, steps))
    return axes or [(1, [0] * len(shapes))]


def _channels_last(
    b: KernelBuilder, compute: Callable[..., Vector], constants: Sequence[Tensor]
) -> None:
    sources = [Access.carried(b, type_) for type_ in b.input_types]
    result, pixels = Access.carried(b, b.output_type), b.output_type.pixels
    tables = [b.carry(per_channel(constant)) for constant in constants]
    for item in b.share(b.batch * pixels):
        image, pixel = item.split(pixels)
        starts = [
            b.input(i, image) + (pixel * type_.pitch if type_.pixels > 1 else 0)
            for i, type_ in enumerate(b.input_types)
        ]
        for channel in b.range(0, b.output_type.shape[0], b.lanes):
            values = [each.load(at, channel) for each, at in zip(sources, starts, strict=True)]
            value = compute(*values, *((table + channel).load() for table in tables))
            result.store(b.output(image) + pixel * b.output_type.pitch, channel, value)
