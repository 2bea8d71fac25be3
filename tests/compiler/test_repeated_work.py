"""`optimize` does its slow work once."""

import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.backend import CpuBackend
from convswap.backends.cpu.codegen import memory
from convswap.frontend.module.forward import RegionNode
from convswap.runtime.verification import LayerCheck
from convswap.support.comparing import Fingerprint
from convswap.support.errors import ParityError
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
    built = noting(monkeypatch, CpuBackend, "build")
    copied = noting(monkeypatch, memory, "aligned_copies")
    verified = noting(monkeypatch, LayerCheck, "error")
    fast = convswap.optimize(model, x, force="shift")
    assert ran(fast, x) == ["shift", "shift"]
    assert len(built) == len(verified) == 2
    assert sum(array.nbytes >= 16384 for (arrays,) in copied for array in arrays) == 2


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


def test_an_error_on_the_last_input_alone_is_found(model, monkeypatch):
    run = RegionNode.__call__

    def wrong_if_signed(node, x):
        return tuple(y * (1.1 if x.min() < 0 else 1) for y in run(node, x))

    monkeypatch.setattr(RegionNode, "__call__", wrong_if_signed)
    with pytest.raises(ParityError, match="failed parity"):
        convswap.optimize(model, torch.rand(1, 16, 10, 10), force="shift")


def test_timed_calls_check_no_more_than_the_callers_will(model, monkeypatch):
    checks = noting(monkeypatch, Fingerprint, "changed")
    x = torch.randn(1, 16, 12, 12)
    fast = convswap.optimize(model, x, force="shift")
    assert fast.report.timing
    assert not checks
    list(fast.parameters())
    with torch.no_grad():
        fast(x)
    assert checks
