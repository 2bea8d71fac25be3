"""Operators in which each result depends on one position of each input."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convswap.ir.activations import ACTIVATION_NAMES, IDENTITY, Activation, activation_called
from convswap.ir.ops.base import Chain, Example, Operation, ScaleAndShift
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape
from convswap.support.errors import InputError

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul": operator.mul,
    "div": operator.truediv,
    "rdiv": lambda a, b: b / a,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "map_prelu": lambda x, slope: torch.where(x > 0, x, x * slope),
}
# Truth is 1 and falsehood 0. Only a fixed-size trace has these, as it knows what is whole.
COMPARISONS = {
    f"map_{name}": getattr(operator, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")
}
ARITHMETIC |= {
    **{name: partial(lambda f, a, b: f(a, b).to(a.dtype), f) for name, f in COMPARISONS.items()},
    "map_if": lambda x, truth: torch.where(truth != 0, x, 0),
    "map_unless": lambda x, truth: torch.where(truth != 0, 0, x),
    "map_floor_divide": lambda whole, divisor: (whole / divisor).floor(),
}
_SWAPPED = {"sub": "rsub", "rsub": "sub", "div": "rdiv", "rdiv": "div"}


@dataclass(frozen=True)
class Combine(Operation):
    """Arithmetic on two maps, or on a map and a constant. Either may broadcast."""

    kind: str
    activation: Activation = IDENTITY
    # In place of a second input, shaped as one image. An anchor grid is one for each size.
    constant: Tensor | None = field(default=None, compare=False, repr=False)

    names = tuple(ARITHMETIC)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if len(chain.args) != 2 or chain.kwargs or not any(map(chain.is_map, chain.args)):
            return None
        kind, (first, second) = chain.name, chain.args
        if all(map(chain.is_map, chain.args)):
            if chain.shape(first)[0] != chain.shape(second)[0]:
                return None
            return cls(chain.read(first, second), kind, chain.take_activation())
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
        per_image = constant.reshape(shape) if constant.dim() else constant
        return cls(inputs, kind, activation, per_image)

    @property
    def discrete(self) -> bool:
        return self.kind in (*COMPARISONS, "map_floor_divide")

    def _operand_shapes(self, shapes: Sequence[ImageShape]) -> list[ImageShape]:
        return [*shapes] if self.constant is None else [*shapes, self.constant.shape or (1, 1, 1)]

    def out_shape(self, *shapes: Shape) -> Shape:
        first, second = self._operand_shapes([shape[1:] for shape in shapes])
        channels, height, width = map(max, first, second)
        fits = all(a == b or min(a, b) == 1 for a, b in zip(first, second, strict=True))
        if not fits or shapes[0][0] != shapes[-1][0]:
            raise InputError(f"cannot {self.kind} shapes {tuple(first)} and {tuple(second)}")
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        operands = inputs if self.constant is None else (*inputs, self.constant)
        return self.activation(ARITHMETIC[self.kind](*operands))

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
            *((cls((0, 1), f"map_{n}"), [maps, gate]) for n in ("ge", "unless")),
        ]


@dataclass(frozen=True)
class Pointwise(Operation):
    """An activation, after an optional scale and shift for each channel."""

    activation: Activation = IDENTITY
    affine: ScaleAndShift | None = field(default=None, compare=False, repr=False)

    names = ACTIVATION_NAMES | {"batch_norm", "add", "sub", "rsub", "mul", "div", "neg", "clone"}

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if affine := chain.take_affines():
            source, constants = affine
            return cls(chain.read(source), chain.take_activation(), constants)
        if chain.name == "clone" and chain.unary() is not None:
            return cls(chain.read(chain.args[0]))
        activation = activation_called(chain.name, chain.args[1:], chain.kwargs)
        if activation and chain.args and chain.is_map(chain.args[0]):
            return cls(chain.read(chain.args[0]), activation)
        return None

    def out_shape(self, *shapes: Shape) -> Shape:
        if self.affine is not None and len(self.affine()[0]) not in (1, shapes[0][1]):
            raise InputError(f"a per-channel scale does not match {shapes[0][1]} channels")
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.affine is None:
            return self.activation(x.clone() if self.activation == IDENTITY else x)
        scale, shift = self.affine()
        return self.activation(torch.addcmul(shift[:, None, None], x, scale[:, None, None]))

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return True

    @classmethod
    def examples(cls) -> list[Example]:
        constants = torch.linspace(-2, 2, 19), torch.linspace(1, 0, 19)
        return [
            (cls((0,), Activation("silu")), [(2, 19, 9, 11)]),
            (cls((0,), Activation("relu"), lambda: constants), [(2, 19, 9, 11)]),
        ]


@dataclass(frozen=True)
class Convert(Operation):
    """The same values in another layout or element. `Dataflow` inserts it, and no graph has one."""

    def out_shape(self, *shapes: Shape) -> Shape:
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].clone()

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0,)), [shape]) for shape in ((2, 3, 9, 11), (2, 35, 5, 7), (3, 40, 1, 1))]


# Pointwise is asked first, because it joins a run of scales and shifts into one.
OPERATORS = [Pointwise, Combine, Convert]
