"""The kernel behind `winograd` and `fft`.

    tile of y = epilogue(bias + inverse(sum over c of forward(tile of x[c]) * weights[c]))

The product is pointwise in the transformed domain, so the channel sum is one matrix product for
each point. A section is a row of tiles. A band of sections is transformed into scratch as
[plane][channel vector][tile][lane], then taken through the product and back for one chunk of
output channels at a time. Threads that share a band each transform it, so none waits for another.
"""

import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Protocol

import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.kernel import Kernel, KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Pointer
from convswap.backends.cpu.kernels.channel_lanes import (
    Product,
    ProductShape,
    in_chunks,
    most_pixels,
)
from convswap.backends.cpu.kernels.channel_lanes.sections import Section, Sections, balanced
from convswap.backends.cpu.kernels.generated import (
    Floats,
    Generated,
    conv_builder,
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


class Transform(Protocol):
    """A transformed tile has `points * parts` planes: plane `point * parts + part`."""

    @property
    def in_size(self) -> Pair: ...
    @property
    def out_size(self) -> Pair: ...
    @property
    def points(self) -> int: ...
    @property
    def parts(self) -> int: ...
    @property
    def phases(self) -> int:
        """Tiles that interleave within those sizes, each a pixel to the right of the last."""

    def weight_matrix(self) -> NDArray:
        """From a kernel's taps to its planes, in float64."""

    def forward(self, b: KernelBuilder, pixels: Grid, planes: Grid) -> None: ...
    def inverse(self, b: KernelBuilder, planes: Grid, pixels: Grid) -> None: ...


@dataclass(frozen=True)
class TransformedLayout:
    transform: Transform
    sections: Sections
    target: Target
    segment_tiles: int
    band: int  # sections
    block: int  # tiles that are multiplied together
    vectors: int


class Transformed(Generated[TransformedLayout]):
    """Tilings name a `transform` by their own keys, and add `vectors` and `band`."""

    method = "tiles"
    widest_segment: int  # in pixels

    @abstractmethod
    def transform(self, spec: ConvSpec, tiling: Tiling) -> Transform: ...

    def unshuffle(self, spec: ConvSpec) -> int:
        """See `Sections`. The transform then meets a stride, and a kernel, that much smaller."""
        return 1

    def _sections(self, spec: ConvSpec, transform: Transform) -> tuple[Sections, int]:
        """With the tiles in each."""
        (rows, columns), (in_rows, in_columns) = transform.out_size, transform.in_size
        side = self.unshuffle(spec)
        tiles = balanced(
            ceil_div(spec.out_size[1], columns), self.widest_segment // side // columns
        )
        window = (in_rows, (tiles - 1) * columns * (spec.stride[1] // side) + in_columns)
        return Sections(spec, (rows, tiles * columns), window, side), tiles * transform.phases

    def tiling(self, spec: ConvSpec, shape: Tiling, vectors: int, band_bytes: int) -> Tiling:
        transform, lanes = self.transform(spec, shape), self.target.lanes
        sections, tiles = self._sections(spec, transform)
        channels = round_up(sections.channels, lanes)
        fitting = band_bytes // (4 * tiles * transform.points * transform.parts * channels)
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
        inputs = self._sections(spec, transform)[0].channels
        return 4 * transform.points * transform.parts * inputs * outputs

    def layout(self, spec: ConvSpec, tiling: Tiling) -> TransformedLayout:
        if self.weight_bytes(spec, tiling) > MEMORY_BOUND:
            raise InputError("the transformed weights would exceed the memory bound")
        transform = self.transform(spec, tiling)
        vectors, band = (
            tiling_number(tiling, "vectors", 8),
            tiling_number(tiling, "band", _LONGEST_BAND),
        )
        sections, tiles = self._sections(spec, transform)
        most = most_pixels(vectors, transform.parts, self.target)
        lengths = (
            range(most, most // 2 - 1, -1) if band * tiles > most > 1 else [min(most, band * tiles)]
        )
        block = min(lengths, key=lambda length: round_up(band * tiles, length))
        return TransformedLayout(transform, sections, self.target, tiles, band, block, vectors)

    def pack(self, layout: TransformedLayout, weight: Floats, bias: Floats) -> tuple[NDArray, ...]:
        width = layout.vectors * layout.target.lanes
        matrix = torch.from_numpy(layout.transform.weight_matrix())
        chunks = torch.from_numpy(in_chunks(_unshuffled(weight, layout.sections.unshuffle), width))
        planes = chunks.new_empty((len(chunks), len(matrix), chunks[0, 0].numel()))
        taps, product = matrix.new_empty(chunks[0].shape), matrix.new_empty(planes[0].shape)
        for chunk, transformed in zip(chunks, planes, strict=True):
            transformed.copy_(torch.mm(matrix, taps.copy_(chunk).flatten(1), out=product))
        return planes.numpy(), pad_axis(bias, 0, width)

    def generate(self, layout: TransformedLayout) -> Kernel:
        return _generate(layout)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        transform = self.transform(spec, tiling)
        tiles = math.prod(map(ceil_div, spec.out_size, transform.out_size)) * spec.batch
        tiles *= transform.phases
        inputs = self._sections(spec, transform)[0].channels
        return tiles * transform.points * transform.parts**2 * inputs * spec.out_channels


def _unshuffled(weight: Floats, side: int) -> Floats:
    squares = pad_axis(pad_axis(weight, 2, side), 3, side)
    outputs, inputs, rows, columns = squares.shape
    squares = squares.reshape(outputs, inputs, rows // side, side, columns // side, side)
    return squares.transpose(0, 1, 3, 5, 2, 4).reshape(outputs, -1, rows // side, columns // side)


def _generate(layout: TransformedLayout) -> Kernel:
    transform, sections, spec = layout.transform, layout.sections, layout.sections.spec
    b = conv_builder(spec, layout.target)
    all_weights, bias = b.constant(0), b.constant(1)
    parts, planes = transform.parts, transform.points * transform.parts
    width, in_vectors = layout.vectors * b.lanes, ceil_div(sections.channels, b.lanes)
    band_tiles = round_up(layout.band * layout.segment_tiles, layout.block)
    # An odd number of vectors between planes spreads a tile's planes over the cache's sets.
    in_step = (in_vectors * band_tiles | 1) * b.lanes
    out_step = (layout.vectors * band_tiles | 1) * b.lanes
    spectra = Grid(b.scratch(planes * in_step), in_step)
    products = Grid(b.scratch(planes * out_step), out_step)
    window = b.scratch(max(sections.input_floats(b.lanes), sections.output_floats(b.lanes)))
    shape = ProductShape(
        channels=sections.channels,
        pixel_offsets=[tile * b.lanes for tile in range(layout.block)],
        vectors=layout.vectors,
        channel_vector_step=band_tiles * b.lanes,
        passes=band_tiles // layout.block,
        parts=parts,
        part_step=in_step,
    )
    total, point_floats = b.batch * sections.per_image, parts * sections.channels * width

    def in_window(tile: Int, stride: int) -> Pointer:
        number, phase = tile.split(transform.phases)
        return window + (number * (transform.out_size[1] * stride) + phase) * b.lanes

    for band, first_chunk, end_chunk in b.share_rows(
        (total + layout.band - 1) // layout.band,
        ceil_div(spec.out_channels, width),
        # Transforming a byte costs a few times more than fetching one.
        row_bytes=2 * 4 * planes * in_step,
        column_bytes=4 * transform.points * point_floats,
    ):
        members = b.min(layout.band, total - band * layout.band)
        for vector in b.range(in_vectors):
            for member in b.range(members):
                Section(b, sections, band * layout.band + member).read(window, vector * b.lanes)
                for tile in b.range(layout.segment_tiles):
                    pixels = in_window(tile, spec.stride[1] // sections.unshuffle)
                    slot = spectra.at(0, vector * band_tiles + member * layout.segment_tiles + tile)
                    transform.forward(
                        b, Grid(pixels, sections.window[1] * b.lanes), Grid(slot, in_step)
                    )

        for chunk in b.range(first_chunk, end_chunk):
            for point in b.range(transform.points):
                weights = all_weights + (chunk * transform.points + point) * point_floats
                upcoming = b.variable(weights + max(point_floats, 1024))
                for tile in b.range(0, members * layout.segment_tiles, layout.block):
                    product = Product(b, shape)
                    upcoming.value = product.add(
                        spectra.at(point * parts, tile), weights, upcoming.value
                    )
                    for i, v, part in itertools.product(
                        *map(range, (layout.block, layout.vectors, parts))
                    ):
                        slot = products.at(point * parts + part, tile + (v * band_tiles + i))
                        slot.store(product.result(i, v, part))

            for lane in b.range(0, b.min(width, spec.out_channels - chunk * width), b.lanes):
                channel = chunk * width + lane
                for member in b.range(members):
                    first_slot = lane // b.lanes * band_tiles + member * layout.segment_tiles
                    for tile in b.range(layout.segment_tiles):
                        pixels = in_window(tile, 1)
                        slot = products.at(0, first_slot + tile)
                        transform.inverse(
                            b, Grid(slot, out_step), Grid(pixels, sections.size[1] * b.lanes)
                        )
                    section = Section(b, sections, band * layout.band + member)
                    section.write(window, channel, (bias + channel).load())
    return b.finish(overwrites=1 if spec.residual else None)
