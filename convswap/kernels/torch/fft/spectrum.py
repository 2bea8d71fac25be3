"""Frequencies in order, and the two lossy ways of discarding the high ones.

A ring is the set of bins at one distance from zero frequency. It is kept or discarded whole, which
treats every direction alike and keeps the result real. Zero frequency is always kept.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.ir.plan import Tiling
from convswap.kernels.torch.common import working_dtype
from convswap.kernels.torch.fft.geometry import Geometry
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Rings:
    """The bins of a half spectrum, low frequencies first."""

    order: Tensor  # flat positions in the half spectrum
    multiplicity: Tensor
    ring_start: Tensor  # for each bin, the place in `order` where its ring begins

    @classmethod
    def of(cls, height: int, width: int, device: torch.device) -> Rings:
        rows, columns = torch.arange(height, device=device), torch.arange(width // 2 + 1).to(device)
        # In integers, so that equal distances compare equal.
        distance = (rows.minimum(height - rows) * width)[:, None] ** 2 + (columns * height) ** 2
        distance, order = distance.flatten().sort(stable=True)
        counts = multiplicity(height, width, device)
        return cls(order, counts[order], torch.searchsorted(distance, distance))

    def covering(self, amounts: Tensor, percent: float) -> Tensor:
        """Marks the fewest low rings that hold `percent` of `amounts`, given per bin in order."""
        amounts = amounts.double() * self.multiplicity
        running = amounts.cumsum(-1)
        below = (running - amounts)[..., self.ring_start]
        return (below < running[..., -1:] * (percent / 100)) | (self.ring_start == 0)

    def compressed(self, compress_rate: float) -> Tensor:
        """The flat positions left when up to `compress_rate` percent are discarded."""
        return self.order[self.covering(torch.ones_like(self.order), 100 - compress_rate)]

    def energy_mask(self, spectra: Tensor, percent: float) -> Tensor:
        """For `[tiles, channels, bins]`, the `[tiles, 1, bins]` that hold each tile's `percent`."""
        parts = torch.view_as_real(spectra.detach())
        energy = parts.double().square().sum(1, keepdim=True).sum(-1)
        ordered = self.covering(energy[..., self.order], percent)
        return torch.empty_like(ordered).index_copy_(-1, self.order, ordered)


def multiplicity(height: int, width: int, device: torch.device) -> Tensor:
    """For each bin of a half spectrum: 2 if it also stands for its mirror image, else 1."""
    columns = torch.arange(width // 2 + 1, device=device)
    return torch.where(2 * columns % width == 0, 1, 2).repeat(height)


def lossy_settings(options: Tiling) -> tuple[float, float]:
    """`compress_rate` and `preserve_energy`, checked."""
    rate, energy = options.get("compress_rate", 0), options.get("preserve_energy", 100)
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < 100:
        raise InputError(f"compress_rate is a percentage from 0 to below 100, got {rate!r}")
    if isinstance(energy, bool) or not isinstance(energy, int | float) or not 0 < energy <= 100:
        raise InputError(f"preserve_energy is a percentage above 0 and up to 100, got {energy!r}")
    return float(rate), float(energy)


def weight_spectra(weight: Tensor, geometry: Geometry) -> Tensor:
    """`[outputs, group channels, bins]`, conjugated so that the product is a correlation.

    A DFT over the taps alone needs no padded copy, and takes care of dilation and wrapping.
    """
    rows, columns = geometry.rows, geometry.columns
    dtype = working_dtype(weight.dtype).to_complex()
    down = waves(rows.offsets, rows.size, rows.size).to(weight.device, dtype)
    across = waves(columns.offsets, columns.size, columns.size // 2 + 1).to(weight.device, dtype)
    taps = weight[:, :, rows.taps, columns.taps].to(dtype)
    return torch.einsum("ocrs,sw,rh->ochw", taps, across, down).flatten(2)


def waves(positions: Sequence[int], size: int, frequencies: int) -> Tensor:
    """`exp(2 pi i * position * frequency / size)`, in double precision."""
    turns = torch.tensor(positions)[:, None] * torch.arange(frequencies) % size
    return torch.exp(2j * math.pi / size * turns.double())
