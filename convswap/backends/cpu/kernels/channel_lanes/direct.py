"""The `shift` kernel with output channels in the lanes, which wastes none on small maps.

    y[:, p] = epilogue(bias + sum over live taps t, channels c of x[c, p + t] * w[t, c, :])

A band of sections is read into windows once. Blocks of pixels then keep their sums in registers
while each tap adds its shifted, strided view of those windows.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.kernels.channel_lanes import Product, in_chunks, most_pixels
from convswap.backends.cpu.kernels.channel_lanes.sections import Section, Sections
from convswap.backends.cpu.kernels.generated import (
    Floats,
    Generated,
    balanced,
    distinct,
    pad_axis,
    tiling_number,
)
from convswap.backends.torch.shifted import live_taps
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec

_WIDEST_SEGMENT = 112
_MOST_BAND_PIXELS = 256


class DirectLayout(Sections):
    def __init__(self, spec: ConvSpec, target: Target, vectors: int) -> None:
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
        super().__init__(spec, target.lanes, (round_up(rows, block_rows), columns))
        band = balanced(max(spec.batch, 1) * self.per_image, pixels // math.prod(self.window))
        block_sections = balanced(band, most // (block_rows * block_columns))
        self.block = (block_sections, block_rows, block_columns)  # that are computed together
        self.band = round_up(band, block_sections)  # in sections
        self.vectors = vectors


class DenseChannels(Generated[DirectLayout]):
    name = "shift"
    method = "channels"

    def decline_shape(self, spec: ConvSpec) -> str | None:
        return None if spec.groups == 1 else "channels in the lanes need groups of 1"

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        vectors = ceil_div(spec.out_channels, self.target.lanes)
        # With few pixels, only more vectors give enough independent sums.
        widths = (2, 3) if spec.batch * math.prod(spec.out_size) > 6 else (4,)
        return distinct([{"vectors": balanced(vectors, width)} for width in widths])

    def layout(self, spec: ConvSpec, tiling: Tiling) -> DirectLayout:
        return DirectLayout(spec, self.target, tiling_number(tiling, "vectors", 8))

    def pack(self, layout: DirectLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        """Weights, bias, and the count and window offsets of the taps that can add anything."""
        spec, lanes = layout.spec, self.target.lanes
        taps = live_taps(spec, torch.from_numpy(weight))
        rows, columns = np.array(taps, np.int64).reshape(-1, 2).T
        offsets = rows * spec.dilation[0] * layout.window[1] + columns * spec.dilation[1]
        width = layout.vectors * lanes
        weights = in_chunks(weight, width)
        if len(taps) < weights.shape[1]:
            weights = weights[:, rows * spec.kernel[1] + columns]
        return weights, pad_axis(bias, 0, width), np.array([len(taps), *offsets * lanes], np.int64)

    def generate(self, b: KernelBuilder, layout: DirectLayout) -> None:
        spec, band, width = layout.spec, layout.band, layout.vectors * b.lanes
        all_weights, bias, taps = b.constant(0), b.constant(1), b.constant(2, "i64")
        in_floats, out_floats = layout.input_floats, layout.output_floats
        in_vectors = ceil_div(spec.in_channels, b.lanes)
        inputs = b.scratch(in_vectors * band * in_floats)
        outputs = b.scratch(layout.vectors * band * out_floats)

        def input_offset(member, row, column):  # type: ignore[no-untyped-def]
            pixel = row * (spec.stride[0] * layout.window[1]) + column * spec.stride[1]
            return member * in_floats + pixel * b.lanes

        def output_offset(member, row, column):  # type: ignore[no-untyped-def]
            return member * out_floats + (row * layout.size[1] + column) * b.lanes

        block = list(itertools.product(*map(range, layout.block)))
        product = Product(
            b,
            channels=spec.in_channels,
            pixel_offsets=[input_offset(*pixel) for pixel in block],
            vectors=layout.vectors,
            channel_vector_step=band * in_floats,
            passes=band * math.prod(layout.size) // len(block),
        )
        total, tap_floats = b.batch * layout.per_image, spec.in_channels * width
        for number, first_chunk, end_chunk in b.share_rows(
            (total + band - 1) // band,
            ceil_div(spec.out_channels, width),
            row_bytes=4 * in_vectors * band * in_floats,
            column_bytes=4 * tap_floats * math.prod(spec.kernel),
        ):
            members = b.min(band, total - number * band)
            for member in b.range(members):
                section = Section(b, layout, number * band + member)
                for vector in b.range(in_vectors):
                    section.read(inputs + (vector * band + member) * in_floats, vector * b.lanes)

            for chunk in b.range(first_chunk, end_chunk):
                weights = all_weights + chunk * taps[0] * tap_floats
                upcoming = b.variable(weights + taps[0] * tap_floats)
                for member in b.range(0, members, layout.block[0]):
                    for row in b.range(0, layout.size[0], layout.block[1]):
                        for column in b.range(0, layout.size[1], layout.block[2]):
                            sums = product.zeros()
                            corner = inputs + input_offset(member, row, column)
                            for tap in b.range(taps[0]):
                                view = corner + taps[tap + 1]
                                product.add(sums, view, weights + tap * tap_floats, upcoming)
                            corner = outputs + output_offset(member, row, column)
                            for pixel, totals in zip(block, sums, strict=True):
                                for v, (result,) in enumerate(totals):
                                    at = v * band * out_floats + output_offset(*pixel)
                                    (corner + at).store(result.value)

                channels = b.min(width, spec.out_channels - chunk * width)
                for member in b.range(members):
                    section = Section(b, layout, number * band + member)
                    for lane in b.range(0, channels, b.lanes):
                        window = outputs + (lane // b.lanes * band + member) * out_floats
                        channel = chunk * width + lane
                        section.write(window, channel, (bias + channel).load())


def _least_waste(count: int, most: int) -> int:
    """A block length, at least half of `most` if there is room, that overshoots `count` least."""
    lengths = range(min(most, count), min(ceil_div(most, 2), count) - 1, -1)
    return min(lengths, key=lambda length: round_up(count, length))
