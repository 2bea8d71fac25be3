"""The runs in which the sparse int8 kernel adds in 16 bits."""

import numpy as np
import pytest

from convswap.backends.cpu.kernels.narrow.ellr import PickingSteps, in_safe_runs

ROWS, SPAN, SPANS, CHUNKS = 5, 16, 7, 4


def picking(weights, chunks, random):
    offsets = random.integers(SPANS, size=len(weights)) * SPAN
    positions = random.integers(SPAN, size=weights.shape).astype(np.int8)
    return PickingSteps(chunks, offsets, weights.astype(np.int8), positions)


def matrix(steps):
    dense = np.zeros((CHUNKS, ROWS, SPANS * SPAN), np.int64)
    columns = steps.offsets[:, None, None] + steps.positions
    np.add.at(
        dense, (steps.chunks[:, None, None], np.arange(ROWS)[:, None], columns), steps.weights
    )
    return dense


@pytest.mark.parametrize("count", [0, 3, 150])
@pytest.mark.parametrize("largest", [4, 20, 24, 35, 60, 127])
def test_runs_hold_the_same_weights_and_no_input_overflows_them(largest, count):
    random = np.random.default_rng(largest)
    weights = random.integers(-largest, largest + 1, (count, ROWS, 4))
    steps = picking(weights, np.sort(random.integers(CHUNKS, size=count)), random)
    expected = matrix(steps)
    steps, lengths = in_safe_runs(steps)
    assert np.array_equal(matrix(steps), expected)
    order = list(zip(steps.chunks, -lengths, strict=True))
    assert order == sorted(order)
    first = 0
    while first < len(lengths):
        end = first + lengths[first]
        assert order[first] == order[end - 1]
        by_sum = steps.weights[first:end].astype(int).reshape(-1, ROWS, 2, 2)
        for sign in (1, -1):
            assert 255 * (sign * by_sum).clip(min=0).sum((0, 3)).max() < 2**15
        first = end


def test_lopsided_weights_are_paired_anew_to_make_long_runs():
    weights = np.tile([15, 15, 1, 1], (16, ROWS, 1))
    steps = picking(weights, np.zeros(16, np.int64), np.random.default_rng(0))
    assert set(in_safe_runs(steps)[1]) == {8}


@pytest.mark.parametrize(("large", "added"), [([100, 100, 1, 1], 0), ([100, 100, 100, 1], 1)])
def test_large_weights_cost_only_their_own_step(large, added):
    weights = np.ones((16, ROWS, 4))
    weights[5, 2] = large
    steps = picking(weights, np.zeros(16, np.int64), np.random.default_rng(0))
    assert len(in_safe_runs(steps)[1]) == 16 + added
