"""The contributing page's operator works as two new files, with no other edit."""

import sys

import pytest
import torch
from torch import nn

import convswap
from convswap.backends.cpu.backend import cpu_backend
from convswap.backends.cpu.kernels import operators as kernels
from convswap.ir import ops
from convswap.ir.ops import operators
from convswap.support import listed
from tests.cases.operations import check_kernels
from tests.cases.repository import ROOT, blocks


@pytest.fixture
def lerp(tmp_path, monkeypatch):
    texts = blocks(ROOT / "docs" / "internals" / "contributing.md", "python")
    imports = ("", "from convswap.ir.ops.lerp import Lerp\n")
    for package, first, text in zip((ops, kernels), imports, texts, strict=False):
        (folder := tmp_path / package.__name__).mkdir()
        (folder / "lerp.py").write_text(first + text)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    monkeypatch.setattr(cpu_backend(), "generators", listed(kernels.__name__, "KERNELS"))
    operators.cache_clear()
    yield next(each for each in operators() if each.__name__ == "Lerp")
    operators.cache_clear()
    del sys.modules[f"{ops.__name__}.lerp"], sys.modules[f"{kernels.__name__}.lerp"]


class Blend(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.second(torch.lerp(self.first(x), x, 0.3))


def test_it_conforms_and_joins_a_native_call(lerp, launches):
    check_kernels(lerp, 8, 16)
    model, x = Blend().eval(), torch.randn(1, 8, 6, 6)
    fast = convswap.optimize(model, x, force="shift")
    launches.clear()
    torch.testing.assert_close(fast(x), model(x))
    assert len(launches) == 1
