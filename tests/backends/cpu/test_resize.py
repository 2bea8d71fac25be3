import math
import warnings
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convswap
from convswap.backends.cpu.backend import cpu_backend
from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.kernels.generated import Generated
from convswap.backends.cpu.kernels.operators import OperatorKernel, resampling
from convswap.backends.cpu.loading import NativeRoutine
from convswap.ir.ops.resize import Resize
from convswap.ir.types import ValueType
from tests.cases.graphs import Net, assert_behaves
from tests.cases.operations import kernel_of

(KERNEL,) = resampling.KERNELS


def resized(resize, x):
    types = [ValueType(shape[1:]) for shape in (x.shape, resize.out_shape(x.shape))]
    return NativeRoutine(kernel_of(resize, types[:1], types[1], host_target()))(x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("side", "how"),
    [(n, {"scale": (2.01, 2.01)}) for n in (9, 40, 60)]
    + [(4, {"size": (82, 82)}), (6, {"size": (3, 74)})],
)
def test_nearest_picks_the_pixels_that_torch_does(mode, side, how):
    resize, x = Resize((0,), mode=mode, **how), torch.randn(1, 2, side, side)
    assert torch.equal(resized(resize, x), resize(x))


def test_infinity_stays_infinite():
    resize, x = Resize((0,), scale=(2, 2), mode="bilinear"), torch.randn(1, 1, 5, 5)
    x[..., 0, 0] = x[..., 4, 2] = math.inf
    expected = resize(x)
    assert resized(resize, x)[expected.isinf()].isinf().all()


def test_an_unknown_mode_is_declined():
    assert "lanczos" in KERNEL.decline(
        Resize((0,), (24, 24), mode="lanczos", antialias=True), [(1, 9, 9)]
    )


def test_a_kernel_that_is_wrong_only_at_a_later_size_never_serves(monkeypatch):
    def forward(m, x):
        return m.b(F.interpolate(m.a(x), (12, 12), mode="bilinear"))

    model = Net(forward, a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(8, 4, 1)).eval()
    fast = convswap.optimize(model, torch.randn(1, 3, 8, 8), force="shift")
    wrong = OperatorKernel(Resize, lambda op, b: KERNEL.generate(replace(op, mode="nearest"), b))
    monkeypatch.setattr(cpu_backend(), "generators", [wrong])
    with pytest.warns(RuntimeWarning, match="runs a Resize in PyTorch"):
        assert_behaves(fast, model, torch.randn(1, 3, 20, 20))


def test_a_layer_that_is_wrong_only_at_a_later_size_never_serves(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 8, 3)).eval()
    fast, build = convswap.optimize(model, torch.randn(1, 3, 8, 8), force="shift"), Generated.build
    monkeypatch.setattr(
        Generated, "build", lambda self, spec, w, *rest: build(self, spec, 2 * w, *rest)
    )
    with pytest.warns(RuntimeWarning) as caught, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        assert_behaves(fast, model, torch.randn(1, 3, 20, 20))
    assert "runs 0 in PyTorch" in str(caught[0].message)
