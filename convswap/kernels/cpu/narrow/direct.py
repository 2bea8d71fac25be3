"""The frame of the narrow `shift` and `ellr` kernels.

A block of pixels keeps its sums in registers through all the steps of one chunk of channels. What a
step multiplies is up to the implementation.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Protocol

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div
from convswap.codegen.values import Index, Int, Pointer
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.generated import distinct, tiling_number
from convswap.kernels.cpu.narrow.bands import Band, Bands, band_tiling
from convswap.kernels.cpu.narrow.base import NarrowNative, Operands
from convswap.kernels.cpu.narrow.chunks import Chunks, Lookahead
from convswap.kernels.cpu.narrow.epilogue import Epilogue
from convswap.kernels.cpu.narrow.product import Sums
from convswap.kernels.cpu.narrow.source import Source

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
    @property
    @abstractmethod
    def span(self) -> int:
        """How many bytes of a pixel's channels a step loads."""

    @abstractmethod
    def block(self, spec: ConvSpec, area: int) -> tuple[int, int]:
        """The pixels and vectors that fill the registers best, out of `area` pixels."""

    @abstractmethod
    def steps(self, b: KernelBuilder, layer: Operands, chunks: Chunks, source: Source) -> Steps: ...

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
        spec = _upright(layer.spec)
        layer = replace(layer, spec=spec, weights=layer.weights.reshape(spec.weight_shape))
        bands = Bands.of(spec, tiling)
        length = tiling_number(tiling, "pixels", MOST_PIXELS)
        chunks = Chunks(spec.out_channels, tiling_number(tiling, "vectors", _MOST_VECTORS), b.lanes)
        source = Source(b, bands, layer, self.flip, self.span)
        steps, epilogue = self.steps(b, layer, chunks, source), Epilogue(b, layer, chunks.width)
        ragged = any(count % length for count in bands.pixel_counts)
        passes = ceil_div(bands.images * bands.rows * bands.columns, length)

        for number, first_chunk, end_chunk in b.share_rows(
            bands.count(b.batch), chunks.count, source.cost, steps.chunk_bytes
        ):
            band = Band(b, bands, number, first_chunk)
            origin = source.stage(band)
            for chunk in b.range(first_chunk, end_chunk):
                upcoming = (
                    steps.weights(chunk + 1)
                    if passes > 1
                    else steps.weights(chunk).of("i8") + _STREAM_AHEAD
                )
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
