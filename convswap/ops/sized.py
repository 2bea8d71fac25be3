"""What depends on the sizes of a region's values: a view's shape, an anchor grid, a guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from convswap.ir.spec import Shape
from convswap.ops.base import Example, Operation


@dataclass(frozen=True)
class Formula:
    """A function of some values' shapes, but not of their batch. It may raise `InputError`."""

    measured: tuple[int, ...]
    function: Callable[..., Any] = field(compare=False, repr=False)

    def __call__(self, shapes: Sequence[Shape]) -> Any:
        return self.function(*(shapes[value] for value in self.measured))

    def renumbered(self, number: Callable[[int], int]) -> Formula:
        return replace(self, measured=tuple(map(number, self.measured)))


@dataclass(frozen=True)
class Sized(Operation):
    """Stands for `build(inputs, *arguments)` until the sizes are known."""

    build: Callable[..., Operation] = field(compare=False, repr=False)
    arguments: Formula

    @property
    def measured(self) -> tuple[int, ...]:
        return self.arguments.measured

    def at(self, shapes: Sequence[Shape]) -> Operation:
        return self.build(self.inputs, *self.arguments(shapes))

    def renumbered(self, number: Callable[[int], int]) -> Operation:
        inputs = tuple(map(number, self.inputs))
        return replace(self, inputs=inputs, arguments=self.arguments.renumbered(number))

    def out_shape(self, *shapes: Shape) -> Shape:
        raise NotImplementedError("ask what `at` gives")

    def __call__(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError("call what `at` gives")

    @classmethod
    def examples(cls) -> list[Example]:
        return []
