"""The `shift` kernel with output channels in the lanes, which wastes none on small maps.

    y[:, p] = epilogue(bias + sum over live taps t, channels c of x[c, p + t] * w[t, c, :])

A band of sections is read into windows once. Blocks of pixels then keep their sums in registers
while each tap adds its shifted, strided view of those windows.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import Kernel
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.kernels.channel_lanes import (
    Product,
    ProductShape,
    in_chunks,
    most_pixels,
)
from convswap.backends.cpu.kernels.channel_lanes.sections import Section, Sections, balanced
from convswap.backends.cpu.kernels.generated import Floats, conv_builder, pad_axis
from convswap.backends.torch.shifted import live_taps
from convswap.ir.spec import ConvSpec

_WIDEST_SEGMENT = 112
_MOST_BAND_PIXELS = 256


@dataclass(frozen=True)
class DirectLayout:
    sections: Sections
    target: Target
    block: tuple[int, int, int]  # sections, rows and columns that are computed together
    band: int  # sections
    vectors: int
    original: ConvSpec

    @classmethod
    def fitting(cls, original: ConvSpec, target: Target, vectors: int) -> DirectLayout:
        spec = original
        if spec.pointwise:
            spec = replace(spec, in_size=(1, math.prod(spec.in_size)))
        (height, width), most = spec.out_size, most_pixels(vectors, 1, target)
        pixel_bytes = 4 * round_up(spec.in_channels, target.lanes) * math.prod(spec.stride)
        pixels = min(max(target.l2_bytes // 2 // pixel_bytes, most), _MOST_BAND_PIXELS)

        columns = balanced(width, min(pixels, _WIDEST_SEGMENT))
        block_columns = _least_waste(columns, most)
        columns = round_up(columns, block_columns)
        rows = balanced(height, pixels // columns)
        block_rows = balanced(rows, most // block_columns)
        sections = Sections.direct(spec, (round_up(rows, block_rows), columns))
        batch_sections = max(spec.batch, 1) * sections.per_image
        band = balanced(batch_sections, pixels // math.prod(sections.window))
        block = (balanced(band, most // (block_rows * block_columns)), block_rows, block_columns)
        return cls(sections, target, block, round_up(band, block[0]), vectors, original)


def pack(layout: DirectLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
    """Weights, bias, and the count and window offsets of the taps that can add anything."""
    spec, lanes = layout.sections.spec, layout.target.lanes
    rows, columns = np.array(live_taps(spec, torch.from_numpy(weight)), np.int64).reshape(-1, 2).T
    offsets = rows * spec.dilation[0] * layout.sections.window[1] + columns * spec.dilation[1]
    width = layout.vectors * lanes
    weights = in_chunks(weight, width)
    return (
        weights if len(rows) == weights.shape[1] else weights[:, rows * spec.kernel[1] + columns],
        pad_axis(bias, 0, width),
        np.array([len(offsets), *(offsets * lanes)], np.int64),
    )


def generate(layout: DirectLayout) -> Kernel:
    sections, spec = layout.sections, layout.sections.spec
    b = conv_builder(layout.original, layout.target)
    all_weights, bias, taps = b.constant(0), b.constant(1), b.constant(2, "i64")
    width = layout.vectors * b.lanes
    in_floats, out_floats = sections.input_floats(b.lanes), sections.output_floats(b.lanes)
    in_vectors = ceil_div(spec.in_channels, b.lanes)
    inputs = b.scratch(in_vectors * layout.band * in_floats)
    outputs = b.scratch(layout.vectors * layout.band * out_floats)

    def input_offset(member, row, column):  # type: ignore[no-untyped-def]
        pixel = row * (spec.stride[0] * sections.window[1]) + column * spec.stride[1]
        return member * in_floats + pixel * b.lanes

    def output_offset(member, row, column):  # type: ignore[no-untyped-def]
        return member * out_floats + (row * sections.size[1] + column) * b.lanes

    block = list(itertools.product(*map(range, layout.block)))
    shape = ProductShape(
        channels=spec.in_channels,
        pixel_offsets=[input_offset(*pixel) for pixel in block],
        vectors=layout.vectors,
        channel_vector_step=layout.band * in_floats,
        passes=layout.band * math.prod(sections.size) // len(block),
    )
    total, tap_floats = b.batch * sections.per_image, spec.in_channels * width
    for band, first_chunk, end_chunk in b.share_rows(
        (total + layout.band - 1) // layout.band,
        ceil_div(spec.out_channels, width),
        row_bytes=4 * in_vectors * layout.band * in_floats,
        column_bytes=4 * tap_floats * math.prod(spec.kernel),
    ):
        members = b.min(layout.band, total - band * layout.band)
        for member in b.range(members):
            section = Section(b, sections, band * layout.band + member)
            for vector in b.range(in_vectors):
                section.read(inputs + (vector * layout.band + member) * in_floats, vector * b.lanes)

        for chunk in b.range(first_chunk, end_chunk):
            weights = all_weights + chunk * taps[0] * tap_floats
            upcoming = b.variable(weights + taps[0] * tap_floats)
            for member in b.range(0, members, layout.block[0]):
                for row in b.range(0, sections.size[0], layout.block[1]):
                    for column in b.range(0, sections.size[1], layout.block[2]):
                        product = Product(b, shape)
                        corner = inputs + input_offset(member, row, column)
                        for tap in b.range(taps[0]):
                            view, tap_weights = corner + taps[tap + 1], weights + tap * tap_floats
                            upcoming.value = product.add(view, tap_weights, upcoming.value)
                        corner = outputs + output_offset(member, row, column)
                        for (i, pixel), v in itertools.product(
                            enumerate(block), range(shape.vectors)
                        ):
                            at = v * layout.band * out_floats + output_offset(*pixel)
                            (corner + at).store(product.result(i, v))

            channels = b.min(width, spec.out_channels - chunk * width)
            for member in b.range(members):
                section = Section(b, sections, band * layout.band + member)
                for lane in b.range(0, channels, b.lanes):
                    window = outputs + (lane // b.lanes * layout.band + member) * out_floats
                    channel = chunk * width + lane
                    section.write(window, channel, (bias + channel).load())
    return b.finish(overwrites=1 if spec.residual else None)


def _least_waste(count: int, most: int) -> int:
    """A block length, at least half of `most` if there is room, that overshoots `count` least."""
    lengths = range(min(most, count), min(ceil_div(most, 2), count) - 1, -1)
    return min(lengths, key=lambda length: round_up(count, length))
