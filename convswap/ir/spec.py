"""The frozen description of one convolution call, shared by graph, rules, kernels and caches."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.precision import NarrowLayer
from convswap.ir.types import ValueType
from convswap.support.errors import InputError
from convswap.support.text import dtype_name

Pair = tuple[int, int]
Padding = tuple[int, int, int, int]  # top, bottom, left, right
Shape = tuple[int, int, int, int]  # batch, channels, height, width


def shape_of(x: Tensor) -> Shape:
    batch, channels, height, width = x.shape
    return batch, channels, height, width


@dataclass(frozen=True)
class NarrowCall:
    """How a narrow layer rounds, and how its input, its residual and its output are stored."""

    layer: NarrowLayer = field(repr=False, compare=False)
    inputs: tuple[ValueType, ...]
    output: ValueType
    precision: str = field(init=False)  # so that it counts in comparisons and cache keys

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", self.layer.precision)


@dataclass(frozen=True)
class ConvSpec:
    """`activation(conv2d(pad(x), weight) + bias + residual)`, without the tensors."""

    batch: int
    in_channels: int
    out_channels: int
    in_size: Pair
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    residual: bool = False
    activation: Activation = IDENTITY
    narrow: NarrowCall | None = None

    def __post_init__(self) -> None:
        for name in ("in_size", "kernel", "stride", "dilation"):
            if min(getattr(self, name)) < 1:
                raise InputError(f"{name} must be positive, got {getattr(self, name)}")
        if min(self.padding) < 0:
            raise InputError(f"padding must not be negative, got {self.padding}")
        if self.batch < 0 or min(self.in_channels, self.out_channels, self.groups) < 1:
            raise InputError("batch must not be negative; channels and groups must be positive")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise InputError(
                f"{self.groups} groups do not divide {self.in_channels} input "
                f"and {self.out_channels} output channels"
            )
        if min(self.out_size) < 1:
            raise InputError(
                f"the kernel spans {self.span}, more than the padded input {self.padded_size}"
            )

    @property
    def precision(self) -> str:
        """Of its products."""
        return self.narrow.precision if self.narrow else dtype_name(self.dtype)

    @property
    def operands(self) -> str:
        """What rules and implementations go by: "int8", "bfloat16", or "float" for the dtype."""
        return self.narrow.precision if self.narrow else "float"

    @property
    def span(self) -> Pair:
        """Input pixels that the dilated kernel covers."""
        return (
            (self.kernel[0] - 1) * self.dilation[0] + 1,
            (self.kernel[1] - 1) * self.dilation[1] + 1,
        )

    @property
    def padded_size(self) -> Pair:
        top, bottom, left, right = self.padding
        return self.in_size[0] + top + bottom, self.in_size[1] + left + right

    @property
    def out_size(self) -> Pair:
        return (
            (self.padded_size[0] - self.span[0]) // self.stride[0] + 1,
            (self.padded_size[1] - self.span[1]) // self.stride[1] + 1,
        )

    @property
    def in_shape(self) -> Shape:
        return (self.batch, self.in_channels, *self.in_size)

    @property
    def out_shape(self) -> Shape:
        return (self.batch, self.out_channels, *self.out_size)

    @property
    def weight_shape(self) -> Shape:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def pointwise(self) -> bool:
        """Whether this is a plain matrix product over pixels."""
        return self.kernel == self.stride == (1, 1) and not any(self.padding)

    @property
    def linear(self) -> bool:
        """Whether this is a matrix times one vector for each image."""
        return self.pointwise and self.in_size == (1, 1) and self.groups == 1

    @property
    def multiply_adds(self) -> int:
        """Of the dense, direct algorithm, for the whole batch."""
        return self.batch * math.prod(self.weight_shape) * math.prod(self.out_size)

    def pad(self, x: Tensor) -> Tensor:
        if not any(self.padding):
            return x
        top, bottom, left, right = self.padding
        return F.pad(x, (left, right, top, bottom))

    def finish(self, biased: Tensor, residual: Tensor | None) -> Tensor:
        """The epilogue in torch operations."""
        return self.activation(biased if residual is None else biased + residual)

    def reference(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        """What every implementation must compute, in the dtype of its arguments."""
        if self.narrow:
            x, weight = self.narrow.layer.round_input(x), self.narrow.layer.round_weight(weight)
        y = F.conv2d(self.pad(x), weight, bias, self.stride, 0, self.dilation, self.groups)
        return self.finish(y, residual)
