"""Accuracy against another checkpoint."""

import pytest
import torch
from torch import nn

import convswap
from convswap.support.errors import InputError


def classifier(seed):
    torch.manual_seed(seed)
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4, bias=False))
    return nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), *head).eval()


@pytest.mark.parametrize("as_file", [False, True])
@torch.no_grad()
def test_the_drop_from_the_parent_is_reported(as_file, tmp_path):
    parent, child, x = classifier(0), classifier(1), torch.randn(64, 3, 8, 8)
    labels = parent(x).argmax(1)
    right = 100 * (child(x).argmax(1) == labels).float().mean().item()
    torch.save(parent.state_dict(), path := tmp_path / "parent.pth")
    report = convswap.optimize(
        child,
        x[:1],
        eval_data=[(x, labels)],
        evaluate=lambda model: (model(x).argmax(1) == labels).sum().item(),
        baseline=path if as_file else parent,
    ).report
    found = report.pruning.accuracy.baseline
    assert (found.top1.before, found.top1.after, found.score.before) == (100, right, 64)
    assert found.top5 is None  # of four classes
    assert f"top-1 100.0 -> {right:.1f}" in " ".join(report.to_text().split())
    assert type(report).from_dict(report.to_dict()).pruning.accuracy.baseline == found


def test_a_baseline_needs_data_and_must_fit(tmp_path):
    model, x = classifier(0), torch.randn(4, 3, 8, 8)
    with pytest.raises(InputError, match=r"baseline= needs eval_data="):
        convswap.optimize(model, x, baseline=model)
    torch.save(nn.Conv2d(1, 1, 1).state_dict(), tmp_path / "other.pth")
    with pytest.raises(InputError, match="does not fit the model"):
        convswap.optimize(model, x, eval_data=x, baseline=tmp_path / "other.pth")
