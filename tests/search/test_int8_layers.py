"""Every kind of convolution in int8."""

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn

import convswap
from convswap.compress.compressed import simulation
from convswap.frontend.module.wrapper import narrow_layers, plain_copy
from convswap.ir.filters import Phases, from_filters, to_filters
from convswap.runtime.runner import clamping
from convswap.support.errors import InputError
from tests.cases.graphs import Net
from tests.cases.saving import rewritten

LAYERS = {
    "transposed": (lambda: nn.ConvTranspose2d(16, 8, 4, 2, 1), (16, 5, 6)),
    "transposed, grouped and dilated": (
        lambda: nn.ConvTranspose2d(16, 12, (3, 2), (2, 3), 1, 1, groups=2, dilation=(3, 1)),
        (16, 5, 6),
    ),
    "transposed 1-D with a norm of its weight": (
        lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(8, 8, 8, 4, 2)),
        (8, 21),
    ),
    "3-D": (lambda: nn.Sequential(nn.Conv3d(6, 8, 3, padding=1), nn.BatchNorm3d(8)), (6, 3, 4, 5)),
    "3-D, strided": (lambda: nn.Conv3d(8, 8, (2, 3, 1), 2, 1, (2, 1, 1), groups=2), (8, 5, 6, 5)),
    "1-D beside 2-D": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.Flatten(2), nn.Conv1d(16, 8, 3)),
        (3, 6, 6),
    ),
}


def in_int8(model, data, **options):
    return convswap.optimize(
        model.eval(), data[:1], precision="int8", calibration=data, force="shift", **options
    )


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@torch.no_grad()
@pytest.mark.parametrize("kind", LAYERS)
def test_it_runs_in_int8_and_loads(kind, launches, tmp_path):
    build, shape = LAYERS[kind]
    model, data = nn.Sequential(build(), nn.ReLU()), torch.randn(32, *shape)
    fast, x = in_int8(model, data), data[:3]
    assert {row.precision for row in (*fast.report.layers, *fast.report.quantization.layers)} == {
        "int8"
    }
    launches.clear()
    actual, rounded = fast(x), plain_copy(fast)
    assert len(launches) == 1 and distance(actual, model(x)) < 0.05
    # Only the int8 kernels round their inputs.
    simulated = simulation(rounded, narrow_layers(fast))
    assert distance(actual, simulated(x)) < distance(actual, rounded(x)) / 2
    with clamping():
        assert distance(fast(3 * x), simulated(3 * x)) < distance(fast(3 * x), rounded(3 * x)) / 10
    convswap.save(fast, path := tmp_path / "model.safetensors")
    loaded = convswap.load(path)
    assert torch.equal(loaded(x), actual)
    for name, weight in fast.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], weight)
    with safe_open(path, "pt") as file:
        assert file.metadata()["version"] == ("2" if "beside" in kind else "3")


@pytest.mark.parametrize("stride, dilation", [((2, 2), (1, 1)), ((1, 3), (2, 2)), ((4, 1), (1, 1))])
def test_each_weight_is_in_one_filter(stride, dilation):
    weight, phases = torch.rand(4, 3, 3, 2) + 1, Phases(stride, dilation, 2)
    filters = to_filters(weight, phases)
    assert filters.count_nonzero() == weight.numel()
    assert torch.equal(from_filters(filters, weight, phases), weight)


def test_keep_names_them_and_pruning_passes_them_by():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), *(nn.ConvTranspose2d(16, 16, 2, 2) for _ in "ab"))
    fast = in_int8(model, torch.randn(32, 8, 5, 5), keep="2", prune=0.3)
    assert set(narrow_layers(fast)) == {"0.weight", "1.weight"}
    assert torch.equal(fast.state_dict()["2.weight"], model[2].weight)
    assert [layer.name for layer in fast.report.pruning.layers] == ["0"]


def test_a_weight_that_is_used_both_ways_stays_in_float32():
    def forward(m, x):
        return F.conv_transpose2d(m.tied(m.first(x)), m.tied.weight)

    model = Net(forward, first=nn.Conv2d(8, 8, 1), tied=nn.Conv2d(8, 8, 3))
    fast = in_int8(model, torch.randn(32, 8, 5, 5))
    assert [row.precision for row in fast.report.layers] == ["int8", "float32", "float32"]
    assert "also used transposed" in fast.report.quantization.layers[1].note


def test_a_malformed_transposed_layer_is_refused(tmp_path):
    fast = in_int8(nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2)), torch.randn(32, 8, 4, 4))
    convswap.save(fast, path := tmp_path / "model")
    for change in ({"stride": [0, 2]}, {"stride": [3, 2]}, {"groups": 3}, {"dilation": [2**40, 1]}):

        def alter(manifest, tensors, change=change):
            manifest["weights"][0]["transposed"] |= change

        with pytest.raises(InputError, match="malformed"):
            convswap.load(rewritten(path, tmp_path / "altered", alter))
