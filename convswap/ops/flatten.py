"""Makes each of a map's values a channel of a single pixel, with no copy."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape
from convswap.ops.base import Chain, Example, Operation


def map_flatten(x: Tensor) -> Tensor:
    return x.flatten(1)[:, :, None, None]


@dataclass(frozen=True)
class Flatten(Operation):
    spellings = ("map_flatten",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        return None if chain.unary() is None else cls(chain.read(chain.args[0]))

    def out_shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], math.prod(shapes[0][1:]), 1, 1)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return map_flatten(*inputs)

    def view_start(self, shape: ImageShape) -> int:
        return 0

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0,)), [(2, 5, 3, 4)])]


OPERATORS = [Flatten]
