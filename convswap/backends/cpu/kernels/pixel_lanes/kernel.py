"""The strip kernel.

    y[row, strip] = epilogue(bias[row] + sum over stored columns k of w[row, k] * panel[k])

Pixels are in the vector lanes. For each block of input channels, the strip's input is copied into
a panel that stays in the nearest cache; the copy deals with padding, stride and the map's edges.
A set of output rows then keeps its sums in registers while its weights stream past, in the order
that its `Grouping` sets. Sums wait in scratch between blocks.
Stores are masked to the pixels that exist.
"""

import math

from convswap.backends.cpu.codegen.builder import Variable
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import CACHE_LINE
from convswap.backends.cpu.codegen.values import Flag, Index, Int, Pointer, Vector
from convswap.backends.cpu.kernels.generated import store_result
from convswap.backends.cpu.kernels.pixel_lanes import (
    OFFSET_UNIT,
    OFFSETS_PER_LOAD,
    PREFETCH_ROWS,
    Grouping,
    StripLayout,
)
from convswap.backends.cpu.kernels.pixel_lanes.packing import Streams
from convswap.backends.cpu.kernels.pixel_lanes.panel import Strip
from convswap.ir.spec import ConvSpec

_STREAM_TYPES = {"counts": "i16", "offsets": "i16", "starts": "i64", "rows": "i32"}
# Roughly, at the densities where each grouping wins.
_BYTES_PER_WEIGHT = {
    Grouping.DENSE: 4,
    Grouping.PATTERNS: 2,
    Grouping.SORTED: 1,
    Grouping.MATCHED: 2,
}
WEIGHT_PREFETCH_FLOATS = 512
_Step = list[tuple[int, ...]]  # the groups of rows that share a column
_MATCHED_STEPS: list[_Step] = [[(0,), (1, 2)], [(1,), (0, 2)], [(2,), (0, 1)]]

Sums = list[list[Variable[Vector]]]
Outputs = list[tuple[Index, Flag | None]]  # see `Strip.output`


def generate(b: KernelBuilder, layout: StripLayout) -> None:
    spec = layout.spec
    group_inputs, strips = spec.weight_shape[1], layout.strips
    panel_vectors = layout.block_channels * layout.channel_vectors
    panel = b.scratch((panel_vectors + layout.vectors) * b.lanes)
    for v in range(layout.vectors if layout.grouping.sorts else 0):
        (panel + (panel_vectors + v) * b.lanes).store(b.splat(0.0))
    waiting_vectors = layout.row_sets * layout.rows * layout.vectors * (layout.blocks > 1)
    waiting = b.scratch(waiting_vectors * b.lanes)
    chunk_weights = layout.chunk_sets * layout.rows * math.prod(spec.weight_shape[1:])
    pixels = math.prod(spec.in_size)

    for item, first_chunk, end_chunk in b.share_rows(
        b.batch * (spec.groups * strips),
        layout.chunks,
        row_bytes=group_inputs * layout.channel_bytes,
        column_bytes=spec.groups * chunk_weights * _BYTES_PER_WEIGHT[layout.grouping],
    ):
        image_and_group, number = item.split(strips)
        image, group = image_and_group.split(spec.groups)
        strip = Strip(b, layout, number)
        first_set, end_set = first_chunk * layout.chunk_sets, end_chunk * layout.chunk_sets
        for block in b.range(layout.blocks):
            first_input = block * layout.block_channels
            planes = b.input(0, image) + (group * group_inputs + first_input) * pixels
            channels = b.min(layout.block_channels, group_inputs - first_input)
            strip.stage(panel, planes, channels, _stream(b, "zeros"))

            rows = _BlockRows(b, layout, image, group, block, first_set)
            for vectors in strip.lengths():
                outputs = [strip.output(v, vectors) for v in range(vectors)]
                for row_set in b.range(first_set, end_set):
                    sums = rows.resume(row_set, vectors, waiting)
                    rows.prefetch(row_set, outputs)
                    strip.prefetch_next(planes, block, row_set - first_set, end_set - first_set)
                    rows.accumulate(row_set, sums, panel)
                    for last in b.either(rows.in_last_block):
                        if last:
                            rows.finish(row_set, sums, outputs)
                        else:
                            rows.suspend(row_set, sums, waiting)


def prefetch_results(
    b: KernelBuilder, spec: ConvSpec, image: Index, planes: list[Int], outputs: Outputs
) -> None:
    """Output planes lie far apart, so the processor cannot guess which lines come next."""
    for plane in planes:
        for start, _ in outputs[:: -(CACHE_LINE // b.target.vector_bytes)]:
            (b.output(image) + (plane + start)).prefetch(write=True)
            if spec.residual:
                (b.input(1, image) + (plane + start)).prefetch()


def _stream(b: KernelBuilder, name: str) -> Pointer:
    return b.constant(Streams._fields.index(name), _STREAM_TYPES.get(name, "float"))


class _BlockRows:
    """Emits the work of row sets, taken in order, on one block of input channels."""

    def __init__(
        self,
        b: KernelBuilder,
        layout: StripLayout,
        image: Int,
        group: Index,
        block: Int,
        first_set: Index,
    ) -> None:
        self._b, self._layout, self._image, self._group = b, layout, image, group
        self.in_first_block: Flag | bool = layout.blocks == 1 or block.equals(0)
        self.in_last_block: Flag | bool = layout.blocks == 1 or block.equals(layout.blocks - 1)
        first_run = (group * layout.blocks + block) * layout.row_sets
        self._counts = _stream(b, "counts") + first_run * len(layout.patterns)
        self._sorted_rows = _stream(b, "rows") + first_run * layout.rows
        self._bias = _stream(b, "bias") + group * (layout.row_sets * layout.rows)
        starts = _stream(b, "starts") + 2 * (first_run + first_set)
        self._offsets = b.variable(_stream(b, "offsets") + starts[0])
        self._values = b.variable(_stream(b, "values") + starts[1])

    def resume(self, row_set: Int, vectors: int, waiting: Pointer) -> Sums:
        """The sums so far: the bias in the first block, and later what the last block left."""
        b, rows = self._b, self._rows(row_set)
        sums = [[b.variable(b.splat(0.0)) for _ in range(vectors)] for _ in rows]
        for first in b.either(self.in_first_block):
            for row, totals in zip(rows, sums, strict=True):
                for v, total in enumerate(totals):
                    if first:
                        total.value = (self._bias + row).broadcast()
                    else:
                        total.value = self._slot(waiting, row, v).load()
        return sums

    def prefetch(self, row_set: Int, outputs: Outputs) -> None:
        with self._b.when(self.in_last_block):
            rows = self._rows(row_set, max(PREFETCH_ROWS, self._layout.rows))
            planes = list(map(self._plane, rows))
            prefetch_results(self._b, self._layout.spec, self._image, planes, outputs)

    def accumulate(self, row_set: Int, sums: Sums, panel: Pointer) -> None:
        layout = self._layout
        if layout.grouping is Grouping.MATCHED:
            self._add_steps(self._counts[row_set * 2], _MATCHED_STEPS, sums, panel)
            self._add_steps(self._counts[row_set * 2 + 1], [[(0,), (1,), (2,)]], sums, panel)
            return
        for position, pattern in enumerate(layout.patterns):
            rows = [row for i, row in enumerate(sums) if pattern >> i & 1]
            # Rows that share a column's inputs; in sorted rows, each has a column of its own.
            sharing = [[row] for row in rows] if layout.grouping.sorts else [rows]
            count = self._counts[row_set * len(layout.patterns) + position]
            self._add_columns(count, sharing, panel)

    def _add_steps(self, count: Int, steps: list[_Step], sums: Sums, panel: Pointer) -> None:
        """The `steps` take turns."""
        b, offsets, values = self._b, self._offsets, self._values
        end = offsets.value + count * len(sums)
        with b.loop() as leave_if:
            leave_if(offsets.value.equals(end))
            if self._layout.strips <= 2:
                (values.value + WEIGHT_PREFETCH_FLOATS).prefetch()
            for groups in steps:
                for rows in groups:
                    inputs = panel + offsets.value[rows[0]] * (OFFSET_UNIT // 4)
                    weights = [(values.value + row).broadcast() for row in rows]
                    for v in range(len(sums[0])):
                        pixels = (inputs + v * b.lanes).load()
                        for row, weight in zip(rows, weights, strict=True):
                            sums[row][v].value = b.multiply_add(weight, pixels, sums[row][v].value)
                offsets.value += len(sums)
                values.value += len(sums)

    def _add_columns(self, count: Int, sharing: list[Sums], panel: Pointer) -> None:
        b, offsets, values = self._b, self._offsets, self._values
        # Where inputs are not shared, loads are the limit, so one load brings four offsets.
        unshared = len(sharing[0]) == 1
        # With few strips, each weight comes from memory for very little work.
        streaming = not unshared and self._layout.strips <= 2
        end = offsets.value + count * len(sharing)
        with b.loop() as leave_if:
            for turn in range(OFFSETS_PER_LOAD // len(sharing) if unshared else 1):
                leave_if(offsets.value.equals(end))
                if turn == 0:
                    word = offsets.value.of("i64" if unshared else "i16")[0]
                if streaming:
                    (values.value + WEIGHT_PREFETCH_FLOATS).prefetch()
                for rows in sharing:
                    _add_column(b, rows, panel + word % 2**16 * (OFFSET_UNIT // 4), values.value)
                    word //= 2**16
                    offsets.value += 1
                    values.value += len(rows)

    def suspend(self, row_set: Int, sums: Sums, waiting: Pointer) -> None:
        for row, totals in zip(self._rows(row_set), sums, strict=True):
            for v, total in enumerate(totals):
                self._slot(waiting, row, v).store(total.value)

    def finish(self, row_set: Int, sums: Sums, outputs: Outputs) -> None:
        b, layout = self._b, self._layout
        unpadded = layout.row_sets * layout.rows == layout.group_outputs
        for row, totals in zip(self._rows(row_set), sums, strict=True):
            with b.when(unpadded or row < layout.group_outputs):
                for total, (start, mask) in zip(totals, outputs, strict=True):
                    at = self._plane(row) + start
                    store_result(b, layout.spec, self._image, at, total.value, mask)

    def _rows(self, row_set: Int, ahead: int = 0) -> list[Int]:
        first = row_set * self._layout.rows
        positions = [first + (ahead + i) for i in range(self._layout.rows)]
        if self._layout.grouping.sorts:
            return [self._sorted_rows[position] for position in positions]
        return positions

    def _plane(self, row: Int) -> Int:
        layout = self._layout
        return (row + self._group * layout.group_outputs) * math.prod(layout.spec.out_size)

    def _slot(self, waiting: Pointer, row: Int, vector: int) -> Pointer:
        return waiting + row * (self._layout.vectors * self._b.lanes) + vector * self._b.lanes


def _add_column(b: KernelBuilder, rows: Sums, inputs: Pointer, weights: Pointer) -> None:
    """Whichever side is shorter is held in registers while the other goes by."""
    vectors = range(len(rows[0]))
    if len(rows) <= len(vectors):
        held = [(weights + i).broadcast() for i in range(len(rows))]
        for v in vectors:
            pixels = (inputs + v * b.lanes).load()
            for row, weight in zip(rows, held, strict=True):
                row[v].value = b.multiply_add(weight, pixels, row[v].value)
    else:
        held = [(inputs + v * b.lanes).load() for v in vectors]
        for i, row in enumerate(rows):
            weight = (weights + i).broadcast()
            for total, pixels in zip(row, held, strict=True):
                total.value = b.multiply_add(weight, pixels, total.value)
