"""The Triton kernels on a GPU. test_triton.py runs this file again in Triton's interpreter."""

import math
import os
from dataclasses import replace
from functools import partial

import pytest
import torch

import convswap
from convswap import ELLR
from convswap.backends import cuda as gpu
from convswap.backends.cuda import launch
from convswap.backends.devices import backend_for
from convswap.compiler import timing
from convswap.frontend.module.wrapper import graphs_of, implementations
from convswap.functional import _steps, shift_conv2d, sp_conv2d
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.norms import GroupNorm, LayerNorm
from convswap.ir.ops.pool import Pool
from convswap.ir.region import Region
from convswap.ir.spec import ConvSpec
from convswap.runtime.runner import RegionRunner
from convswap.support.comparing import scaled_error
from convswap.support.errors import InputError
from convswap.support.timer import Spread
from convswap.tuning import timing as race
from tests.cases.convs import ACTIVATIONS, CASES, RELU, check, exact, padded, random_layer
from tests.cases.gpu_models import SmallResidual
from tests.cases.implementations import find
from tests.cases.regions import conv, plan_with

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore:overflow encountered in exp"),
    pytest.mark.skipif(not INTERPRETED and not gpu.has_tensor_float("cuda"), reason="needs a GPU"),
]

GPU_CASES = CASES | {
    "aligned_channels": ConvSpec(2, 64, 70, (5, 4), (2, 2), padding=padded(1), residual=True),
    "aligned_groups": ConvSpec(1, 32, 6, (4, 4), (1, 3), groups=2),
    "aligned_pixels": ConvSpec(3, 32, 20, (4, 12), (1, 1), residual=True, activation=RELU),
    "aligned_padded_pixels": ConvSpec(2, 4, 3, (2, 3), (1, 1), padding=(1, 1, 0, 1)),
}
SMALL = ConvSpec(2, 4, 5, (5, 6), (3, 2), padding=padded(1), residual=True, device=DEVICE)


@pytest.fixture(autouse=True)
def float32_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if INTERPRETED:
        from tests.cases import triton_interpreter

        triton_interpreter.install(monkeypatch)


@pytest.fixture(params=["ellr", "shift"])
def kernel(request):
    return find(request.param, "triton")


def largest(tilings):
    return max(tilings, key=lambda tiling: (tiling["pixels"], tiling.get("rows")))


def all_take_a_second(calls, **_):
    return dict.fromkeys(calls, Spread((1.0,)))


def build(kernel, spec, weight, bias):
    return kernel.build(spec, weight, bias, largest(kernel.tilings(spec, 0.5)))


@pytest.mark.parametrize("case", GPU_CASES)
def test_conformance(kernel, case):
    spec = replace(GPU_CASES[case], device=DEVICE)
    if reason := kernel.decline(spec):
        assert kernel.name == "shift" and "depthwise" in reason
        return
    tilings = kernel.tilings(spec, 0.5)
    if INTERPRETED:  # its time goes by programs and entries, so these are kept few
        zeros = max(1 - 6 / math.prod(spec.weight_shape[1:]), 0.4)
        check(kernel, spec, largest(tilings), zeros)
        return
    for tiling in tilings:
        check(kernel, spec, tiling)


@pytest.mark.parametrize("dtype", launch.DTYPES, ids=str)
@pytest.mark.parametrize("case", ["aligned_pixels", "aligned_groups"])
def test_every_tiling_in_every_dtype(kernel, case, dtype):
    spec = replace(GPU_CASES[case], batch=1, dtype=dtype, device=DEVICE)
    for tiling in kernel.tilings(spec, 0.5):
        check(kernel, spec, tiling, zeros=0.9, tolerance=max(torch.finfo(dtype).eps, 1e-5))


def test_taps_that_are_all_zero(kernel):
    weight, bias, inputs = random_layer(SMALL)
    weight[:, :, 1] = weight[:, :, 0, 0] = 0
    actual = build(kernel, SMALL, weight, bias)(*inputs)
    assert scaled_error(actual, exact(SMALL, weight, bias, inputs)) < 1e-5


@pytest.mark.parametrize("zeros", [0, 1])
def test_dense_and_empty_weights(kernel, zeros):
    check(kernel, SMALL, largest(kernel.tilings(SMALL, 1 - zeros)), zeros)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.kind)
def test_activations_keep_nan(kernel, activation):
    spec = ConvSpec(1, 2, 3, (3, 4), (1, 1), activation=activation, device=DEVICE)
    if activation.kind not in launch.ACTIVATIONS:
        assert activation.kind in kernel.decline(spec)
        return
    weight, _, (x,) = random_layer(spec, zeros=0)
    x[0, 1, 0, :3] = torch.tensor([math.nan, 1e4, -1e4])
    expected = exact(spec, weight, None, [x]).float()
    torch.testing.assert_close(build(kernel, spec, weight, None)(x), expected, equal_nan=True)


def test_a_batch_too_large_for_32_bit_offsets_is_split(kernel, monkeypatch):
    monkeypatch.setattr(launch, "MOST_ELEMENTS", 2 * 4 * 7 * 8)
    check(kernel, SMALL, largest(kernel.tilings(SMALL, 0.5)))
    assert "32-bit" in kernel.decline(replace(SMALL, in_size=(6, 6)))


def test_unfit_tensors_never_reach_a_kernel(kernel):
    weight, bias, (x, residual) = random_layer(SMALL)
    step = build(kernel, SMALL, weight, bias)
    assert step(x[:0], residual[:0]).shape == (0, *SMALL.out_shape[1:])
    for unfit in ((x[:, :3], residual), (x.half(), residual), (x, residual[:1])):
        with pytest.raises(InputError, match="expected a torch"):
            step(*unfit)
    with pytest.raises(InputError, match="tiling"):
        kernel.build(SMALL, weight, bias, {"rows": 3, "pixels": 48, "outputs": 16})


def test_tf32_rounds_to_nearest_and_follows_the_setting(monkeypatch):
    shift = find("shift", "triton")
    spec = ConvSpec(1, 64, 16, (4, 4), (1, 1), device=DEVICE)
    weight, _, (x,) = random_layer(spec, zeros=0)
    weight, x = weight.abs(), x.abs()
    # The NaN that a GPU makes has every mantissa bit set, so rounding could carry it away.
    x.view(torch.int32)[0, 0, 0, 0] = 0x7FFFFFFF
    expected = exact(spec, weight, None, [x])
    monkeypatch.setattr(gpu, "uses_tf32", lambda dtype, device: True)
    step = build(shift, spec, weight, None)
    assert 1e-5 < scaled_error(step(x), expected) < 5e-4
    assert abs((step(x) / expected).nanmean() - 1) < 1e-4
    monkeypatch.setattr(gpu, "uses_tf32", lambda dtype, device: False)
    assert scaled_error(step(x), expected) < 1e-6


@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
@pytest.mark.parametrize("case", ["pointwise", "depthwise", "asymmetric"])
def test_the_epilogue_after_cudnn(case, layout):
    spec = replace(CASES[case], device=DEVICE)
    weight, bias, inputs = random_layer(spec)
    tiling = {"layout": layout, "epilogue": "triton"}
    step = find("torch", "cudnn").build(spec, weight, bias, tiling)
    assert scaled_error(step(*inputs), exact(spec, weight, bias, inputs)) < 1e-5


def test_a_whole_model(kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVSWAP_CACHE_DIR", str(tmp_path))
    if INTERPRETED:  # timing it would take long and tell nothing
        tilings = kernel.tilings
        monkeypatch.setattr(kernel, "tilings", lambda *layer: [largest(tilings(*layer))])
        for module in (race, timing):
            monkeypatch.setattr(module, "time_interleaved", all_take_a_second)
    # Half precision also puts the generated CPU kernels out of the running.
    model = SmallResidual().eval().to(DEVICE, torch.float16)
    x = torch.randn(1, 3, 8, 8).to(DEVICE, torch.float16)
    fast = convswap.optimize(model, x, force=kernel.name)
    assert fast.report.parity.passed
    (graph,) = graphs_of(fast)
    *choices, _linear_head = [each for plans in graph.plans for each in plans[0].choices.values()]
    assert [(each.implementation, each.method) for each in choices] == [(kernel.name, "triton")] * 3
    other = torch.randn(2, 3, 12, 8).to(x)
    with torch.no_grad():
        assert {name for _, name in implementations(fast, other)} == {kernel.name}
        assert scaled_error(fast(other), model(other)) < 5e-3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("operator", [Pool, LayerNorm, GroupNorm])
def test_pools_and_norms_against_float64(operator, layout):
    for operation, (shape,) in operator.examples()[:: 1 + (operator is Pool) * 4]:
        if hasattr(operation, "gains"):
            gains = [each if each is None else each.to(DEVICE) for each in operation.gains()]
            operation = replace(operation, gains=partial(tuple, gains))
        region = Region(1, (operation,), (1,))
        flow = Dataflow.of(region, region.shapes([shape]))
        routine = backend_for(DEVICE).operator_kernels(flow, 1)["triton"]()
        x = (torch.randn(shape) + 3).to(DEVICE, memory_format=layout)
        if hasattr(operation, "gains"):
            wide = [each if each is None else each.double() for each in gains]
            operation = replace(operation, gains=partial(tuple, wide))
        assert scaled_error(routine(x), operation(x.double())) < 1e-5
        x[0, 0, 0, 0] = torch.nan
        assert torch.equal(routine(x).isnan(), operation(x.double()).isnan())


def test_a_whole_region_runs_in_triton_under_one_plan(launched):
    operations = (
        conv((0,), 4, 4, 3),
        GroupNorm((1,), 2, lambda: (None, None), activation=RELU),
        Pool((2,), "max", (2, 2), (2, 2)),
        conv((3,), 4, 4),
        LayerNorm((4,), 1, 4, 1e-5, True, lambda: (None, None)),
    )
    region, x = Region(1, operations, (5,)), torch.randn(1, 4, 6, 6)
    for each in region.convs.values():
        each.weights.weight, each.weights.bias = (t.to(DEVICE) for t in each.weights())
    runner, x = RegionRunner(region, [plan_with(region, x.shape, "shift", "triton")]), x.to(DEVICE)
    runner(x)
    launched.clear()
    assert scaled_error(runner(x)[0], region.reference(x)[0]) < 1e-2
    assert launched == ["shift_conv", "normalise", "pool", "shift_conv", "normalise"]


@pytest.fixture
def launched(monkeypatch):
    from convswap.backends.cuda import _triton

    names = []
    for name in ("shift_conv", "normalise", "pool"):
        kernel = getattr(_triton, name)
        hooks = [*kernel.pre_run_hooks, lambda *_, name=name, **__: names.append(name)]
        monkeypatch.setattr(kernel, "pre_run_hooks", hooks)
    return names


def test_the_functional_operations_use_the_kernels(kernel):
    spec = replace(SMALL, residual=False, dtype=torch.float16)
    weight, bias, (x,) = random_layer(spec)
    _steps.CACHE.clear()
    if kernel.name == "ellr":
        y = sp_conv2d(x, ELLR.from_dense(weight.cpu()).to(DEVICE), bias, padding=1)
    else:
        y = shift_conv2d(x, weight, bias, padding=1)
    assert y.is_contiguous() and scaled_error(y, exact(spec, weight, bias, [x])) < 1e-3
    assert [each.implementation for each in _steps.CACHE.entries.values()] == [kernel]
