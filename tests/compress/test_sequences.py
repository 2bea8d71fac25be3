"""Pruning and int8 for models whose convolutions are 1-D."""

import pytest
import torch
from torch import nn

import convswap
from convswap.support.comparing import scaled_error
from convswap.support.errors import InputError
from tests.cases.graphs import ran, randomised

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def network():
    layers = [nn.Conv1d(2, 16, 5, 2, 2), nn.ReLU()]
    for dilation in (1, 2):
        conv = nn.Conv1d(16, 16, 3, padding="same", dilation=dilation, bias=False)
        layers += [conv, nn.BatchNorm1d(16), nn.ReLU()]
    return randomised(nn.Sequential(*layers, nn.Conv1d(16, 4, 1)))


def signals(count):
    return torch.randn(count, 2, 64).cumsum(2) / 4


@torch.no_grad()
@pytest.mark.parametrize("amount", [0.5, 0.7])
def test_data_prunes_better_than_magnitude(amount):
    model, x, errors = network(), signals(8), []
    for calibration in (signals(32), "none"):
        pruned = convswap.prune(model, amount, example_inputs=x[:1], calibration=calibration)
        weights = torch.cat([m.weight.flatten() for m in pruned if isinstance(m, nn.Conv1d)])
        assert (weights == 0).float().mean() == pytest.approx(amount, abs=0.01)
        errors.append((pruned(x) - model(x)).norm())
    assert errors[0] < errors[1] / 2


def test_pictures_are_refused():
    with pytest.raises(InputError, match="model of sequences"):
        convswap.prune(network(), 0.5, example_inputs=signals(1))


def test_beside_conv2d_they_are_left_alone():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(2), nn.Conv1d(8, 8, 3))
    pruned = convswap.prune(model, 0.5, example_inputs=torch.randn(1, 3, 8, 8), calibration="none")
    assert torch.equal(pruned[2].weight, model[2].weight)
    assert not pruned[0].weight.all()


@torch.no_grad()
def test_int8_runs_and_loads(tmp_path):
    model, x = network(), signals(2)
    fast = convswap.optimize(model, x, precision="int8", calibration=signals(64), force="shift")
    assert [row.precision for row in fast.report.layers[1:3]] == ["int8", "int8"]
    assert 0 < scaled_error(fast(x), model(x)) < 0.1
    convswap.save(fast, path := tmp_path / "model.safetensors")
    loaded = convswap.load(path)
    assert torch.equal(loaded(x), fast(x))
    assert ran(loaded, x) == ["shift"] * 4
