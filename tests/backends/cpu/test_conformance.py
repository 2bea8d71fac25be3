"""Every registered implementation, at every tiling that the tuner may pick, against float64."""

import contextlib
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from convswap.backends.cpu.kernels.ellr import Strips
from convswap.backends.cpu.kernels.generated import Generated
from convswap.ir.activations import ACTIVATION_KINDS, Activation
from convswap.ir.spec import ConvSpec
from convswap.support.comparing import scaled_error
from convswap.support.errors import InputError
from tests.cases.convs import (
    CASES,
    RELU,
    check,
    check_every_tiling,
    drawn_specs,
    exact,
    padded,
    random_layer,
    small_target,
)
from tests.cases.implementations import build_routine, implementations

PLAIN = ConvSpec(1, 16, 16, (9, 9), (3, 3), padding=padded(1))


def label(implementation):
    return f"{implementation.name}-{implementation.method}"


def accepted(implementation, specs):
    return [spec for spec in specs if implementation.refusal(spec) is None]


ON_CPU = [each for each in implementations() if accepted(each, CASES.values())]
GENERATED = [each for each in ON_CPU if isinstance(each, Generated)]
every_implementation = pytest.mark.parametrize("implementation", ON_CPU, ids=label)
every_generated = pytest.mark.parametrize("implementation", GENERATED, ids=label)


def plain_layer(implementation, **changes):
    specs = [replace(PLAIN, groups=groups, **changes) for groups in (1, 16)]
    specs.insert(0, replace(specs[0], in_size=(1, 1), kernel=(1, 1), padding=padded(0)))
    specs.insert(0, replace(specs[0], in_size=(9, 9), in_channels=32, out_channels=32))
    spec = accepted(implementation, specs)[-1]
    return spec, implementation.tilings(spec, 1.0)[0]


def test_every_name_runs_on_the_cpu():
    names = {"torch", "ellr", "shift", "picker", "fft", "winograd", "depthwise"}
    assert names <= {each.name for each in ON_CPU}


@every_implementation
@pytest.mark.optimised
def test_cases(implementation):
    for spec in accepted(implementation, CASES.values()):
        check_every_tiling(implementation, spec)


@every_generated
@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (8, 16), (4, 32), (4, 16)])
def test_every_vector_width(implementation, lanes, registers):
    implementation = type(implementation)(small_target(lanes, registers))
    for spec in accepted(implementation, CASES.values()):
        check_every_tiling(implementation, spec)


@every_implementation
@pytest.mark.parametrize("zeros", [0.0, 0.8, 0.9, 1.0])
def test_any_sparsity(implementation, zeros):
    names = ("pointwise_many_channels", "wide_pointwise", "narrow_map", "wide_map")
    specs = [CASES[name] for name in (*names, "groups", "narrow_groups")]
    for spec in accepted(implementation, specs):
        check_every_tiling(implementation, spec, zeros)


@every_generated
@pytest.mark.parametrize("edge", [4, 8, 16, 32, 64, 112, 132])
def test_sizes_around_tile_edges(implementation, edge):
    for size in (edge - 1, edge, edge + 1):
        specs = [
            replace(PLAIN, in_channels=3, out_channels=5, in_size=(3, size)),
            replace(PLAIN, in_channels=size, out_channels=size, in_size=(size, 3)),
            ConvSpec(1, 5, 3, (1, size), (1, 1)),
            ConvSpec(1, size, size, (5, size), (3, 3), padding=padded(1), groups=size),
            ConvSpec(1, 32 + size, 32 + size, (1, size), (1, 1)),
        ]
        for spec in accepted(implementation, specs)[:3]:
            check(implementation, spec, implementation.tilings(spec, 0.5)[0])


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(drawn_specs(), st.integers(0, 11))
def test_random_layers(spec, pick):
    for implementation in ON_CPU:
        if implementation.refusal(spec) is None:
            tilings = implementation.tilings(spec, 0.5)
            check(implementation, spec, tilings[pick % len(tilings)])


@every_implementation
@pytest.mark.parametrize("kind", ACTIVATION_KINDS)
def test_epilogues(implementation, kind):
    activation = Activation(kind, low=-0.5, high=6.0, slope=0.1)
    spec, tiling = plain_layer(implementation, residual=True, activation=activation)
    check(implementation, spec, tiling)


@every_implementation
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_input_never_comes_out_looking_finite(implementation, poison):
    spec, tiling = plain_layer(implementation, activation=RELU, batch=2)
    weight, bias, (x,) = random_layer(spec, zeros=0)
    x[0, 3, 4 % x.shape[2], 5 % x.shape[3]] = poison
    actual = build_routine(implementation, spec, weight, bias, tiling)(x)
    expected = exact(spec, weight, bias, [x])
    assert not expected.isfinite().all()
    assert not actual[~expected.isfinite()].isfinite().any()
    assert scaled_error(actual[1], expected[1]) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["shift", "picker"])
def test_other_precisions(name, dtype):
    spec = replace(CASES["asymmetric"], dtype=dtype)
    methods = [each for each in ON_CPU if each.name == name and each.refusal(spec) is None]
    assert methods
    for method in methods:
        check(method, spec, method.tilings(spec, 0.5)[0], tolerance=4 * torch.finfo(dtype).eps)


@every_generated
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads(implementation, threads, set_threads):
    set_threads(threads)
    for spec in accepted(implementation, CASES.values())[:6]:
        check(implementation, spec, implementation.tilings(spec, 0.5)[0])


@every_generated
def test_wrong_tensors_never_reach_the_kernel(implementation):
    spec, tiling = plain_layer(implementation)
    weight, bias, (x,) = random_layer(spec)
    step = build_routine(implementation, spec, weight, bias, tiling)
    for wrong in (x[:, 1:], x[..., 1:], x[0], x.double(), x.to("meta"), x.to_sparse()):
        with pytest.raises(InputError, match="expected"):
            step(wrong)
    with pytest.raises(InputError, match="weight has shape"):
        build_routine(implementation, spec, weight[1:], bias, tiling)
    with pytest.raises(InputError) if tiling else contextlib.nullcontext():
        build_routine(implementation, spec, weight, bias, dict.fromkeys(tiling, 10**9))


@pytest.mark.parametrize("name", ["winograd", "fft"])
def test_transforms_decline_above_the_memory_bound(name):
    huge = replace(PLAIN, in_channels=8192, out_channels=8192)
    methods = [each for each in ON_CPU if each.name == name and each.decline(PLAIN) is None]
    reasons = [method.decline(huge) for method in methods]
    assert reasons
    assert all("MiB" in reason for reason in reasons)


def test_a_kernel_too_large_for_its_offsets_is_declined():
    wide = ConvSpec(1, 1, 1, (300, 300), (201, 201))
    strips = [each for each in GENERATED if isinstance(each, Strips) and not each.decline(PLAIN)]
    reasons = [each.decline(wide) for each in strips]
    assert reasons and all("16-bit" in reason for reason in reasons)
