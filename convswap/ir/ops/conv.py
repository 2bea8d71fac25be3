"""Convolution. Its kernels are the implementations, which compete layer by layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.activations import IDENTITY, Activation
from convswap.ir.filters import Phases
from convswap.ir.ops.base import Chain, Example, Operation, Weights, pair
from convswap.ir.ops.planes import padding_of
from convswap.ir.spec import ConvSpec, Padding, Pair, Shape, shape_of
from convswap.support.errors import InputError

CONV_ARGUMENTS = {
    "weight": None,
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
}


@dataclass(frozen=True)
class Conv(Operation):
    """A convolution with its epilogue. A second input is a residual of the output's shape."""

    name: str
    weight_shape: Shape
    weights: Weights = field(compare=False, repr=False)
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    activation: Activation = IDENTITY
    # TensorFlow's SAME: `padding` is replaced by what makes the output ceil(input / stride).
    same_padding: bool = False
    weight_name: str = ""  # the model's parameter, if the weight is one
    origin: str = "conv2d"  # the function that the model calls
    phases: Phases | None = None  # how a transposed convolution's weight gave these filters

    names = ("conv2d",)
    # False for layers that only run as a convolution: `force` and pins pass them by.
    convolves: ClassVar[bool] = True
    # False for those that are worth a region only beside another.
    founds_region: ClassVar[bool] = True

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if isinstance(conv := cls._bare(chain), str):
            if chain.origin != "linear":
                chain.leave(conv)
            return None
        source = chain.args[0]
        if (before := chain.before()) and (padded := conv._with_padding(before)):
            chain.take_before()
            conv, source = padded, before.args[0]
        inputs = chain.read(source, *chain.take_residual())
        return replace(conv, inputs=inputs, activation=chain.take_activation())

    @classmethod
    def _bare(cls, chain: Chain) -> Conv | str:
        """The convolution without its inputs, residual and activation, or why there is none."""
        if (given := chain.unary(**CONV_ARGUMENTS)) is None:
            return "its input is not a batch of real feature maps computed from the model's input"
        weight, bias, stride, padding, dilation, groups = given.values()
        if not (chain.is_constant(weight) and chain.is_constant(bias)):
            return "its weights depend on the input"
        out_channels, in_channels, height, width = chain.shape(weight)
        stride, dilation = pair(stride), pair(dilation)
        each_side = pair(0 if isinstance(padding, str) else padding)
        if stride is None or dilation is None or each_side is None or type(groups) is not int:
            return "its stride, padding or groups depend on the input"
        if not out_channels or not in_channels:
            return "it has no channels"
        sides = (each_side[0], each_side[0], each_side[1], each_side[1])
        if padding == "same":  # which torch allows only at a stride of 1, where sizes play no part
            sides = same_padding((1, 1), (height, width), stride, dilation)
        weight_name, phases = chain.weight_behind(weight)
        return cls(
            (),
            chain.caller,
            (out_channels, in_channels, height, width),
            chain.take_weights(weight, bias),
            stride,
            sides,
            dilation,
            groups,
            weight_name=weight_name,
            origin=chain.origin,
            phases=phases,
        )

    def _with_padding(self, before: Chain) -> Conv | None:
        if before.name == "pad_same" and before.is_map(before.args[0]):
            window = (self.weight_shape[2:], self.stride, self.dilation)
            same = tuple(map(pair, before.args[1:4])) == window and before.args[4] == 0
            return replace(self, same_padding=True) if same and not any(self.padding) else None
        pad = padding_of(before)
        if pad is None or (pad.mode, pad.value) != ("constant", 0):
            return None
        top, bottom, left, right = map(sum, zip(pad.padding, self.padding, strict=True))
        return replace(self, padding=(top, bottom, left, right))

    def spec(self, shape: Shape, dtype: torch.dtype, device: str) -> ConvSpec:
        out_channels, group_channels, *kernel = self.weight_shape
        if shape[1] != group_channels * self.groups:
            raise InputError(
                f"{self.name} takes {group_channels * self.groups} channels, got {shape[1]}"
            )
        window = (kernel, self.stride, self.dilation)
        return ConvSpec(
            batch=shape[0],
            in_channels=shape[1],
            out_channels=out_channels,
            in_size=shape[2:],
            kernel=(kernel[0], kernel[1]),
            stride=self.stride,
            padding=same_padding(shape, *window) if self.same_padding else self.padding,
            dilation=self.dilation,
            groups=self.groups,
            dtype=dtype,
            device=device,
            residual=len(self.inputs) == 2,
            activation=self.activation,
        )

    def out_shape(self, *shapes: Shape) -> Shape:
        out_shape = self.spec(shapes[0], torch.float32, "cpu").out_shape
        if shapes[1:] not in ((), (out_shape,)):
            raise InputError(f"{self.name} gives {out_shape} but its residual is {shapes[1]}")
        return out_shape

    def __call__(self, *inputs: Tensor) -> Tensor:
        x, *residual = inputs
        spec = self.spec(shape_of(x), x.dtype, x.device.type)
        return spec.reference(x, *self.weights(), *residual)

    @classmethod
    def examples(cls) -> list[Example]:
        return []  # the implementations have conformance tests of their own


@dataclass(frozen=True)
class Linear(Conv):
    """On one vector for each image, as in a classifier's head."""

    names = ("map_linear",)
    convolves = founds_region = False

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, weight, bias = chain.args
        outputs, features, _, _ = chain.shape(weight)
        constant = chain.is_constant(weight) and chain.is_constant(bias)
        if not (constant and outputs and features and chain.is_map(source)):
            return None
        weight_name, _ = chain.weight_behind(weight)
        return cls(
            chain.read(source),
            weight_name.removesuffix(".weight") or "linear",
            (outputs, features, 1, 1),
            chain.constant((weight, bias)),  # unfolded, so that a large head is never copied
            activation=chain.take_activation(),
            weight_name=weight_name,
            origin=chain.origin,
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        weight, bias = self.weights()
        by_pixel = F.linear(inputs[0].movedim(1, -1), weight.flatten(1), bias)
        return self.activation(by_pixel.movedim(-1, 1))


@dataclass(frozen=True)
class PixelLinear(Conv):
    """On each pixel or token. Far from any convolution, tokens are better left as they lie."""

    names = ("map_pixel_linear",)
    founds_region = False


def same_padding(
    shape: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Padding:
    """TensorFlow's SAME, for a tensor of this shape."""
    height, width = (
        max((kernel[i] - 1) * dilation[i] - (shape[i - 2] - 1) % stride[i], 0) for i in range(2)
    )
    return height // 2, height - height // 2, width // 2, width - width // 2


OPERATORS = [Conv, Linear, PixelLinear]
