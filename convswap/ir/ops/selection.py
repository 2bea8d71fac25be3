"""Operators that pick values: by a fixed table, by rank, or by indices that were computed.

Each works along the rows of a map. Indices are whole numbers in float32, which holds them exactly.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from convswap.ir.ops.base import Chain, Example, Operation
from convswap.ir.spec import Shape
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Move(Operation):
    """Any rearrangement of each image. An index of `-1 - n` stands for entry `n` of `constant`."""

    index: Tensor = field(compare=False, repr=False)  # shaped as the result
    source_size: int
    digest: int  # of `index`, which tells moves apart in caches
    constant: Callable[[], Tensor] | None = field(default=None, compare=False, repr=False)

    def out_shape(self, *shapes: Shape) -> Shape:
        if math.prod(shapes[0][1:]) != self.source_size:
            raise InputError(f"a move takes {self.source_size} values, not a map of {shapes[0]}")
        channels, height, width = self.index.shape
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        flat = inputs[0].flatten(1)
        if self.constant is not None:
            flat = torch.cat([flat, self.constant().flip(0).to(flat).expand(len(flat), -1)], 1)
        return flat[:, self.index]

    @classmethod
    def examples(cls) -> list[Example]:
        numbers = torch.arange(3 * 4 * 21, dtype=torch.int32).view(3, 4, 21)
        joined = torch.cat([-1 - numbers[:, :1, :1] // 84, numbers.view(3, 1, -1)], 2)
        indices = [numbers.mT, numbers.roll((1, 5), (1, 2)), numbers.roll(1, 0)[:, ::2], joined]
        return [
            (cls((0,), each.contiguous(), 252, n, torch.arange(3.0).clone), [(2, 3, 4, 21)])
            for n, each in enumerate(indices)
        ]


@dataclass(frozen=True)
class TopK(Operation):
    """The rows of the largest values in each column, in order. In a tie the first row wins."""

    count: int
    largest: bool = True

    names = ("map_top_k",)
    discrete = True

    def out_shape(self, *shapes: Shape) -> Shape:
        batch, channels, height, width = shapes[0]
        if not 0 < self.count <= height:
            raise InputError(f"cannot take {self.count} of {height} values")
        return batch, channels, self.count, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].topk(self.count, 2, self.largest).indices.to(inputs[0].dtype)

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0,), 1), [(2, 2, 7, 19)]), (cls((0,), 5, False), [(2, 3, 83, 1)])]


@dataclass(frozen=True)
class Take(Operation):
    """`torch.gather` along the rows. An index outside them takes the nearest."""

    names = ("map_take",)
    arity = 2

    def out_shape(self, *shapes: Shape) -> Shape:
        if len({(*shape[:2], shape[3]) for shape in shapes}) != 1:
            raise InputError(f"cannot gather from {shapes[0]} by {shapes[1]}")
        return shapes[1]

    def __call__(self, *inputs: Tensor) -> Tensor:
        x, rows = inputs
        return x.gather(2, rows.long().clamp(0, x.shape[2] - 1))

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0, 1)), [(2, 3, 2, width), (2, 3, 5, width)]) for width in (1, 19)]


@dataclass(frozen=True)
class Given(Operation):
    """Matches a node that holds a constructor, the inputs for it, and its constants by keyword."""

    names = ("map_operation",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        build, *maps = chain.args
        constants = {name: chain.constant(node) for name, node in chain.kwargs.items() if node}
        return build(chain.read(*maps), **constants) if all(map(chain.is_map, maps)) else None

    @classmethod
    def examples(cls) -> list[Example]:
        return []


OPERATORS = [Move, TopK, Take, Given]
