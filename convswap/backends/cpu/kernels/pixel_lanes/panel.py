"""Emits the copy of one strip's input into the panel, and locates the strip's output."""

from __future__ import annotations

import math
from collections.abc import Iterator

from convswap.backends.cpu.codegen.builder import Builder
from convswap.backends.cpu.codegen.memory import CACHE_LINE, ceil_div
from convswap.backends.cpu.codegen.shuffles import gather, pick
from convswap.backends.cpu.codegen.values import Flag, Index, Int, Pointer, Vector
from convswap.backends.cpu.kernels.pixel_lanes import StripLayout

# Up to this stride, whole vectors are loaded and shuffled; beyond it, lanes are gathered.
_WIDEST_SHUFFLED_STRIDE = 4


class Strip:
    def __init__(self, b: Builder, layout: StripLayout, number: Index) -> None:
        self._b, self._layout = b, layout
        level: Index = 0
        stack: Index = 0
        if layout.strips > 1:
            level, stack = b.integer(number).split(layout.stacks)
        only_long = layout.long_strips == layout.stack_strips
        self._is_long: Flag | bool = only_long or level < layout.long_strips
        self._first_vector = level * (layout.vectors - 1) + b.min(level, layout.long_strips)
        self._left = stack * layout.columns

    def lengths(self) -> Iterator[int]:
        """A branch for each number of vectors that the strip may have."""
        for long in self._b.either(self._is_long):
            yield self._layout.vectors if long else self._layout.vectors - 1

    def output(self, vector: int, vectors: int) -> tuple[Index, Flag | None]:
        """Where a vector of the strip starts in an output plane, and its lanes that exist."""
        b, layout = self._b, self._layout
        height, width = layout.spec.out_size
        pixels = b.lanes if layout.spec.pointwise else layout.map_rows * width
        start = (self._first_vector + vector) * pixels + self._left
        if layout.stacks > 1:
            return start, b.mask(0, width - self._left) if width % b.lanes else None
        ragged = vector == vectors - 1 and height * width % pixels
        return start, b.mask(0, b.min(pixels, height * width - start) if ragged else pixels)

    def column_readers(self) -> list[RowReader]:
        """One for each column of the kernel."""
        spec = self._layout.spec
        left = self._left * spec.stride[1] - spec.padding[2]
        lefts = (left + s * spec.dilation[1] for s in range(spec.kernel[1]))
        return [RowReader(self._b, self._layout, each) for each in lefts]

    def input_rows(self, plane: Pointer, row: Index, zeros: Pointer) -> list[Pointer]:
        """Those that one vector reads, from this `row` of the strip's input down."""
        b, layout, spec = self._b, self._layout, self._layout.spec
        (height, width), step = spec.in_size, spec.stride[0]
        top = b.integer(self._first_vector * (layout.map_rows * step) - spec.padding[0] + row)
        ys = (top + j * step for j in range(layout.map_rows))
        return [b.select(y.within(height), plane + y * width, zeros) for y in ys]

    def stage(self, panel: Pointer, planes: Pointer, channels: Index, zeros: Pointer) -> None:
        if not self._layout.spec.pointwise:
            self._stage_rows(panel, planes, channels, zeros)
            return
        for channel, values in self.read_pixels(planes, channels, zeros):
            for v, value in enumerate(values):
                (panel + (channel * len(values) + v) * self._b.lanes).store(value)

    def prefetch_next(self, planes: Pointer, block: Index, part: Int, parts: Index) -> None:
        """One of `parts` of what is staged after the `block` that begins at `planes`.

        Planes lie far apart, so the processor cannot guess which lines come next.
        """
        b, layout, spec = self._b, self._layout, self._layout.spec
        pixels, floats = math.prod(spec.in_size), layout.vectors * b.lanes
        cached = 4 * spec.in_channels * pixels <= b.target.threads * b.target.l2_bytes
        if cached or not spec.pointwise:
            return
        step = layout.block_channels * pixels
        next_strip = b.integer(floats - (layout.blocks - 1) * step)
        ahead = b.select(b.integer(block) < layout.blocks - 1, b.integer(step), next_strip)
        first = planes + (ahead + self._first_vector * b.lanes)
        share = (layout.block_channels - 1 + parts) // parts
        for channel in b.range(part * share, b.min((part + 1) * share, layout.block_channels)):
            for at in (*range(0, floats, CACHE_LINE // 4), floats - 1):
                (first + (channel * pixels + at)).prefetch(level=2)

    def read_pixels(
        self, planes: Pointer, channels: Index, zeros: Pointer
    ) -> Iterator[tuple[Int, list[Vector]]]:
        """For a kernel of one tap: loop over the channels, with the strip's vectors of each."""
        b, vectors = self._b, self._layout.vectors
        pixels = math.prod(self._layout.spec.in_size)
        if not self._layout.spec.pointwise:
            (reader,), rows = self.column_readers(), self._layout.panel_rows
            for channel in b.range(channels):
                plane = planes + channel * pixels
                yield channel, [reader.read(self.input_rows(plane, row, zeros)) for row in rows]
            return
        first = self._first_vector * b.lanes
        # A short strip at the end of the map can stop in either of the last two vectors.
        masks = [
            b.mask(0, pixels - first - v * b.lanes) if v >= vectors - 2 else None
            for v in range(vectors)
        ]
        for channel in b.range(channels):
            source = planes + (channel * pixels + first)
            yield channel, [(source + v * b.lanes).load(mask) for v, mask in enumerate(masks)]

    def _stage_rows(self, panel: Pointer, planes: Pointer, channels: Index, zeros: Pointer) -> None:
        b, layout, readers = self._b, self._layout, self.column_readers()
        panel_rows = layout.panel_rows
        row_table = b.table(panel_rows)
        for channel in b.range(channels):
            plane = planes + channel * math.prod(layout.spec.in_size)
            for slot in b.range(len(panel_rows)):
                rows = self.input_rows(plane, row_table[slot], zeros)
                copy = panel + (channel * layout.channel_vectors + slot) * b.lanes
                for s, reader in enumerate(readers):
                    (copy + s * len(panel_rows) * b.lanes).store(reader.read(rows))


class RowReader:
    """Reads every `step`th pixel from column `left` of each input row into one vector."""

    def __init__(self, b: Builder, layout: StripLayout, left: Index) -> None:
        self._b, self._step = b, layout.spec.stride[1]
        self._gathers = self._step > _WIDEST_SHUFFLED_STRIDE
        span = (layout.columns - 1) * self._step + 1
        first, end = b.max(-left, 0), b.min(layout.spec.in_size[1] - left, span)
        # (row, part of the unstrided span, offset in the row, mask), computed outside the loops
        self._loads: list[tuple[int, int, Index, Flag | None]] = []
        for row in range(layout.map_rows):
            skip = row * layout.columns * self._step
            if self._gathers:
                mask = b.mask(skip + first, skip + end, self._step)
                self._loads.append((row, 0, left - skip, mask))
                continue
            for part in range(skip // b.lanes, ceil_div(skip + span, b.lanes)):
                lead = skip - part * b.lanes
                self._loads.append((row, part, left - lead, b.mask(lead + first, lead + end)))

    def read(self, rows: list[Pointer]) -> Vector:
        b = self._b
        parts: dict[int, Vector] = {}
        for row, part, offset, mask in self._loads:
            so_far = parts.get(part, b.splat(0.0))
            source = rows[row] + offset
            if self._gathers:
                parts[part] = gather(source, b.steps(self._step), mask, so_far)
            else:
                parts[part] = source.load(mask, so_far)
        if self._gathers or self._step == 1:
            return parts[0]
        places = [divmod(lane * self._step, b.lanes) for lane in range(b.lanes)]
        return pick([*parts.values()], [(n if n in parts else 0, lane) for n, lane in places])
