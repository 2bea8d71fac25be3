"""`activation(a + b)` or `activation(a * b)`. Either side may be a 1x1 map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu.elementwise import elementwise
from convswap.ops.base import Chain, Example, Operation
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Combine(Operation):
    kind: str  # "add" or "mul"
    activation: Activation = IDENTITY

    spellings = ("add", "mul")

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if len(chain.args) != 2 or chain.kwargs or not all(map(chain.is_map, chain.args)):
            return None
        if not _fit(*map(chain.shape, chain.args)):
            return None
        return cls(chain.read(*chain.args), chain.name, chain.take_activation())

    def out_shape(self, *shapes: Shape) -> Shape:
        if not _fit(*shapes):
            raise InputError(f"cannot {self.kind} shapes {shapes[0]} and {shapes[1]}")
        return max(shapes)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.activation(self._combine(*inputs))

    def _combine(self, a: Any, b: Any) -> Any:
        return a + b if self.kind == "add" else a * b

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        return elementwise(
            inputs, output, target, lambda a, b: self.activation.emit(self._combine(a, b))
        )

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return True

    @classmethod
    def examples(cls) -> list[Example]:
        maps, gate = (2, 19, 9, 11), (2, 19, 1, 1)
        return [
            (cls((0, 1), "mul"), [gate, maps]),
            (cls((0, 1), "add", Activation("relu")), [maps, maps]),
        ]


def _fit(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return a[:2] == b[:2] and (a == b or (1, 1) in (a[2:], b[2:]))


OPERATORS = [Combine]
