"""Arithmetic on two maps, or on a map and a constant, with broadcasting and an activation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.codegen.values import Vector
from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu.elementwise import elementwise
from convswap.ops.base import Chain, Example, Operation
from convswap.support.errors import InputError

_Function = Callable[[Any, Any], Any]
# In torch, and on vectors.
ARITHMETIC: dict[str, tuple[_Function, _Function]] = {
    "add": (operator.add,) * 2,
    "sub": (operator.sub,) * 2,
    "rsub": (lambda a, b: b - a,) * 2,
    "mul": (operator.mul,) * 2,
    "div": (operator.truediv,) * 2,
    "rdiv": (lambda a, b: b / a,) * 2,
    "maximum": (torch.maximum, Vector.maximum),
    "minimum": (torch.minimum, Vector.minimum),
    "map_prelu": (
        lambda x, slope: torch.where(x > 0, x, x * slope),
        lambda x, slope: x.builder.select(x.compare("ogt", 0.0), x, x * slope),
    ),
}
_SWAPPED = {"sub": "rsub", "rsub": "sub", "div": "rdiv", "rdiv": "div"}


@dataclass(frozen=True)
class Combine(Operation):
    kind: str
    activation: Activation = IDENTITY
    # In place of a second input, shaped as one image. An anchor grid is one for each size.
    constant: Tensor | None = field(default=None, compare=False, repr=False)

    spellings = tuple(ARITHMETIC)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if len(chain.args) != 2 or chain.kwargs or not any(map(chain.is_map, chain.args)):
            return None
        kind, (first, second) = chain.name, chain.args
        if all(map(chain.is_map, chain.args)):
            if chain.shape(first)[0] != chain.shape(second)[0]:
                return None
            return cls(chain.read(first, second), kind, chain.take_activation())
        if chain.is_affine():  # which joins those after it
            return None
        if not chain.is_map(first):
            kind, first, second = _SWAPPED.get(kind, kind), second, first
        build = partial(cls._with_constant, kind, chain.take_activation())
        return chain.sized(chain.read(first), build, second)

    @classmethod
    def _with_constant(
        cls, kind: str, activation: Activation, inputs: tuple[int, ...], constant: Any
    ) -> Combine:
        if not isinstance(constant, Tensor):
            constant = torch.tensor(constant, dtype=torch.float64, device="cpu")
        batch, *shape = (1, 1, 1, 1, *constant.shape)[-4:]
        if batch != 1:
            raise InputError("a constant differs from image to image")
        return cls(
            inputs, kind, activation, constant.reshape(shape) if constant.dim() else constant
        )

    def _operand_shapes(self, shapes: Sequence[ImageShape]) -> list[ImageShape]:
        return [*shapes] if self.constant is None else [*shapes, self.constant.shape or (1, 1, 1)]

    def out_shape(self, *shapes: Shape) -> Shape:
        first, second = self._operand_shapes([shape[1:] for shape in shapes])
        channels, height, width = result = tuple(map(max, first, second))
        fits = all(
            size in (1, full) for size, full in zip((*first, *second), result * 2, strict=True)
        )
        if not fits or shapes[0][0] != shapes[-1][0]:
            raise InputError(f"cannot {self.kind} shapes {tuple(first)} and {tuple(second)}")
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        operands = inputs if self.constant is None else (*inputs, self.constant)
        return self.activation(ARITHMETIC[self.kind][0](*operands))

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        constants, on_vectors = [], ARITHMETIC[self.kind][1]
        if self.constant is not None and output.channels_last:
            constants = [self.constant.flatten().expand(output.shape[0])]
        elif self.constant is not None:
            constants = [torch.atleast_3d(self.constant)]
        return elementwise(
            inputs, output, target, lambda a, b: self.activation.emit(on_vectors(a, b)), constants
        )

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        first, second = self._operand_shapes(shapes)
        if self.constant is not None:
            return second[0] in (1, first[0]) and second[1:] == (1, 1)
        return first[0] == second[0] and (first == second or (1, 1) in (first[1:], second[1:]))

    @classmethod
    def examples(cls) -> list[Example]:
        maps, gate, ramp = (2, 19, 9, 11), (2, 19, 1, 1), torch.linspace(1, 3, 19 * 11)
        return [
            (cls((0, 1), "mul"), [gate, maps]),
            (cls((0, 1), "add", Activation("relu")), [maps, maps]),
            (cls((0, 1), "sub"), [maps, (2, 1, 9, 11)]),
            (cls((0, 1), "maximum"), [(2, 19, 9, 1), (2, 19, 1, 11)]),
            (cls((0,), "div", constant=ramp.view(19, 1, 11)), [maps]),
            (cls((0,), "map_prelu", constant=ramp[:19].view(19, 1, 1)), [maps]),
            (cls((0,), "minimum", constant=ramp[0]), [gate]),
        ]


OPERATORS = [Combine]
