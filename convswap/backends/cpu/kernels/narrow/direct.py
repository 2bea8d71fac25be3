"""The loops that the narrow `shift` and `ellr` kernels share, and where they find each pixel."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.backends.cpu.codegen.dot import dot_for
from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.memory import ceil_div
from convswap.backends.cpu.codegen.values import Index, Int, Pointer
from convswap.backends.cpu.kernels.generated import distinct, tiling_number
from convswap.backends.cpu.kernels.narrow.bands import (
    Band,
    Bands,
    Window,
    band_tiling,
    has_stray_channel,
)
from convswap.backends.cpu.kernels.narrow.base import (
    Chunks,
    Epilogue,
    Lookahead,
    NarrowNative,
    Operands,
    Sums,
)
from convswap.ir.plan import Tiling
from convswap.ir.precision import QUAD
from convswap.ir.spec import ConvSpec


class Source:
    """A band's bytes: in a window, or where they lie if they need no staging."""

    def __init__(
        self, b: KernelBuilder, bands: Bands, layer: Operands, flip: int, span: int
    ) -> None:
        """The kernel reads a pixel's channels `span` bytes at a time."""
        self._b, spec, stored = b, bands.spec, b.input_types[0]
        self._window, stride = None, list(spec.stride)
        self.pixel_step = stored.pitch * layer.element_bytes
        self.row_step = self.pixel_step * spec.in_size[1]
        image_step = stored.image_bytes
        # In bytes fetched, for sharing out: each thread that has part of a band stages all of it.
        self.cost = bands.images * math.prod(bands.window) * spec.in_channels * layer.element_bytes
        self.abutting_taps = _abutting_taps(b, spec) if span == QUAD else 1
        gapless = self.abutting_taps > 1
        if (
            gapless
            or stored.element != layer.rounding.element
            or has_stray_channel(stored, layer.rounding)
            or any(spec.padding)
            or flip
            or stored.padded_channels % span
        ):
            window = self._window = Window(b, bands, layer.rounding, flip, gapless)
            self.pixel_step, self.row_step = window.pixel_step, window.row_step
            image_step, stride = window.image_step, bands.stride
            self.cost *= (stored.element.itemsize // layer.element_bytes) ** 2
        self._band_row_step = stride[0] * self.row_step
        self._corners = None
        if not spec.pointwise:
            images, rows, columns = np.ogrid[: bands.images, : bands.rows, : bands.columns]
            across = columns * (stride[1] * self.pixel_step)
            corners = images * image_step + rows * self._band_row_step + across
            self._corners = b.carry(corners.ravel())

    def offsets(self, spec: ConvSpec, count: int, span: int) -> NDArray[np.int64]:
        """From a pixel's corner to each of the first `count` spans of channels, tap by tap."""
        rows, columns, spans = np.ogrid[: spec.kernel[0], : spec.kernel[1], :count]
        down, across = spec.dilation[0] * self.row_step, spec.dilation[1] * self.pixel_step
        return (rows * down + columns * across + spans * span).ravel()

    def stage(self, band: Band) -> Pointer:
        if self._window is None:
            return self._b.input(0, band.first_image).of("i8") + band.top * self._band_row_step
        self._window.stage(band)
        return self._window.start

    def corner(self, pixel: Index) -> Index:
        """Where the first tap of one of the band's pixels is."""
        return pixel * self.pixel_step if self._corners is None else self._corners[pixel]


def _abutting_taps(b: KernelBuilder, spec: ConvSpec) -> int:
    """The taps that lie side by side in a gapless window, or 1 if that would save no step."""
    stored, axis = b.input_types[0], int(spec.padded_size[1] > 1)
    if stored.element != torch.uint8 or stored.pitch != QUAD or spec.groups > 1:
        return 1
    # 16-bit sums are long only for the pairs of channels that the weights were rounded in.
    if dot_for(b.target).sum_width == 16 or spec.dilation[axis] > 1:
        return 1
    taps = spec.kernel[axis]
    return taps if ceil_div(taps * spec.in_channels, QUAD) < taps else 1


# In the narrow `shift` and `ellr` kernels, a block of pixels keeps its sums in registers through
# all the steps of one chunk of channels. What a step multiplies is up to the implementation.

MOST_PIXELS = 10  # each has its address in a general register
_MOST_VECTORS = 8
_STREAM_AHEAD = 4096  # bytes, for weights that are used only once


@dataclass(frozen=True)
class Block:
    sums: Sums
    corners: list[Pointer]  # each pixel's first tap
    first_pixel: Int  # counting through the whole batch
    chunk: Int
    lookahead: Lookahead


class Steps(Protocol):
    chunk_bytes: int  # of weights, on average

    def weights(self, chunk: Index) -> Pointer: ...
    def add(self, block: Block) -> None: ...


class Direct(NarrowNative):
    steps: Callable[[KernelBuilder, Operands, Chunks, Source], Steps]
    span = QUAD  # how many bytes of a pixel's channels a step loads

    @abstractmethod
    def block(self, spec: ConvSpec, area: int) -> tuple[int, int]:
        """The pixels and vectors that fill the registers best, out of `area` pixels."""

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        spec = _upright(spec)
        target, total = self.target, max(spec.batch, 1) * math.prod(spec.out_size)
        pixels, vectors = self.block(spec, total if spec.linear else math.prod(spec.out_size))
        pixel_bytes = spec.in_channels * self.element_bytes
        staged = pixel_bytes * math.prod(map(min, spec.stride, spec.kernel))
        # Long bands go over the weights less often; short ones keep pixels in the nearest cache.
        long, short = target.l2_bytes // 4 // staged, target.l1_bytes // 2 // pixel_bytes
        shared = ceil_div(total, target.threads)
        lengths = [min(long, shared), long]
        if math.prod(spec.weight_shape) * self.element_bytes <= target.l2_bytes // 2:
            lengths = [min(short, shared), min(4 * pixels, shared), min(long, shared)]
        multiple = pixels if spec.pointwise else 1
        block = {"pixels": pixels, "vectors": vectors}
        return distinct([{**block, **band_tiling(spec, max(n, pixels), multiple)} for n in lengths])

    def generate(self, b: KernelBuilder, layer: Operands, tiling: Tiling) -> None:
        layer.spec = spec = _upright(layer.spec)
        layer.weights = layer.weights.reshape(spec.weight_shape)
        bands = Bands(spec, tiling)
        length = tiling_number(tiling, "pixels", MOST_PIXELS)
        chunks = Chunks(spec.out_channels, tiling_number(tiling, "vectors", _MOST_VECTORS), b.lanes)
        source = Source(b, bands, layer, self.flip, self.span)
        steps, epilogue = self.steps(b, layer, chunks, source), Epilogue(b, layer, chunks.width)
        # Every band has a multiple of the pixels of an image's first band, or of its last.
        height, width = bands.spec.out_size
        ragged = any(n * width % length for n in (min(bands.rows, height), height % bands.rows))
        passes = ceil_div(bands.pixels, length)

        for band in bands.share(b, chunks.count, source.cost, steps.chunk_bytes):
            origin = source.stage(band)
            for chunk in b.range(*band.chunks):
                if passes > 1:
                    upcoming = steps.weights(chunk + 1)
                else:
                    upcoming = steps.weights(chunk).of("i8") + _STREAM_AHEAD
                channel, ahead = chunk * chunks.width, Lookahead(b, upcoming, passes)
                for vectors in chunks.vectors_in(b, chunk):
                    for first in b.range(0, band.pixels, length):
                        pixels = [first + i for i in range(length)]
                        for pixel in pixels:
                            epilogue.prefetch(band.first_pixel + pixel, channel)
                        starts = [epilogue.start(channel + v * b.lanes) for v in range(vectors)]
                        sums = [[b.variable(start) for start in starts] for _ in pixels]
                        read = [b.min(p, band.pixels - 1) for p in pixels] if ragged else pixels
                        corners = [origin + source.corner(pixel) for pixel in read]
                        steps.add(Block(sums, corners, band.first_pixel + first, chunk, ahead))
                        for pixel, totals in zip(pixels, sums, strict=True):
                            with b.when(not ragged or pixel < band.pixels):
                                values = [total.value for total in totals]
                                epilogue.store(band.first_pixel + pixel, channel, values)


def _upright(spec: ConvSpec) -> ConvSpec:
    """A sequence as a column, which lies in memory as a row does and can be cut into bands."""
    if spec.padded_size[0] > 1:
        return spec
    axes = ("in_size", "kernel", "stride", "dilation")
    turned: dict[str, Any] = {name: getattr(spec, name)[::-1] for name in axes}
    return replace(spec, padding=(*spec.padding[2:], 0, 0), **turned)
