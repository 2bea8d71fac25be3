"""Quantising: the grid, the 16-bit bound, and which layers stay in float32."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convswap.compress.calibration.observer import InputStatistics
from convswap.compress.calibration.tape import Playback, Tape
from convswap.compress.quantize.quantizer import FLOAT32, SENSITIVE, Quantizer, Work, choose_forms
from convswap.compress.quantize.ranges import Reach
from convswap.compress.quantize.rounding import WeightRounding
from convswap.compress.weights import CONSTANT, KEPT
from convswap.ir.precision import RUNS, in_quads, longest_run
from convswap.support.errors import InputError
from tests.cases.pruning import Net, images, job_for, relative_error

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def quantize(model, calibration=None, **options):
    calibration = images(64) if calibration is None else calibration
    example = None if isinstance(calibration, str) else calibration[:1]
    with job_for(
        model, precision="int8", example_inputs=example, calibration=calibration, **options
    ) as job:
        return Quantizer(job, job.original, job.weights(job.original)).quantize()


def rounding_of(layer, x):
    seen = InputStatistics(layer.weight, len(x), torch.Generator().manual_seed(0))
    playback = Playback(tape := Tape(layer, [x], lambda: [layer(x)]), {tape.inputs[0]: x}, {})
    playback.handlers = {id(layer.weight): seen.note}
    with torch.no_grad():
        playback.finish()
    reach = Reach(seen.extremes(), seen.density())
    rounding = WeightRounding(layer.weight.detach(), seen.take_blocks(), reach.rough_gain)
    rounding.set_input(reach.quantization([rounding]))
    return rounding


def correlated(channels, count=32):
    return F.conv2d(images(count, 8), torch.randn(channels, 8, 1, 1)).relu()


@pytest.mark.parametrize("calibration", [None, "builtin"])
def test_every_layer_goes_on_its_grid_and_the_outputs_barely_move(calibration):
    model, x = Net(width=32), images(32)
    before = copy.deepcopy(model.state_dict())
    result = quantize(model, calibration)
    assert len(result.layers) == 6 and not result.exemptions
    for name, layer in result.layers.items():
        weight = result.model.get_parameter(name)
        whole, step = layer.integers(weight)
        rebuilt = whole.flatten(1).view(*weight.shape[:2], -1) * step[:, None, None]
        assert torch.equal((rebuilt * layer.weight_gains(weight.shape)).view_as(weight), weight)
        assert weight.shape[1] == 3 or longest_run(in_quads(whole)) >= 1
    assert 0 < relative_error(result.simulation()(x), model(x)) < 0.15
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "channels, kernel, groups", [(70, 3, 1), (6, 5, 1), (24, 1, 2), (700, 1, 1)]
)
def test_runs_stay_within_sixteen_bits(run, channels, kernel, groups):
    conv = nn.Conv2d(channels, 8, kernel, groups=groups)
    conv.weight[0].abs_()
    conv.weight[1] = 0
    conv.weight[2].view(-1)[1:] *= 1e-3
    weight, layer = rounding_of(conv, correlated(channels)).round(run)
    whole, _ = layer.integers(weight)
    assert longest_run(in_quads(whole)) >= run
    assert not whole[1].any() and whole[2].abs().max() > 100


@pytest.mark.parametrize("zeros", [0, 0.5, 0.8])
def test_feedback_beats_rounding_to_nearest_and_keeps_zeros(zeros):
    conv, x = nn.Conv2d(96, 16, 3, bias=False), correlated(96, 64)
    conv.weight *= torch.rand_like(conv.weight) >= zeros
    weight, layer = rounding_of(conv, x[:32]).round(16)
    grid = (layer.integers(weight)[1][:, None, None] * layer.weight_gains(weight.shape))[..., None]
    nearest = (conv.weight / grid).round() * grid
    ours, theirs = (F.conv2d(x[32:], w - conv.weight).norm() for w in (weight, nearest))
    assert ours < 0.7 * theirs
    assert not weight[conv.weight == 0].any()


def test_channels_on_very_different_scales_are_rounded_alike():
    conv, x = nn.Conv2d(16, 16, 1), images(64, 16)
    scales = torch.logspace(-2, 2, 16).view(1, -1, 1, 1)
    conv.weight /= scales
    model = nn.Sequential(conv)
    result = quantize(model, x * scales)
    assert relative_error(result.simulation()(x * scales), model(x * scales)) < 0.05
    assert list(result.layers) == ["0.weight"]


def test_a_feature_that_had_yet_to_fire_is_not_clipped():
    linear, x = nn.Linear(256, 64), torch.rand(64, 256) / 20
    x[torch.arange(64), torch.arange(64)] = 10
    _, layer = rounding_of(linear, x).round(1)
    unseen = torch.full((1, 256), 5.0)
    assert (layer.input.round(unseen) - unseen).abs().max() < 0.2


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding="same", dilation=2)
        self.wide, self.narrow = nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 8, 1, 2)
        self.depthwise = nn.Conv2d(8, 8, 3, 2, 1, groups=8, padding_mode="reflect")
        self.tokens, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)
        self.blur = nn.Conv2d(8, 8, 2, groups=8, bias=False).requires_grad_(False)
        self.blur.weight.fill_(0.25)

    def forward(self, x):
        x = F.silu(self.stem(x))
        narrow = F.conv2d(x, weight=self.narrow.weight, stride=2)
        x = self.blur(self.wide(x) + narrow + self.depthwise(x))
        return self.tokens(self.tokens(x.permute(0, 2, 3, 1)).relu_())


def test_readers_of_one_tensor_share_its_bytes_and_odd_layers_are_explained():
    result = quantize(Branches())
    assert result.layers["wide.weight"].input == result.layers["narrow.weight"].input
    assert {"stem.weight", "depthwise.weight", "tokens.weight"} < set(result.layers)
    assert result.exemptions == {
        "blur.weight": CONSTANT,
        "unused.weight": "the calibration data never reaches it",
    }


def test_the_simulation_rounds_inputs_and_survives_a_copy():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)), images(4)
    result = quantize(model)
    expected = result.model(result.layers["0.weight"].input.round(x))
    assert not torch.equal(expected, result.model(x))
    assert torch.equal(copy.deepcopy(result.simulation())(x), expected)


def test_kept_and_dropped_layers_have_their_own_weights():
    model = Net()
    result = quantize(model, keep=["head", "blocks.0"]).without(["stem.0.weight"], "slow")
    assert list(result.layers) == ["blocks.1.first.0.weight", "blocks.1.second.0.weight"]
    assert result.exemptions["head.weight"] == KEPT and result.exemptions["stem.0.weight"] == "slow"
    for name, weight in model.named_parameters():
        assert torch.equal(weight, result.model.get_parameter(name)) != (name in result.layers)
    with pytest.raises(InputError, match="matches no convolution or linear layer"):
        quantize(model, keep="tail")


class Fragile(nn.Module):
    """The last layer's signal rides on an offset that leaves it a fraction of a byte."""

    def __init__(self, detour=lambda x: x):
        super().__init__()
        self.first, self.last, self.detour = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), detour

    def forward(self, x):
        return self.last(self.detour(self.first(x)) + 300)


def test_a_sensitive_layer_stays_in_float32():
    model, x = Fragile(), images(16)
    result = quantize(model)
    assert result.exemptions == {"last.weight": SENSITIVE}
    assert relative_error(result.simulation()(x), model(x)) < 0.1


def test_a_steep_model_is_judged_by_its_error_and_not_by_its_gradients():
    model, x = Net(width=16, blocks=1), images(16)
    model.register_forward_hook(lambda _, __, y: y + 1e-4 * (1e7 * y).sin())
    result = quantize(model)
    assert not result.exemptions
    assert relative_error(result.simulation()(x), model(x)) < 0.1


def test_short_runs_are_bought_freely_and_float32_only_at_need():
    harms = {
        "steady": {16: 1e-5, 8: 5e-6, FLOAT32: 0},
        "coarse": {16: 0.03, 8: 0.01, FLOAT32: 0},
        "fragile": {16: 5, 8: 5, FLOAT32: 0},
    }
    work = dict.fromkeys(harms, Work(1e6, 0))
    assert list(choose_forms(harms, work, math.inf).values()) == [16, 8, 16]
    assert list(choose_forms(harms, work, 0.04).values()) == [16, 8, FLOAT32]
    assert set(choose_forms(harms, work, 0).values()) == {FLOAT32}


@pytest.mark.parametrize("detour", [lambda x: torch.from_numpy(x.numpy()), torch.Tensor.detach])
def test_a_model_without_gradients_still_keeps_within_the_limit(detour):
    model, x = Fragile(detour), images(16)
    assert relative_error(quantize(model).simulation()(x), model(x)) < 0.1


@pytest.mark.parametrize("scale", [0.0, 1e-20, 1e10, 1e30])
def test_extreme_activations_give_a_finite_model(scale):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 1))
    model[0].weight *= scale
    result = quantize(model, images(1))
    for name, layer in result.layers.items():
        layer.integers(result.model.get_parameter(name))
    assert result.simulation()(images(2)).isfinite().all()


def test_the_same_seed_gives_the_same_model():
    model, data = Net(), images(24)
    first, second = (quantize(model, data).model.state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
