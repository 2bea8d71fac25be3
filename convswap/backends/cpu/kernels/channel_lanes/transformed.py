"""The kernel behind `winograd` and `fft`.

    tile of y = epilogue(bias + inverse(sum over c of forward(tile of x[c]) * weights[c]))

The product is pointwise in the transformed domain, so the channel sum is one matrix product for
each point. A section is a row of tiles. A band of sections is transformed into scratch as
[plane][channel vector][tile][lane], then taken through the product and back for one chunk of
output channels at a time. Threads that share a band each transform it, so none waits for another.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer
from convswap.backends.cpu.kernels.channel_lanes import Product, in_chunks, most_pixels
from convswap.backends.cpu.kernels.channel_lanes.sections import Section, Sections
from convswap.backends.cpu.kernels.generated import (
    Floats,
    Generated,
    balanced,
    pad_axis,
    tiling_number,
)
from convswap.backends.implementation import MEMORY_BOUND
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec, Pair
from convswap.support.errors import InputError

_LONGEST_BAND = 64


@dataclass(frozen=True)
class Grid:
    """Vectors in scratch, `step` floats apart on the first axis and adjacent on the second."""

    start: Pointer
    step: int

    def at(self, major: Index, minor: Index = 0) -> Pointer:
        return self.start + (major * self.step + minor * self.start.builder.lanes)


class Transform(ABC):
    """A transformed tile has `points * parts` planes: plane `point * parts + part`."""

    spec: ConvSpec
    in_size: Pair
    out_size: Pair
    points: int
    widest_segment: int  # in pixels
    parts = 1
    phases = 1  # tiles that interleave within those sizes, each a pixel to the right of the last
    unshuffle = 1  # see `Sections`; the transform meets a stride, and a kernel, that much smaller

    @abstractmethod
    def weight_matrix(self) -> NDArray:
        """From a kernel's taps to its planes, in float64."""

    @abstractmethod
    def forward(self, b: KernelBuilder, pixels: Grid, planes: Grid) -> None: ...

    @abstractmethod
    def inverse(self, b: KernelBuilder, planes: Grid, pixels: Grid) -> None: ...

    @property
    def tiles(self) -> int:
        """In the whole batch."""
        per_image = math.prod(map(ceil_div, self.spec.out_size, self.out_size))
        return self.spec.batch * per_image * self.phases

    @property
    def channels(self) -> int:
        return self.spec.in_channels * self.unshuffle**2


class TransformedLayout(Sections):
    """A band has `band` sections, and a chunk has `vectors` of output channels."""

    def __init__(self, transform: Transform, target: Target, vectors: int, band: int) -> None:
        self.transform, self.vectors, self.band = transform, vectors, band
        spec, side = transform.spec, transform.unshuffle
        (rows, columns), (in_rows, in_columns) = transform.out_size, transform.in_size
        widest = transform.widest_segment // side // columns
        tiles = balanced(ceil_div(spec.out_size[1], columns), widest)
        window = (in_rows, (tiles - 1) * columns * (spec.stride[1] // side) + in_columns)
        super().__init__(spec, target.lanes, (rows, tiles * columns), window, side)
        self.tiles = tiles * transform.phases  # in a section
        count, most = band * self.tiles, most_pixels(vectors, transform.parts, target)
        lengths = range(most, most // 2 - 1, -1) if count > most > 1 else [min(most, count)]
        # The tiles that are multiplied together.
        self.block = min(lengths, key=lambda length: round_up(count, length))


class Transformed(Generated[TransformedLayout]):
    """Tilings name a `transform` by their own keys, and add `vectors` and `band`."""

    method = "tiles"

    @abstractmethod
    def transform(self, spec: ConvSpec, tiling: Tiling) -> Transform: ...

    def tiling(self, spec: ConvSpec, shape: Tiling, vectors: int, band_bytes: int) -> Tiling:
        transform, lanes = self.transform(spec, shape), self.target.lanes
        sections = TransformedLayout(transform, self.target, 1, 1)
        channels = round_up(transform.channels, lanes)
        section_bytes = 4 * sections.tiles * transform.points * transform.parts * channels
        fitting = band_bytes // section_bytes
        # Threads share out bands times chunks, so many threads need smaller ones.
        total, threads = max(spec.batch, 1) * sections.per_image, self.target.threads
        out_vectors = ceil_div(spec.out_channels, lanes)
        vectors = balanced(out_vectors, min(vectors, total * out_vectors // threads))
        chunks = ceil_div(out_vectors, vectors)

        def busiest_thread(band: int) -> float:
            """In sections. Going over the weights once more counts as half of one."""
            return ceil_div(ceil_div(total, band) * chunks, threads) * (band + 0.5)

        band = min(range(max(min(fitting, total, _LONGEST_BAND), 1), 0, -1), key=busiest_thread)
        return {**shape, "vectors": vectors, "band": band}

    def weight_bytes(self, spec: ConvSpec, shape: Tiling) -> int:
        transform = self.transform(spec, shape)
        outputs = round_up(spec.out_channels, self.target.lanes)
        return 4 * transform.points * transform.parts * transform.channels * outputs

    def layout(self, spec: ConvSpec, tiling: Tiling) -> TransformedLayout:
        if self.weight_bytes(spec, tiling) > MEMORY_BOUND:
            raise InputError("the transformed weights would exceed the memory bound")
        vectors = tiling_number(tiling, "vectors", 8)
        band = tiling_number(tiling, "band", _LONGEST_BAND)
        return TransformedLayout(self.transform(spec, tiling), self.target, vectors, band)

    def pack(self, layout: TransformedLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        width = layout.vectors * self.target.lanes
        matrix = torch.from_numpy(layout.transform.weight_matrix())
        chunks = torch.from_numpy(in_chunks(_unshuffled(weight, layout.unshuffle), width))
        planes = chunks.new_empty((len(chunks), len(matrix), chunks[0, 0].numel()))
        taps, product = matrix.new_empty(chunks[0].shape), matrix.new_empty(planes[0].shape)
        for chunk, transformed in zip(chunks, planes, strict=True):
            transformed.copy_(torch.mm(matrix, taps.copy_(chunk).flatten(1), out=product))
        return planes.numpy(), pad_axis(bias, 0, width)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        transform = self.transform(spec, tiling)
        products = transform.tiles * transform.points * transform.parts**2
        return products * transform.channels * spec.out_channels

    def generate(self, b: KernelBuilder, layout: TransformedLayout) -> None:
        transform, spec, band, tiles = layout.transform, layout.spec, layout.band, layout.tiles
        all_weights, bias = b.constant(0), b.constant(1)
        parts, planes = transform.parts, transform.points * transform.parts
        width, in_vectors = layout.vectors * b.lanes, ceil_div(transform.channels, b.lanes)
        band_tiles = round_up(band * tiles, layout.block)
        # An odd number of vectors between planes spreads a tile's planes over the cache's sets.
        in_step = (in_vectors * band_tiles | 1) * b.lanes
        out_step = (layout.vectors * band_tiles | 1) * b.lanes
        spectra = Grid(b.scratch(planes * in_step), in_step)
        products = Grid(b.scratch(planes * out_step), out_step)
        window = b.scratch(max(layout.input_floats, layout.output_floats))
        product = Product(
            b,
            channels=transform.channels,
            pixel_offsets=[tile * b.lanes for tile in range(layout.block)],
            vectors=layout.vectors,
            channel_vector_step=band_tiles * b.lanes,
            passes=band_tiles // layout.block,
            parts=parts,
            part_step=in_step,
        )
        total, point_floats = b.batch * layout.per_image, parts * transform.channels * width

        def in_window(tile: Int, stride: int, columns: int) -> Grid:
            place, phase = tile.split(transform.phases)
            corner = window + (place * (transform.out_size[1] * stride) + phase) * b.lanes
            return Grid(corner, columns * b.lanes)

        for number, first_chunk, end_chunk in b.share_rows(
            (total + band - 1) // band,
            ceil_div(spec.out_channels, width),
            # Transforming a byte costs a few times more than fetching one.
            row_bytes=2 * 4 * planes * in_step,
            column_bytes=4 * transform.points * point_floats,
        ):
            members = b.min(band, total - number * band)
            for vector in b.range(in_vectors):
                for member in b.range(members):
                    Section(b, layout, number * band + member).read(window, vector * b.lanes)
                    for tile in b.range(tiles):
                        stride = spec.stride[1] // layout.unshuffle
                        pixels = in_window(tile, stride, layout.window[1])
                        slot = spectra.at(0, vector * band_tiles + member * tiles + tile)
                        transform.forward(b, pixels, Grid(slot, in_step))

            for chunk in b.range(first_chunk, end_chunk):
                for point in b.range(transform.points):
                    weights = all_weights + (chunk * transform.points + point) * point_floats
                    upcoming = b.variable(weights + max(point_floats, 1024))
                    for tile in b.range(0, members * tiles, layout.block):
                        sums = product.zeros()
                        product.add(sums, spectra.at(point * parts, tile), weights, upcoming)
                        for i, v, part in np.ndindex(layout.block, layout.vectors, parts):
                            slot = products.at(point * parts + part, tile + (v * band_tiles + i))
                            slot.store(sums[i][v][part].value)

                for lane in b.range(0, b.min(width, spec.out_channels - chunk * width), b.lanes):
                    channel = chunk * width + lane
                    for member in b.range(members):
                        first_slot = lane // b.lanes * band_tiles + member * tiles
                        for tile in b.range(tiles):
                            pixels = in_window(tile, 1, layout.size[1])
                            slot = products.at(0, first_slot + tile)
                            transform.inverse(b, Grid(slot, out_step), pixels)
                        section = Section(b, layout, number * band + member)
                        section.write(window, channel, (bias + channel).load())


def _unshuffled(weight: Floats, side: int) -> Floats:
    squares = pad_axis(pad_axis(weight, 2, side), 3, side)
    outputs, inputs, rows, columns = squares.shape
    squares = squares.reshape(outputs, inputs, rows // side, side, columns // side, side)
    return squares.transpose(0, 1, 3, 5, 2, 4).reshape(outputs, -1, rows // side, columns // side)
