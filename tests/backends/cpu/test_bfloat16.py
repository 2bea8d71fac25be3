"""The bfloat16 kernels against float64 on the same rounded operands."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from convswap.backends.cpu.codegen.compiler import assembly
from convswap.backends.cpu.codegen.target import host_target, named_target
from convswap.backends.cpu.kernels.narrow import IMPLEMENTATIONS
from convswap.backends.cpu.loading import NativeRoutine
from convswap.ir.ops.elementwise import Convert
from convswap.ir.ops.pool import Pool
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.support.comparing import scaled_error
from tests.cases.convs import CASES, drawn_specs, exact, padded
from tests.cases.implementations import build_routine
from tests.cases.narrow import bfloat16_layer
from tests.cases.operations import kernel_of

KINDS = [kind for kind in IMPLEMENTATIONS if kind.operands == ("bfloat16",)]
HOST = replace(host_target(), l1_bytes=4096, l2_bytes=32768)
TARGETS = {
    "host": HOST,
    "widened-8": replace(HOST, lanes=8, registers=16),
    "widened-4": replace(HOST, lanes=4, registers=32),
}
SQUARE = ConvSpec(2, 81, 80, (9, 10), (3, 3), padding=padded(1))
ELEMENTS = (torch.bfloat16, torch.float32, torch.uint8)


def check(implementation, layer, tilings=slice(None)):
    spec, weight, bias, inputs = layer
    expected = exact(replace(spec, narrow=None), weight, bias, inputs)
    for tiling in implementation.tilings(spec, 1.0)[tilings]:
        step = build_routine(implementation, spec, weight, bias, tiling)
        stored = [*map(ValueType.encode, spec.narrow.inputs, inputs)]
        if spec.narrow.inputs[0].pitch > 4:
            stored[0][..., spec.in_channels :] = math.nan  # what pads a pixel may hold anything
        actual = spec.narrow.output.decode(step.program(stored)[0])
        error = scaled_error(actual, spec.narrow.output.rounded_towards(expected, actual))
        assert error < (8e-3 if implementation.name == "winograd" else 2e-6), (spec, tiling)


@pytest.mark.parametrize(("kind", "target"), list(itertools.product(KINDS, TARGETS)))
@pytest.mark.optimised
def test_cases(kind, target):
    implementation = kind(TARGETS[target])
    elements = itertools.cycle(itertools.product(ELEMENTS[:2], ELEMENTS))
    specs = [spec for spec in (*CASES.values(), SQUARE) if implementation.decline(spec) is None]
    for number, spec in enumerate(specs):
        check(implementation, bfloat16_layer(spec, *next(elements)), slice(number % 2, None, 2))
    assert len(specs) > 1


@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(drawn_specs(), st.sampled_from(list(TARGETS)), st.sampled_from(ELEMENTS[:2]))
def test_random_layers(spec, target, source):
    for kind in KINDS:
        if (implementation := kind(TARGETS[target])).decline(spec) is None:
            check(implementation, bfloat16_layer(spec, source), slice(-1, None))


def test_the_instruction_is_used_where_there_is_one():
    target = named_target("avx512-bf16")
    spec, weight, bias, _ = bfloat16_layer(SQUARE)
    for kind in KINDS:
        if (implementation := kind(target)).decline(spec) is None:
            built = implementation.build(spec, weight, bias, implementation.tilings(spec, 1.0)[0])
            assert "vdpbf16ps" in assembly(built.kernel.source, target)


@pytest.mark.parametrize("channels", [1, 3, 4, 19])
def test_any_nan_survives_conversion_and_pooling(channels):
    x = torch.randn(2, channels, 6, 7)
    x.view(torch.int32)[0, 0, 0, 0], x.view(torch.int32)[1, -1, 5, 5] = -1, 2**31 - 1
    stored = ValueType.by_pixel(x.shape[1:], torch.bfloat16)
    packed = replace(stored, pitch=4) if channels <= 4 else stored
    converted = NativeRoutine(kernel_of(Convert((0,)), [ValueType(x.shape[1:])], packed, HOST))(x)
    torch.testing.assert_close(converted, x, rtol=2**-8, atol=0, equal_nan=True)
    pool, pooled = (
        Pool((0,), "max", (2, 2), (2, 2), (0, 0)),
        ValueType.by_pixel((channels, 3, 3), torch.bfloat16),
    )
    negative = stored.encode(converted)
    negative.view(torch.int16)[0, 0, 0, 0] = -64  # the NaN that x86 makes
    (result,) = NativeRoutine(kernel_of(pool, [stored], pooled, HOST)).program([negative])
    torch.testing.assert_close(pooled.decode(result), pool(converted), equal_nan=True)
