"""Winograd's F(m, 3) on pairs of 16-bit numbers.

A band's tiles are transformed into scratch as [point][tile][channel]. One chunk of output channels
at a time then goes through a matrix product for each point, and back.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import CACHE_LINE, ceil_div, round_up
from convswap.backends.cpu.codegen.values import Index, Integers, Pointer, Vector
from convswap.backends.cpu.kernels.access import as_bfloat16, load_stored
from convswap.backends.cpu.kernels.generated import balanced, distinct, pad_axis, tiling_number
from convswap.backends.cpu.kernels.narrow.bands import Bands, Window, band_tiling
from convswap.backends.cpu.kernels.narrow.base import (
    Chunks,
    Epilogue,
    Lookahead,
    NarrowNative,
    Operands,
    add_products,
    block_length,
    unrolling,
)
from convswap.backends.implementation import MEMORY_BOUND
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

_MOST_TILES, _MOST_VECTORS = 30, 8
# From a row and a column of a tile to the address of that pixel or point.
_Grid = Callable[[Index, Index], Pointer]


class NarrowWinograd(NarrowNative):
    name, rank = "winograd", 3
    flip = 0
    tile: int
    weight_matrix: tuple[tuple[float, ...], ...]
    scale = 1  # by which sums come out too large

    @abstractmethod
    def forward(self, pixels: _Grid, points: _Grid, between: Pointer) -> None:
        """Transforms half a register of each pixel of a tile. `between` is scratch."""

    @abstractmethod
    def inverse(self, line: list[Integers]) -> list[Integers]: ...

    @abstractmethod
    def stored(self, layer: Operands, points: Tensor) -> Tensor:
        """Transformed weights as 16-bit words."""

    def finish(self, total: Integers, start: Integers) -> Integers:
        return total

    @property
    def points(self) -> int:
        return (self.tile + 2) ** 2

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if (spec.kernel, spec.stride, spec.dilation, spec.groups) != ((3, 3), (1, 1), (1, 1), 1):
            return "needs a 3x3 kernel with stride, dilation and groups of 1"
        if 2 * self.points * spec.in_channels * spec.out_channels > MEMORY_BOUND:
            return f"the transformed weights would exceed {MEMORY_BOUND >> 20} MiB"
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        target, tile, tile_bytes = self.target, self.tile, 2 * self.points * spec.in_channels
        tilings: list[Tiling] = []
        # A short band stays in cache beside small weights; a long one streams large weights less.
        short, long = (16, 4), [(2, 4), (2, 2)]
        streamed = self.streams(tile_bytes * spec.out_channels)
        for share, widest in (*long, short) if streamed else (short, *long):
            tiles = max(target.l2_bytes // share // tile_bytes, 1)
            band = band_tiling(spec, tiles * tile**2, tile)
            tiles = Bands(spec, band, (tile, tile)).pixels // tile**2
            most_vectors = widest * target.registers // 32
            vectors = balanced(ceil_div(spec.out_channels, target.lanes), most_vectors)
            block = block_length(tiles, vectors, _MOST_TILES, target, self.dot)
            tilings.append({"tiles": block, "vectors": vectors, **band})
        return distinct(tilings)

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        tiles = spec.batch * math.prod(ceil_div(size, self.tile) for size in spec.out_size)
        return tiles * self.points * spec.in_channels * spec.out_channels

    def _transformed(self, layer: Operands) -> NDArray[np.int16]:
        """As [output][point and pair of inputs][input]."""
        one_axis = torch.tensor(self.weight_matrix, dtype=torch.float32, device="cpu")
        points = torch.kron(one_axis, one_axis) @ layer.weights.flatten(2).mT.float()
        return pad_axis(self.stored(layer, points).numpy(), 2, 2).reshape(len(points), -1, 2)

    def generate(self, b: KernelBuilder, layer: Operands, tiling: Tiling) -> None:
        size, side, points = self.tile, self.tile + 2, self.points
        spec, bands = layer.spec, Bands(layer.spec, tiling, (size, size))
        block = tiling_number(tiling, "tiles", _MOST_TILES)
        chunks = Chunks(spec.out_channels, tiling_number(tiling, "vectors", _MOST_VECTORS), b.lanes)
        all_weights = b.carry(chunks.interleave(self._transformed(layer)))
        window = Window(b, bands, layer.rounding, 0)
        epilogue = Epilogue(b, layer, chunks.width, self.scale)
        (height, width), across = spec.out_size, bands.columns // size
        band_tiles, pairs = round_up(bands.pixels // size**2, block), ceil_div(spec.in_channels, 2)
        together = 2 * b.lanes // layer.element_bytes  # channels in one transform
        channels = round_up(spec.in_channels, together)
        # An odd number of lines between points spreads a tile's points over the cache's sets.
        in_step = (ceil_div(2 * band_tiles * channels, CACHE_LINE) | 1) * CACHE_LINE // 2
        out_step = (ceil_div(4 * band_tiles * chunks.width, CACHE_LINE) | 1) * CACHE_LINE // 4
        spectra, products = b.scratch(points * in_step, "i16"), b.scratch(points * out_step, "i32")
        between, point_words = b.scratch(points * chunks.width, "i32"), pairs * chunks.width

        def forward(corner: Pointer, slot: Pointer) -> None:
            self.forward(
                lambda row, column: corner + (row * window.row_step + column * window.pixel_step),
                lambda row, column: slot + (row * side + column) * in_step,
                between,
            )

        def multiply(
            point: Index, tile: Index, weights: Pointer, vectors: int, ahead: Lookahead
        ) -> None:
            inputs = (spectra + (point * in_step + tile * channels)).of("i32")
            sums = [[b.variable(b.zeros()) for _ in range(vectors)] for _ in range(block)]
            unrolled = unrolling(sums, pairs)
            for first in b.range(0, pairs, unrolled):
                ahead.advance(4 * chunks.width * unrolled)
                for pair in (first + i for i in range(unrolled)):
                    words = [inputs + pair + i * channels // 2 for i in range(block)]
                    row = weights + pair * chunks.width
                    add_products(sums, words, row, self.dot, self.dot.of_words)
            for i, totals in enumerate(sums):
                slot = products + (point * out_step + (tile + i) * chunks.width)
                for v, total in enumerate(totals):
                    (slot + v * b.lanes).store_integers(total.value)

        def inverse(
            slot: Pointer, corner: Index, rows: Index, columns: Index, channel: Index, vectors: int
        ) -> None:
            for row in b.range(side):
                for lane in b.range(0, vectors * b.lanes, b.lanes):
                    line = [slot + ((row * side + c) * out_step + lane) for c in range(side)]
                    values = self.inverse([each.load_integers(b.lanes, 32) for each in line])
                    for c, value in enumerate(values):
                        (between + ((row * size + c) * chunks.width + lane)).store_integers(value)
            for column in b.range(columns):
                by_vector = []
                for at in range(0, vectors * b.lanes, b.lanes):
                    places = ((r * size + column) * chunks.width + at for r in range(side))
                    line = [between + place for place in places]
                    values = self.inverse([each.load_integers(b.lanes, 32) for each in line])
                    by_vector.append([self.finish(v, epilogue.start(channel + at)) for v in values])
                for r, sums in enumerate(zip(*by_vector, strict=True)):
                    with b.when(height % size == 0 or b.integer(rows) > r):
                        epilogue.store(corner + r * width + column, channel, sums)

        def locate(tile: Index) -> tuple[Index, Index, Index]:
            line, x = b.integer(tile).split(across)
            image, y = line.split(bands.rows // size)
            return image, y * size, x * size

        # Transforming a byte costs a few times more than fetching one.
        band_bytes = 2 * 2 * points * in_step
        for band in bands.share(b, chunks.count, band_bytes, 4 * points * point_words):
            window.stage(band)
            tiles = band.images * ((band.rows + (size - 1)) // size) * across
            for tile in b.range(tiles):
                image, y, x = locate(tile)
                corner = image * window.image_step + y * window.row_step + x * window.pixel_step
                for channel in b.range(0, channels, together):
                    pixels = window.start + (corner + channel * layer.element_bytes)
                    forward(pixels, spectra + (tile * channels + channel))

            for chunk in b.range(*band.chunks):
                for vectors in chunks.vectors_in(b, chunk):
                    for point in b.range(points):
                        weights = all_weights + (chunk * points + point) * point_words
                        ahead = Lookahead(b, weights + point_words, band_tiles // block)
                        for tile in b.range(0, tiles, block):
                            multiply(point, tile, weights, vectors, ahead)
                    for tile in b.range(tiles):
                        image, y, x = locate(tile)
                        corner = band.first_pixel + (image * height + y) * width + x
                        room = band.rows - y, b.min(width - x, size)
                        slot = products + tile * chunks.width
                        inverse(slot, corner, *room, chunk * chunks.width, vectors)


class Int8Winograd(NarrowWinograd):
    """F(4, 3) in integers, with exactly the direct kernel's sums.

    The weights' transform is scaled by 24 along each axis to make it whole, so sums come out 576
    times too large, modulo 2**32. Multiplying by the inverse of 9 leaves 64 times the true sum,
    which is exact if that is below 2**25. Inputs stay within 100 * 255, weights within 144 * 127.
    """

    method, tile, scale = "words", 4, 64
    # The last row is a quarter of its true size, to fit in 16 bits. `inverse` makes up for that.
    weight_matrix = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6))

    def stored(self, layer: Operands, points: Tensor) -> Tensor:
        if layer.largest_sum * self.scale >= 2**31:
            raise InputError("its sums could exceed the 26 bits that the transform keeps")
        return points.to(torch.int16)

    def forward(self, pixels: _Grid, points: _Grid, between: Pointer) -> None:
        b, side = between.builder, self.tile + 2
        for column in b.range(side):
            line = [
                pixels(r, column).load_integers(2 * b.lanes, 8).resized(16) for r in range(side)
            ]
            for r, value in enumerate(self._forward_line(line)):
                (between + (column + r * side) * b.lanes).store_integers(value)
        for row in b.range(side):
            places = [between + (row * side + c) * b.lanes for c in range(side)]
            line = [place.load_integers(2 * b.lanes, 16) for place in places]
            for c, value in enumerate(self._forward_line(line)):
                points(row, c).store_integers(value)

    @staticmethod
    def _forward_line(d: list[Integers]) -> list[Integers]:
        even, odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
        near_even, near_odd = d[4] - d[2], d[3] - d[1] << 1
        return [
            (d[0] - d[2] << 2) + near_even,
            even + odd,
            even - odd,
            near_even + near_odd,
            near_even - near_odd,
            d[5] - d[3] - (near_odd << 1),
        ]

    def inverse(self, line: list[Integers]) -> list[Integers]:
        m = line
        near_sum, near_difference, far_sum = m[1] + m[2], m[1] - m[2], m[3] + m[4]
        far_difference = m[3] - m[4] << 1
        return [
            m[0] + near_sum + far_sum,
            near_difference + far_difference,
            near_sum + (far_sum << 2),
            near_difference + (far_difference + m[5] << 2),
        ]

    def finish(self, total: Integers, start: Integers) -> Integers:
        return total * pow(9, -1, 2**32) + start


class Bfloat16Winograd(NarrowWinograd):
    """F(2, 3), transformed in float32 and then rounded. F(4, 3) would lose too much."""

    method, operands, tile = "bfloat16", ("bfloat16",), 2
    weight_matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))

    def stored(self, layer: Operands, points: Tensor) -> Tensor:
        return layer.stored(points)

    def forward(self, pixels: _Grid, points: _Grid, between: Pointer) -> None:
        def line(d: Sequence[Vector]) -> list[Vector]:
            return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]

        columns = [
            line([load_stored(pixels(r, c), torch.bfloat16) for r in range(4)]) for c in range(4)
        ]
        for r, row in enumerate(zip(*columns, strict=True)):
            for c, value in enumerate(line(row)):
                points(r, c).store_integers(as_bfloat16([value], natively=True))

    def inverse(self, line: list[Integers]) -> list[Integers]:
        m = [each.as_floats() for each in line]
        return [(m[0] + m[1] + m[2]).bits(), (m[1] - m[2] - m[3]).bits()]
