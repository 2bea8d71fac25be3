"""The five phases of an FFT convolution, on one piece of the batch at a time.

Each phase is differentiable. A piece is some images and some rows of their tiles.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.implementation import MEMORY_BOUND
from convswap.backends.torch import Piece, split_into_pieces, working_dtype
from convswap.backends.torch.fft.geometry import (
    Axis,
    Geometry,
    Rings,
    lossy_settings,
    multiplicity,
    waves,
    weight_spectra,
)
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError
from convswap.support.timer import Spread, time_interleaved

CACHED_BYTES = 8 * 2**20


class Pipeline:
    def __init__(self, spec: ConvSpec, tiling: Tiling, device: torch.device) -> None:
        self.spec = spec
        self.geometry = Geometry(spec, tiling)
        if reason := self.geometry.over_bound():
            raise InputError(f"fft cannot run this convolution: {reason}")
        self.direct = tiling.get("channel_sum") == "direct"
        compress_rate, self.preserve_energy = lossy_settings(tiling)
        if compress_rate or self.preserve_energy < 100:
            self.rings = Rings(*self.geometry.size, device)
        self.kept_bins = self.rings.compressed(compress_rate) if compress_rate else None

    def pack(self, weight: Tensor) -> Tensor:
        """The kept spectra: `[channels, groups, outputs, bins]` for the direct sum, or else
        `[bins, groups, channels, outputs]`."""
        spectra = self._compress(weight_spectra(weight, self.geometry))
        spectra = spectra.unflatten(0, (self.spec.groups, -1))
        return spectra.permute((2, 0, 1, 3) if self.direct else (3, 0, 2, 1)).contiguous()

    def pieces(self, batch: int) -> Iterator[Piece]:
        # Every piece reads all the weights, so large weights call for large pieces.
        cached = max(CACHED_BYTES, 2 * self.geometry.spectra_bytes)
        budget = min(cached, MEMORY_BOUND) if self.spec.device == "cpu" else MEMORY_BOUND
        bands = budget // self.geometry.band_bytes
        return split_into_pieces(batch, self.geometry.rows.count, bands)

    def output_rows(self, band: slice) -> slice:
        per_tile = self.geometry.rows.outputs
        return slice(band.start * per_tile, min(band.stop * per_tile, self.spec.out_size[0]))

    def phases(self, band: slice, packed: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
        """In order, from some images to `band` of their output."""
        return {
            "pad": partial(self._pad, band),
            "forward transform": self._forward,
            "product": partial(self._product, packed),
            "inverse transform": self._inverse,
            "crop": partial(self._crop, band),
        }

    def convolve_band(self, band: slice, x: Tensor, packed: Tensor) -> Tensor:
        for phase in self.phases(band, packed).values():
            x = phase(x)
        return x

    def convolve(self, packed: Tensor, x: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        for images, band in self.pieces(len(x)):
            y = self.convolve_band(band, x[images], packed)
            # A transform gives infinities arbitrary signs, and an activation could hide those.
            yield (images, self.output_rows(band)), y.nan_to_num_(math.nan, math.nan, math.nan)

    def gradients(self, grad_output: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """With respect to `x` and `weight`. Which bins `preserve_energy` keeps is held fixed."""
        dtype = working_dtype(x.dtype)
        packed, to_weight = torch.func.vjp(self.pack, weight)[:2]
        grad_x, grad_packed = x.new_zeros(x.shape, dtype=dtype), torch.zeros_like(packed)
        for images, band in self.pieces(len(x)):
            pull_back = torch.func.vjp(partial(self.convolve_band, band), x[images], packed)[1]
            of_x, of_packed = pull_back(grad_output[images, :, self.output_rows(band)].to(dtype))
            grad_x[images] += of_x
            grad_packed += of_packed
        return grad_x.to(x.dtype), to_weight(grad_packed)[0].contiguous()

    def _pad(self, band: slice, x: Tensor) -> Tensor:
        """To `[tiles, channels, height, width]`."""
        rows, columns = self.geometry.rows, self.geometry.columns
        inside_rows, above_below = _extent(rows, band)
        inside_columns, left_right = _extent(columns, slice(0, columns.count))
        inside = x[:, :, inside_rows, inside_columns].to(working_dtype(x.dtype))
        padded = F.pad(inside, (*left_right, *above_below))
        tiles = padded.unfold(2, rows.size, rows.hop).unfold(3, columns.size, columns.hop)
        return tiles.permute(0, 2, 3, 1, 4, 5).flatten(0, 2)

    def _forward(self, tiles: Tensor) -> Tensor:
        """To `[tiles, channels, kept bins]`."""
        spectra = torch.fft.rfft2(tiles).flatten(2)
        if self.preserve_energy < 100:
            spectra = spectra * self.rings.energy_mask(spectra, self.preserve_energy)
        return self._compress(spectra)

    def _compress(self, spectra: Tensor) -> Tensor:
        return spectra if self.kept_bins is None else spectra[..., self.kept_bins]

    def _product(self, packed: Tensor, spectra: Tensor) -> Tensor:
        """To `[tiles, groups, outputs, kept bins]`."""
        grouped = spectra.unflatten(1, (self.spec.groups, -1))
        if not self.direct:
            return (grouped.permute(3, 1, 0, 2).contiguous() @ packed).permute(2, 1, 3, 0)
        channels = grouped.split(1, 2)
        sums = channels[0] * packed[0]
        for channel, weights in zip(channels[1:], packed[1:], strict=True):
            sums.addcmul_(channel, weights)
        return sums

    def _inverse(self, sums: Tensor) -> Tensor:
        """To `[tiles, outputs, valid rows, width]`."""
        if self.kept_bins is not None:
            kept, sums = sums, sums.new_zeros((*sums.shape[:3], self.geometry.bins))
            sums[..., self.kept_bins] = kept
        rows, columns = self.geometry.rows, self.geometry.columns
        down = torch.fft.ifft(sums.flatten(1, 2).unflatten(2, (rows.size, -1)), dim=2)
        return torch.fft.irfft(down[:, :, : rows.hop : rows.stride], columns.size)

    def _crop(self, band: slice, tiles: Tensor) -> Tensor:
        """To `[images, outputs, rows, columns]`."""
        columns = self.geometry.columns
        valid = tiles[..., : columns.hop : columns.stride]
        grid = valid.unflatten(0, (-1, band.stop - band.start, columns.count))
        joined = grid.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        wanted = self.output_rows(band)
        return joined[:, :, : wanted.stop - wanted.start, : self.spec.out_size[1]]


def _extent(axis: Axis, tiles: slice) -> tuple[slice, tuple[int, int]]:
    """The input pixels under `tiles`, and the zeros before and after them."""
    start = axis.origin + tiles.start * axis.hop
    length = (tiles.stop - tiles.start - 1) * axis.hop + axis.size
    first, last = (min(max(edge, 0), axis.used) for edge in (start, start + length))
    before = min(max(-start, 0), length)
    return slice(first, last), (before, length - before - (last - first))


# The same spectra on maps of a few pixels, with each transform as one real matrix product.
#
# An FFT of so few points is mostly overhead. The matrices also leave out the padding, the discarded
# frequencies and the outputs that a stride skips, so compression saves time in every phase.

_MOST_POINTS = 12 * 12


class SmallMapPipeline(Pipeline):
    """Real and imaginary parts lie in separate planes, with images and channels innermost."""

    def __init__(self, spec: ConvSpec, tiling: Tiling, device: torch.device) -> None:
        super().__init__(spec, tiling, device)
        height, width = self.geometry.size
        rows, columns = self.geometry.rows, self.geometry.columns

        def basis(down: range, across: range) -> Tensor:
            """`[pixels, bins]`"""
            vertical, horizontal = waves(down, height, height), waves(across, width, width // 2 + 1)
            return torch.kron(vertical, horizontal).to(device)

        analysis = self._compress(basis(range(rows.used), range(columns.used)))
        outputs = basis(range(0, rows.hop, rows.stride), range(0, columns.hop, columns.stride))
        scale = multiplicity(height, width, device).double() / (height * width)
        synthesis = self._compress(outputs * scale)
        dtype = working_dtype(spec.dtype)
        self._analysis = torch.stack([analysis.real, -analysis.imag], 2).flatten(1).T.to(dtype)
        # The real part of weight * input * wave, from the four products of their parts.
        real, imaginary = synthesis.real, synthesis.imag
        parts = [torch.stack(pair, 2) for pair in ((real, -imaginary), (-imaginary, -real))]
        self._synthesis = torch.stack(parts, 1).flatten(1).to(dtype)

    def pack(self, weight: Tensor) -> Tensor:
        """`[part, kept bins, channels, outputs]`"""
        spectra = self._compress(weight_spectra(weight, self.geometry))
        return torch.view_as_real(spectra).permute(3, 2, 1, 0).contiguous()

    def _pad(self, band: slice, x: Tensor) -> Tensor:
        """To `[pixels, images, channels]`."""
        used = x[:, :, : self.geometry.rows.used, : self.geometry.columns.used]
        return used.flatten(2).permute(2, 0, 1).to(working_dtype(x.dtype)).contiguous()

    def _forward(self, tiles: Tensor) -> Tensor:
        """To `[kept bins, part * images, channels]`."""
        return (self._analysis @ tiles.flatten(1)).view(-1, 2 * tiles.shape[1], tiles.shape[2])

    def _product(self, packed: Tensor, spectra: Tensor) -> Tensor:
        """To `[weight's part, kept bins, input's part * images, outputs]`."""
        return spectra @ packed

    def _inverse(self, sums: Tensor) -> Tensor:
        """To `[output pixels, images * outputs]`."""
        return self._synthesis @ sums.view(self._synthesis.shape[1], -1)

    def _crop(self, band: slice, tiles: Tensor) -> Tensor:
        return tiles.view(*self.spec.out_size, -1, self.spec.out_channels).permute(2, 3, 0, 1)


def pipeline_for(spec: ConvSpec, tiling: Tiling, device: torch.device) -> Pipeline:
    geometry = Geometry(spec, tiling)
    small = geometry.whole_image and math.prod(geometry.size) <= _MOST_POINTS
    one_product = spec.groups == 1 and tiling.get("channel_sum") != "direct"
    # Preserving energy needs every frequency of the input first.
    suits = small and one_product and lossy_settings(tiling)[1] == 100
    return (SmallMapPipeline if suits else Pipeline)(spec, tiling, device)


def time_phases(
    clock: Callable[[Any], float],
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    tiling: Tiling,
    x: Tensor,
    rounds: int = 5,
) -> dict[str, Spread]:
    """Seconds for the whole batch. The bias belongs to the epilogue, which is no phase."""
    pipeline = pipeline_for(spec, tiling, weight.device)
    packed = pipeline.pack(weight.detach())
    totals: dict[str, np.ndarray] = {}
    for images, band in pipeline.pieces(len(x)):
        value, calls = x[images], {}
        for name, phase in pipeline.phases(band, packed).items():
            calls[name] = partial(phase, value)
            value = phase(value)
        timed = time_interleaved(calls, min_rounds=rounds, max_rounds=rounds, clock=clock)
        for name, spread in timed.items():
            totals[name] = totals.get(name, 0) + np.array(spread.samples)
    return {name: Spread(tuple(seconds.tolist())) for name, seconds in totals.items()}
