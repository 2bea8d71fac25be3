import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from convswap.compress.calibration.regression import Moments, product
from convswap.compress.calibration.sensitivity import LEVELS
from convswap.compress.prune.budget import Tradeoff, divide
from convswap.compress.prune.solver import survivors
from convswap.compress.weights import NamedConv


def tradeoff(inputs, outputs, kernel, side, sensitivity=1.0, **options):
    layer = NamedConv("", nn.Conv2d(inputs, outputs, kernel, **options))
    return Tradeoff(layer, [side * side], sensitivity * LEVELS**3)


def shares(tradeoffs, amount):
    sizes = np.array([one.layer.size for one in tradeoffs])
    return np.array(divide(tradeoffs, round(amount * sizes.sum()))) / sizes


def test_sensitive_layers_take_fewer_zeros():
    robust, fragile = shares([tradeoff(64, 64, 1, 14), tradeoff(64, 64, 1, 14, sensitivity=4)], 0.5)
    assert (robust, fragile) == pytest.approx((2 / 3, 1 / 3), abs=0.02)


def test_zeros_go_where_they_buy_time():
    stem, depthwise, winograd, early, late = shares(
        [
            tradeoff(3, 32, 3, 112),
            tradeoff(32, 32, 3, 56, groups=32),
            tradeoff(32, 32, 3, 56),
            tradeoff(64, 128, 1, 56, sensitivity=5),
            tradeoff(256, 256, 1, 7),
        ],
        0.5,
    )
    assert stem == depthwise == 0
    assert winograd < 0.3 and early > 0.55 and late < 0.6


def test_accuracy_comes_before_time_at_high_sparsity():
    tradeoffs = [tradeoff(64, 64, 1, 14, sensitivity=1.05), tradeoff(64, 64, 1, 7)]
    large_map, small_map = shares(tradeoffs, 0.75)
    assert large_map < 0.75 < small_map


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.01, 0.999), st.lists(st.sampled_from([0, 1e-9, 1, 1e6]), min_size=3, max_size=3))
def test_the_counts_add_up(amount, sensitivities):
    shapes = [(3, 5, 3, 20), (16, 16, 3, 30), (9, 7, 1, 3)]
    tradeoffs = [
        tradeoff(*shape, value) for shape, value in zip(shapes, sensitivities, strict=True)
    ]
    zeros = int(amount * sum(one.layer.size for one in tradeoffs))
    counts = divide(tradeoffs, zeros)
    assert sum(counts) == zeros
    assert all(0 <= count <= one.layer.size for count, one in zip(counts, tradeoffs, strict=True))


def test_equal_scores_empty_no_row():
    scores = torch.ones(1, 4, 8)
    assert survivors(scores, scores > 0, 24).sum(2).tolist() == [[2, 2, 2, 2]]


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(("groups", "taps"), [(1, 1600), (3, 5)])
def test_streamed_moments_equal_float64_ones(centred, groups, taps):
    x, y = torch.randn(groups, 3000, taps) + 100, torch.randn(groups, 3000, 4) - 50
    moments = Moments()
    for inputs, targets in zip(x.split(700, 1), y.split(700, 1), strict=True):
        moments.add(inputs, targets)
    data = moments.finish(centred)
    x, y = (v.double() - centred * v.double().mean(1, keepdim=True) for v in (x, y))
    torch.testing.assert_close(data.inputs.blocks, (x.mT @ x / 3000).float())
    torch.testing.assert_close(data.cross, (y.mT @ x / 3000).float())


@pytest.mark.parametrize(("rows", "columns"), [(64, 200), (200, 64), (70, 70), (3, 200)])
def test_products_equal_float64_ones(rows, columns):
    a, b = torch.randn(1, rows, 80), torch.randn(1, columns, 80)
    expected = (a.double() @ b.double().mT).float()
    torch.testing.assert_close(product(a, b), expected, atol=1e-4, rtol=1e-4)
