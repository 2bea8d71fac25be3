"""What an operator provides, and what it may ask of the graph while it is being matched."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from torch import Tensor

from convswap.ir.activations import Activation
from convswap.ir.filters import Phases
from convswap.ir.precision import Quantization
from convswap.ir.spec import Pair, Shape
from convswap.ir.types import ImageShape, ValueType

# Constants are derived on demand, so that the model's own tensors stay the only dense copy.
Weights = Callable[[], tuple[Tensor, Tensor | None]]
ScaleAndShift = Callable[[], tuple[Tensor, Tensor]]

# An operation and the shapes of its inputs. The tests run each on every target and layout.
Example = tuple["Operation", list[Shape]]


class Chain(Protocol):
    """A graph node, which grows by the neighbours that its operator takes into its kernel."""

    name: str  # one for the function, the method and the in-place form
    is_functional: bool  # whether it is the form in `torch.nn.functional`
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    caller: str  # for a layer with weights, the module that called it
    origin: str  # the name of the model's own call, for which this node may stand

    def arguments(self, **defaults: Any) -> dict[str, Any] | None:
        """The arguments after the first, by name. None if there are others than these."""

    def unary(self, **defaults: Any) -> dict[str, Any] | None:
        """The same, and None unless the first argument is a map."""

    def is_map(self, argument: Any) -> bool:
        """Whether it is a batch of feature maps, computed from the model's input."""

    def is_constant(self, argument: Any) -> bool: ...

    def shape(self, argument: Any) -> tuple[int, ...]:
        """On the example. Regions take other sizes too, so `out_shape` must check again."""

    def constant(self, argument: Any) -> Callable[[], Any]:
        """A function that gives the argument's value, or a tuple's, from the module's tensors."""

    def weight_behind(self, filters: Any) -> tuple[str, Phases | None]:
        """The weight's full name, or "" if it is computed, and its phases if it is transposed."""

    def read(self, *arguments: Any) -> tuple[int, ...]:
        """Make these the operation's next inputs. The result goes into `Operation.inputs`."""

    def sized(
        self, inputs: tuple[int, ...], build: Callable[..., Operation], *arguments: Any
    ) -> Operation | None:
        """`build(inputs, *values)`, for arguments that may be computed from the sizes of maps.

        None if they depend on anything else, or if the example gives another result's shape.
        """

    def share_batch(self, size: Any) -> bool:
        """Whether it is some map's batch size. `sized` then requires that to be the region's."""

    def leave(self, reason: str) -> None:
        """Tell the report why this call stays in torch."""

    def before(self) -> Chain | None:
        """The node that gives the first argument, if nothing else reads it."""

    def take_before(self) -> None: ...

    def take_affines(self) -> tuple[Any, ScaleAndShift] | None:
        """This node and those after it as one scale and shift per channel, with their source."""

    def take_weights(self, weight: Any, bias: Any) -> Weights:
        """With the scales and shifts that follow folded in."""

    def take_residual(self) -> list[Any]:
        """The map of the result's shape that is added next, if there is one."""

    def take_activation(self) -> Activation: ...


@dataclass(frozen=True)
class Operation(ABC):
    """One use of an operator. It is pure, and holds no sizes."""

    inputs: tuple[int, ...]

    # The names of the nodes that `match` is asked about.
    names: ClassVar[Collection[str]] = ()
    arity: ClassVar[int] = 1  # how many inputs the default `match` reads

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        """None if the node does not fit. By default its arguments are the inputs, then fields."""
        maps, fields = chain.args[: cls.arity], chain.args[cls.arity :]
        if not all(map(chain.is_map, maps)):
            return None
        return chain.sized(chain.read(*maps), cls, *fields)

    @property
    def discrete(self) -> bool:
        """Whether it makes a choice, which the least rounding of its input can flip."""
        return False

    @property
    def measured(self) -> tuple[int, ...]:
        """The values whose sizes decide what it does."""
        return ()

    def at(self, shapes: Sequence[Shape]) -> Operation:
        """What it is when the region's values so far have these shapes."""
        return self

    def renumbered(self, number: Callable[[int], int]) -> Operation:
        return replace(self, inputs=tuple(map(number, self.inputs)))

    @abstractmethod
    def out_shape(self, *shapes: Shape) -> Shape:
        """Raises `InputError` where the inputs do not fit."""

    @abstractmethod
    def __call__(self, *inputs: Tensor) -> Tensor:
        """The reference, in torch. It also runs wherever a back end has no better kernel."""

    @classmethod
    @abstractmethod
    def examples(cls) -> list[Example]: ...

    def part_starts(self, shapes: Sequence[ImageShape]) -> list[int] | None:
        """If the result is just its inputs side by side, the channel at which each starts."""
        return None

    def view_start(self, shape: ImageShape) -> int | None:
        """If the result is one unbroken run of its planar input, the element at which it starts.

        Such a view can take channels-last values if the run is whole channels.
        """
        return None

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        """Whether its inputs and its output may all be channels-last, as narrow layers' are."""
        return False

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization] | None:
        """If it only moves or picks values, how inputs may be quantised to give `result`."""
        return None

    def matching_bytes(
        self, inputs: Sequence[ValueType], output: ValueType
    ) -> list[Quantization] | None:
        """The same, for a kernel's types."""
        if output.quantization is None:
            return None
        return self.input_quantizations(output.quantization, [type_.shape for type_ in inputs])

    def channel_sources(self, shapes: Sequence[ImageShape]) -> list[tuple[int, int]] | None:
        """If it only picks whole channels, the input and the channel from which each comes."""
        return None


def pair(setting: Any) -> Pair | None:
    items = [setting] if type(setting) is int else setting
    if isinstance(items, tuple | list) and len(items) in (1, 2) and all_ints(items):
        return items[0], items[-1]
    return None


def all_ints(items: Any) -> bool:
    return isinstance(items, tuple | list) and all(type(item) is int for item in items)
