"""A region: the pure, shape-free part of a graph that the runtime can take over.

Values are numbered: a region's inputs first, then the result of each operation in order. Every
value is a 4-D floating-point tensor, and no operation changes one in place.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from convswap.ir.ops.base import Example, Operation
from convswap.ir.ops.conv import Conv
from convswap.ir.precision import NarrowLayer
from convswap.ir.spec import Shape, shape_of
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Region:
    """Operations in execution order, and the distinct results that leave the region."""

    input_count: int
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    checks: tuple[Formula, ...] = ()  # what the model's Python code assumed of the values' sizes

    def __post_init__(self) -> None:
        for value, operation in self.numbered.items():
            if not all(0 <= source < value for source in (*operation.inputs, *operation.measured)):
                raise InputError(f"operation {value} reads a value that does not exist yet")
        outputs = set(self.outputs)
        if len(outputs) != len(self.outputs) or not outputs <= set(self.numbered):
            raise InputError("a region's outputs must be distinct results of its operations")

    @property
    def numbered(self) -> dict[int, Operation]:
        """The operations, by the value that each produces."""
        return dict(enumerate(self.operations, self.input_count))

    @property
    def convs(self) -> dict[int, Conv]:
        """The operations for which implementations compete."""
        return {value: each for value, each in self.numbered.items() if isinstance(each, Conv)}

    def narrow_layers(self, by_weight: Mapping[str, NarrowLayer]) -> dict[int, NarrowLayer]:
        """By value. A tied weight is on its grid only in the arrangement that it was rounded in."""
        return {
            value: layer
            for value, conv in self.convs.items()
            if (layer := by_weight.get(conv.weight_name)) and layer.phases == conv.phases
        }

    def shapes(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        """The shape of every value. Raises `InputError` where the inputs do not fit."""
        if len(input_shapes) != self.input_count:
            raise InputError(f"expected {self.input_count} inputs, got {len(input_shapes)}")
        shapes = list(input_shapes)
        for operation in self.operations:
            shapes.append(operation.at(shapes).out_shape(*(shapes[i] for i in operation.inputs)))
        for check in self.checks:
            check(shapes)
        return shapes

    def at(self, shapes: Sequence[Shape]) -> dict[int, Operation]:
        """`numbered`, for values of these shapes."""
        return {value: operation.at(shapes) for value, operation in self.numbered.items()}

    def reference(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The outputs, in plain torch operations."""
        values = list(inputs)
        for operation in self.at(self.shapes([*map(shape_of, inputs)])).values():
            values.append(operation(*(values[i] for i in operation.inputs)))
        return tuple(values[i] for i in self.outputs)


@dataclass(frozen=True)
class Formula:
    """A function of some values' shapes, but not of their batch. It may raise `InputError`."""

    measured: tuple[int, ...]
    function: Callable[..., Any] = field(compare=False, repr=False)

    def __call__(self, shapes: Sequence[Shape]) -> Any:
        return self.function(*(shapes[value] for value in self.measured))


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
        arguments = replace(self.arguments, measured=tuple(map(number, self.measured)))
        return replace(self, inputs=tuple(map(number, self.inputs)), arguments=arguments)

    def out_shape(self, *shapes: Shape) -> Shape:
        raise NotImplementedError("ask what `at` gives")

    def __call__(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError("call what `at` gives")

    @classmethod
    def examples(cls) -> list[Example]:
        return []
