"""GroupNorm, and InstanceNorm, in which each channel is a group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.codegen.values import Vector
from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu import lines
from convswap.kernels.cpu.channels_last import normalising
from convswap.ops.base import Chain, Example, Operation
from convswap.ops.norms import Gains, check_gains, gain_tables
from convswap.support.errors import InputError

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

    spellings = ("group_norm", "instance_norm")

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

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        channels, pixels = output.shape[0], output.pixels
        groups = self.groups or channels
        members = channels // groups
        b = KernelBuilder(target, inputs, output)
        weights, biases = gain_tables(b, self.gains, channels)
        if output.channels_last:
            normalising.group_norm(b, groups, self.eps, (weights, biases), self.activation)
            return b.packed()
        for item in b.share(b.batch * groups):
            image, group = item.split(groups)
            source, result = b.input(0, image), b.output(image)
            start = group * (members * pixels)
            whole = lines.run(source + start, result + start, members * pixels)
            mean, inverse_deviation = whole.moments(self.eps)
            for channel in b.range(group * members, (group + 1) * members):
                scale = inverse_deviation * (weights + channel).broadcast()
                plane = lines.run(source + channel * pixels, result + channel * pixels, pixels)
                plane.write(self._finish(mean, scale, (biases + channel).broadcast()))
        return b.packed(overwrites=0)

    def _finish(self, mean: Vector, scale: Vector, bias: Vector) -> Callable[[Vector], Vector]:
        return lambda x: self.activation.emit((x - mean) * scale + bias)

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


OPERATORS = [GroupNorm]
