"""Winograd's F(4, 3) for int8, in 16-bit integers and with exactly the direct kernel's sums.

The weights' transform is scaled by 24 along each axis to make it whole, so sums come out 576 times
too large, modulo 2**32. Multiplying by the inverse of 9 leaves 64 times the true sum, which is
exact if that is below 2**25. Transformed inputs stay within 100 * 255, weights within 144 * 127.

A band's tiles are transformed into scratch as [point][tile][channel]. One chunk of output channels
at a time then goes through a matrix product for each point, and back.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.codegen.dot import dot_for
from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import CACHE_LINE, ceil_div, round_up
from convswap.codegen.values import Index, Integers, Pointer
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import MEMORY_BOUND
from convswap.kernels.cpu.channel_lanes.segments import balanced
from convswap.kernels.cpu.generated import distinct, pad_axis, tiling_number
from convswap.kernels.cpu.int8.bands import Band, Bands, Window, band_tiling
from convswap.kernels.cpu.int8.base import Int8Native, IntegerLayer
from convswap.kernels.cpu.int8.chunks import Chunks, Lookahead
from convswap.kernels.cpu.int8.epilogue import Epilogue
from convswap.kernels.cpu.int8.product import add_products, block_length, unrolling
from convswap.support.errors import InputError

_TILE, _SIDE, _POINTS = 4, 6, 36
# The last row is a quarter of its true size, to fit in 16 bits. `_inverse` makes up for that.
_WEIGHT_MATRIX = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6))
_NINTH, _SCALE = pow(9, -1, 2**32), 64
_MOST_TILES, _MOST_VECTORS = 30, 8


class Int8Winograd(Int8Native):
    name, method, rank = "winograd", "words", 3
    flip = 0

    def decline_shape(self, spec: ConvSpec) -> str | None:
        if (spec.kernel, spec.stride, spec.dilation, spec.groups) != ((3, 3), (1, 1), (1, 1), 1):
            return "needs a 3x3 kernel with stride, dilation and groups of 1"
        if 2 * _POINTS * spec.in_channels * spec.out_channels > MEMORY_BOUND:
            return f"the transformed weights would exceed {MEMORY_BOUND >> 20} MiB"
        return None

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        target, tile_bytes = self.target, 2 * _POINTS * spec.in_channels
        tilings = []
        # A short band stays in cache beside small weights; a long one streams large weights less.
        for share, widest in ((16, 4), (2, 4), (2, 2)):
            tiles = max(target.l2_bytes // share // tile_bytes, 1)
            band = band_tiling(spec, tiles * _TILE**2, _TILE)
            tiles = _band_tiles(Bands.of(spec, band, (_TILE, _TILE)))
            vectors = balanced(
                ceil_div(spec.out_channels, target.lanes), widest * target.registers // 32
            )
            block = block_length(tiles, vectors, _MOST_TILES, target)
            tilings.append({"tiles": block, "vectors": vectors, **band})
        return distinct([*tilings])

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        tiles = spec.batch * math.prod(ceil_div(size, _TILE) for size in spec.out_size)
        return tiles * _POINTS * spec.in_channels * spec.out_channels

    def generate(self, b: KernelBuilder, layer: IntegerLayer, tiling: Tiling) -> None:
        if layer.largest_sum * _SCALE >= 2**31:
            raise InputError("its sums could exceed the 26 bits that the transform keeps")
        spec, bands = layer.spec, Bands.of(layer.spec, tiling, (_TILE, _TILE))
        block = tiling_number(tiling, "tiles", _MOST_TILES)
        chunks = Chunks(spec.out_channels, tiling_number(tiling, "vectors", _MOST_VECTORS), b.lanes)
        window = Window(b, bands, layer.rounding.input, 0)
        epilogue = Epilogue(b, layer, chunks.width, _SCALE)
        (height, width), across = spec.out_size, bands.columns // _TILE
        band_tiles, pairs = round_up(_band_tiles(bands), block), ceil_div(spec.in_channels, 2)
        channels = round_up(spec.in_channels, 2 * b.lanes)
        # An odd number of lines between points spreads a tile's points over the cache's sets.
        in_step = (ceil_div(2 * band_tiles * channels, CACHE_LINE) | 1) * CACHE_LINE // 2
        out_step = (ceil_div(4 * band_tiles * chunks.width, CACHE_LINE) | 1) * CACHE_LINE // 4
        spectra, products = (
            b.scratch(_POINTS * in_step, "i16"),
            b.scratch(_POINTS * out_step, "i32"),
        )
        between = b.scratch(_POINTS * chunks.width, "i32")
        all_weights = b.carry(chunks.interleave(_transformed(layer.weights)))
        point_words, dot = pairs * chunks.width, dot_for(b.target)

        def forward(corner: Pointer, slot: Pointer) -> None:
            def load(row: Index, column: Index) -> Integers:
                pixel = corner + (row * window.row_step + column * window.pixel_step)
                return pixel.load_integers(2 * b.lanes, 8).resized(16)

            for column in b.range(_SIDE):
                for r, value in enumerate(_forward([load(r, column) for r in range(_SIDE)])):
                    (between + (column + r * _SIDE) * b.lanes).store_integers(value)
            for row in b.range(_SIDE):
                line = [between + (row * _SIDE + c) * b.lanes for c in range(_SIDE)]
                values = _forward([each.load_integers(2 * b.lanes, 16) for each in line])
                for c, value in enumerate(values):
                    (slot + (row * _SIDE + c) * in_step).store_integers(value)

        def multiply(
            point: Index, tile: Index, weights: Pointer, vectors: int, ahead: Lookahead
        ) -> None:
            inputs = (spectra + (point * in_step + tile * channels)).of("i32")
            sums = [[b.variable(b.zeros()) for _ in range(vectors)] for _ in range(block)]
            together = unrolling(sums, pairs)
            for first in b.range(0, pairs, together):
                ahead.advance(4 * chunks.width * together)
                for pair in (first + i for i in range(together)):
                    words = [inputs + pair + i * channels // 2 for i in range(block)]
                    add_products(sums, words, weights + pair * chunks.width, dot.of_words)
            for i, totals in enumerate(sums):
                slot = products + (point * out_step + (tile + i) * chunks.width)
                for v, total in enumerate(totals):
                    (slot + v * b.lanes).store_integers(total.value)

        def inverse(
            slot: Pointer, corner: Index, rows: Index, columns: Index, channel: Index, vectors: int
        ) -> None:
            for row in b.range(_SIDE):
                for lane in b.range(0, vectors * b.lanes, b.lanes):
                    line = [slot + ((row * _SIDE + c) * out_step + lane) for c in range(_SIDE)]
                    values = _inverse([each.load_integers(b.lanes, 32) for each in line])
                    for c, value in enumerate(values):
                        (between + ((row * _TILE + c) * chunks.width + lane)).store_integers(value)
            for column in b.range(columns):
                by_vector = []
                for at in range(0, vectors * b.lanes, b.lanes):
                    line = [
                        between + ((r * _TILE + column) * chunks.width + at) for r in range(_SIDE)
                    ]
                    values = _inverse([each.load_integers(b.lanes, 32) for each in line])
                    by_vector.append([v * _NINTH + epilogue.start(channel + at) for v in values])
                for r, sums in enumerate(zip(*by_vector, strict=True)):
                    with b.when(height % _TILE == 0 or b.integer(rows) > r):
                        epilogue.store(corner + r * width + column, channel, sums)

        for number, first_chunk, end_chunk in b.share_rows(
            bands.count(b.batch),
            chunks.count,
            # Transforming a byte costs a few times more than fetching one.
            row_bytes=2 * 2 * _POINTS * in_step,
            column_bytes=4 * _POINTS * point_words,
        ):
            band = Band(b, bands, number, first_chunk)
            window.stage(band)
            down = (band.rows + (_TILE - 1)) // _TILE
            tiles = band.images * down * across

            def locate(tile: Index) -> tuple[Index, Index, Index]:
                line, x = b.integer(tile).split(across)
                image, y = line.split(bands.rows // _TILE)
                return image, y * _TILE, x * _TILE

            for tile in b.range(tiles):
                image, y, x = locate(tile)
                corner = image * window.image_step + y * window.row_step + x * window.pixel_step
                for channel in b.range(0, channels, 2 * b.lanes):
                    forward(
                        window.start + (corner + channel), spectra + (tile * channels + channel)
                    )

            for chunk in b.range(first_chunk, end_chunk):
                for vectors in chunks.vectors_in(b, chunk):
                    for point in b.range(_POINTS):
                        weights = all_weights + (chunk * _POINTS + point) * point_words
                        ahead = Lookahead(b, weights + point_words, band_tiles // block)
                        for tile in b.range(0, tiles, block):
                            multiply(point, tile, weights, vectors, ahead)
                    for tile in b.range(tiles):
                        image, y, x = locate(tile)
                        corner = band.first_pixel + (image * height + y) * width + x
                        room = band.rows - y, b.min(width - x, _TILE)
                        slot = products + tile * chunks.width
                        inverse(slot, corner, *room, chunk * chunks.width, vectors)


def _band_tiles(bands: Bands) -> int:
    return bands.images * bands.rows * bands.columns // _TILE**2


def _transformed(weights: torch.Tensor) -> NDArray[np.int16]:
    """As [output][point and pair of inputs][input]."""
    one_axis = torch.tensor(_WEIGHT_MATRIX, dtype=torch.float32, device="cpu")
    points = (torch.kron(one_axis, one_axis) @ weights.flatten(2).mT.float()).to(torch.int16)
    return pad_axis(points.numpy(), 2, 2).reshape(len(weights), -1, 2)


def _forward(d: list[Integers]) -> list[Integers]:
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


def _inverse(m: list[Integers]) -> list[Integers]:
    near_sum, near_difference, far_sum = m[1] + m[2], m[1] - m[2], m[3] + m[4]
    far_difference = m[3] - m[4] << 1
    return [
        m[0] + near_sum + far_sum,
        near_difference + far_difference,
        near_sum + (far_sum << 2),
        near_difference + (far_difference + m[5] << 2),
    ]
