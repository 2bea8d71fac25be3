"""Cuts the output into sections, and moves each between planes and windows.

A window is [row][column][lane] in scratch, for one vector of channels. Reading it in fills the
padding, and writing it out drops what lies beyond the map, so the code in between has no edges.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.shuffles import pick, transpose
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Flag, Index, Int, Pointer, Vector
from convswap.backends.cpu.kernels.generated import balanced, store_result
from convswap.ir.spec import ConvSpec, Pair

_WIDEST_SEGMENT = 128


class Sections:
    """Each has `size` output pixels, and reads a `window` of input pixels.

    By default a window holds just what the kernel reads. With `unshuffle`, each square of that many
    pixels a side is read as one pixel with that many more channels.
    """

    def __init__(
        self, spec: ConvSpec, lanes: int, size: Pair, window: Pair | None = None, unshuffle: int = 1
    ) -> None:
        self.spec, self.size, self.unshuffle = spec, size, unshuffle
        rows, columns = ((size[i] - 1) * spec.stride[i] + spec.span[i] for i in (0, 1))
        self.window = window or (rows, columns)
        self.across = ceil_div(spec.out_size[1], size[1])
        self.per_image = ceil_div(spec.out_size[0], size[0]) * self.across
        self.input_floats = math.prod(self.window) * lanes
        # Writing out reads whole blocks of `lanes` pixels, so the last may reach past the end.
        self.output_floats = (math.prod(size) + lanes) * lanes


class Section:
    """The section of this number, counting through the whole batch."""

    def __init__(self, b: KernelBuilder, sections: Sections, number: Index) -> None:
        self._b, self._sections, self._spec = b, sections, sections.spec
        self.image, within = b.integer(number).split(sections.per_image)
        row, column = (0, 0) if isinstance(within, int) else within.split(sections.across)
        self.top, self.left = row * sections.size[0], column * sections.size[1]
        self.rows = b.min(sections.size[0], self._spec.out_size[0] - self.top)
        self.input_top = self.top * self._spec.stride[0] - self._spec.padding[0]

    def read(self, window: Pointer, first_channel: Index, fill: float = 0.0) -> None:
        if self._sections.unshuffle > 1:
            self._read_unshuffled(window, first_channel)
            return
        b, spec = self._b, self._spec
        (height, width), (rows, columns) = spec.in_size, self._sections.window
        left = self.left * spec.stride[1] - spec.padding[2]
        planes = b.input(0, self.image) + first_channel * (height * width)
        channels = min(b.lanes, spec.in_channels)
        always = spec.in_channels % b.lanes or b.lanes
        # Zero for the last, partial vector of channels, which turns its missing planes' loads off.
        full = b.min(b.max(spec.in_channels - first_channel - b.lanes + 1, 0), 1)

        def read_row(source: Pointer, target: Pointer) -> None:
            for x, count in b.pieces(columns, b.lanes):
                start, stop = -(left + x), b.min(width - left - x, count)
                inside = b.mask(start, stop)
                optional = b.mask(start, stop * full) if always < channels else None
                masks = [inside if c < always else optional for c in range(channels)]
                pixels = [b.splat(fill)] * b.lanes
                for c, mask in enumerate(masks):
                    pixels[c] = (source + (x + c * height * width)).load(mask, fill)
                for i, vector in enumerate(transpose(pixels)[:count]):
                    (target + (x + i) * b.lanes).store(vector)

        for row in b.range(rows):
            y, target = self.input_top + row, window + row * (columns * b.lanes)
            for in_map in b.either(y.within(height)):
                if in_map:
                    read_row(planes + (y * width + left), target)
                else:
                    for x in b.range(columns):
                        (target + x * b.lanes).store(b.splat(fill))

    def _read_unshuffled(self, window: Pointer, first_channel: Index) -> None:
        b, spec, side = self._b, self._spec, self._sections.unshuffle
        (height, width), (rows, columns) = spec.in_size, self._sections.window
        left, first_plane = self.left * side - spec.padding[2], first_channel // side**2

        def read_line(plane: Index, y: Int, x: Index) -> list[Vector]:
            """A vector for each column of the squares."""
            exists = y.within(height) & (b.integer(plane) < spec.in_channels)
            end = b.select(exists, b.integer(width), b.integer(0))
            line = b.input(0, self.image) + (plane * height + y) * width
            starts = (left + x * side + part * b.lanes for part in range(side))
            parts = [(line + at).load(b.mask(-at, end - at)) for at in starts]
            return [
                pick(parts, [divmod(lane * side + column, b.lanes) for lane in range(b.lanes)])
                for column in range(side)
            ]

        for row in b.range(rows):
            for x, count in b.pieces(columns, b.lanes):
                pixels: list[Vector] = []
                for plane in range(min(b.lanes // side**2, spec.in_channels)):
                    for y in range(side):
                        pixels += read_line(first_plane + plane, self.input_top + row * side + y, x)
                pixels += [b.splat(0.0)] * (b.lanes - len(pixels))
                for i, vector in enumerate(transpose(pixels)[:count]):
                    (window + (row * columns + x + i) * b.lanes).store(vector)

    def write(self, window: Pointer, first_channel: Index, bias: Vector | None) -> None:
        """Add the bias, apply the epilogue and store the pixels that exist."""
        b, spec = self._b, self._spec
        (height, width), columns = spec.out_size, self._sections.size[1]
        corner = first_channel * (height * width) + self.top * width + self.left
        channels = min(b.lanes, spec.out_channels)
        always = spec.out_channels % b.lanes or b.lanes

        def write_block(source: Index, at: Index, count: int, mask: Flag | None) -> None:
            pixels = [(window + (source + i) * b.lanes).load() for i in range(count)]
            pixels = pixels if bias is None else [pixel + bias for pixel in pixels]
            planes = transpose(pixels + [b.splat(0.0)] * (b.lanes - count))
            for c in range(always):
                store_result(b, spec, self.image, at + c * height * width, planes[c], mask)
            if always < channels:
                with b.when(b.integer(first_channel) + b.lanes <= spec.out_channels):
                    for c in range(always, channels):
                        store_result(b, spec, self.image, at + c * height * width, planes[c], mask)

        if columns == width:  # whole rows follow each other, so no row's end cuts a block short
            pixels = self.rows * width
            count = min(b.lanes, math.prod(self._sections.size))
            for x in b.range(0, pixels, b.lanes):
                write_block(x, corner + x, count, b.mask(0, pixels - x))
            return
        visible = b.min(columns, width - self.left)
        for row in b.range(self.rows):
            for x in b.range(0, visible, b.lanes):
                at, count = corner + row * width + x, min(b.lanes, columns, width)
                write_block(row * columns + x, at, count, b.mask(0, visible - x))


class SlidingLayout(Sections):
    """For kernels in which each channel's output depends on one vector of input channels."""

    def __init__(self, spec: ConvSpec, lanes: int, most_run: int, rows: int) -> None:
        columns = balanced(spec.out_size[1], _WIDEST_SEGMENT)
        self.run = balanced(columns, most_run)  # neighbouring outputs that are computed together
        size = (balanced(spec.out_size[0], rows), round_up(columns, self.run))
        super().__init__(spec, lanes, size)


def section_rows(spec: ConvSpec, target: Target) -> int:
    """Tall sections read long runs of each plane, but must fit in cache and share out evenly."""
    one_row = SlidingLayout(spec, target.lanes, 1, 1)
    window_rows = target.l2_bytes // 4 // (one_row.window[1] * target.vector_bytes)
    tallest = max((window_rows - spec.span[0]) // spec.stride[0] + 1, 1)
    height, threads = spec.out_size[0], target.threads
    columns = max(spec.batch, 1) * one_row.across * ceil_div(spec.out_channels, target.lanes)

    def busiest_thread(rows: int) -> int:
        """In rows, counting a section's overlap with the next and its start as more rows."""
        turns = ceil_div(columns * ceil_div(height, rows), threads)
        return turns * (balanced(height, rows) + spec.span[0] // 2 + 2)

    return balanced(height, min(range(min(tallest, height), 0, -1), key=busiest_thread))


class Run(NamedTuple):
    """One run of output pixels, for one vector of channels."""

    corner: Pointer  # its first pixel's top left input, in the window
    vector: Index
    y: Int
    x: Index


def slide(
    b: KernelBuilder, layout: SlidingLayout, compute: Callable[[Run], list[Vector]], fill: float
) -> None:
    """Emit a kernel that stores what `compute` gives for each run. Padding holds `fill`."""
    spec = layout.spec
    inputs, outputs = b.scratch(layout.input_floats), b.scratch(layout.output_floats)
    vectors = ceil_div(spec.out_channels, b.lanes)
    for image, number, vector in b.share_images(layout.per_image, vectors):
        section = Section(b, layout, image * layout.per_image + number)
        section.read(inputs, vector * b.lanes, fill)
        for row in b.range(section.rows):
            for column in b.range(0, layout.size[1], layout.run):
                first = row * (spec.stride[0] * layout.window[1]) + column * spec.stride[1]
                corner = inputs + first * b.lanes
                run = Run(corner, vector, section.top + row, section.left + column)
                for i, result in enumerate(compute(run)):
                    (outputs + (row * layout.size[1] + column + i) * b.lanes).store(result)
        section.write(outputs, vector * b.lanes, None)
