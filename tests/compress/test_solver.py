import pytest
import torch
import torch.nn.functional as F

from convswap.compress.calibration.regression import Covariance, Regression
from convswap.compress.prune.pruner import FULL_EFFORT
from convswap.compress.prune.solver import _polish, _solver, reconstruct


def quadratic(groups, rows=5, taps=12):
    """A covariance, patterns and goals, and each row's whole matrix in float64."""
    samples = torch.randn(groups, 60, taps)
    covariance = samples.mT @ samples / 60
    pattern, goal = torch.randn(2, groups, rows, taps)
    whole = covariance[:, None] + pattern[..., None] * pattern[..., None, :]
    return Covariance(covariance), pattern, goal, whole.double()


@pytest.mark.parametrize("groups", [1, 3])
def test_one_inverse_solves_every_row(groups):
    covariance, pattern, goal, whole = quadratic(groups)
    expected = torch.linalg.solve(whole + 0.3 * torch.eye(12), goal.double()[..., None])
    solved = _solver(covariance, pattern, 0.3)(goal)
    torch.testing.assert_close(solved, expected[..., 0].float(), atol=1e-4, rtol=1e-4)


def test_polishing_reaches_the_best_weights_under_the_mask():
    covariance, pattern, goal, whole = quadratic(groups=2)
    mask = torch.rand_like(goal) < 0.5
    rows = _polish(covariance, pattern, goal, torch.zeros_like(goal), mask, steps=14)
    gradient = (whole @ rows.double()[..., None])[..., 0] - goal
    assert not rows[~mask].any()
    assert gradient[mask].abs().max() < 1e-3


def test_doubt_keeps_the_response_to_inputs_that_the_data_lacks():
    rows = torch.randn(1, 16, 128)
    inputs = torch.randn(1, 2000, 6) @ torch.randn(1, 6, 128)  # spans 6 directions of 128
    data = Regression.exact([(inputs, inputs @ rows.mT)], centred=True)

    def fit(doubt):
        fitted = reconstruct(rows, data, torch.ones(1, 16, 1), 1600, FULL_EFFORT, doubt)
        assert (fitted == 0).sum() == 1600
        assert F.cosine_similarity(inputs @ fitted.mT, inputs @ rows.mT, dim=1).min() > 0.99
        return ((fitted * rows).sum() / rows.square().sum()).item()

    assert fit(doubt=0) < 0.75
    assert fit(doubt=1) > 0.9
