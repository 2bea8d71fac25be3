"""Cuts the output into bands, and stages each band's input in the layer's element.

A band is some rows of one image, or some whole images. Its window is [image][row][column][channel]
in scratch. Staging rounds, and fills the padding with each channel's zero, so the code after it
has no edges.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div, round_up
from convswap.backends.cpu.codegen.values import Index, Int, Pointer
from convswap.backends.cpu.kernels.access import Bytes, load_stored, per_channel, store_floats
from convswap.backends.cpu.kernels.generated import balanced, tiling_number
from convswap.ir.plan import Tiling
from convswap.ir.precision import QUAD, NarrowLayer
from convswap.ir.spec import ConvSpec, Pair
from convswap.ir.types import ValueType

_MOST_IMAGES = 64


class Bands:
    """Each has `images` of `rows` by `columns` output pixels, which may reach beyond the map."""

    def __init__(self, spec: ConvSpec, tiling: Tiling, tile: Pair = (1, 1)) -> None:
        self.spec = spec = _flattened(spec)
        height, self.columns = map(round_up, spec.out_size, tile)
        self.rows = round_up(tiling_number(tiling, "rows", height), tile[0])
        self.images = tiling_number(tiling, "images", _MOST_IMAGES if self.rows == height else 1)
        self.pixels = self.images * self.rows * self.columns
        self.per_image = ceil_div(spec.out_size[0], self.rows)
        # Along an axis with one tap, only the pixels that the stride lands on are staged.
        self.sampling = [spec.stride[i] if spec.kernel[i] == 1 else 1 for i in (0, 1)]
        self.stride = [spec.stride[i] // self.sampling[i] for i in (0, 1)]  # in the window
        size = (self.rows, self.columns)
        self.window = [(size[i] - 1) * self.stride[i] + spec.span[i] for i in (0, 1)]

    def share(
        self, b: KernelBuilder, chunks: int, band_bytes: int, chunk_bytes: int
    ) -> Iterator[Band]:
        """Loop over this thread's bands. The bytes are what a band and a chunk cost to fetch."""
        count = (b.batch + (self.images - 1)) // self.images * self.per_image
        for number, first, end in b.share_rows(count, chunks, band_bytes, chunk_bytes):
            yield Band(b, self, number, (first, end))


def band_tiling(spec: ConvSpec, pixels: int, row_multiple: int = 1) -> Tiling:
    """Even bands of about this many output pixels."""
    height, width = _flattened(spec).out_size
    if pixels >= height * width:
        most = min(pixels // (height * width), _MOST_IMAGES)
        return {"rows": height, "images": balanced(max(spec.batch, 1), most)}
    groups = balanced(ceil_div(height, row_multiple), pixels // (width * row_multiple))
    return {"rows": min(groups * row_multiple, height), "images": 1}


def _flattened(spec: ConvSpec) -> ConvSpec:
    """With no neighbours to read, a band can end at any pixel."""
    return replace(spec, in_size=(math.prod(spec.in_size), 1)) if spec.pointwise else spec


class Band:
    """The band of this number, counting through the batch, for a range of chunks of channels."""

    def __init__(
        self, b: KernelBuilder, bands: Bands, number: Int, chunks: tuple[Index, Index]
    ) -> None:
        self.chunks, self.leading = chunks, b.integer(chunks[0]).equals(0)
        height, width = bands.spec.out_size
        group, within = number.split(bands.per_image)
        self.first_image, self.top = group * bands.images, within * bands.rows
        self.images = b.min(bands.images, b.batch - self.first_image) if bands.images > 1 else 1
        self.rows = b.min(bands.rows, height - self.top) if height % bands.rows else bands.rows
        self.pixels = self.images * self.rows * width
        self.first_pixel = (self.first_image * height + self.top) * width


def has_stray_channel(stored: ValueType, layer: NarrowLayer) -> bool:
    """Whether a pixel's last pair of floats ends in padding, whose NaN no zero weight cancels."""
    return layer.input is None and stored.shape[0] % 2 == 1 and stored.pitch != QUAD


class Window:
    """Distances are in bytes. Beyond its last pixel, a register's worth may be read.

    A `gapless` window drops the channels that pad each pixel of a stem's bytes.
    """

    def __init__(
        self, b: KernelBuilder, bands: Bands, layer: NarrowLayer, flip: int, gapless: bool = False
    ) -> None:
        self._b, self._bands, self._source, self._flip = b, bands, b.input_types[0], flip
        self._gapless, self._size = gapless, layer.element.itemsize
        self._rounds, rounding = self._source.element != layer.element, layer.input
        channels = bands.spec.in_channels if gapless else self._source.padded_channels
        self.pixel_step = channels * self._size
        self._stray_channel = has_stray_channel(self._source, layer)
        self.row_step = bands.window[1] * self.pixel_step
        self.image_step = bands.window[0] * self.row_step
        self.start = b.scratch(bands.images * self.image_step + b.target.vector_bytes, "i8")
        zeros = rounding.zero if rounding else torch.zeros(self.pixel_step, device="cpu")
        self._padding, self._bytes = b.carry(per_channel(zeros).astype(np.uint8)), None
        if rounding and self._rounds:
            self._gains = b.carry(per_channel(rounding.gain))
            self._zeros = b.carry(per_channel(rounding.zero))
            self._bytes = Bytes(b, rounding, self._source.pixels)

    def stage(self, band: Band) -> None:
        b, bands, spec = self._b, self._bands, self._bands.spec
        (height, width), (rows, columns) = spec.in_size, bands.window
        (row_sampling, sampling), left = bands.sampling, spec.padding[2]
        # The window's columns that lie in the map.
        first = min(ceil_div(left, sampling), columns)
        end = max(min(ceil_div(left + width, sampling), columns), first)
        for image in b.range(band.images):
            source = b.input(0, number := band.first_image + image)
            # Every thread with part of a band stages all of it, and only one may count clipping.
            self._counted_image = b.select(band.leading, number, b.integer(-1))
            for row in b.range(rows):
                y = row * row_sampling + (band.top * spec.stride[0] - spec.padding[0])
                line = self.start + (image * self.image_step + row * self.row_step)
                for in_map in b.either(y.within(height)):
                    for margin in ((0, first), (end, columns)) if in_map else ((0, columns),):
                        for x in b.range(*margin):
                            self._copy(self._padding, line + x * self.pixel_step, self.pixel_step)
                    if in_map:
                        at = (y * width + (first * sampling - left)) * self._source.pitch
                        self._stage_pixels(source + at, line + first * self.pixel_step, end - first)

    def _stage_pixels(self, source: Pointer, line: Pointer, count: int) -> None:
        b, step = self._b, self._bands.sampling[1] * self._source.pitch
        if not self._rounds and step * self._size == self.pixel_step:
            self._copy(source, line, count * self.pixel_step)
        else:
            done = self._close_gaps(source, line, count, step) if self._gapless else 0
            for x in b.range(done, count):
                stage = self._round if self._rounds else self._copy
                stage(source + x * step, line + x * self.pixel_step, self.pixel_step)
        for x in b.range(count * self._stray_channel):
            stray = line + (x * self.pixel_step + self._source.shape[0] * self._size)
            stray.store_integers(b.zeros(16).shuffle([0]))

    def _close_gaps(self, source: Pointer, line: Pointer, count: int, step: int) -> int:
        """Stages whole vectors of pixels, and says how many pixels that was."""
        lanes = self._b.lanes
        kept = [x * step + channel for x in range(lanes) for channel in range(self.pixel_step)]
        for x in self._b.range(0, whole := count - count % lanes, lanes):
            pixels = (source + x * step).load_integers(lanes * step, 8)
            (line + x * self.pixel_step).store_integers(pixels.shuffle(kept) ^ self._flip)
        return whole

    def _copy(self, source: Pointer, copy: Pointer, size: int) -> None:
        for at, count in self._b.pieces(size, self._b.target.vector_bytes):
            (copy + at).store_integers((source.of("i8") + at).load_integers(count, 8) ^ self._flip)

    def _round(self, source: Pointer, copy: Pointer, size: int) -> None:
        for at, count in self._b.pieces(size, self._b.target.vector_bytes):
            channels = [at // self._size + c for c in range(0, count // self._size, self._b.lanes)]
            values = [load_stored(source + c, self._source.element) for c in channels]
            if self._bytes is None:
                store_floats((copy + at).of("i16"), torch.bfloat16, values, natively=True)
                continue
            scaled = [
                value * (self._gains + c).load() + (self._zeros + c).load()
                for value, c in zip(values, channels, strict=True)
            ]
            self._bytes.store(copy + at, at, scaled, self._flip, self._counted_image)
