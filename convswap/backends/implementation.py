"""What an implementation of convolution provides, and the routines that it builds."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType

# Runs one operation on its inputs. It takes any batch size and any strides, leaves its arguments
# alone and returns a new tensor.
Routine = Callable[..., Tensor]
# Transformed weights, and one call's workspace, may each take this much.
MEMORY_BOUND = 256 * 2**20
_DENSITY_STEP = 1.4


class TypedRoutine(ABC):
    """A routine whose kernels store its inputs and its result as `types` say.

    A call takes and gives ordinary float maps, and `on_stored` spares those conversions.
    """

    types: tuple[ValueType, ...]

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.types[-1].decode(self.on_stored(*map(ValueType.encode, self.types, inputs)))

    @abstractmethod
    def on_stored(self, *inputs: Tensor, counters: array | None = None) -> Tensor:
        """Each image's clipping is added to its place in `counters`."""


class Implementation(ABC):
    """One way to run convolutions. Several may share a `name` and differ in `method`."""

    name: str  # what users write in `force=` and rule files
    method: str
    # Ties in timing go to the lower rank.
    rank: int = 1
    # Its measured time is multiplied by this, where a timing on a busy host understates it.
    discount: float = 1.0
    # Keys that rules may add to a tiling, and those of them that make the result inexact.
    options: tuple[str, ...] = ()
    lossy_options: tuple[str, ...] = ()
    # Timed only where no other method of the same name accepts the layer and its options.
    last_resort: bool = False
    # Whether it is generated code, which joins its neighbours in one native call.
    generated: bool = False
    operands: tuple[str, ...] = ("float",)  # see `ConvSpec.operands`

    @abstractmethod
    def decline(self, spec: ConvSpec) -> str | None:
        """Why this cannot run `spec`, in words for the report, or None if it can."""

    @abstractmethod
    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        """The tilings worth timing, best guess first. `density` is the share of nonzeros."""

    @abstractmethod
    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Any:
        """Pack the weights, and give a routine or a packed kernel with the epilogue of `spec`."""

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        """The useful arithmetic that this algorithm really does."""
        return spec.multiply_adds

    def refusal(self, spec: ConvSpec) -> str | None:
        """As `decline`, for operands of any precision."""
        suits = spec.operands in self.operands
        return self.decline(spec) if suits else f"has no {spec.precision} kernel"


def density_of(weight: Tensor) -> float:
    return int(torch.count_nonzero(weight)) / weight.numel()


def density_class(density: float) -> float:
    """Layers in one class are offered the same tilings and share their timings."""
    return min(_DENSITY_STEP ** round(math.log(max(density, 1e-3), _DENSITY_STEP)), 1.0)


def in_dtype(spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A float32 model's layer may run in half precision."""
    return weight.detach().to(spec.dtype), None if bias is None else bias.detach().to(spec.dtype)
