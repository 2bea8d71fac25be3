"""Random programs of convs, views and in-place writes: no reordering may change their results."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from convswap.compiler.inventory import RegionInventory
from convswap.compiler.timing import folded_baseline
from convswap.frontend.capture.inputs import example_for
from convswap.frontend.capture.tracer import capture
from tests.cases.graphs import CHANNELS, Net, assert_agrees, assert_behaves, conv, image, randomised


def overwrite_half(m, a, b):
    a[:, : CHANNELS // 2] = b[:, CHANNELS // 2 :] * 0.5
    return a


# Each takes the model and two maps of one shape, and gives a third.
STATEMENTS = [
    *[lambda m, a, b: m.conv(a)] * 3,
    lambda m, a, b: m.norm(m.conv(a)),
    lambda m, a, b: m.conv(F.pad(a, (0, 1, 1, 0)))[..., 1:, :-1],
    lambda m, a, b: m.norm(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a * a.sigmoid(),
    lambda m, a, b: a * b.mean((2, 3), keepdim=True).expand_as(a),
    lambda m, a, b: a + b.mean((2, 3)).relu_()[..., None, None],
    lambda m, a, b: 1 - a * m.gain / 2,
    lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    lambda m, a, b: torch.cat([a, b], 1)[:, ::2],
    lambda m, a, b: a.tanh(),
    lambda m, a, b: a.clone(),
    lambda m, a, b: torch.zeros(a.shape).add_(b),
    lambda m, a, b: a.view_as(a),
    lambda m, a, b: a.chunk(1, 1)[0],
    lambda m, a, b: F.dropout(a, training=False),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: F.hardswish(a, inplace=True),
    lambda m, a, b: a.mul_(m.gain),
    lambda m, a, b: a.add_(m.conv(b)),
    lambda m, a, b: m.conv(a).add_(b),
    lambda m, a, b: a.sin_(),
    overwrite_half,
    lambda m, a, b: m.fc(a.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    lambda m, a, b: m.fc(a.movedim(1, 3)).sin_().movedim(3, 1) + b,
    lambda m, a, b: m.line(a.flatten(2)).relu_().reshape(b.shape),
    lambda m, a, b: a.transpose(2, 3).contiguous().transpose(3, 2),
    lambda m, a, b: torch.cat([a[:, :3], b[:, 3:]], 1),
    lambda m, a, b: torch.cat(a.chunk(2, 1), 1),
    lambda m, a, b: F.interpolate(a[:, :, 1:], b.shape[2:]),
    lambda m, a, b: a * torch.arange(b.shape[3]).add_(1) / b.shape[3],
    lambda m, a, b: a * m.fc(b.mean((2, 3))).sigmoid_()[..., None, None],
    lambda m, a, b: a + m.fc(m.fc(b.mean((2, 3))).relu_()).cos_()[..., None, None],
]


def random_model(seed):
    draw = random.Random(seed)
    program = [
        (draw.choice(STATEMENTS), draw.randrange(max(n - 2, 0), n + 1), draw.randrange(n + 1))
        for n in range(12)
    ]

    def forward(m, x):
        values = [m.conv(x)]
        for statement, a, b in program:
            values.append(statement(m, values[a], values[b]))
        return values[-1], values[seed % 12], values[-2].sum()

    gain = nn.Parameter(torch.randn(CHANNELS, 1, 1))
    parts = {"norm": nn.BatchNorm2d(CHANNELS), "fc": nn.Linear(CHANNELS, CHANNELS)}
    parts["line"] = nn.Conv1d(CHANNELS, CHANNELS, 3, padding=1)
    return randomised(Net(forward, conv=conv(bias=True), gain=gain, **parts))


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in range(0, 60, 20)], ids=str)
def test_regions_and_the_baseline_compute_what_the_program_does(seeds):
    for seed in seeds:
        model = random_model(seed)
        example = example_for(model, image())
        captured = capture(model, example)
        assert not captured.refusals
        inventory = RegionInventory(model, captured.traces, [example])
        assert inventory.visits[0]
        assert_behaves(
            inventory.in_torch(model, example, range(len(inventory.traces))), model, image(3, 7, 5)
        )
        assert_agrees(folded_baseline(model, example), model, image(3, 7, 5))
