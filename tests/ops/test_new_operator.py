"""The contributing page's operator works as one file, with no other edit."""

import sys

import pytest
import torch
from torch import nn

import convswap
from convswap import ops
from convswap.ops.registry import operators
from tests.ops import test_conformance as conformance
from tests.test_docs import ROOT, blocks


@pytest.fixture
def lerp(tmp_path, monkeypatch):
    (tmp_path / "lerp.py").write_text(blocks(ROOT / "docs" / "contributing.md", "python")[0])
    monkeypatch.setattr(ops, "__path__", [*ops.__path__, str(tmp_path)])
    operators.cache_clear()
    yield next(each for each in operators() if each.__name__ == "Lerp")
    operators.cache_clear()
    del sys.modules["convswap.ops.lerp"]


class Blend(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.second(torch.lerp(self.first(x), x, 0.3))


def test_it_conforms_and_joins_a_native_call(lerp, launches):
    conformance.test_kernels(lerp, 8, 16)
    model, x = Blend().eval(), torch.randn(1, 8, 6, 6)
    fast = convswap.optimize(model, x, force="shift")
    launches.clear()
    torch.testing.assert_close(fast(x), model(x))
    assert len(launches) == 1
