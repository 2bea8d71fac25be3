"""Turns consecutive operations of a region into one native program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from convswap.codegen.kernel import ImageShape
from convswap.codegen.target import current_target
from convswap.ir.region import Combine, Concat, GlobalMean, Linear, Operation, Pointwise, Pool
from convswap.kernels.base import Step
from convswap.kernels.cpu.elementwise import combine_step, copy_step, pointwise_step
from convswap.kernels.cpu.linear import is_large, linear_step
from convswap.kernels.cpu.pooling import can_pool, global_mean_step, pool_step
from convswap.lowering.arena import Use, place_values
from convswap.runtime.program import NativeStep, Program, image_bytes


def joins_stretch(operation: Operation, conv_step: Step | None, shape: ImageShape) -> bool:
    """Whether there is a generated kernel for `operation`, whose largest input has `shape`."""
    if conv_step is not None:
        return isinstance(conv_step, NativeStep)
    if isinstance(operation, Linear):
        return not is_large(operation, current_target())
    # Lane masks count in 32 bits.
    return math.prod(shape) < 2**30 and (not isinstance(operation, Pool) or can_pool(operation))


def build_stretch(
    operations: Mapping[int, Operation],
    conv_steps: Mapping[int, Step],
    shapes: Sequence[ImageShape],
    inputs: Sequence[int],
    outputs: Sequence[int],
) -> tuple[Program, list[int]]:
    """The program, and the value that each of its steps works towards."""
    outside = [*inputs, *outputs]
    sizes = {value: image_bytes(shapes[value]) for value in (*inputs, *operations)}
    steps: list[tuple[NativeStep, Use, int]] = []  # with the byte offset in the output
    slices: dict[int, tuple[int, int]] = {}
    for value, operation in operations.items():
        if not isinstance(operation, Concat):
            step = conv_steps.get(value) or operation_step(
                operation, [shapes[i] for i in operation.inputs]
            )
            assert isinstance(step, NativeStep)
            steps.append((step, Use(operation.inputs, value, step.kernel.overwrites), 0))
            continue
        offset = 0
        for part in operation.inputs:
            if part in outside or part in slices:
                steps.append(
                    (copy_step(shapes[part], current_target()), Use((part,), value), offset)
                )
            else:
                slices[part] = (value, offset)
            offset += sizes[part]

    places, arena_bytes = place_values([use for _, use, _ in steps], sizes, outside, slices)
    placed = []
    for step, use, offset in steps:
        result = replace(places[use.output], offset=places[use.output].offset + offset)
        placed.append((step, [*(places[value] for value in use.inputs), result]))
    in_shapes, out_shapes = [shapes[v] for v in inputs], [shapes[v] for v in outputs]
    return Program(placed, in_shapes, out_shapes, arena_bytes), [use.output for _, use, _ in steps]


def operation_step(operation: Operation, shapes: list[ImageShape]) -> NativeStep:
    target = current_target()
    match operation:
        case Pool():
            return pool_step(operation, shapes[0], target)
        case GlobalMean():
            return global_mean_step(shapes[0], target)
        case Linear():
            return linear_step(operation, shapes[0], target)
        case Combine():
            return combine_step(operation, shapes, target)
        case Pointwise():
            return pointwise_step(operation, shapes[0], target)
    raise NotImplementedError(operation)
