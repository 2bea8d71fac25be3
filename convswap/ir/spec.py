"""The frozen description of one convolution call, shared by graph, rules, kernels and caches."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.support.errors import InputError

Pair = tuple[int, int]
Padding = tuple[int, int, int, int]  # top, bottom, left, right
Shape = tuple[int, int, int, int]  # batch, channels, height, width

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

_ACTIVATIONS: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "identity": lambda x, _: x,
    "relu": lambda x, _: F.relu(x),
    "clamp": lambda x, activation: x.clamp(activation.low, activation.high),
    "leaky_relu": lambda x, activation: F.leaky_relu(x, activation.slope),
    "sigmoid": lambda x, _: torch.sigmoid(x),
    "silu": lambda x, _: F.silu(x),
    "hardsigmoid": lambda x, _: F.hardsigmoid(x),
    "hardswish": lambda x, _: F.hardswish(x),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
}
ACTIVATION_KINDS = tuple(_ACTIVATIONS)


@dataclass(frozen=True)
class Activation:
    """A pointwise function that kernels can apply before they store. ReLU6 is a `clamp`."""

    kind: str = "identity"
    low: float = 0.0
    high: float = 0.0
    slope: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in _ACTIVATIONS:
            raise InputError(f"unknown activation {self.kind!r}")

    def __call__(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self.kind](x, self)


IDENTITY = Activation()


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
    padding_mode: str = "zeros"
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    residual: bool = False
    activation: Activation = IDENTITY

    def __post_init__(self) -> None:
        for field in ("in_size", "kernel", "stride", "dilation"):
            if min(getattr(self, field)) < 1:
                raise InputError(f"{field} must be positive, got {getattr(self, field)}")
        if min(self.padding) < 0:
            raise InputError(f"padding must not be negative, got {self.padding}")
        if self.padding_mode not in PADDING_MODES:
            raise InputError(f"unknown padding mode {self.padding_mode!r}")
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
    def multiply_adds(self) -> int:
        """Of the dense, direct algorithm, for the whole batch."""
        return self.batch * math.prod(self.weight_shape) * math.prod(self.out_size)

    def pad(self, x: Tensor) -> Tensor:
        if not any(self.padding):
            return x
        top, bottom, left, right = self.padding
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.pad(x, (left, right, top, bottom), mode)

    def finish(self, biased: Tensor, residual: Tensor | None) -> Tensor:
        """The epilogue in torch operations."""
        return self.activation(biased if residual is None else biased + residual)

    def reference(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> Tensor:
        """What every implementation must compute, in the dtype of its arguments."""
        y = F.conv2d(self.pad(x), weight, bias, self.stride, 0, self.dilation, self.groups)
        return self.finish(y, residual)
