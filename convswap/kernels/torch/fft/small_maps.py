"""The same spectra on maps of a few pixels, with each transform as one real matrix product.

An FFT of so few points is mostly overhead. The matrices also leave out the padding, the discarded
frequencies and the outputs that a stride skips, so compression saves time in every phase.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.torch.common import working_dtype
from convswap.kernels.torch.fft.geometry import Geometry
from convswap.kernels.torch.fft.pipeline import Pipeline
from convswap.kernels.torch.fft.spectrum import lossy_settings, multiplicity, waves, weight_spectra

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
    geometry = Geometry.of(spec, tiling)
    small = geometry.whole_image and math.prod(geometry.size) <= _MOST_POINTS
    one_product = spec.groups == 1 and tiling.get("channel_sum") != "direct"
    # Preserving energy needs every frequency of the input first.
    suits = small and one_product and lossy_settings(tiling)[1] == 100
    return (SmallMapPipeline if suits else Pipeline)(spec, tiling, device)
