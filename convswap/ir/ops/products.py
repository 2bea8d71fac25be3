"""Products of two activations: batched matrix products, and attention.

Their operands are matrices that lie anywhere in a map, so that heads and windows need no copy.
Both are written with the axis that a kernel has in its lanes last.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from convswap.ir.ops.base import Example, Operation
from convswap.ir.ops.moves import dense_steps
from convswap.ir.spec import Shape
from convswap.support.errors import InputError


class Strided(NamedTuple):
    """A stack of matrices inside each image of a map. Its last two axes are rows and columns."""

    sizes: tuple[int, ...]
    steps: tuple[int, ...]
    start: int = 0

    @classmethod
    def dense(cls, *sizes: int) -> Strided:
        return cls(sizes, tuple(dense_steps(sizes)))

    def check(self, shape: Shape) -> None:
        last = self.start + sum(
            (n - 1) * step for n, step in zip(self.sizes, self.steps, strict=True)
        )
        if min(self.start, *self.steps) < 0 or last >= math.prod(shape[1:]):
            raise InputError(f"matrices of sizes {self.sizes} do not fit a map of shape {shape}")

    def of(self, maps: Tensor) -> Tensor:
        """A view, if `maps` is contiguous."""
        flat = maps.contiguous().flatten(1)
        sizes, steps = (len(flat), *self.sizes), (flat.shape[1], *self.steps)
        return flat.as_strided(sizes, steps, int(flat.storage_offset()) + self.start)


@dataclass(frozen=True)
class Product(Operation):
    operands: tuple[Strided, ...]
    result: Strided  # which fills a map of `shape`
    shape: tuple[int, int, int]

    def out_shape(self, *shapes: Shape) -> Shape:
        out_shape = (shapes[0][0], *self.shape)
        for each, shape in zip((*self.operands, self.result), (*shapes, out_shape), strict=True):
            each.check(shape)
        return out_shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        y = inputs[0].new_empty((len(inputs[0]), *self.shape))
        self.result.of(y).copy_(self.multiply(*map(Strided.of, self.operands, inputs)))
        return y

    @abstractmethod
    def multiply(self, *matrices: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class MatMul(Product):
    """The columns of the second operand and of the result are adjacent."""

    def multiply(self, *matrices: Tensor) -> Tensor:
        return matrices[0] @ matrices[1]

    @classmethod
    def examples(cls) -> list[Example]:
        first = Strided((2, 7, 5), (0, 1, 7), 3)
        return [
            (
                cls((0, 1), (first, Strided.dense(2, 5, n)), Strided.dense(2, 7, n), (14, 1, n)),
                [(2, 2, 4, 5), (2, 10, 1, n)],
            )
            for n in (1, 19, 101)
        ]


@dataclass(frozen=True)
class Attention(Product):
    """values @ softmax(scale * keys.mT @ queries + bias), with a column for each token.

    The columns of the queries and of the result are adjacent.
    """

    scale: float = 1.0
    # It broadcasts to [..., key, query].
    bias: Callable[[], Tensor] | None = field(default=None, compare=False, repr=False)
    # Whether a query with every key masked gives zeros, as in torch's fused attention, or NaN.
    zeros_if_masked: bool = False

    def multiply(self, *matrices: Tensor) -> Tensor:
        queries, keys, values = (each.mT for each in matrices)
        bias = None if self.bias is None else self.bias().mT.to(queries.dtype)
        scores = queries @ keys.mT * self.scale + (0 if bias is None else bias)
        weights = scores.softmax(-1)
        if self.zeros_if_masked and bias is not None:
            weights = weights.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        return (weights @ values).mT

    @classmethod
    def examples(cls) -> list[Example]:
        found: list[Example] = []
        for tokens, keys, masked in ((5, 3, True), (49, 49, True), (70, 151, False)):
            bias = torch.linspace(-3, 3, 2 * keys * tokens).view(2, 1, keys, tokens).sin()
            bias[:, :, 1], bias[1, :, :, 2] = -math.inf, -math.inf
            others = (Strided((2, 3, n, keys), (0, 1, 3, 30)) for n in (9, 10))
            operands = (Strided.dense(2, 3, 9, tokens), *others)
            result = Strided.dense(2, 3, 10, tokens), (60, 1, tokens)
            operation = cls(
                (0, 1, 1), operands, *result, 0.3, bias.clone if masked else None, masked
            )
            found.append((operation, [(2, 54, 1, tokens), (2, keys, 1, 30), (2, keys, 1, 30)]))
        return found


OPERATORS = [MatMul, Attention]
