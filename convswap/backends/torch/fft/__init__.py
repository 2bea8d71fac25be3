"""FFT convolution through `torch.fft`, on weight spectra that are computed once.

A tiling has "tile", the overlap-save transform size or 0 for the whole image, and "channel_sum":
"gemm" for one complex matrix product per frequency, or "direct" for a multiply-add per channel.
One NaN or infinity makes every output of its tile NaN.
"""

import math
from functools import partial

from torch import Tensor

from convswap.backends.implementation import Routine
from convswap.backends.torch import TorchOps, piecewise_routine
from convswap.backends.torch.fft.geometry import WHOLE_IMAGE, Geometry
from convswap.backends.torch.fft.pipeline import pipeline_for
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec

_TILES = (WHOLE_IMAGE, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_TILES_TIMED = 3
_MOST_DIRECT_CHANNELS = 8


class FftOps(TorchOps):
    name, rank = "fft", 2
    lossy_options = ("compress_rate", "preserve_energy")
    options = (*lossy_options, "next_power2", "tile", "channel_sum")

    def decline(self, spec: ConvSpec) -> str | None:
        if reason := super().decline(spec):
            return reason
        return None if fitting_tiles(spec) else Geometry(spec, {}).over_bound()

    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        sums = channel_sums(spec)
        tiles = fitting_tiles(spec)[:_TILES_TIMED]
        return [{"tile": tile, "channel_sum": each} for tile in tiles for each in sums]

    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Routine:
        pipeline = pipeline_for(spec, tiling, weight.device)
        return piecewise_routine(spec, bias, partial(pipeline.convolve, pipeline.pack(weight)))

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        geometry = Geometry(spec, tiling)
        points = math.prod(geometry.size)
        # By the usual count a real transform takes 2.5 N log2(N) operations.
        transforms = (spec.in_channels + spec.out_channels) * 1.25 * points * math.log2(points)
        kept = 1 - float(tiling.get("compress_rate", 0)) / 100
        product = 4 * math.prod(spec.weight_shape[:2]) * geometry.bins * kept
        return geometry.tiles * (transforms + product)


def fitting_tiles(spec: ConvSpec, next_power2: bool = False) -> list[int]:
    """The tile sizes within the memory bound that differ in effect, likely fastest first."""
    distinct: dict[tuple[int, ...], tuple[float, int]] = {}
    for tile in _TILES:
        geometry = Geometry(spec, {"tile": tile, "next_power2": next_power2})
        if geometry.over_bound() is None:
            distinct.setdefault((*geometry.size, geometry.tiles), (geometry.rough_cost(), tile))
    return [tile for _, tile in sorted(distinct.values())]


def channel_sums(spec: ConvSpec) -> list[str]:
    """The ways to sum over channels that are worth timing, likely fastest first."""
    channels = spec.weight_shape[1]
    if channels == 1:
        return ["direct"]
    if channels <= _MOST_DIRECT_CHANNELS:
        return ["direct", "gemm"]
    # A single tile makes each product a matrix times a vector, which GEMM does badly.
    return ["gemm", "direct"] if spec.batch <= 1 else ["gemm"]


IMPLEMENTATIONS = [FftOps]
