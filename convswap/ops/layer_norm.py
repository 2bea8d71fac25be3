"""LayerNorm and RMSNorm along one axis of a map, most often its channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.codegen.values import Pointer
from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu.lines import Line, lines
from convswap.ops.base import Chain, Example, Operation
from convswap.ops.norms import Gains, check_gains, gain_tables
from convswap.support.errors import InputError


@dataclass(frozen=True)
class LayerNorm(Operation):
    axis: int
    length: int
    eps: float
    centred: bool  # False for RMSNorm, which has no bias either
    gains: Gains = field(compare=False, repr=False)
    activation: Activation = IDENTITY

    spellings = ("map_layer_norm",)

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

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        b = KernelBuilder(target, inputs, output)
        tables = gain_tables(b, self.gains, self.length)
        for line in lines(b, self.axis, self.axis):
            self._normalise(line, tables)
        return b.packed(overwrites=0)

    def _normalise(self, line: Line, tables: Sequence[Pointer]) -> None:
        if self.centred:
            mean, scale = line.moments(self.eps)
        else:
            mean, scale = line.b.splat(0.0), 1.0 / (line.mean(lambda x: x * x) + self.eps).sqrt()
        emit = self.activation.emit
        line.write(lambda x, weight, bias: emit((x - mean) * scale * weight + bias), tables)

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


OPERATORS = [LayerNorm]
