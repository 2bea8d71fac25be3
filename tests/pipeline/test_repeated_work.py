"""`optimize` does its slow work once."""

import pytest
import torch
from torch import nn

import convswap
from convswap.kernels import registry
from convswap.runtime import constants
from convswap.tuning import verification
from tests.cases.graphs import assert_agrees, ran, randomised


@pytest.fixture
def model():
    layers = nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 48, 3)
    return randomised(nn.Sequential(*layers))


def noting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_the_model_runs_on_the_constants_that_were_verified(model, monkeypatch):
    x = torch.randn(1, 16, 10, 10)
    convswap.optimize(model, x, force="shift")
    built = noting(monkeypatch, registry, "build")
    copied = noting(monkeypatch, constants, "gather")
    verified = noting(monkeypatch, verification.Probe, "error")
    fast = convswap.optimize(model, x, force="shift")
    assert ran(fast, x) == ["shift", "shift"]
    assert len(built) == len(verified) == 2
    assert sum(array.nbytes >= 4096 for (arrays,) in copied for array in arrays) == 2


def test_new_weights_replace_the_verified_ones(model):
    x = torch.randn(1, 16, 10, 10)
    fast = convswap.optimize(model, x, force="shift", shapes=[(1, 16, 12, 12)])
    with torch.no_grad():
        model[0].weight.neg_()
    fast.load_state_dict(model.state_dict())
    for each in (x, torch.randn(1, 16, 12, 12)):
        assert_agrees(fast, model, each)
        assert ran(fast, each) == ["shift", "shift"]


def test_what_follows_the_last_region_may_refuse_zeros():
    class Normalising(nn.Conv2d):
        def forward(self, x):
            rows = super().forward(x).flatten(2)
            return torch.linalg.cholesky(rows @ rows.mT)

    x = torch.randn(1, 4, 12, 12)
    assert ran(convswap.optimize(Normalising(4, 4, 3), x, force="shift"), x) == ["shift"]
