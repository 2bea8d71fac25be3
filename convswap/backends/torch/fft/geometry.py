"""Where the transforms lie on the input, what they cost, and which frequencies they keep."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.backends.implementation import MEMORY_BOUND
from convswap.backends.torch import working_dtype
from convswap.backends.torch.shifted import reaching_taps
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError

WHOLE_IMAGE = 0


@dataclass(frozen=True)
class Axis:
    """One axis as `count` circular correlations of length `size`, each `hop` pixels further on.

    Position 0 of the first holds input pixel `origin`. Pixels before 0, and from `used` on, count
    as zeros. Each gives `outputs` results, at positions 0, `stride`, 2 * `stride` ...
    """

    size: int
    count: int
    origin: int
    used: int
    outputs: int
    stride: int
    taps: slice
    offsets: tuple[int, ...]  # of each tap from the output's position, modulo `size`

    @property
    def hop(self) -> int:
        return self.outputs * self.stride


def transform_size(least: int, next_power2: bool) -> int:
    """The first power of two from `least` on, or the first product of 2, 3, 5 and 7."""
    if next_power2:
        return 1 << (least - 1).bit_length()
    return next(size for size in itertools.count(least) if pow(210, size.bit_length(), size) == 0)


def lay_out_axis(spec: ConvSpec, axis: int, tile: int, next_power2: bool) -> Axis:
    """Overlap-save tiles of about `tile` pixels, or one transform where that is no larger."""
    reaching = reaching_taps(spec, axis) or [0]
    taps = slice(reaching[0], reaching[-1] + 1)
    stride, dilation, outputs = spec.stride[axis], spec.dilation[axis], spec.out_size[axis]
    offsets = tuple(range(0, (taps.stop - taps.start) * dilation, dilation))
    span = offsets[-1] + 1
    before = spec.padding[2 * axis] - taps.start * dilation
    positions = (outputs - 1) * stride + 1
    reach = positions + span - 1 - before
    used = max(min(spec.in_size[axis], reach), 1)
    # The transform is circular, so one run of zeros serves as the padding of both sides.
    whole = transform_size(max(used + before, reach, positions), next_power2)
    size = 1 if span == 1 else transform_size(max(tile, span), next_power2)
    if tile == WHOLE_IMAGE or whole <= size:
        wrapped = tuple(offset - before for offset in offsets)
        return Axis(whole, 1, 0, used, outputs, stride, taps, wrapped)
    per_tile = (size - span) // stride + 1
    return Axis(size, -(-outputs // per_tile), -before, used, per_tile, stride, taps, offsets)


class Geometry:
    """The transforms of one convolution."""

    def __init__(self, spec: ConvSpec, tiling: Tiling) -> None:
        tile, next_power2 = int(tiling.get("tile", WHOLE_IMAGE)), bool(tiling.get("next_power2"))
        self.spec = spec
        self.rows = lay_out_axis(spec, 0, tile, next_power2)
        self.columns = lay_out_axis(spec, 1, tile, next_power2)
        self.size = (self.rows.size, self.columns.size)
        # Complex numbers in the half spectrum of one transform.
        self.bins = self.rows.size * (self.columns.size // 2 + 1)
        self.tiles = max(spec.batch, 1) * self.rows.count * self.columns.count  # in the whole batch
        spectrum_bytes = self.bins * 2 * working_dtype(spec.dtype).itemsize
        self.spectra_bytes = math.prod(spec.weight_shape[:2]) * spectrum_bytes
        # The workspace for one row of tiles: pixels, spectra, and spectra reordered.
        channels = spec.in_channels + spec.out_channels
        self.band_bytes = 3 * self.columns.count * channels * spectrum_bytes

    @property
    def whole_image(self) -> bool:
        """Whether one transform, from the input's first pixel on, gives exactly the output."""
        starts_at_zero = self.rows.origin == self.columns.origin == 0
        return starts_at_zero and (self.rows.outputs, self.columns.outputs) == self.spec.out_size

    def over_bound(self) -> str | None:
        for what, size in (("weight spectra", self.spectra_bytes), ("workspace", self.band_bytes)):
            if size > MEMORY_BOUND:
                return f"its {what} would take {size >> 20} MiB, over {MEMORY_BOUND >> 20} MiB"
        return None

    def rough_cost(self) -> float:
        """About nanoseconds on a CPU. Only the order that it gives to tile sizes matters."""
        points = math.prod(self.size)
        channels = self.spec.in_channels + self.spec.out_channels
        weights = math.prod(self.spec.weight_shape[:2]) * self.bins
        transforms = self.tiles * channels * (points * (2 + 0.15 * math.log2(points)) + 20)
        return transforms + weights * (0.05 * self.tiles + 0.5)


class Rings:
    """The bins of a half spectrum, low frequencies first, and two lossy ways to drop high ones.

    A ring is the set of bins at one distance from zero frequency. It is kept or discarded whole,
    which treats every direction alike and keeps the result real. Zero frequency is always kept.
    """

    def __init__(self, height: int, width: int, device: torch.device) -> None:
        rows, columns = torch.arange(height, device=device), torch.arange(width // 2 + 1).to(device)
        # In integers, so that equal distances compare equal.
        distance = (rows.minimum(height - rows) * width)[:, None] ** 2 + (columns * height) ** 2
        # `order` has flat positions in the half spectrum.
        distance, self.order = distance.flatten().sort(stable=True)
        self.multiplicity = multiplicity(height, width, device)[self.order]
        # For each bin, the place in `order` where its ring begins.
        self.ring_start = torch.searchsorted(distance, distance)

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
