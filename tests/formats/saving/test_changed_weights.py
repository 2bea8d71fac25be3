"""A report never gives the figures of other weights."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn

import convswap
from convswap.formats.saving.reading import read_report

X = torch.ones(2, 3, 8, 8).cumsum(2)


@pytest.fixture(scope="module")
def pruned_file(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3))
    path = tmp_path_factory.mktemp("pruned") / "model"
    options = {"calibration": "none", "force": "ellr", "evaluate": lambda model: 93.25}
    convswap.save(convswap.optimize(model, X, prune=0.5, **options), path)
    return path


def train(fast):
    optimiser = torch.optim.SGD(fast.train().parameters(), 0.1)
    fast(torch.randn_like(X)).square().mean().backward()
    optimiser.step()
    fast.eval()


def test_a_trained_model_is_saved_with_a_warning_and_no_old_figure(pruned_file, tmp_path):
    fast = convswap.load(pruned_file)
    assert "93.25" in str(fast.report) and fast.report.layers[1].sparsity > 0.4
    train(fast)
    with pytest.warns(UserWarning, match="weights have changed"):
        convswap.save(fast, tmp_path / "trained")
    loaded = convswap.load(tmp_path / "trained")
    torch.testing.assert_close(loaded(X), fast(X))
    for report in (fast.report, read_report(tmp_path / "trained"), loaded.report):
        data = report.to_dict()
        assert data["weights_changed"] and math.isnan(report.speedup)
        for key in ("speedup", "exact_speedup", "native_share", "timing", "pruning"):
            assert data[key] is None
        assert not report.parity.passed and report.steps == ()
        rows = [(row.implementation, row.sparsity, row.seconds) for row in report.layers]
        assert rows == [("ellr", 0, None)] * 2
        for text in (str(report), report.to_text(layers=True), report.to_html()):
            assert "weights have changed" in text
            assert not any(word in text for word in ("93.25", "FAILED", "nan", "over eager"))
    retuned = convswap.load(tmp_path / "trained", retune=True).report
    assert retuned.parity.passed and retuned.timing and retuned.pruning is None


@pytest.mark.parametrize(
    "change",
    [
        lambda fast: next(fast.parameters()).data.neg_(),
        lambda fast: next(fast.parameters()).data.copy_(next(fast.parameters()).flip(0)),
        lambda fast: fast.get_buffer("1.running_var").add_(1),
    ],
    ids=["through data", "reordered", "statistics alone"],
)
def test_the_figures_return_with_the_weights(pruned_file, change):
    fast = convswap.load(pruned_file)
    report, weights = fast.report, copy.deepcopy(fast.state_dict())
    change(fast)
    assert fast.report.weights_changed and copy.deepcopy(fast).report.weights_changed
    fast.load_state_dict(weights)
    assert fast.report == report


def test_what_leaves_the_values_alone_keeps_the_figures(pruned_file, tmp_path):
    fast = convswap.load(pruned_file).train().eval().to(memory_format=torch.channels_last)
    fast(X)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        convswap.save(copy.deepcopy(fast), tmp_path / "again")
    assert read_report(tmp_path / "again") == read_report(pruned_file)
