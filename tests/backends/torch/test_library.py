import itertools
import math

import pytest
import torch

from convswap.backends.cpu.codegen.target import host_target
from convswap.backends.cpu.kernels.onednn import OneDnnNarrow
from convswap.backends.torch import MEMORY_FORMATS
from convswap.ir.spec import ConvSpec
from convswap.support.comparing import scaled_error
from tests.cases.convs import (
    ACTIVATIONS,
    CASES,
    TOLERANCES,
    check_every_tiling,
    exact,
    random_layer,
    random_specs,
)
from tests.cases.implementations import accepting, build_routine
from tests.cases.int8 import int8_layer
from tests.cases.narrow import bfloat16_layer
from tests.cases.operations import ELEMENTS


def steps(spec, weight, bias):
    for method in accepting("torch", spec)[0]:
        for tiling in method.tilings(spec, 1.0):
            yield tiling, build_routine(method, spec, weight, bias, tiling)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_method_matches_float64(dtype):
    for spec in random_specs(40, dtype=dtype):
        methods, _ = accepting("torch", spec)
        assert "eager" in [each.method for each in methods]
        for method in methods:
            check_every_tiling(method, spec)


def test_the_output_has_the_tilings_layout_at_any_batch_size():
    for spec in random_specs(20):
        weight, bias, inputs = random_layer(spec)
        for tiling, step in steps(spec, weight, bias):
            for repeats in (0, 1, 3):
                batch = [each.repeat(repeats, 1, 1, 1) for each in inputs]
                y = step(*batch)
                assert y.is_contiguous(memory_format=MEMORY_FORMATS[tiling["layout"]])
                torch.testing.assert_close(y, spec.reference(batch[0], weight, bias, *batch[1:]))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.kind)
def test_nan_survives_the_epilogue(activation, residual):
    spec = ConvSpec(1, 16, 16, (6, 6), (3, 3), residual=residual, activation=activation)
    weight, bias, inputs = random_layer(spec, zeros=0)
    inputs[0][0, 3, 0, 0] = math.nan
    expected = spec.reference(inputs[0], weight, bias, *inputs[1:])
    assert expected.isnan().any()
    for _, step in steps(spec, weight, bias):
        torch.testing.assert_close(step(*inputs), expected, equal_nan=True)


@pytest.mark.parametrize(
    "spec",
    [
        ConvSpec(1, 3, 9, (9, 5), (5, 5), stride=(1, 2), groups=3, dtype=torch.bfloat16),
        ConvSpec(2, 2, 1, (9, 1), (3, 1), (2, 3), (1, 1, 2, 2), (2, 2), dtype=torch.bfloat16),
        ConvSpec(2, 8, 8, (1, 1), (1, 1), residual=True),
    ],
    ids=["one output column", "windows in the padding", "a 1x1 residual"],
)
def test_shapes_that_onednn_gets_wrong(spec):
    for method in accepting("torch", spec)[0]:
        check_every_tiling(method, spec)


NARROW_CASES = [spec for spec in CASES.values() if spec.groups == 1]


@pytest.mark.skipif(not host_target().x86, reason="needs oneDNN for x86")
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_onednn_computes_narrow_layers(precision):
    library, tried = OneDnnNarrow(host_target()), 0
    sources = [torch.float32, torch.bfloat16, *[torch.uint8] * (precision == "int8")]
    elements = itertools.cycle(itertools.product(sources, ELEMENTS))
    for number, case in enumerate(NARROW_CASES):
        if precision == "int8":
            spec, weight, bias, inputs = int8_layer(case, *next(elements), run=number % 2 * 16)
        else:
            spec, weight, bias, inputs = bfloat16_layer(case, *next(elements))
        if library.decline(spec) is None:
            inputs[0] = spec.narrow.inputs[0].decode(spec.narrow.inputs[0].encode(inputs[0]))
            actual, tried = build_routine(library, spec, weight, bias, {})(*inputs), tried + 1
            expected = spec.narrow.output.rounded_towards(exact(spec, weight, bias, inputs), actual)
            assert scaled_error(actual, expected) < (1e-5 if precision == "int8" else 2**-7), spec
    assert tried > 8
