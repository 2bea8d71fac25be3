"""`prune_layers`: pruning linear layers, and 1-D convolutions beside 2-D ones."""

import pytest
import torch
from torch import nn

import convswap
from convswap.frontend.module.wrapper import implementations
from convswap.report.steps import PruningSummary
from convswap.support.codec import decode, encode
from convswap.support.errors import InputError
from tests.cases.pruning import Stopwatch, images, relative_error, summarised

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.row = nn.Conv2d(3, 32, 3), nn.Conv1d(32, 32, 3)
        self.mix, self.head = nn.Linear(32, 32), nn.Linear(32, 16)

    def forward(self, x):
        y = self.mix(self.stem(x).relu().permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(self.row(y.flatten(2)).amax(2))


def zero_shares(model):
    return {name: float((m.weight == 0).float().mean()) for name, m in model.named_children()}


def pruned(model, kinds, amount=0.5, calibration=None, **options):
    calibration = images(64) if calibration is None else calibration
    options |= {"example_inputs": images(1), "calibration": calibration, "prune_layers": kinds}
    return summarised(model, amount, **options)


@pytest.mark.parametrize(
    ("kinds", "names"),
    [
        ((), {"stem"}),
        ("linear", {"mix", "head"}),
        (["conv1d"], {"row"}),
        (" Conv1d, Linear,", {"row", "mix", "head"}),
    ],
)
def test_the_amount_is_a_share_of_the_chosen_kinds(kinds, names):
    model = Mixed()
    result, summary = pruned(model, kinds)
    assert {layer.name for layer in summary.layers} == names
    weights = torch.cat([getattr(result, name).weight.flatten() for name in names])
    assert (weights == 0).float().mean() == pytest.approx(0.5, abs=0.002)
    for name in zero_shares(model).keys() - names:
        assert torch.equal(getattr(result, name).weight, getattr(model, name).weight)
    assert decode(PruningSummary, encode(summary), "pruning") == summary


@torch.no_grad()
@pytest.mark.parametrize("amount", [0.5, 0.7])
def test_linear_layers_are_refitted(amount):
    model, x = Mixed(), images(32)
    fitted, masked = (pruned(model, "linear", amount, each)[0] for each in (images(64), "none"))
    assert relative_error(fitted(x), model(x)) < 0.5 * relative_error(masked(x), model(x))


def test_patterns_and_keep_apply_to_linear_layers():
    result, _ = pruned(Mixed(), "linear", None, pattern="2:4", keep="head")
    assert ((result.mix.weight.view(-1, 4) != 0).sum(1) == 2).all() and result.head.weight.all()


def test_a_search_offers_linear_layers_zeros():
    stopwatch, model, x = Stopwatch(kinds=nn.Linear), Mixed(), images(16)
    options = {"evaluate": lambda m: -relative_error(m(x), model(x)), "stopwatch": stopwatch}
    result, summary = pruned(model, "linear", None, max_drop=0.3, **options)
    assert zero_shares(result)["mix"] > 0 and summary.amount == summary.sparsity


@torch.no_grad()
@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_pruned_linear_layer_runs_sparse(precision):
    model, x = Mixed(), images(1)
    options = {"prune_layers": "linear", "calibration": images(32), "precision": precision}
    fast = convswap.optimize(model, x, prune=0.5, force="ellr", **options)
    assert ("mix", "ellr") in implementations(fast, x) or precision
    assert zero_shares(fast)["mix"] > 0.2 and fast.report.parity.passed
    assert "of linear weights zero" in fast.report.steps[0].description


def test_mistakes_are_named():
    with pytest.raises(InputError, match="unknown kind of layer 'linaer'"):
        pruned(Mixed(), "linaer")
    with pytest.raises(InputError, match="no Linear layer"):
        pruned(nn.Conv2d(3, 8, 3), "linear")
    with pytest.raises(InputError, match="prune_layers= needs prune="):
        convswap.optimize(Mixed(), images(1), prune_layers="linear")
