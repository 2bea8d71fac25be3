"""Our side of cuDNN's and cuSPARSELt's interfaces, with stand-ins for the libraries."""

import math
import sysconfig
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from convswap.backends import cuda as gpu
from convswap.backends.cuda import launch, libraries
from convswap.ir.spec import ConvSpec
from convswap.runtime.verification import LayerCheck
from convswap.support.comparing import TF32_EPSILON, scaled_error
from convswap.tuning.trials import best_per_implementation, run_trials
from tests.cases.convs import CASES, RELU, exact, random_layer
from tests.cases.implementations import accepting, build_routine, find, use_cuda_on_the_host

CUDNN = find("torch", "cudnn")
TWO_FOUR = find("semi_structured", "cusparselt")


@pytest.fixture
def fused_relu(monkeypatch):
    """Installs `relu(conv + residual)` as cuDNN's fused operators. Returns their calls' flags."""

    def install(relu):
        benchmark_flags = []

        def with_residual(x, weight, residual, alpha, bias, *geometry):
            benchmark_flags.append(torch.backends.cudnn.benchmark)
            return relu(F.conv2d(x, weight, bias, *geometry) + alpha * residual)

        def alone(x, weight, bias, *geometry):
            return with_residual(x, weight, 0, 0, bias, *geometry)

        monkeypatch.setattr(torch, "cudnn_convolution_add_relu", with_residual)
        monkeypatch.setattr(torch, "cudnn_convolution_relu", alone)
        return benchmark_flags

    return install


@pytest.mark.parametrize("case", ["pointwise", "asymmetric", "groups", "same_with_even_kernel"])
def test_cudnn_runs_in_benchmark_mode_and_restores_the_flag(case, fused_relu):
    spec = replace(CASES[case], activation=RELU)
    weight, bias, inputs = random_layer(spec)
    flags = fused_relu(torch.relu)
    for tiling in CUDNN.tilings(spec, 1):
        step = CUDNN.build(spec, weight, bias, tiling)
        flags.clear()
        assert scaled_error(step(*inputs), exact(spec, weight, bias, inputs)) < 1e-5
        assert flags == [True] * (tiling["epilogue"] == "cudnn")
        assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_cudnn_benchmarks_a_problem_that_eager_has_run(monkeypatch, layout, dtype):
    plans = {}

    def plan_for(weight, benchmark):
        """As torch keys its plans: by the alignment up to 32 bytes, and not by the flag."""
        alignment = math.gcd(weight.data_ptr(), 32)
        assert alignment >= 16, "tensor cores need 16 bytes"
        return plans.setdefault((weight.stride(), alignment), benchmark)

    def convolution(x, weight, *rest):
        benchmarked.append(plan_for(weight, benchmark=rest[-4]))
        return torch._convolution(x, weight, *rest)

    monkeypatch.setattr(libraries, "convolution_with_flags", convolution)
    spec, benchmarked = replace(CASES["groups"], dtype=dtype), []
    weight, bias, inputs = random_layer(spec)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        plan_for(weight.contiguous(memory_format=memory_format), benchmark=False)
    step = CUDNN.build(spec, weight, bias, {"layout": layout, "epilogue": "torch"})
    error = scaled_error(step(*inputs), exact(spec, weight, bias, inputs))
    assert benchmarked == [True] and error < max(2 * torch.finfo(dtype).eps, 1e-5)


def test_triton_declines_without_pythons_headers(monkeypatch, tmp_path, request):
    pytest.importorskip("triton")
    request.addfinalizer(launch._missing_software.cache_clear)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(launch, "has_tensor_float", lambda device: True)
    monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme: str(tmp_path))
    spec = replace(CASES["groups"], device="cuda")
    launch._missing_software.cache_clear()
    assert "Python.h" in launch.decline(spec)
    for name in ("shift", "ellr"):
        assert [each.method for each in accepting(name, spec)[0]] == ["ops"]
    assert {tiling["epilogue"] for tiling in CUDNN.tilings(spec, 1)} == {"torch"}
    (tmp_path / "Python.h").touch()
    launch._missing_software.cache_clear()
    assert launch.decline(spec) is None


@pytest.mark.parametrize(
    "relu",
    [lambda y: y.fmax(torch.zeros(())), lambda y: y.relu() + 0 * torch.nan],
    ids=["drops NaN", "reads uninitialised memory"],
)
def test_a_fused_relu_that_mishandles_nan_is_not_used(fused_relu, relu):
    spec = CASES["pointwise"]
    weight, bias, inputs = random_layer(spec, zeros=0)
    inputs[0][0, 0, 0, 0] = torch.nan
    fused_relu(relu)
    step = CUDNN.build(spec, weight, bias, {"layout": "nchw", "epilogue": "cudnn"})
    assert scaled_error(step(*inputs), exact(spec, weight, bias, inputs)) < 1e-5


@pytest.fixture
def sparse_tensor_cores(monkeypatch):
    monkeypatch.setattr(gpu, "has_tensor_float", lambda device: True)
    monkeypatch.setattr(torch.backends.cusparselt, "is_available", lambda: True)
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda matrix: matrix)
    use_cuda_on_the_host(monkeypatch)


@pytest.mark.parametrize("stride", [(1, 1), (2, 3)])
def test_two_four_takes_only_its_pattern(sparse_tensor_cores, stride):
    spec = ConvSpec(2, 32, 16, (5, 7), (1, 1), stride, (1, 0, 0, 2), dtype=torch.float16)
    spec = replace(spec, residual=True, activation=RELU)
    weight, bias, inputs = random_layer(spec, zeros=0)
    weight[:, ::2] = 0
    step = build_routine(TWO_FOUR, spec, weight, bias, {})
    assert scaled_error(step(*inputs), exact(spec, weight, bias, inputs)) < 2e-3
    assert len(step(*(each[:0] for each in inputs))) == 0
    weight[5, 2] = 1
    (candidate,) = run_trials(spec, weight, bias, {"semi_structured": {}}, in_network=False)
    assert "2:4 pattern" in candidate.reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": torch.float32}, "float16"),
        ({"kernel": (3, 3)}, "1x1"),
        ({"in_channels": 8}, "16"),
    ],
)
def test_two_four_says_why_it_declines(sparse_tensor_cores, change, cause):
    spec = ConvSpec(1, 16, 16, (4, 4), (1, 1), dtype=torch.bfloat16)
    assert cause in TWO_FOUR.decline(replace(spec, **change))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), OSError("ptxas")])
def test_a_candidate_that_cannot_be_built_is_dropped_with_its_reason(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(type(find("picker", "ops")), "build", fail)
    spec = CASES["groups"]
    trials = run_trials(
        spec, *random_layer(spec)[:2], {"torch": {}, "picker": {}}, in_network=False
    )
    timed, dropped = best_per_implementation(trials)
    assert timed.seconds and dropped.seconds is None and str(error) in dropped.reason


def test_tf32_follows_torchs_setting_into_the_tolerance(monkeypatch):
    monkeypatch.setattr(gpu, "has_tensor_float", lambda device: True)
    use_cuda_on_the_host(monkeypatch)
    spec = CASES["groups"]
    for allowed, tolerance in ((True, TF32_EPSILON), (False, 1e-4)):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        assert LayerCheck(spec, *random_layer(spec)[:2]).tolerance == tolerance
        assert not gpu.uses_tf32(torch.float16, "cuda")
