import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from convswap.backends.torch.fft import pipeline
from convswap.backends.torch.fft.geometry import Geometry, Rings, transform_size
from convswap.backends.torch.fft.pipeline import SmallMapPipeline, time_phases
from convswap.ir.spec import ConvSpec
from convswap.support.comparing import scaled_error
from convswap.support.errors import InputError
from convswap.support.timer import host_seconds
from tests.cases.convs import (
    ACTIVATIONS,
    TOLERANCES,
    check_every_tiling,
    random_layer,
    random_specs,
)
from tests.cases.implementations import find

FFT = find("fft", "ops")
EVERY_WAY = [
    {"tile": tile, "channel_sum": channel_sum, "next_power2": next_power2}
    for tile in (0, 4, 7)
    for channel_sum, next_power2 in (("gemm", False), ("direct", False), ("gemm", True))
]
LOSSY = [{"compress_rate": 50}, {"preserve_energy": 80}]
SAME = ConvSpec(3, 2, 4, (15, 15), (3, 3), padding=(1, 1, 1, 1), dtype=torch.float64)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_tuned_tiling_matches_float64(dtype):
    for spec in random_specs(25, largest=30, dtype=dtype):
        check_every_tiling(FFT, spec)


@pytest.mark.parametrize("largest", [3, 14])
def test_tiles_sizes_and_channel_sums(largest):
    for spec in random_specs(80, largest, dtype=torch.float64):
        check_every_tiling(FFT, spec, tilings=EVERY_WAY)


def test_one_band_of_tiles_at_a_time(monkeypatch):
    monkeypatch.setattr(pipeline.Pipeline, "pieces", single_bands)
    for spec in random_specs(40, dtype=torch.float64):
        check_every_tiling(FFT, spec, tilings=[{"tile": 4}])


def single_bands(self, batch):
    return pipeline.split_into_pieces(batch, self.geometry.rows.count, 1)


@pytest.mark.parametrize("rate", [0, 50])
def test_small_maps_give_what_the_fft_does(rate):
    for spec in random_specs(60, largest=6, dtype=torch.float64, groups=1):
        weight, _, (x, *_) = random_layer(spec)
        grad = torch.randn(spec.out_shape, dtype=x.dtype)
        results = []
        for kind in (SmallMapPipeline, pipeline.Pipeline):
            way = kind(spec, {"compress_rate": rate}, x.device)
            y = way.convolve_band(slice(0, 1), x, way.pack(weight))
            results.append((y, *way.gradients(grad, x, weight)))
        torch.testing.assert_close(*results)


def test_transform_sizes():
    assert [transform_size(n, False) for n in (1, 7, 11, 13, 33, 226)] == [1, 7, 12, 14, 35, 240]
    assert [transform_size(n, True) for n in (1, 2, 3, 32, 33)] == [1, 2, 4, 32, 64]


@pytest.mark.parametrize(("pixels", "size"), [(1, 1), (2, 3), (4, 5), (8, 9)])
def test_small_maps_get_the_smallest_circular_size(pixels, size):
    assert Geometry(replace(SAME, in_size=(pixels, pixels)), {}).size == (size, size)


@pytest.mark.parametrize("options", [{}, {"tile": 8}, *LOSSY], ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("pixels", [4, 15])
def test_non_finite_input_never_comes_out_finite(pixels, poison, options):
    for activation in ACTIVATIONS:
        spec = replace(SAME, in_size=(pixels, pixels), activation=activation, dtype=torch.float32)
        weight, bias, (x,) = random_layer(spec, zeros=0)
        x[1, 0, 0, 0] = poison
        y = FFT.build(spec, weight, bias, options)(x)
        assert y[1, :, :2, :2].isnan().all()
        assert y[[0, 2]].isfinite().all()


def low_passed(x, keep):
    """The input, zero-padded to 16x16, with only the frequencies where `keep(distance)` holds."""
    frequency = torch.fft.fftfreq(16, 1 / 16)
    distance = frequency[:, None] ** 2 + frequency**2
    return torch.fft.ifft2(torch.fft.fft2(x, (16, 16)) * keep(distance)).real


def circular_conv(x, weight, bias):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), weight, bias)[..., :15, :15]


@pytest.mark.parametrize("channel_sum", ["gemm", "direct"])
@pytest.mark.parametrize("rate", [10, 50, 99.9])
def test_compress_rate_is_a_low_pass_filter(rate, channel_sum):
    weight, bias, (x,) = random_layer(SAME)
    kept = math.ceil(256 * (1 - rate / 100))
    filtered = low_passed(x, lambda distance: distance <= distance.flatten().kthvalue(kept).values)
    step = FFT.build(SAME, weight, bias, {"compress_rate": rate, "channel_sum": channel_sum})
    assert scaled_error(step(x), circular_conv(filtered, weight, bias)) < 1e-12


@pytest.mark.parametrize("size", [(16, 16), (35, 21), (12, 40)])
def test_compress_rate_discards_that_share(size):
    rings = Rings(*size, torch.device("cpu"))
    kept = rings.multiplicity[: len(rings.compressed(60))].sum() / math.prod(size)
    assert 0.4 <= kept < 0.45


@pytest.mark.parametrize("percent", [50, 95])
def test_preserve_energy_keeps_each_samples_own_share(percent):
    weight, bias, (x,) = random_layer(SAME)
    x[0] = 1000 * x[0].cumsum(1).cumsum(2)
    y = FFT.build(SAME, weight, bias, {"preserve_energy": percent})(x)
    for sample, actual in zip(x.split(1), y.split(1), strict=True):
        widening = (low_passed(sample, lambda each, n=n: each <= n) for n in range(129))
        enough = sample.square().sum() * percent / 100
        filtered = next(each for each in widening if each.square().sum() >= enough)
        assert scaled_error(actual, circular_conv(filtered, weight, bias)) < 1e-12


@pytest.mark.parametrize("tile", [0, 8])
@pytest.mark.parametrize("options", LOSSY, ids=str)
def test_a_sample_does_not_depend_on_its_batch_mates(options, tile):
    weight, bias, (x,) = random_layer(SAME)
    x[1] = 1e6
    x[2] = 0
    step = FFT.build(SAME, weight, bias, options | {"tile": tile})
    torch.testing.assert_close(step(x), torch.cat([step(sample) for sample in x.split(1)]))


@pytest.mark.parametrize(
    "options",
    [
        {"compress_rate": 100},
        {"compress_rate": -1},
        {"compress_rate": "half"},
        {"preserve_energy": 0},
        {"preserve_energy": math.nan},
    ],
    ids=str,
)
def test_bad_percentages_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        FFT.build(SAME, *random_layer(SAME)[:2], options)


def test_the_memory_bound():
    assert "weight spectra" in FFT.decline(ConvSpec(1, 1024, 1024, (64, 64), (15, 15)))
    large_image = ConvSpec(1, 64, 64, (2048, 2048), (7, 7))
    assert FFT.decline(large_image) is None
    assert all(tiling["tile"] for tiling in FFT.tilings(large_image, 1))
    with pytest.raises(InputError, match="MiB"):
        FFT.build(large_image, torch.ones(large_image.weight_shape), None, {"tile": 0})


def test_every_phase_is_timed():
    weight, bias, (x,) = random_layer(SAME)
    phases = time_phases(host_seconds, SAME, weight, bias, {}, x, rounds=2)
    assert list(phases) == ["pad", "forward transform", "product", "inverse transform", "crop"]
    assert all(len(spread.samples) == 2 and spread.median > 0 for spread in phases.values())
