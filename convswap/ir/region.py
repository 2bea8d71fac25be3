"""A region: the pure, shape-free part of a graph that the runtime can take over.

Values are numbered: a region's inputs first, then the result of each operation in order. Every
value is a 4-D floating-point tensor, and no operation changes one in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.spec import IDENTITY, Activation, ConvSpec, Padding, Pair, Shape
from convswap.support.errors import InputError

# Constants are derived on demand, so that the model's own tensors stay the only dense copy.
ConvWeights = Callable[[], tuple[Tensor, Tensor | None]]
ScaleAndShift = Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Conv:
    """A convolution with its epilogue. A second input is a residual of the output's shape."""

    inputs: tuple[int, ...]
    name: str
    weight_shape: Shape
    weights: ConvWeights = field(compare=False, repr=False)
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    padding_mode: str = "zeros"
    activation: Activation = IDENTITY
    # TensorFlow's SAME: `padding` is replaced by what makes the output ceil(input / stride).
    same_padding: bool = False

    def spec(self, shape: Shape, dtype: torch.dtype, device: str) -> ConvSpec:
        out_channels, group_channels, *kernel = self.weight_shape
        if shape[1] != group_channels * self.groups:
            raise InputError(
                f"{self.name} takes {group_channels * self.groups} channels, got {shape[1]}"
            )
        return ConvSpec(
            batch=shape[0],
            in_channels=shape[1],
            out_channels=out_channels,
            in_size=shape[2:],
            kernel=(kernel[0], kernel[1]),
            stride=self.stride,
            padding=self._same_padding(shape[2:]) if self.same_padding else self.padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
            dtype=dtype,
            device=device,
            residual=len(self.inputs) == 2,
            activation=self.activation,
        )

    def _same_padding(self, size: Pair) -> Padding:
        height, width = (
            max((kernel - 1) * dilation - (extent - 1) % stride, 0)
            for extent, kernel, stride, dilation in zip(
                size, self.weight_shape[2:], self.stride, self.dilation, strict=True
            )
        )
        return height // 2, height - height // 2, width // 2, width - width // 2

    def out_shape(self, shape: Shape, residual: Shape | None = None) -> Shape:
        out_shape = self.spec(shape, torch.float32, "cpu").out_shape
        if residual not in (None, out_shape):
            raise InputError(f"{self.name} gives {out_shape} but its residual is {residual}")
        return out_shape

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        spec = self.spec(shape_of(x), x.dtype, x.device.type)
        return spec.reference(x, *self.weights(), residual)


@dataclass(frozen=True)
class Pool:
    """`F.max_pool2d` or `F.avg_pool2d`, undilated."""

    inputs: tuple[int, ...]
    kind: str  # "max" or "avg"
    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    def out_shape(self, shape: Shape) -> Shape:
        return (shape[0], shape[1], self._extent(shape[2], 0), self._extent(shape[3], 1))

    def _extent(self, size: int, axis: int) -> int:
        kernel, stride, padding = self.kernel[axis], self.stride[axis], self.padding[axis]
        if min(kernel, stride) < 1 or not 0 <= padding <= kernel // 2:
            raise InputError(f"invalid pooling window: {self}")
        slack = stride - 1 if self.ceil_mode else 0
        extent = (size + 2 * padding - kernel + slack) // stride + 1
        if (extent - 1) * stride >= size + padding:
            extent -= 1  # torch drops a last window that starts in the padding
        if extent < 1:
            raise InputError(f"a pooling window of {kernel} does not fit in {size} pixels")
        return extent

    def __call__(self, x: Tensor) -> Tensor:
        window = (self.kernel, self.stride, self.padding)
        if self.kind == "max":
            return F.max_pool2d(x, *window, ceil_mode=self.ceil_mode)
        return F.avg_pool2d(x, *window, self.ceil_mode, self.count_include_pad)


@dataclass(frozen=True)
class GlobalMean:
    """The mean of each channel, as a 1x1 map."""

    inputs: tuple[int, ...]

    def out_shape(self, shape: Shape) -> Shape:
        return (shape[0], shape[1], 1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True)


@dataclass(frozen=True)
class Concat:
    """Concatenation along channels."""

    inputs: tuple[int, ...]

    def out_shape(self, *shapes: Shape) -> Shape:
        if len({(shape[0], shape[2:]) for shape in shapes}) != 1:
            raise InputError(f"cannot concatenate shapes {shapes} along channels")
        return (shapes[0][0], sum(shape[1] for shape in shapes), *shapes[0][2:])

    def __call__(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)


@dataclass(frozen=True)
class Combine:
    """`activation(a + b)` or `activation(a * b)`. Either side may be a 1x1 map."""

    inputs: tuple[int, ...]
    kind: str  # "add" or "mul"
    activation: Activation = IDENTITY

    def out_shape(self, a: Shape, b: Shape) -> Shape:
        if a[:2] != b[:2] or (a != b and (1, 1) not in (a[2:], b[2:])):
            raise InputError(f"cannot {self.kind} shapes {a} and {b}")
        return max(a, b)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.activation(a + b if self.kind == "add" else a * b)


@dataclass(frozen=True)
class Pointwise:
    """`activation(x * scale + shift)` per channel; only the activation without `affine`."""

    inputs: tuple[int, ...]
    activation: Activation = IDENTITY
    affine: ScaleAndShift | None = field(default=None, compare=False, repr=False)

    def out_shape(self, shape: Shape) -> Shape:
        if self.affine is not None and any(c.shape != shape[1:2] for c in self.affine()):
            raise InputError(f"a per-channel scale does not match {shape[1]} channels")
        return shape

    def __call__(self, x: Tensor) -> Tensor:
        if self.affine is None:
            return self.activation(x.clone() if self.activation == IDENTITY else x)
        scale, shift = self.affine()
        return self.activation(torch.addcmul(shift[:, None, None], x, scale[:, None, None]))


@dataclass(frozen=True)
class Linear:
    """`activation(F.linear(x.flatten(1), weight, bias))`, as a 1x1 map."""

    inputs: tuple[int, ...]
    weight_shape: Pair
    weights: ConvWeights = field(compare=False, repr=False)
    activation: Activation = IDENTITY

    def out_shape(self, shape: Shape) -> Shape:
        if math.prod(shape[1:]) != self.weight_shape[1]:
            raise InputError(f"a linear layer of {self.weight_shape[1]} inputs was given {shape}")
        return (shape[0], self.weight_shape[0], 1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.activation(F.linear(x.flatten(1), *self.weights()))[:, :, None, None]


Operation = Conv | Pool | GlobalMean | Concat | Combine | Pointwise | Linear


@dataclass(frozen=True)
class Region:
    """Operations in execution order, and the distinct results that leave the region."""

    input_count: int
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        for value, operation in enumerate(self.operations, self.input_count):
            if not all(0 <= source < value for source in operation.inputs):
                raise InputError(f"operation {value} reads a value that does not exist yet")
        results = range(self.input_count, self.input_count + len(self.operations))
        if len(set(self.outputs)) != len(self.outputs) or not set(self.outputs) <= set(results):
            raise InputError("a region's outputs must be distinct results of its operations")

    @property
    def convs(self) -> dict[int, Conv]:
        """The convolutions, by the value that each produces."""
        numbered = enumerate(self.operations, self.input_count)
        return {value: operation for value, operation in numbered if isinstance(operation, Conv)}

    def shapes(self, input_shapes: Sequence[Shape]) -> list[Shape]:
        """The shape of every value. Raises `InputError` where the inputs do not fit."""
        if len(input_shapes) != self.input_count:
            raise InputError(f"expected {self.input_count} inputs, got {len(input_shapes)}")
        shapes = list(input_shapes)
        for operation in self.operations:
            shapes.append(operation.out_shape(*(shapes[i] for i in operation.inputs)))
        return shapes

    def reference(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The outputs, in plain torch operations."""
        values = list(inputs)
        for operation in self.operations:
            values.append(operation(*(values[i] for i in operation.inputs)))
        return tuple(values[i] for i in self.outputs)


def shape_of(tensor: Tensor) -> Shape:
    batch, channels, height, width = tensor.shape
    return batch, channels, height, width
