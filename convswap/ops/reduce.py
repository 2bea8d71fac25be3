"""The sum, mean, maximum or minimum along neighbouring axes of a map, which keep a size of 1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.codegen.values import Vector
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu.channels_last import pooling
from convswap.kernels.cpu.lines import Line, lines
from convswap.ops.base import Chain, Example, Operation

# By the names of torch's methods.
REDUCTIONS = {
    "sum": Line.sum,
    "mean": Line.mean,
    "amax": lambda line: line.fold(Vector.maximum, -math.inf),
    "amin": lambda line: line.fold(Vector.minimum, math.inf),
}


@dataclass(frozen=True)
class Reduce(Operation):
    kind: str = "mean"
    axes: tuple[int, ...] = (2, 3)

    spellings = ("map_reduce",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, kind, axes = chain.args
        return cls(chain.read(source), kind, axes) if chain.is_map(source) else None

    def out_shape(self, *shapes: Shape) -> Shape:
        channels, height, width = (
            1 if axis in self.axes else shapes[0][axis] for axis in (1, 2, 3)
        )
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        return getattr(inputs[0], self.kind)(self.axes, keepdim=True)

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        if output.channels_last:
            return pooling.mean(inputs[0], output, target)
        b = KernelBuilder(target, inputs, output)
        for line in lines(b, self.axes[0], self.axes[-1]):
            line.write_one(REDUCTIONS[self.kind](line))
        return b.packed()

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return (self.kind, self.axes) == ("mean", (2, 3))

    @classmethod
    def examples(cls) -> list[Example]:
        return [
            (cls((0,)), [(2, 19, 9, 11)]),
            (cls((0,)), [(1, 70, 40, 41)]),
            (cls((0,), "amax", (1,)), [(2, 19, 9, 11)]),
            (cls((0,), "amin", (3,)), [(2, 3, 9, 11)]),
            (cls((0,), "sum", (1, 2)), [(2, 19, 9, 11)]),
        ]


OPERATORS = [Reduce]
