"""Operators that normalise: LayerNorm, RMSNorm, GroupNorm, InstanceNorm and softmax."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.ops.base import Chain, Example, Operation
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape
from convswap.support.errors import InputError

Gains = Callable[[], tuple[Tensor | None, Tensor | None]]


def check_gains(gains: Gains, count: int) -> None:
    if any(gain is not None and gain.shape != (count,) for gain in gains()):
        raise InputError(f"a norm's weight or bias does not match {count} channels")


@dataclass(frozen=True)
class LayerNorm(Operation):
    axis: int
    length: int
    eps: float
    centred: bool  # False for RMSNorm, which has no bias either
    gains: Gains = field(compare=False, repr=False)
    activation: Activation = IDENTITY

    names = ("map_layer_norm",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, *settings, weight, bias = chain.args
        if not (chain.is_map(source) and chain.is_constant(weight) and chain.is_constant(bias)):
            return None
        gains = chain.constant((weight, bias))
        build = partial(cls, gains=gains, activation=chain.take_activation())
        return chain.sized(chain.read(source), build, *settings)

    def out_shape(self, *shapes: Shape) -> Shape:
        if shapes[0][self.axis] != self.length:
            raise InputError(f"a norm takes {self.length} features, got {shapes[0][self.axis]}")
        check_gains(self.gains, self.length)
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        x, (weight, bias) = inputs[0].movedim(self.axis, -1), self.gains()
        if self.centred:
            y = F.layer_norm(x, (self.length,), weight, bias, self.eps)
        else:
            y = F.rms_norm(x, [self.length], weight, self.eps)
        return self.activation(y.movedim(-1, self.axis))

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return self.axis == 1

    @classmethod
    def examples(cls) -> list[Example]:
        weight, bias = torch.linspace(-2, 2, 71), torch.linspace(1, 0, 71)
        return [
            (cls((0,), 1, 71, 0.1, True, lambda: (weight, bias)), [(2, 71, 3, 7)]),
            (
                cls((0,), 3, 71, 0.1, False, lambda: (weight, None), Activation("relu")),
                [(2, 3, 2, 71)],
            ),
        ]


_INSTANCE_ARGUMENTS = {
    **dict.fromkeys(("running_mean", "running_var", "weight", "bias")),
    **{"use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
}


@dataclass(frozen=True)
class GroupNorm(Operation):
    groups: int | None  # None for as many as there are channels
    gains: Gains = field(compare=False, repr=False)
    eps: float = 1e-5
    activation: Activation = IDENTITY

    names = ("group_norm", "instance_norm")

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if not chain.is_functional:  # torch's own forms order their arguments otherwise
            return None
        if chain.name == "group_norm":
            given = chain.unary(num_groups=None, weight=None, bias=None, eps=1e-5)
            plain = given is not None and type(given["num_groups"]) is int
        else:
            given = chain.unary(**_INSTANCE_ARGUMENTS)
            plain = given is not None and given["running_mean"] is None
        if given is None or not plain or not all(map(chain.is_constant, given.values())):
            return None
        gains = chain.constant((given["weight"], given["bias"]))
        settings = given.get("num_groups"), gains, float(chain.constant(given["eps"])())
        return cls(chain.read(chain.args[0]), *settings, chain.take_activation())

    def out_shape(self, *shapes: Shape) -> Shape:
        _, channels, height, width = shapes[0]
        check_gains(self.gains, channels)
        groups = self.groups or channels
        if channels % groups or channels // groups * height * width == 1:
            raise InputError(f"cannot normalise a map of shape {shapes[0]} in {groups} groups")
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return self.activation(F.group_norm(x, self.groups or x.shape[1], *self.gains(), self.eps))

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return True

    @classmethod
    def examples(cls) -> list[Example]:
        gains = torch.linspace(-2, 2, 6), torch.linspace(1, 0, 6)
        return [
            (cls((0,), 2, lambda: gains, 0.1, Activation("relu")), [(2, 6, 9, 11)]),
            (cls((0,), None, lambda: (None, None), 0.01), [(2, 3, 40, 41)]),
            (cls((0,), 3, lambda: (None, None)), [(3, 60, 1, 70)]),
        ]


@dataclass(frozen=True)
class Softmax(Operation):
    axis: int
    log: bool = False

    names = ("map_softmax",)

    def out_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log_softmax(self.axis) if self.log else inputs[0].softmax(self.axis)

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return self.axis == 1

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0,), axis, log=axis == 2), [(2, 19, 5, 7)]) for axis in (1, 2, 3)]


OPERATORS = [LayerNorm, GroupNorm, Softmax]
