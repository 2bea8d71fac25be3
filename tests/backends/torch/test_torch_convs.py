"""Shift, picker and ELLR through torch operations."""

import math

import pytest
import torch

from convswap.backends.torch.picker import picker_matrix
from convswap.backends.torch.shifted import live_taps, reaching_taps
from convswap.ir.spec import ConvSpec
from tests.cases.convs import TOLERANCES, check_every_tiling, random_layer, random_specs
from tests.cases.implementations import accepting, find


@pytest.fixture(params=["shift", "picker", "ellr"])
def ops(request):
    return find(request.param, "ops")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_matches_float64(ops, dtype):
    for spec in random_specs(50, dtype=dtype):
        check_every_tiling(ops, spec)


@pytest.mark.parametrize("zeros", [1, 0.98, 0])
def test_any_density(ops, zeros):
    for spec in random_specs(10):
        check_every_tiling(ops, spec, zeros)


@pytest.mark.parametrize(
    "spec",
    [
        ConvSpec(2, 3, 4, (150, 131), (3, 3), stride=(2, 1), padding=(1, 1, 1, 1), residual=True),
        ConvSpec(7, 70, 4, (30, 30), (2, 2), residual=True),
        ConvSpec(2, 70, 140, (9, 9), (3, 3), groups=70),
        ConvSpec(1, 1, 1, (2, 5000), (1, 3)),
    ],
    ids=["bands of rows", "runs of images", "depthwise", "one long row"],
)
def test_inputs_larger_than_a_piece(ops, spec):
    check_every_tiling(ops, spec)


def test_an_empty_batch(ops):
    spec = ConvSpec(1, 2, 3, (5, 5), (3, 3))
    weight, bias, (x,) = random_layer(spec)
    assert ops.build(spec, weight, bias, {})(x[:0]).shape == (0, 3, 3, 3)


def test_nan_reaches_the_same_outputs_as_in_eager(ops):
    spec = ConvSpec(2, 4, 4, (8, 8), (3, 3), padding=(1, 1, 1, 1), groups=2)
    weight, bias, (x,) = random_layer(spec, zeros=0)
    x[1, 0, 2, 7] = math.nan
    actual = ops.build(spec, weight, bias, {})(x)
    torch.testing.assert_close(actual, spec.reference(x, weight, bias), equal_nan=True)


def test_reaching_taps_are_those_that_see_a_pixel():
    for spec in random_specs(200, largest=4):
        ones = spec.pad(torch.ones(1, 1, *spec.in_size))
        seen = torch.nn.functional.unfold(ones, spec.kernel, spec.dilation, 0, spec.stride)
        expected = seen.any(2).view(spec.kernel).nonzero().tolist()
        rows, columns = reaching_taps(spec, 0), reaching_taps(spec, 1)
        assert [[row, column] for row in rows for column in columns] == expected


def test_taps_that_are_all_zero_are_skipped():
    weight = torch.zeros(2, 2, 3, 3)
    weight[1, 0, 0, 2] = weight[0, 1, 1, 1] = 1
    assert live_taps(ConvSpec(1, 2, 2, (5, 5), (3, 3)), weight) == [(0, 2), (1, 1)]


def test_a_picker_holds_shift_stride_and_padding():
    spec = ConvSpec(1, 1, 1, (1, 4), (1, 3), stride=(1, 2), padding=(0, 0, 1, 1))
    picker = picker_matrix(spec, [(0, 0)], torch.device("cpu"))
    assert picker.to_dense().tolist() == [[0, 0, 0, 0], [0, 1, 0, 0]]


def test_picker_declines_above_the_memory_bound():
    assert "MiB" in accepting("picker", ConvSpec(1, 1, 1, (512, 512), (31, 31)))[1]
