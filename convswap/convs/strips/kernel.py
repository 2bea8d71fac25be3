"""The strip kernel.

    y[row, strip] = epilogue(bias[row] + sum over stored columns k of w[row, k] * panel[k])

Pixels are in the vector lanes. For each block of input channels, the strip's input is copied into
a panel that stays in the nearest cache; the copy deals with padding, stride and the map's edges.
A set of output rows then keeps its sums in registers while its weights stream past, one loop for
each pattern of nonzeros, so that a panel vector is loaded once for all the rows that use it.
Sums wait in scratch between blocks. Stores are masked to the pixels that exist.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from convswap.convs.generated import conv_builder, store_result
from convswap.convs.strips.layout import OFFSET_UNIT, StripLayout
from convswap.convs.strips.packing import Streams
from convswap.convs.strips.panel import Strip
from convswap.jit.builder import Variable
from convswap.jit.kernel import Kernel, KernelBuilder
from convswap.jit.memory import CACHE_LINE
from convswap.jit.values import Index, Int, Pointer, Vector

_STREAM_TYPES = {"counts": "i16", "offsets": "i16", "starts": "i64"}


@dataclass
class _Cursor:
    offsets: Variable[Pointer]
    values: Variable[Pointer]


def generate(layout: StripLayout) -> Kernel:
    spec, b = layout.spec, conv_builder(layout.spec, layout.target)
    streams = {
        name: b.constant(position, _STREAM_TYPES.get(name, "float"))
        for position, name in enumerate(Streams._fields)
    }
    group_inputs, strips = spec.weight_shape[1], layout.stacks * layout.stack_strips
    in_pixels, out_pixels = math.prod(spec.in_size), math.prod(spec.out_size)
    set_floats = layout.rows * layout.vectors * b.lanes
    panel = b.scratch(layout.block_channels * layout.channel_vectors * b.lanes)
    waiting = b.scratch(layout.row_sets * set_floats if layout.blocks > 1 else 0)
    set_bytes = layout.rows * math.prod(spec.weight_shape[1:]) * (4 if layout.dense else 2)

    for item, first_set, end_set in b.share_rows(
        b.batch * (spec.groups * strips),
        layout.row_sets,
        row_bytes=group_inputs * layout.channel_bytes,
        column_bytes=spec.groups * set_bytes,
    ):
        image_and_group, number = item.split(strips)
        image, group = image_and_group.split(spec.groups)
        strip = Strip(b, layout, number)
        for block in b.range(layout.blocks):
            first_input = block * layout.block_channels
            planes = b.input(0, image) + (group * group_inputs + first_input) * in_pixels
            channels = b.min(layout.block_channels, group_inputs - first_input)
            strip.stage(panel, planes, channels, streams["zeros"])

            first_run = (group * layout.blocks + block) * layout.row_sets
            starts = streams["starts"] + 2 * (first_run + first_set)
            cursor = _Cursor(
                b.variable(streams["offsets"] + starts[0]),
                b.variable(streams["values"] + starts[1]),
            )
            for long in b.either(strip.is_long):
                vectors = layout.vectors if long else layout.vectors - 1
                outputs = [strip.output(v, vectors) for v in range(vectors)]
                for row_set in b.range(first_set, end_set):
                    first_row = row_set * layout.rows
                    bias = streams["bias"] + (group * (layout.row_sets * layout.rows) + first_row)
                    saved = waiting + (row_set - first_set) * set_floats
                    sums = _resume(b, layout, vectors, block, bias, saved)
                    first_plane = (group * layout.group_outputs + first_row) * out_pixels
                    is_last = layout.blocks == 1 or block.equals(layout.blocks - 1)
                    with b.when(is_last):
                        _prefetch_outputs(b, layout, image, first_plane, [at for at, _ in outputs])

                    counts = streams["counts"] + (first_run + row_set) * len(layout.patterns)
                    for position, pattern in enumerate(layout.patterns):
                        rows = [row for i, row in enumerate(sums) if pattern >> i & 1]
                        _accumulate(b, rows, counts[position], cursor, panel)

                    for last in b.either(is_last):
                        for i, row in enumerate(sums):
                            if not last:
                                for v, total in enumerate(row):
                                    (saved + (i * vectors + v) * b.lanes).store(total.value)
                                continue
                            always = i <= (layout.group_outputs - 1) % layout.rows
                            with b.when(always or first_row + i < layout.group_outputs):
                                for total, (at, mask) in zip(row, outputs, strict=True):
                                    at = first_plane + at + i * out_pixels
                                    store_result(b, spec, image, at, total.value, mask)
    return b.finish(overwrites=1 if spec.residual else None)


def _resume(
    b: KernelBuilder, layout: StripLayout, vectors: int, block: Int, bias: Pointer, saved: Pointer
) -> list[list[Variable[Vector]]]:
    """A row set's sums: the bias in the first block, and later what the last block left."""
    sums = [[b.variable(b.splat(0.0)) for _ in range(vectors)] for _ in range(layout.rows)]
    for first in b.either(layout.blocks == 1 or block.equals(0)):
        for i, row in enumerate(sums):
            for v, total in enumerate(row):
                place = bias + i if first else saved + (i * vectors + v) * b.lanes
                total.value = place.broadcast() if first else place.load()
    return sums


def _accumulate(
    b: KernelBuilder,
    rows: list[list[Variable[Vector]]],
    columns: Int,
    cursor: _Cursor,
    panel: Pointer,
) -> None:
    """Add the next `columns` columns, each of which has a weight in every one of `rows`."""
    vectors = range(len(rows[0]))
    end = cursor.offsets.value + columns
    with b.when(columns > 0):
        loop = b.label()
        offsets, values = cursor.offsets.value, cursor.values.value
        inputs = panel + offsets[0] * (OFFSET_UNIT // 4)
        # Whichever side is shorter is held in registers while the other goes by.
        if len(rows) <= len(vectors):
            weights = [(values + i).broadcast() for i in range(len(rows))]
            for v in vectors:
                pixels = (inputs + v * b.lanes).load()
                for row, weight in zip(rows, weights, strict=True):
                    row[v].value = b.multiply_add(weight, pixels, row[v].value)
        else:
            strip = [(inputs + v * b.lanes).load() for v in vectors]
            for i, row in enumerate(rows):
                weight = (values + i).broadcast()
                for total, pixels in zip(row, strip, strict=True):
                    total.value = b.multiply_add(weight, pixels, total.value)
        cursor.offsets.value, cursor.values.value = offsets + 1, values + len(rows)
        b.repeat(loop, cursor.offsets.value.differs(end))


def _prefetch_outputs(
    b: KernelBuilder, layout: StripLayout, image: Int, first_plane: Index, starts: list[Index]
) -> None:
    """Output planes lie far apart, so the processor cannot guess which lines come next."""
    pixels = math.prod(layout.spec.out_size)
    ahead = max(4, layout.rows)
    for row in range(ahead, ahead + layout.rows):
        for start in starts[
            :: max(CACHE_LINE // b.target.vector_bytes, 1) if layout.spec.pointwise else 1
        ]:
            at = first_plane + start + row * pixels
            (b.output(image) + at).prefetch(write=True)
            if layout.spec.residual:
                (b.input(1, image) + at).prefetch()
