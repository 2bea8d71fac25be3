"""A second load of one file takes what the first one checked."""

import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.backend import CpuBackend
from convswap.frontend.module.wrapper import implementations
from convswap.runtime.runner import clamping


@pytest.mark.parametrize("options", [{}, {"precision": "int8"}])
@torch.no_grad()
def test_it_builds_nothing_and_gives_the_same_bits(options, tmp_path, monkeypatch):
    x, path = torch.rand(16, 3, 8, 8), tmp_path / "model"
    options = options and {**options, "calibration": x}

    def saved(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()
        convswap.save(convswap.optimize(model, x[:1], force="shift", **options), path)
        return convswap.load(path)

    other, first = saved(0), saved(1)
    with monkeypatch.context() as patch, clamping():
        patch.setattr(CpuBackend, "build", None)
        second = convswap.load(path)
        assert torch.equal(second(x), first(x))
        assert not torch.equal(second(x), other(x))
        assert implementations(second, x) == [("0", "shift"), ("2", "shift")]
    third = convswap.load(path)
    third.get_submodule("2").bias += 1
    torch.testing.assert_close(third(x), first(x) + 1, atol=0.02, rtol=0)
