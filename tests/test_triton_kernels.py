"""The Triton kernels on a GPU. test_triton.py runs this file again in Triton's interpreter."""

import math
import os
from dataclasses import replace

import ops_cases
import pytest
import torch
from conv_cases import CASES, RELU, check, exact, padded, random_layer

from convswap import gpu
from convswap.convs import registry
from convswap.convs.triton_convs import launch
from convswap.errors import InputError
from convswap.spec import ConvSpec
from convswap.tolerance import scaled_error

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
    monkeypatch.setattr(gpu, "uses_tf32", lambda dtype, device: False)
    if INTERPRETED:
        import triton_interpreter

        triton_interpreter.install(monkeypatch)


@pytest.fixture(params=["ellr", "shift"])
def kernel(request):
    return registry.find(request.param, "triton")


def build(kernel, spec, weight, bias):
    return kernel.build(spec, weight, bias, kernel.tilings(spec, 0.5)[0])


@pytest.mark.parametrize("case", GPU_CASES)
def test_conformance(kernel, case):
    spec = replace(GPU_CASES[case], device=DEVICE)
    if reason := kernel.decline(registry.kernel_spec(spec)):
        assert kernel.name == "shift" and "depthwise" in reason
        return
    tilings = kernel.tilings(registry.kernel_spec(spec), 0.5)
    if INTERPRETED:  # its time goes by programs and entries, so these are kept few
        largest = max(tilings, key=lambda tiling: tiling["pixels"])
        check(kernel, spec, largest, zeros=max(1 - 12 / math.prod(spec.weight_shape[1:]), 0.4))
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
    check(kernel, SMALL, kernel.tilings(SMALL, 1 - zeros)[0], zeros)


@pytest.mark.parametrize("activation", ops_cases.ACTIVATIONS, ids=lambda each: each.kind)
def test_activations_keep_nan(kernel, activation):
    spec = ConvSpec(1, 2, 3, (3, 4), (1, 1), activation=activation, device=DEVICE)
    weight, _, (x,) = random_layer(spec, zeros=0)
    x[0, 1, 0, :3] = torch.tensor([math.nan, 1e4, -1e4])
    expected = exact(spec, weight, None, [x]).float()
    torch.testing.assert_close(build(kernel, spec, weight, None)(x), expected, equal_nan=True)


def test_a_batch_too_large_for_32_bit_offsets_is_split(kernel, monkeypatch):
    monkeypatch.setattr(launch, "MOST_ELEMENTS", 2 * 4 * 7 * 8)
    check(kernel, SMALL, kernel.tilings(SMALL, 0.5)[0])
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
    shift = registry.find("shift", "triton")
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
    step = registry.find("torch", "cudnn").build(spec, weight, bias, tiling)
    assert scaled_error(step(*inputs), exact(spec, weight, bias, inputs)) < 1e-5
