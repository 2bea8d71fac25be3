"""Pooling over windows, and reductions over whole axes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from convswap.ir.ops.base import Chain, Example, Operation, pair
from convswap.ir.precision import Quantization
from convswap.ir.spec import Pair, Shape
from convswap.ir.types import ImageShape
from convswap.support.errors import InputError

_MOST_CHANNELS_LAST_TAPS = 256  # a kernel unrolls them
_WINDOW = {"kernel_size": None, "stride": None, "padding": 0}
POOL_ARGUMENTS: dict[str, dict[str, object]] = {
    "max": {**_WINDOW, "dilation": 1, "ceil_mode": False, "return_indices": False},
    "avg": {**_WINDOW, "ceil_mode": False, "count_include_pad": True},
}


@dataclass(frozen=True)
class Pool(Operation):
    kind: str  # "max" or "avg"
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    names = ("max_pool2d", "avg_pool2d")

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        given = chain.unary(**POOL_ARGUMENTS[chain.name[:3]], divisor_override=None)
        if not given or given["divisor_override"] or pair(given.get("dilation", 1)) != (1, 1):
            return None
        window, padding = pair(given["kernel_size"]), pair(given["padding"])
        stride = pair(given["stride"]) if given["stride"] else window
        if window is None or stride is None or padding is None:
            return None
        edges = bool(given["ceil_mode"]), bool(given.get("count_include_pad", True))
        return cls(chain.read(chain.args[0]), chain.name[:3], window, stride, padding, *edges)

    def out_shape(self, *shapes: Shape) -> Shape:
        batch, channels, height, width = shapes[0]
        return batch, channels, self.extent(height, 0), self.extent(width, 1)

    def extent(self, size: int, axis: int) -> int:
        window, stride, padding = self.window[axis], self.stride[axis], self.padding[axis]
        if min(window, stride) < 1 or not 0 <= padding <= window // 2:
            raise InputError(f"invalid pooling window: {self}")
        slack = stride - 1 if self.ceil_mode else 0
        extent = (size + 2 * padding - window + slack) // stride + 1
        if (extent - 1) * stride >= size + padding:
            extent -= 1  # torch drops a last window that starts in the padding
        if extent < 1:
            raise InputError(f"a pooling window of {window} does not fit in {size} pixels")
        return extent

    def __call__(self, *inputs: Tensor) -> Tensor:
        window = (self.window, self.stride, self.padding)
        if self.kind == "max":
            return F.max_pool2d(inputs[0], *window, ceil_mode=self.ceil_mode)
        return F.avg_pool2d(inputs[0], *window, self.ceil_mode, self.count_include_pad)

    def shares(self, axis: int, size: int) -> NDArray[np.float32]:
        """One over the number of pixels that each window averages along `axis`."""
        starts = np.arange(self.extent(size, axis)) * self.stride[axis] - self.padding[axis]
        margin = self.padding[axis] if self.count_include_pad else 0
        pixels = np.minimum(starts + self.window[axis], size + margin) - np.maximum(starts, -margin)
        return (1 / np.maximum(pixels, 1)).astype(np.float32)

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization] | None:
        return [result] if self.kind == "max" else None

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return math.prod(self.window) <= _MOST_CHANNELS_LAST_TAPS

    @classmethod
    def examples(cls) -> list[Example]:
        windows = [((3, 3), (2, 2), (1, 1)), ((2, 2), (2, 2), (1, 0)), ((1, 5), (3, 1), (0, 2))]
        return [
            (cls((0,), kind, *window, ceil_mode, not ceil_mode), [(2, 19, 10, 13)])
            for kind, window, ceil_mode in itertools.product(("max", "avg"), windows, (False, True))
        ]


# By the names of torch's methods.
REDUCTIONS = ("sum", "mean", "amax", "amin")


@dataclass(frozen=True)
class Reduce(Operation):
    kind: str = "mean"
    axes: tuple[int, ...] = (2, 3)

    names = ("map_reduce",)

    def out_shape(self, *shapes: Shape) -> Shape:
        channels, height, width = (
            1 if axis in self.axes else shapes[0][axis] for axis in (1, 2, 3)
        )
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        return getattr(inputs[0], self.kind)(self.axes, keepdim=True)

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return (self.kind, self.axes) == ("mean", (2, 3))

    @classmethod
    def examples(cls) -> list[Example]:
        return [
            (cls((0,)), [(2, 19, 9, 11)]),
            (cls((0,)), [(1, 70, 40, 41)]),
            (cls((0,), "amax", (1,)), [(2, 19, 9, 11)]),
            (cls((0,), "amin", (3,)), [(2, 3, 9, 11)]),
            (cls((0,), "sum", (1, 2)), [(2, 19, 9, 11)]),
        ]


OPERATORS = [Pool, Reduce]
