"""The same values in another type. No graph holds one: lowering inserts them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.ir.spec import Shape
from convswap.ir.types import ValueType
from convswap.kernels.cpu.channels_last.transposing import transposing
from convswap.kernels.cpu.elementwise import elementwise
from convswap.ops.base import Example, Operation


@dataclass(frozen=True)
class Convert(Operation):
    def out_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].clone()

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        if inputs[0].channels_last != output.channels_last:
            return transposing(inputs[0], output, target)
        return elementwise(inputs, output, target, lambda x: x)

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0,)), [shape]) for shape in ((2, 3, 9, 11), (2, 35, 5, 7), (3, 40, 1, 1))]


OPERATORS = [Convert]
