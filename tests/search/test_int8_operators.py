"""int8 layers among every kind of operator, still as one native call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convswap
from convswap.frontend.module.wrapper import narrow_layers
from tests.cases.graphs import Net


def detector(m, x):
    first, second = m.a(x).chunk(2, 1)
    joined = torch.cat([first, F.interpolate(F.max_pool2d(second, 2), scale_factor=2.0)], 1)
    return m.b(m.norm(joined)).flatten(2).softmax(1)


def classifier(m, x):
    y = m.b(F.silu(m.a(x)))
    y = y * F.adaptive_avg_pool2d(y, 1).sigmoid()
    return m.head(F.avg_pool2d(y, 4).flatten(1))


def tokens(m, x):
    y = m.a(x)
    return y + m.mix(F.layer_norm(y.permute(0, 2, 3, 1), (32,))).permute(0, 3, 1, 2)


@pytest.mark.parametrize("forward", [detector, classifier, tokens])
def test_whole_models(forward, launches):
    convs = {"a": nn.Conv2d(3, 32, 3, padding=1), "b": nn.Conv2d(32, 32, 1)}
    others = {"norm": nn.GroupNorm(4, 32), "head": nn.Linear(128, 5), "mix": nn.Linear(32, 32)}
    model, data = Net(forward, **convs, **others).eval(), torch.randn(32, 3, 8, 8)
    fast = convswap.optimize(model, data[:1], precision="int8", calibration=data, force="shift")
    launches.clear()
    with torch.no_grad():
        actual, expected = fast(data[:3]), model(data[:3])
    assert len(launches) == 1
    assert "a.weight" in narrow_layers(fast)
    assert 0 < (actual - expected).norm() < 0.05 * expected.norm()
