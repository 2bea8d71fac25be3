"""Kernels that only move channels-last values: among channels, or from channels to pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.values import Index, Integers, Pointer
from convswap.ir.quantization import Quantization
from convswap.ir.spec import Pair
from convswap.kernels.cpu.channels_last.access import Access
from convswap.kernels.cpu.lanes import pick


@dataclass(frozen=True)
class _Verbatim:
    """In place of an `Access`, where the stored bits need no converting."""

    bits: int

    def load(self, pixel: Pointer, channel: Index) -> Integers:
        return (pixel + channel).load_integers(pixel.builder.lanes, self.bits)

    def store(self, pixel: Pointer, channel: Index, value: Integers) -> None:
        (pixel + channel).store_integers(value)


def _accesses(b: KernelBuilder, matching: Sequence[Quantization] | None) -> list[Any]:
    """For each input and the output. `matching` are the inputs' bytes that equal the output's."""
    types, element = [*b.input_types, b.output_type], b.output_type.element
    roundings = [type_.quantization for type_ in b.input_types]
    same_bytes = b.output_type.quantization is None or roundings == matching
    if same_bytes and all(type_.element == element for type_ in types):
        return [_Verbatim(8 * element.itemsize)] * len(types)
    return [Access.carried(b, type_) for type_ in types]


def gather(
    b: KernelBuilder, sources: Sequence[tuple[int, int]], matching: Sequence[Quantization] | None
) -> None:
    """Each channel from its source: an input, and a channel of that."""
    *readers, writer = _accesses(b, matching)
    result, lanes = b.output_type, b.lanes
    padded = [*sources, *[sources[-1]] * (-len(sources) % lanes)]
    for item in b.share(b.batch * result.pixels):
        image, pixel = item.split(result.pixels)
        starts = [b.input(i, image) + pixel * type_.pitch for i, type_ in enumerate(b.input_types)]
        for first in range(0, len(padded), lanes):
            wanted = [((i, c - c % lanes), c % lanes) for i, c in padded[first : first + lanes]]
            read = sorted({vector for vector, _ in wanted})
            vectors = [readers[i].load(starts[i], channel) for i, channel in read]
            picked = pick(vectors, [(read.index(vector), lane) for vector, lane in wanted])
            writer.store(b.output(image) + pixel * result.pitch, first, picked)


def spread(
    b: KernelBuilder, block: Pair, corner: Pair, matching: Sequence[Quantization] | None
) -> None:
    """A pixel shuffle to whole vectors of channels, cropped so that `corner` comes first."""
    reader, writer = _accesses(b, matching)
    (source,), result, places = b.input_types, b.output_type, math.prod(block)
    (_, height, width), (channels, rows, columns) = source.shape, result.shape
    cropped = (rows, columns) != (height * block[0], width * block[1])
    for item in b.share(b.batch * source.pixels):
        image, pixel = item.split(source.pixels)
        y, x = b.integer(pixel).split(width)
        start = b.input(0, image) + pixel * source.pitch
        for channel in b.range(0, channels, b.lanes):
            vectors = [reader.load(start, channel * places + i * b.lanes) for i in range(places)]
            for place, (down, across) in enumerate(itertools.product(*map(range, block))):
                row = y * block[0] + (down - corner[0])
                column = b.integer(x * block[1] + (across - corner[1]))
                picks = [divmod(lane * places + place, b.lanes) for lane in range(b.lanes)]
                with b.when(not cropped or row.within(rows) & column.within(columns)):
                    at = b.output(image) + (row * columns + column) * result.pitch
                    writer.store(at, channel, pick(vectors, picks))
