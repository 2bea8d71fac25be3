"""Divides a region into stages. A segment, or run of generated kernels, becomes one program."""

import itertools
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from convswap.backends.cpu.arena import (
    Use,
    images_in_cache,
    in_zones,
    opening,
    place_values,
    takes_whole_batch,
)
from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.kernels.operators.elementwise import convert
from convswap.backends.cpu.loading import NativeRoutine
from convswap.backends.cpu.program import Program
from convswap.backends.executable import Stage, torch_stage
from convswap.backends.implementation import Routine
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.conv import Conv
from convswap.ir.ops.products import Attention
from convswap.ir.plan import Schedule
from convswap.ir.types import ValueType

# A chunk has about this many vectors of products or more, which take some 40 microseconds.
CHUNK_VECTORS, _MOST_CHUNKS = 150_000, 4
# Chunks that share pixels each stage them again. So a chunk has this many vectors of pixels to
# itself, or else enough output channels to make up for the staging.
_CHUNK_PIXEL_VECTORS, _CHUNK_CHANNELS = 4, 256


@dataclass(frozen=True)
class ProgramStage(Stage):
    """Its `work` is a `Program`, which must be loaded before it can run."""

    # The back end's own choice, or 0 for a segment that always takes the whole batch at once.
    micro_batch: int = 0

    native: ClassVar[bool] = True

    def batching(self, schedule: Schedule) -> tuple[int, bool]:
        if not self.micro_batch:
            return 0, False
        return schedule.micro_batch or self.micro_batch, schedule.per_thread

    def run(self, inputs: list[Tensor], schedule: Schedule, counters: array | None) -> list[Tensor]:
        return self.work(inputs, *self.batching(schedule), counters)

    def profile(self, inputs: list[Tensor], schedule: Schedule) -> tuple[list[Tensor], list[float]]:
        results = self.work.new_outputs(len(inputs[0]))
        tensors = [x.contiguous() for x in inputs] + results
        return results, self.work.profile(tensors, *self.batching(schedule)).seconds

    def memory(self) -> dict[int, int]:
        return self.work.memory()


def stages_of(
    flow: Dataflow, routines: Mapping[int, Routine], target: Target, *, all_generated: bool = False
) -> list[Stage]:
    """A segment with no convolution in it runs in torch, unless `all_generated`."""
    kernels = {v: each.packed for v, each in routines.items() if isinstance(each, NativeRoutine)}
    last, position = flow.last_reads(), {value: i for i, value in enumerate(flow.operations)}
    whole_batch, convs = takes_whole_batch(flow, target), flow.convs

    def kind(value: int) -> tuple[bool, bool]:
        return value in kernels or flow.is_alias(value), value in whole_batch

    stages: list[Stage] = []
    for (generated, together), group in itertools.groupby(flow.operations, kind):
        values = list(group)
        read = sorted({v for each in values for v in flow.operations[each].inputs} - set(values))
        # Pooling and the like follow their neighbours, which avoids changes of layout.
        typed = any(flow.types[value].channels_last for value in (*read, *values))
        if generated and (all_generated or typed or not convs.keys().isdisjoint(values)):
            written = [value for value in values if last[value] > position[values[-1]]]
            program, towards = lower_segment(flow, values, kernels, read, written, target)
            micro_batch = 0 if together else images_in_cache(flow, target)
            stages.append(ProgramStage(program, read, written, towards, micro_batch=micro_batch))
        else:
            stages += [torch_stage(flow, value, {} if generated else routines) for value in values]
    return stages


def lower_segment(
    flow: Dataflow,
    values: Sequence[int],
    packed_kernels: Mapping[int, PackedKernel],
    inputs: Sequence[int],
    outputs: Sequence[int],
    target: Target,
) -> tuple[Program, list[int]]:
    """The program, and the value that each of its kernel calls works towards."""
    types, outside = flow.types, [*inputs, *outputs]
    uses: list[Use] = []
    # For each use, its kernel and the bytes that it skips in its first input and in its output.
    kernels: list[tuple[PackedKernel, int, int]] = []
    slices: dict[int, tuple[int, int]] = {}

    def copy(
        source: int, type_: ValueType, skip: int, result: int, slot: ValueType, at: int
    ) -> None:
        uses.append(Use((source,), result))
        kernels.append((convert(KernelBuilder(target, [type_], slot)), skip, at))

    for value in values:
        operation, result = flow.operations[value], types[value]
        shapes = flow.input_shapes(value)
        if (starts := operation.part_starts(shapes)) is not None:
            for part, start, shape in zip(operation.inputs, starts, shapes, strict=True):
                slot, at = result.channels(start, shape[0])
                if part in outside or part in slices or types[part] != slot:
                    copy(part, types[part], 0, value, slot, at)
                else:
                    slices[part] = (value, at)
        elif (first := operation.view_start(shapes[0])) is not None:
            (source,) = operation.inputs
            whole, seen, skip = types[source], result, first * result.element.itemsize
            if result.channels_last:
                seen, skip = whole.channels(first // whole.pixels, result.shape[0])
                seen = replace(seen, shape=result.shape)
            movable = source not in outside and source not in slices
            if seen == result and value not in outside:
                slices[value] = (source, skip)
            elif seen == result and movable and whole.image_bytes == result.image_bytes:
                slices[source] = (value, 0)
            else:
                copy(source, seen, skip, value, result, 0)
        else:
            packed = packed_kernels[value]
            uses.append(Use(operation.inputs, value, packed.kernel.overwrites))
            kernels.append((packed, 0, 0))

    early = opening(flow, target)
    opening_calls = sum(use.output in early for use in uses)
    zoned = in_zones(flow, target)
    places, arena = place_values(uses, types, outside, slices, zoned, opening_calls)
    placed = []
    for use, (packed, skip, at) in zip(uses, kernels, strict=True):
        own = [places[value] for value in (*use.inputs, use.output)]
        own[0] = replace(own[0], offset=own[0].offset + skip)
        own[-1] = replace(own[-1], offset=own[-1].offset + at)
        placed.append((packed, own, _chunks(flow, use.output, target)))
    signature = [types[v] for v in inputs], [types[v] for v in outputs]
    return Program.of(placed, *signature, arena), [use.output for use in uses]


def _chunks(flow: Dataflow, value: int, target: Target) -> int:
    """Into how many a thread's share is cut. Only float32 products take long enough to gain."""
    operation, chunk_work = flow.operations[value], target.lanes * CHUNK_VECTORS
    if isinstance(operation, Attention):  # whose chunks share no staging
        queries, keys, _ = operation.operands
        count = 2 * math.prod(queries.sizes) * keys.sizes[-1] // chunk_work
    elif isinstance(operation, Conv) and value not in flow.quantized:
        pixels, channels = flow.types[value].pixels, operation.weight_shape[0]
        apart = max(pixels // (target.lanes * _CHUNK_PIXEL_VECTORS), channels // _CHUNK_CHANNELS)
        count = min(math.prod(operation.weight_shape) * pixels // chunk_work, apart)
    else:
        return 1
    return min(max(count // target.threads, 1), _MOST_CHUNKS)
