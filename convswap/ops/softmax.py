"""Softmax, or its logarithm, along one axis of a map."""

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
from convswap.kernels.cpu.lines import Line, lines
from convswap.ops.base import Chain, Example, Operation


@dataclass(frozen=True)
class Softmax(Operation):
    axis: int
    log: bool = False

    spellings = ("map_softmax",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, axis, log = chain.args
        return cls(chain.read(source), axis, log) if chain.is_map(source) else None

    def out_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].log_softmax(self.axis) if self.log else inputs[0].softmax(self.axis)

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        b = KernelBuilder(target, inputs, output)
        for line in lines(b, self.axis, self.axis):
            self._normalise(line)
        return b.packed(overwrites=0)

    def _normalise(self, line: Line) -> None:
        largest = line.fold(Vector.maximum, -math.inf)
        total = line.sum(lambda x: (x - largest).exp())
        term = total.log() if self.log else 1.0 / total
        line.write(lambda x: x - largest - term if self.log else (x - largest).exp() * term)

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return self.axis == 1

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0,), axis, log=axis == 2), [(2, 19, 5, 7)]) for axis in (1, 2, 3)]


OPERATORS = [Softmax]
