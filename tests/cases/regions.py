"""Small regions for the tests of the runtime and the planner."""

import math

import torch

from convswap.ir.activations import Activation
from convswap.ir.ops.conv import Conv, Linear
from convswap.ir.ops.elementwise import Combine, Pointwise
from convswap.ir.ops.moves import Concat
from convswap.ir.ops.pool import Pool, Reduce
from convswap.ir.plan import Choice, RegionPlan, Schedule
from convswap.ir.region import Region
from convswap.support.comparing import scaled_error

RELU = Activation("relu")


class Weights:
    def __init__(self, shape, zeros):
        self.weight = (
            torch.randn(shape) * (torch.rand(shape) >= zeros) / math.prod(shape[1:3]) ** 0.5
        )
        self.bias = torch.randn(shape[0])

    def __call__(self):
        return self.weight, self.bias


def conv(inputs, channels, outputs, kernel=1, zeros=0.5, name="conv", **options):
    shape = (outputs, channels // options.get("groups", 1), kernel, kernel)
    return Conv(inputs, name, shape, Weights(shape, zeros), padding=(kernel // 2,) * 4, **options)


def linear(inputs, features, outputs, **options):
    shape = (outputs, features, 1, 1)
    return Linear(inputs, "linear", shape, Weights(shape, 0), **options)


def bottleneck(channels=32):
    narrow = channels // 2
    operations = (
        conv((0,), channels, narrow, name="reduce", activation=RELU),
        conv((1,), narrow, narrow, 3, name="spatial", activation=RELU),
        conv((2, 0), narrow, channels, name="expand", activation=RELU),
    )
    return Region(1, operations, (3,))


def tangle():
    """Nested and repeated concatenation, a gate, residuals that die or live on, four outputs."""
    operations = (
        conv((0,), 8, 8, 3),  # 1
        conv((1, 1), 8, 8, 3),  # 2: added to its own input
        conv((1, 2), 8, 8),  # 3: may overwrite its residual
        Concat((3, 0)),  # 4
        conv((4,), 16, 5, activation=Activation("hardswish")),  # 5
        Concat((4, 5, 5, 1)),  # 6
        Pool((6,), "max", (3, 3), (2, 2), (1, 1)),  # 7
        Reduce((7,)),  # 8
        conv((8,), 34, 34, activation=Activation("sigmoid")),  # 9
        Combine((9, 7), "mul"),  # 10
        Pointwise((10,), Activation("gelu")),  # 11
        Combine((11, 7), "add", RELU),  # 12
        conv((12,), 34, 34, 3, groups=34),  # 13
        Concat((13, 12)),  # 14
        linear((8,), 34, 7, activation=RELU),  # 15
    )
    return Region(1, operations, (14, 5, 8, 15))


def plan_with(region, shape, name="ellr", method="strips", **schedule):
    return RegionPlan(
        (shape,), dict.fromkeys(region.convs, Choice(name, method)), Schedule(**schedule)
    )


def assert_right(runner, x):
    before = x.clone()
    for actual, expected in zip(runner(x), runner.region.reference(x), strict=True):
        assert scaled_error(actual, expected) < 1e-5
    assert torch.equal(x, before)
