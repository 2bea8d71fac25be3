"""Where the transforms lie on the input, how large they are, and what they cost."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels.base import MEMORY_BOUND
from convswap.kernels.torch.common import working_dtype
from convswap.kernels.torch.taps import reaching_taps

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


@dataclass(frozen=True)
class Geometry:
    """The transforms of one convolution."""

    spec: ConvSpec
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, spec: ConvSpec, tiling: Tiling) -> Geometry:
        tile, next_power2 = int(tiling.get("tile", WHOLE_IMAGE)), bool(tiling.get("next_power2"))
        return cls(spec, *(lay_out_axis(spec, axis, tile, next_power2) for axis in (0, 1)))

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def whole_image(self) -> bool:
        """Whether one transform, from the input's first pixel on, gives exactly the output."""
        starts_at_zero = self.rows.origin == self.columns.origin == 0
        return starts_at_zero and (self.rows.outputs, self.columns.outputs) == self.spec.out_size

    @property
    def bins(self) -> int:
        """Complex numbers in the half spectrum of one transform."""
        return self.rows.size * (self.columns.size // 2 + 1)

    @property
    def tiles(self) -> int:
        """In the whole batch."""
        return max(self.spec.batch, 1) * self.rows.count * self.columns.count

    @property
    def spectra_bytes(self) -> int:
        return math.prod(self.spec.weight_shape[:2]) * self._spectrum_bytes

    @property
    def band_bytes(self) -> int:
        """The workspace for one row of tiles: pixels, spectra, and spectra reordered."""
        channels = self.spec.in_channels + self.spec.out_channels
        return 3 * self.columns.count * channels * self._spectrum_bytes

    @property
    def _spectrum_bytes(self) -> int:
        return self.bins * 2 * working_dtype(self.spec.dtype).itemsize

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
