"""Outputs whose parts have different units, and convolutions that are formulas."""

import copy

import pytest
import torch
from torch import nn

from convswap.compress.calibration.outputs import OutputSpread
from convswap.compress.weights import CONSTANT, find_layers
from tests.cases.pruning import Net, images, relative_error, summarised, zero_share

JOINS = {
    "tuple": lambda box, scores: (box, scores),
    "channels": lambda box, scores: torch.cat([box, scores], 1),
    "columns": lambda box, scores: torch.cat([box, scores], 3),
    "last": lambda box, scores: torch.cat([box, scores], 1).flatten(2).mT,
    "first": lambda box, scores: torch.stack([box, scores]),
    "flat": lambda box, scores: torch.cat([box.mean((2, 3)), scores.mean((2, 3))], 1),
}


class Detector(Net):
    def __init__(self, join):
        super().__init__(blocks=1)
        self.join, self.unit, self.origin = join, 1.0, 0.0
        self.box, self.scores = (
            nn.Sequential(nn.Conv2d(12, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 5, 1))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.features(x)
        box = self.box(x).sigmoid() * self.unit + self.origin
        return JOINS[self.join](box, self.scores(x).sigmoid())


@pytest.mark.parametrize("join", JOINS)
def test_the_units_of_one_part_change_neither_the_zeros_nor_the_reported_change(join):
    model, data, unseen = Detector(join).eval(), images(64), images(32)
    plain, plain_summary = summarised(model, 0.5, calibration=data)
    model.unit, model.origin = 640.0, 100.0
    pixels, summary = summarised(model, 0.5, calibration=data)
    assert zero_share(pixels.scores) == pytest.approx(zero_share(plain.scores), abs=0.01)
    reported = summary.change.relative_error
    assert reported == pytest.approx(plain_summary.change.relative_error, rel=0.05)
    actual, expected = (net.scores(net.features(unseen)) for net in (pixels, model))
    assert reported / 3 < relative_error(actual, expected) < min(3 * reported, 0.3)


def measured(before, after):
    spread = OutputSpread()
    for old, new in zip(before.split(4), after.split(4), strict=True):
        spread.add(len(old), [old], [new])
    return spread.relative_error()


@pytest.mark.parametrize("shape", [(64, 200), (16, 9, 50), (1, 12, 20, 20), (1, 1000)])
def test_the_change_is_the_noise_over_the_spread(shape):
    before = torch.randn(shape) + 3
    after = before + 0.1 * torch.randn(shape)
    assert measured(before, after) == pytest.approx(0.1, rel=0.1)
    if len(shape) > 2:
        units = torch.logspace(-3, 3, shape[1]).view(-1, *[1] * (len(shape) - 2))
        assert measured(before * units, after * units) == pytest.approx(measured(before, after))


def test_silent_constant_and_masked_outputs_do_not_swamp_the_change():
    before = torch.randn(32, 1000)
    after = before + 0.2 * torch.randn(32, 1000)
    before[:, 0], before[0, 0] = 0, 1e-6
    before[:, 1] = after[:, 1] = 7
    before[:, 2] = after[:, 2] = -torch.inf
    assert measured(before, after) == pytest.approx(0.2, rel=0.1)
    assert measured(before, after * torch.nan) is None


def formula(weight, groups=1):
    conv = nn.Conv2d(weight.shape[1] * groups, len(weight), weight.shape[2:], groups=groups)
    conv.weight = nn.Parameter(weight, requires_grad=False)
    return conv


@pytest.mark.parametrize("all_frozen", [False, True])
def test_formulas_are_left_alone_and_frozen_learnt_layers_are_not(all_frozen):
    bell = torch.tensor([0.27, 0.46, 0.27])
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3).requires_grad_(False),
        formula(torch.outer(bell, bell).repeat(16, 1, 1, 1), groups=16),
        nn.Conv2d(16, 16, 1),
        nn.Softmax(1),
        formula(torch.arange(16.0).view(1, 16, 1, 1)),
    )
    if all_frozen:
        model.requires_grad_(False)
    before, data = copy.deepcopy(model), images(16)
    pruned, summary = summarised(model, 0.5, calibration=data, example_inputs=data[:1])
    assert [layer.note for layer in summary.layers] == ["", CONSTANT, "", CONSTANT]
    for index in (1, 4):
        assert pruned[index].weight.equal(before[index].weight)
        assert pruned[index].bias.equal(before[index].bias)
    assert zero_share(pruned) == 0.5


def test_a_frozen_layer_of_few_bits_is_no_formula():
    model = nn.Sequential(formula(torch.randint(-1, 2, (32, 32, 3, 3)).float()))
    assert not find_layers(model, ())[0].exemption
