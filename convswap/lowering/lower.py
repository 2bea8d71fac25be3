"""Divides a region into stages: a program for each stretch, and torch steps between them."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from convswap.codegen.kernel import CLIPPING_LIMIT, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.narrow import NarrowLayer
from convswap.ir.types import ValueType
from convswap.kernels.base import Built, LibraryCall, Step
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.layers import takes_whole_batch
from convswap.lowering.liveness import last_reads
from convswap.lowering.program import Program
from convswap.lowering.stretch import lower_stretch

_MOST_ELEMENTS = 2**30  # lane masks count in 32 bits


@dataclass(frozen=True)
class Stage:
    work: Program | Step | LibraryCall
    inputs: Sequence[int]
    outputs: Sequence[int]
    values: Sequence[int]  # that its kernel calls, or its one step, work towards
    frees: Sequence[int]
    whole_batch: bool = False  # in one pass, as its weights would not stay in cache between passes
    counts: bool = False  # whether its step takes `counters`, as every program does


def lower(
    flow: Dataflow,
    convs: Mapping[int, Built],
    target: Target,
    in_torch: Collection[int] = (),
    *,
    all_generated: bool = False,
) -> list[Stage]:
    """`convs` has every convolution, built. The operations in `in_torch` run their reference.

    So does a stretch with no convolution in it, unless `all_generated`.
    """
    conv_kernels = {v: built for v, built in convs.items() if isinstance(built, PackedKernel)}
    last, position = last_reads(flow), {value: i for i, value in enumerate(flow.operations)}
    whole_batch = takes_whole_batch(flow, target)

    def kind(value: int) -> tuple[bool, bool]:
        if value in convs:
            return value in conv_kernels, value in whole_batch
        return value not in in_torch and has_kernel(flow, value), value in whole_batch

    stages = []
    for (generated, together), group in itertools.groupby(flow.operations, kind):
        values = list(group)
        end = position[values[-1]]
        read = sorted({v for each in values for v in flow.operations[each].inputs} - set(values))
        # Pooling and the like follow their neighbours, which avoids changes of layout.
        typed = any(flow.types[value].channels_last for value in (*read, *values))
        if generated and (all_generated or typed or not conv_kernels.keys().isdisjoint(values)):
            written = [value for value in values if last[value] > end]
            program, towards = lower_stretch(flow, values, conv_kernels, read, written, target)
            frees = [value for value in read if last[value] <= end]
            stages.append(Stage(program, read, written, towards, frees, together))
            continue
        for value in values:
            operation = flow.operations[value]
            step: Step = convs.get(value, operation)  # type: ignore[assignment]
            if isinstance(step, LibraryCall):
                pass
            elif typed:
                layer = flow.quantized.get(value)
                step = TypedStep(step, flow.input_types(value), flow.types[value], layer)
            elif any(layer.planar for layer in flow.quantized.values()):
                result = torch.float32 if value in flow.outputs else flow.types[value].element
                step = partial(_in_dtype, step, flow.types[value].element, result)
            frees = [v for v in {*operation.inputs, value} if last[v] == position[value]]
            stages.append(Stage(step, operation.inputs, [value], [value], frees, counts=typed))
    return stages


def has_kernel(flow: Dataflow, value: int) -> bool:
    """For an operation other than a convolution."""
    shapes = [type_.shape for type_ in flow.input_types(value)]
    largest = max(map(math.prod, [*shapes, flow.types[value].shape]))
    return largest < _MOST_ELEMENTS and flow.operations[value].decline(shapes) is None


def _in_dtype(step: Step, dtype: torch.dtype, result: torch.dtype, *inputs: Tensor) -> Tensor:
    """Between two half-precision layers, nothing is converted."""
    return step(*(x.to(dtype) for x in inputs)).to(result)


@dataclass(frozen=True)
class TypedStep:
    """A step in torch, among kernels that store their values in other types."""

    step: Step
    inputs: Sequence[ValueType]
    output: ValueType
    layer: NarrowLayer | None

    def __call__(self, *stored: Tensor, counters: array | None = None) -> Tensor:
        arguments = [*map(ValueType.decode, self.inputs, stored)]
        result = self.step(*arguments)
        rounded = (
            (self.layer and self.layer.input, arguments[0]),
            (self.output.quantization, result),
        )
        for rounding, x in rounded:
            if rounding and counters is not None:
                for image, clipping in enumerate(rounding.clipping(x).tolist()):
                    counters[image] += int(clipping * CLIPPING_LIMIT)
        return self.output.encode(result)
