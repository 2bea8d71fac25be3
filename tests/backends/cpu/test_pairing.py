"""Paired products against float64, on operands whose scales would ruin a plain pairing."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.kernels.shift import PairedStrips
from convswap.ir.activations import Activation
from convswap.ir.spec import ConvSpec
from convswap.support.comparing import scaled_error
from tests.cases.convs import exact, padded
from tests.cases.implementations import accepting, build_routine

HOST = replace(host_target(), l1_bytes=8192, l2_bytes=65536, threads=2)
TARGETS = {"host": HOST, "16 registers": replace(HOST, lanes=8, registers=16)}
SPECS = {
    "pointwise": ConvSpec(
        2, 101, 37, (7, 11), (1, 1), residual=True, activation=Activation("silu")
    ),
    "strided": ConvSpec(2, 64, 48, (9, 10), (1, 1), (2, 2)),
    "padded": ConvSpec(2, 35, 40, (9, 23), (1, 1), padding=padded(1)),
    "tokens": ConvSpec(1, 300, 33, (1, 197), (1, 1)),
}
CASES = [
    pytest.param(PairedStrips(TARGETS[target]), SPECS[name], id=f"{name}, {target}")
    for target, name in itertools.product(TARGETS, SPECS)
]


def layer(implementation, spec, weight=None, tiling=0):
    weight = torch.randn(spec.weight_shape) / 8 if weight is None else weight
    bias = torch.randn(spec.out_channels)
    step = build_routine(
        implementation, spec, weight, bias, implementation.tilings(spec, 1.0)[tiling]
    )
    residual = [torch.zeros(spec.out_shape)] * spec.residual
    return lambda x: (step(x, *residual), exact(spec, weight, bias, [x, *residual])), bias


@pytest.mark.parametrize(("implementation", "spec"), CASES)
def test_any_scale_of_inputs_pixels_and_channels(implementation, spec):
    x, apart = torch.randn(spec.in_shape), 10.0 ** torch.randint(-3, 4, (spec.in_channels, 1, 1))
    run, _ = layer(implementation, spec, tiling=-1)
    assert scaled_error(*run(x)) < 2e-5
    run, _ = layer(implementation, spec)
    for given in (x, x * 1e-30, x * 1e30, x.relu() + 1000, x * apart):
        assert scaled_error(*run(given)) < 2e-5
    run, _ = layer(implementation, spec, torch.randn(spec.weight_shape) / apart)
    assert scaled_error(*run(x * apart)) < 2e-5
    # One large channel, which only a filter of tiny weights reads.
    weight = torch.randn(spec.weight_shape)
    weight[1:, 0], weight[0], x[:, 0] = 0, weight[0] * 1e-6, x[:, 0] * 1e6
    assert scaled_error(*layer(implementation, spec, weight)[0](x)) < 2e-5


@pytest.mark.parametrize(("implementation", "spec"), CASES)
def test_a_small_pixel_keeps_its_digits_beside_large_ones(implementation, spec):
    x = torch.randn(spec.in_shape) * 1e6
    x[-1, :, :5, :5] /= 1e6
    actual, expected = layer(implementation, spec)[0](x)
    assert scaled_error(actual[-1, :, :2, :2], expected[-1, :, :2, :2]) < 2e-5


@pytest.mark.parametrize(("implementation", "spec"), CASES)
def test_zeros_give_exactly_the_bias_and_what_is_not_finite_stays_so(implementation, spec):
    spec = replace(spec, activation=Activation("identity"))
    weight = torch.randn(spec.weight_shape)
    weight[3] = 0
    run, bias = layer(implementation, spec, weight)
    expected = bias[:, None, None].expand(spec.out_shape)
    assert torch.equal(run(torch.zeros(spec.in_shape))[0], expected)
    x = torch.randn(spec.in_shape)
    assert torch.equal(run(x)[0][:, 3], expected[:, 3])
    for value in (math.nan, math.inf, -math.inf):
        x[0, 2, 0, 0] = value
        actual, exactly = run(x)
        assert not actual[~exactly.isfinite()].isfinite().any() and actual[1:].isfinite().all()


def test_they_are_timed_only_where_adders_are_idle():
    def methods(cpu):
        offered, _ = accepting("shift", SPECS["pointwise"], target=replace(HOST, cpu=cpu))
        return {each.method for each in offered}

    assert methods("znver3") - methods("icelake-server") == {"paired"}
