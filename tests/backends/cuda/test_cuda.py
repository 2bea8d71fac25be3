"""The pipeline and the library implementations on a real GPU."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

import convswap
from convswap.backends import cuda as gpu
from convswap.cli.main import app
from convswap.frontend.module.wrapper import implementations
from convswap.functional import fft_conv2d, shift_conv2d, sp_conv2d
from convswap.support.comparing import scaled_error
from tests.cases.convs import CASES, check, exact, random_layer
from tests.cases.gpu_models import SmallResidual
from tests.cases.implementations import accepting, find

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
DEVICE = "cuda"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", ["torch", "fft", "picker"])
@pytest.mark.parametrize("case", CASES)
def test_conformance(name, case):
    spec = replace(CASES[case], device=DEVICE)
    methods, reason = accepting(name, spec)
    assert methods, reason
    assert name != "torch" or "cudnn" in {method.method for method in methods}
    for method in methods:
        tilings = method.tilings(spec, 0.5)
        assert tilings
        for tiling in tilings:
            check(method, spec, tiling)


def test_nan_survives_every_cudnn_epilogue():
    spec = replace(CASES["pointwise"], device=DEVICE)
    weight, bias, inputs = random_layer(spec, zeros=0)
    inputs[0][1, 2, 3, 4] = torch.nan
    cudnn = find("torch", "cudnn")
    tilings = cudnn.tilings(spec, 1)
    assert "cudnn" in {tiling["epilogue"] for tiling in tilings}
    for tiling in tilings:
        actual = cudnn.build(spec, weight, bias, tiling)(*inputs)
        assert scaled_error(actual, exact(spec, weight, bias, inputs)) < 1e-4


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("function", [sp_conv2d, shift_conv2d, fft_conv2d])
def test_functional_operations_and_their_gradients(function, dtype):
    spec = replace(CASES["groups"], residual=False, dtype=dtype, device=DEVICE)
    weight, bias, (x,) = random_layer(spec)
    argument = convswap.ELLR.from_dense(weight) if function is sp_conv2d else weight
    actual = function(x.requires_grad_(), argument, bias, padding=1, groups=3)
    expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=1, groups=3)
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)]
    assert max(scaled_error(actual, expected), scaled_error(*gradients)) < TOLERANCES[dtype]


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("force", [None, "shift", "fft"])
def test_optimize(force, tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    model, x = SmallResidual(64).eval().to(DEVICE), torch.randn(2, 3, 32, 32, device=DEVICE)
    fast = convswap.optimize(model, x, force=force)
    assert fast.report.parity.passed
    assert fast.report.environment.tf32 == (tf32 and gpu.has_tensor_float(DEVICE))
    for row in fast.report.layers:
        timed = {each.implementation: each.method for each in row.timed_candidates}
        assert (force or "torch") in timed, row.candidates
        assert force != "shift" or timed["shift"] == "triton" or not gpu.has_tensor_float(DEVICE)
    assert not any(c.failed_parity for row in fast.report.layers for c in row.candidates)
    with torch.no_grad():
        for other in (torch.randn_like(x), x[:1], x[..., :20]):
            assert scaled_error(fast(other), model(other)) < 5e-3
            assert force is None or {name for _, name in implementations(fast, other)} == {force}


def test_two_four():
    x = torch.randn(1, 3, 20, 20).to(DEVICE, torch.float16)
    spec = replace(CASES["pointwise_strided"], dtype=x.dtype, device=DEVICE)
    if not gpu.has_tensor_float(DEVICE):
        pytest.skip("needs compute capability 8.0")
    assert not accepting("semi_structured", spec)[1]
    model = SmallResidual(64).eval().to(x)
    fast = convswap.optimize(model, x, force="semi_structured")
    with torch.inference_mode():
        assert [name for _, name in implementations(fast, x)][1:] == ["semi_structured"] * 2
        assert scaled_error(fast(x), model(x)) < 5e-3


def test_calls_follow_the_current_stream_and_never_wait():
    model, x = SmallResidual().eval().to(DEVICE), torch.randn(2, 3, 32, 32, device=DEVICE)
    fast = convswap.optimize(model, x, force="ellr")
    with torch.no_grad():
        expected = [model(2 * x), model(2 * x[:1])]
        for warm_up in (x, x[:1]):
            assert {name for _, name in implementations(fast, warm_up)} == {"ellr"}
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**8)  # a kernel on another stream would overtake the doubling
                actual = [fast(2 * x), fast(2 * x[:1])]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert max(map(scaled_error, actual, expected)) < 1e-4


def test_the_command(tmp_path):
    path = tmp_path / "report.json"
    arguments = "optimize resnet10t --random-weights --input-size 64 --force torch --device"
    result = CliRunner().invoke(app, [*arguments.split(), DEVICE, "--json", str(path)])
    assert result.exit_code == 0, result.output
    report = json.loads(path.read_text())
    assert report["parity"]["passed"] and not report["kept_original"]
    assert report["layers"] and all(row["method"] and row["seconds"] for row in report["layers"])
