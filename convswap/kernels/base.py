"""What an implementation of convolution provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType

# Called with the input, and the residual if the spec has one. It takes any batch size and any
# strides, leaves its arguments alone and returns a new tensor.
Step = Callable[..., Tensor]


@dataclass(frozen=True)
class LibraryCall:
    """A library's sums for a narrow layer, between kernels that round its input and its result."""

    inputs: tuple[ValueType, ...]
    before: PackedKernel | None  # to the layer's element, unless the input is stored in that
    sums: Step  # from and to channels-last values, as kernels store them
    after: PackedKernel  # takes the sums and the residual


# Generated code is returned as data, so that it can join a program.
Built = Step | PackedKernel | LibraryCall

# Transformed weights, and one call's workspace, may each take this much.
MEMORY_BOUND = 256 * 2**20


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
    operands: tuple[str, ...] = ("float",)  # see `ConvSpec.operands`

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def decline(self, spec: ConvSpec) -> str | None:
        """Why this cannot run `spec`, in words for the report, or None if it can."""

    @abstractmethod
    def tilings(self, spec: ConvSpec, density: float) -> list[Tiling]:
        """The tilings worth timing, best guess first. `density` is the share of nonzeros."""

    @abstractmethod
    def build(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling) -> Built:
        """Pack the weights and make the kernel, with the epilogue of `spec`."""

    def multiply_adds(self, spec: ConvSpec, density: float, tiling: Tiling) -> float:
        """The useful arithmetic that this algorithm really does."""
        return spec.multiply_adds
