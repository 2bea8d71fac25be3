"""Two maps side by side along their rows or columns. `Concat` joins channels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.spec import Shape
from convswap.ir.types import ValueType
from convswap.kernels.cpu import strided
from convswap.ops.base import Chain, Example, Operation
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Join(Operation):
    axis: int

    spellings = ("map_join",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        *parts, axis = chain.args
        return cls(chain.read(*parts), axis) if all(map(chain.is_map, parts)) else None

    def out_shape(self, *shapes: Shape) -> Shape:
        if len({(*shape[: self.axis], *shape[self.axis + 1 :]) for shape in shapes}) != 1:
            raise InputError(f"cannot concatenate shapes {shapes} along axis {self.axis}")
        (batch, channels, height, width), more = shapes[0], shapes[1][self.axis]
        return batch, channels, height + more * (self.axis == 2), width + more * (self.axis == 3)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.axis)

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        b, steps = KernelBuilder(target, inputs, output), strided.dense_steps(output.shape)
        second = inputs[0].shape[self.axis - 1] * steps[self.axis - 1]
        for position, part in enumerate(inputs):
            axes = map(strided.Axis, part.shape, strided.dense_steps(part.shape), steps)
            strided.copy(b, axes, position, at=position * second)
        return b.packed()

    @classmethod
    def examples(cls) -> list[Example]:
        return [
            (cls((0, 1), 2), [(2, 3, 2, 5), (2, 3, 7, 5)]),
            (cls((0, 1), 3), [(2, 3, 2, 37), (2, 3, 2, 1)]),
        ]


OPERATORS = [Join]
