"""What makes pruning quick: covariances by frequency, and playback in bfloat16."""

import dataclasses

import pytest
import torch
from torch import nn

from convswap.backends.cpu.backend import cpu_backend
from convswap.compress.calibration import recorded as rough
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.calibration.regression import Covariance, Regression, cosine_waves
from convswap.compress.data.batches import Batch
from convswap.compress.prune import pruner
from convswap.compress.prune.solver import rough_survivors, survivors
from tests.cases.pruning import Net, images, relative_error, summarised, zero_share


@pytest.mark.parametrize("centred", [True, False])
def test_a_regression_by_frequency_equals_its_definition_in_float64(centred):
    waves, rows = cosine_waves(2, 3), torch.randn(1, 4, 30)
    x = torch.randn(1, 2000, 30) @ torch.randn(30, 30) + 3
    y = x @ (rows + 0.1 * torch.randn_like(rows)).mT + 2
    data = Regression.by_frequency(
        zip(x.split(300, 1), y.split(300, 1), strict=True), centred, rows, waves
    )
    torch.testing.assert_close(data.input_mean.flatten(), x[0].mean(0))
    x, y = (v[0].double() - centred * v[0].double().mean(0) for v in (x, y))
    basis, own = torch.kron(waves, torch.eye(5)).double(), rows[0].double()
    blocks = basis @ x.T @ x @ basis.T / 2000 * torch.block_diag(*torch.ones(6, 5, 5))
    covariance = basis.T @ blocks @ basis
    cross = own @ covariance + (y - x @ own.T).T @ x / 2000
    torch.testing.assert_close(data.cross[0], cross.float(), atol=1e-3, rtol=1e-4)
    solved = data.inputs.inverse().times(data.inputs.times(rows))
    torch.testing.assert_close(solved, rows, atol=1e-4, rtol=1e-4)


@pytest.fixture
def bfloat16_pays(monkeypatch):
    monkeypatch.setattr(cpu_backend(), "torch_gains_from_bfloat16", True)
    monkeypatch.setattr(rough, "LEAST_WORK", 0)


@pytest.mark.parametrize("shortcut", ["frequency", "bfloat16"])
def test_a_shortcut_runs_and_costs_little(monkeypatch, request, shortcut):
    model, data, unseen = Net(), images(32), images(32)

    def error():
        pruned, _ = summarised(model, 0.5, calibration=data)
        assert zero_share(pruned) == 0.5
        return relative_error(pruned.features(unseen), model.features(unseen))

    exact = error()
    if shortcut == "frequency":
        effort = dataclasses.replace(pruner.FULL_EFFORT, most_exact_taps=50)
        monkeypatch.setattr(pruner, "FULL_EFFORT", effort)
    else:
        request.getfixturevalue("bfloat16_pays")
    assert exact != error() < (1.25 if shortcut == "frequency" else 1.03) * exact


@torch.no_grad()
def test_a_model_that_bfloat16_would_spoil_stays_in_float32(bfloat16_pays):
    def suits(model, x):
        batch = Batch((x,))
        return rough.rough_playback_suits(*RecordedModel(model, batch).start(batch))

    assert suits(Net(), images(4))
    assert not suits(nn.Conv2d(3, 4, 1), images(4) + 1000)
    assert not suits(nn.Sequential(nn.Conv2d(3, 4, 1), nn.PReLU(4)), images(4))


@pytest.mark.parametrize(("groups", "width"), [(1, 601), (3, 300), (2, 7)])
def test_a_covariance_is_inverted_by_halves(groups, width):
    samples = torch.randn(groups, width, width // 2 + 1)
    covariance = Covariance(samples @ samples.mT / width).plus(0.05)
    exact = torch.linalg.cholesky(covariance.blocks.double()).cholesky_inverse()
    assert (covariance.inverse().blocks - exact).abs().max() < 1e-4 * exact.abs().max()


def test_a_rough_mask_is_close_to_the_exact_one():
    scores, allowed = torch.rand(1, 512, 512), torch.rand(1, 512, 512) > 0.2
    rough, exact = (each(scores, allowed, 150_000) for each in (rough_survivors, survivors))
    assert 0 < (rough != exact).float().mean() < 0.02 and not rough[~allowed].any()
