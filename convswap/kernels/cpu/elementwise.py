"""Kernels in which each result depends on the same position of each input alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.memory import ceil_div
from convswap.codegen.target import Target
from convswap.codegen.values import Vector
from convswap.ir.types import ValueType
from convswap.kernels.cpu.channels_last.access import Access, per_channel

_FLAT_RUN = 1024


def elementwise(
    inputs: Sequence[ValueType],
    output: ValueType,
    target: Target,
    compute: Callable[..., Vector],
    constants: Sequence[Tensor] = (),
) -> PackedKernel:
    """compute(inputs..., constants...), where constants and 1x1 maps have a value per channel."""
    b = KernelBuilder(target, inputs, output)
    (_channels_last if output.channels_last else _planar)(b, compute, constants)
    return b.packed(overwrites=[type_.shape for type_ in inputs].index(output.shape))


def _planar(b: KernelBuilder, compute: Callable[..., Vector], constants: Sequence[Tensor]) -> None:
    shape = b.output_type.shape
    gates = [i for i, type_ in enumerate(b.input_types) if type_.shape != shape]
    tables = [b.carry(per_channel(constant)) for constant in constants]
    floats = math.prod(shape)
    length = floats // shape[0] if gates or tables else _FLAT_RUN
    runs = ceil_div(floats, length)
    for item in b.share(b.batch * runs):
        image, run = item.split(runs)
        sources = [b.input(i, image) for i in range(len(b.input_types))]
        fixed = {i: (sources[i] + run).broadcast() for i in gates}
        factors = [(table + run).broadcast() for table in tables]
        end = b.min((run + 1) * length, floats)
        for x in b.range(run * length, end, b.lanes):
            mask = b.mask(0, end - x) if length % b.lanes or floats % b.lanes else None
            values = [fixed[i] if i in fixed else (s + x).load(mask) for i, s in enumerate(sources)]
            (b.output(image) + x).store(compute(*values, *factors), mask)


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
