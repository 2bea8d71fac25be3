"""Where the direct kernel finds each pixel's bytes."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray

from convswap.codegen.dot import dot_for
from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.memory import ceil_div
from convswap.codegen.values import Index, Pointer
from convswap.ir.quantization import QUAD
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.narrow.bands import Band, Bands, Window, has_stray_channel
from convswap.kernels.cpu.narrow.base import Operands


class Source:
    """A band's bytes: in a window, or where they lie if they need no staging."""

    def __init__(
        self, b: KernelBuilder, bands: Bands, layer: Operands, flip: int, span: int
    ) -> None:
        """The kernel reads a pixel's channels `span` bytes at a time."""
        self._b, spec, stored = b, bands.spec, b.input_types[0]
        self._window, stride = None, spec.stride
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
            self._corners = b.carry(
                (images * image_step + rows * self._band_row_step + across).ravel()
            )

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
