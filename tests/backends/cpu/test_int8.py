"""Every int8 kernel against the same integers summed in float64, for each kind of dot product."""

import itertools
import math
import re
from array import array
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from convswap.backends.cpu.codegen.compiler import assembly
from convswap.backends.cpu.codegen.target import host_target, named_target
from convswap.backends.cpu.kernels.narrow import IMPLEMENTATIONS as NARROW
from convswap.backends.cpu.kernels.narrow.blocks import Int8Blocks
from convswap.backends.cpu.kernels.narrow.ellr import Int8Ellr
from convswap.backends.cpu.kernels.narrow.shift import Int8Shift
from convswap.backends.cpu.kernels.narrow.winograd import Int8Winograd
from convswap.ir.activations import ACTIVATION_KINDS, Activation
from convswap.ir.precision import CLIPPING_LIMIT, Quantization
from convswap.ir.spec import ConvSpec
from convswap.runtime.verification import LayerCheck
from convswap.support.comparing import scaled_error
from convswap.support.errors import InputError
from tests.cases.convs import CASES, drawn_specs, exact, padded, small_target
from tests.cases.implementations import build_routine
from tests.cases.int8 import int8_layer
from tests.cases.operations import ELEMENTS

TARGETS = {
    "avx512-vnni": small_target(16, 32, "vnni"),
    "avx512": small_target(16, 32, "pairs"),
    "avx-vnni": small_target(8, 16, "vnni"),
    "avx2": small_target(8, 16, "pairs"),
    "neon": small_target(4, 32, "signed"),
}
IMPLEMENTATIONS = [kind for kind in NARROW if kind.operands == ("int8",)]
SQUARE = ConvSpec(2, 80, 80, (9, 10), (3, 3), padding=padded(1))
every_kernel = pytest.mark.parametrize("kind", IMPLEMENTATIONS, ids=lambda kind: kind.__name__)
every_kernel_and_target = pytest.mark.parametrize(
    ("kind", "target"), list(itertools.product(IMPLEMENTATIONS, TARGETS))
)


def check(implementation, layer, tilings=slice(None)):
    spec, weight, bias, inputs = layer
    expected = exact(spec, weight, bias, inputs)
    for tiling in implementation.tilings(spec, 1.0)[tilings]:
        actual = build_routine(implementation, spec, weight, bias, tiling)(*inputs)
        error = scaled_error(actual, spec.narrow.output.rounded_towards(expected, actual))
        assert error < 2e-6, (spec, tiling, error)


def square_for(implementation, **changes):
    specs = (replace(SQUARE, groups=groups, **changes) for groups in (1, SQUARE.in_channels))
    return next(spec for spec in specs if implementation.decline(spec) is None)


@every_kernel_and_target
@pytest.mark.optimised
def test_cases(kind, target):
    implementation = kind(TARGETS[target])
    variants = itertools.cycle(itertools.product(ELEMENTS, ELEMENTS, (16, 0, 2)))
    specs = [spec for spec in (*CASES.values(), SQUARE) if implementation.decline(spec) is None]
    for number, spec in enumerate(specs):
        source, result, run = next(itertools.islice(variants, 7, None))
        check(implementation, int8_layer(spec, source, result, run), slice(number % 2, None, 2))
    assert len(specs) > 1


@every_kernel_and_target
@pytest.mark.parametrize("run", [0, 1, 16])
@pytest.mark.optimised
def test_the_largest_sums_do_not_saturate(kind, target, run):
    implementation = kind(TARGETS[target])
    check(implementation, int8_layer(square_for(implementation), run=run), slice(1))


@pytest.mark.parametrize("target", ["avx512-vnni", "avx-vnni", "avx2", "neon"])
@pytest.mark.parametrize("kept", [0, 1, 6])
def test_ellr_stores_only_the_steps_that_the_nonzeros_need(target, kept):
    spec, implementation = ConvSpec(2, 128, 64, (3, 5), (1, 1)), Int8Ellr(TARGETS[target])
    nonzero = (torch.rand(64, 8, 16).argsort() < kept).view(spec.weight_shape)
    layer = int8_layer(spec, integers=torch.randint(1, 64, spec.weight_shape) * nonzero)
    check(implementation, layer)
    built = implementation.build(*layer[:3], implementation.tilings(spec, 0.5)[0])
    tables = 4096
    assert sum(each.nbytes for each in built.constants) <= 1024 * (kept + -kept % 4) + tables


@pytest.mark.parametrize("largest", [3, 40, 127])
@pytest.mark.parametrize("sign", [1, -1])
def test_ellr_ends_each_run_of_16_bit_sums_before_it_overflows(sign, largest):
    spec = ConvSpec(1, 256, 40, (3, 5), (1, 1))
    magnitudes = torch.randint(1, largest + 1, spec.weight_shape)
    integers = sign * magnitudes * (torch.rand(spec.weight_shape) < 0.5)
    spec, weight, bias, (x,) = int8_layer(spec, integers=integers)
    brightest = spec.narrow.layer.input.decode(torch.full_like(x, 255))
    check(Int8Ellr(TARGETS["avx2"]), (spec, weight, bias, [brightest]), slice(1))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dilation", [1, 9])
def test_small_maps_leave_out_the_padding(stride, dilation):
    geometry = ((3, 3), (stride, stride), padded(dilation), (dilation, dilation))
    spec = ConvSpec(3, 8, 64, (5 * stride, 7 * stride), *geometry)
    implementation, layer = Int8Shift(TARGETS["avx512-vnni"]), int8_layer(spec, signed=False)
    whole_rows = [{**each, "pixels": 7} for each in implementation.tilings(spec, 1.0)]
    implementation.tilings = lambda *_: whole_rows
    check(implementation, layer)


@pytest.mark.parametrize("target", ["avx512-vnni", "avx-vnni", "neon"])
@pytest.mark.parametrize(
    ("spec", "steps"),
    [
        (ConvSpec(2, 3, 64, (20, 37), (7, 7), (2, 2), padded(3)), 42),
        (ConvSpec(2, 3, 64, (8, 36), (4, 4), (4, 4)), 12),
        (ConvSpec(3, 1, 64, (5, 6), (3, 3), padding=padded(1)), 3),
        (ConvSpec(2, 2, 64, (9, 18), (3, 5), (1, 3), (2, 0, 1, 4), (2, 1)), 9),
        (ConvSpec(2, 1, 64, (1, 700), (1, 79), (1, 4), (0, 0, 40, 40)), 20),
        (ConvSpec(2, 1, 64, (9, 18), (3, 3), dilation=(1, 2)), 9),
    ],
)
def test_a_stems_quads_run_across_taps(target, spec, steps):
    implementation, layer = Int8Shift(TARGETS[target]), int8_layer(spec, run=0, signed=False)
    check(implementation, layer)
    built = implementation.build(*layer[:3], implementation.tilings(layer[0], 1.0)[0])
    assert steps * 4 * 64 in [each.nbytes for each in built.constants]


@pytest.mark.parametrize(("cpu", "from_memory"), [("znver4", True), ("icelake-server", False)])
def test_only_zen_multiplies_weights_straight_from_memory(cpu, from_memory):
    implementation = Int8Shift(replace(named_target("avx512-vnni"), cpu=cpu))
    layer = int8_layer(ConvSpec(1, 64, 64, (14, 14), (1, 1)), torch.uint8)
    tiling = implementation.tilings(layer[0], 1.0)[0]
    text = assembly(implementation.build(*layer[:3], tiling).kernel.source, implementation.target)
    assert bool(re.search(r"vpdpbusd\s.*\(", text)) == from_memory


@pytest.mark.parametrize("kind", [Int8Shift, Int8Ellr])
@pytest.mark.parametrize("stride, dilation", [(1, 3), (2, 1)])
def test_a_long_sequence_is_cut_into_bands(kind, stride, dilation):
    spec = ConvSpec(2, 32, 16, (1, 700), (1, 5), (1, stride), (0, 0, 3, 2), (1, dilation))
    implementation = kind(TARGETS["avx2"])
    assert 1 < implementation.tilings(spec, 1.0)[0]["rows"] < spec.out_size[1]
    check(implementation, int8_layer(spec))


def test_winograd_takes_the_inputs_and_weights_that_its_transforms_enlarge_most():
    signs = torch.tensor([1, -1, 1])
    integers = (127 * signs[:, None] * signs).expand(SQUARE.weight_shape)
    spec, weight, bias, (x,) = int8_layer(SQUARE, integers=integers)
    checkers = (torch.arange(9)[:, None] // 2 + torch.arange(10) // 2) % 2 * 255.0
    x[1:] = spec.narrow.layer.input.decode(checkers.expand(1, 80, 9, 10))
    check(Int8Winograd(host_target()), (spec, weight, bias, [x]))


def test_sums_that_could_overflow_are_refused():
    for kind, channels in ((Int8Winograd, 120), (Int8Shift, 7400)):
        spec, weight, bias, _ = int8_layer(ConvSpec(1, channels, 2, (3, 3), (3, 3)), run=0)
        implementation = kind(host_target())
        with pytest.raises(InputError, match="sums could exceed"):
            implementation.build(spec, weight, bias, implementation.tilings(spec, 1.0)[0])


@pytest.mark.parametrize("kind", ACTIVATION_KINDS)
def test_epilogues(kind):
    activation = Activation(kind, low=-0.5, high=1.5, slope=0.1)
    for residual, result in ((False, torch.uint8), (True, torch.uint8), (True, torch.bfloat16)):
        spec = ConvSpec(1, 8, 48, (1, 2), (1, 1), residual=residual, activation=activation)
        check(Int8Shift(host_target()), int8_layer(spec, result=result), slice(1))


@pytest.mark.parametrize("target", ["avx512-vnni", "avx2", "neon"])
def test_inputs_beyond_the_range_clamp_and_nan_is_the_lowest(target):
    spec, weight, bias, (x,) = int8_layer(ConvSpec(1, 112, 8, (1, 6), (1, 1)), torch.float32)
    x[:] = torch.tensor([torch.nan, 1e7, -torch.inf, 300, -3e38, -1e10])
    check(Int8Shift(TARGETS[target]), (spec, weight, bias, [x]), slice(1))


@settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(drawn_specs(), st.sampled_from(list(TARGETS)), st.sampled_from(ELEMENTS), st.integers(1, 5))
def test_random_layers(spec, target, source, threads):
    for kind in IMPLEMENTATIONS:
        implementation = kind(replace(TARGETS[target], threads=threads))
        if implementation.decline(spec) is None:
            check(implementation, int8_layer(spec, source), slice(-1, None))


@every_kernel
@pytest.mark.parametrize("result", ELEMENTS, ids=str)
def test_the_planners_probe_tells_right_from_wrong(kind, result):
    implementation = kind(TARGETS["avx-vnni"])
    spec, weight, bias, _ = int8_layer(square_for(implementation), torch.bfloat16, result)
    probe, tiling = LayerCheck(spec, weight, bias), implementation.tilings(spec, 1.0)[0]
    assert probe.error(build_routine(implementation, spec, weight, bias, tiling)) <= probe.tolerance
    wrong = build_routine(implementation, spec, weight.flip(3), bias, tiling)
    assert probe.error(wrong) > probe.tolerance


@every_kernel
@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx512-vnni", r"vpdp(busd|wssd)\s.*%zmm"),
        ("avx512", r"vpmadd(ubsw|wd)\s.*%zmm"),
        ("avx2", r"vpmadd(ubsw|wd)\s.*%ymm"),
        ("aarch64", r"\b(sdot|smull|smlal)"),
    ],
)
def test_each_target_has_its_own_instructions(kind, name, instruction):
    implementation = kind(named_target(name))
    spec, weight, bias, _ = int8_layer(square_for(implementation), torch.bfloat16, torch.uint8)
    built = implementation.build(spec, weight, bias, implementation.tilings(spec, 1.0)[0])
    text = assembly(built.kernel.source, implementation.target)
    assert re.search(instruction, text)
    assert "vnni" not in name or "vpmaddwd" not in text
    assert not re.search(r"^\s+(callq?|bl)\s", text, re.MULTILINE)


@every_kernel_and_target
@pytest.mark.parametrize("activation", ["identity", "relu", "silu"])
def test_each_image_counts_what_is_clipped_from_its_input_and_its_output(kind, target, activation):
    def sensitive(rounding):
        return replace(rounding, sensitivity=torch.rand(len(rounding.gain)) * 1e-9)

    implementation = kind(TARGETS[target])
    shape = square_for(implementation, batch=3, activation=Activation(activation))
    spec, weight, bias, (x,) = int8_layer(shape, torch.float32, torch.uint8)
    layer = replace(spec.narrow.layer, input=sensitive(spec.narrow.layer.input))
    stored = spec.narrow.output.quantization
    rounding = sensitive(Quantization(stored.gain * 8, stored.zero * (activation != "relu")))
    output = replace(spec.narrow.output, quantization=rounding)
    spec = replace(spec, narrow=replace(spec.narrow, layer=layer, output=output))
    x[1, :, 0, 0] += 300 / layer.input.gain
    step = build_routine(implementation, spec, weight, bias, implementation.tilings(spec, 1.0)[0])
    expected = layer.input.clipping(x) + rounding.clipping(exact(spec, weight, bias, [x]).float())
    x[2, 5, 4, 4] = math.nan
    counters = array("q", [0, 0, 0])
    step.program([spec.narrow.inputs[0].encode(x)], counters=counters)
    counted = [count / CLIPPING_LIMIT for count in counters]
    assert counted[:2] == pytest.approx(expected[:2].tolist(), rel=0.01) and counted[2] >= 1


@pytest.mark.parametrize("target", TARGETS)
def test_blocks_store_only_the_nonzero_ones(target):
    spec, implementation = (
        ConvSpec(2, 256, 40, (5, 7), (3, 3), padding=(1,) * 4),
        Int8Blocks(TARGETS[target]),
    )
    nonzero = (torch.rand(40, 64, 3, 3) < 0.1).repeat_interleave(4, 1)
    layer = int8_layer(spec, integers=torch.randint(-30, 30, spec.weight_shape) * nonzero)
    check(implementation, layer)
    built = implementation.build(*layer[:3], implementation.tilings(spec, 0.1)[0])
    steps = max(len(each) for each in built.constants if each.dtype == "int32")
    assert nonzero.sum() / 4 <= steps < nonzero.numel() / 16
