"""Turns a stretch, consecutive operations that all have generated code, into one program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.ir.types import ValueType
from convswap.lowering.arena import Use, place_values
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.liveness import in_zones, opening
from convswap.lowering.program import Program
from convswap.ops.convert import Convert


def lower_stretch(
    flow: Dataflow,
    values: Sequence[int],
    conv_kernels: Mapping[int, PackedKernel],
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
        kernels.append((Convert(()).kernel([type_], slot, target), skip, at))

    for value in values:
        operation, result = flow.operations[value], types[value]
        shapes = [type_.shape for type_ in flow.input_types(value)]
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
            packed = conv_kernels.get(value) or operation.kernel(
                flow.input_types(value), result, target
            )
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
        placed.append((packed, own))
    signature = [types[v] for v in inputs], [types[v] for v in outputs]
    return Program.of(placed, *signature, arena), [use.output for use in uses]
