"""`F.max_pool2d` and `F.avg_pool2d`, undilated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.ir.quantization import Quantization
from convswap.ir.spec import ConvSpec, Pair, Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu import pooling
from convswap.kernels.cpu.channels_last import pooling as channels_last
from convswap.ops.base import Chain, Example, Operation, pair
from convswap.support.errors import InputError

# The kernel unrolls across a window and keeps several whole windows in scratch.
_LARGEST_WINDOW = 64
_WINDOW = {"kernel_size": None, "stride": None, "padding": 0}


@dataclass(frozen=True)
class Pool(Operation):
    kind: str  # "max" or "avg"
    window: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    spellings = ("max_pool2d", "avg_pool2d")

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if chain.name == "max_pool2d":
            given = chain.unary(**_WINDOW, dilation=1, ceil_mode=False, return_indices=False)
            if given is None or pair(given["dilation"]) != (1, 1):
                return None
        else:
            rest = {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}
            given = chain.unary(**_WINDOW, **rest)
            if given is None or given["divisor_override"] is not None:
                return None
        window, padding = pair(given["kernel_size"]), pair(given["padding"])
        stride = pair(given["stride"]) if given["stride"] else window
        if window is None or stride is None or padding is None:
            return None
        edges = bool(given["ceil_mode"]), bool(given.get("count_include_pad", True))
        return cls(chain.read(chain.args[0]), chain.name[:3], window, stride, padding, *edges)

    def out_shape(self, *shapes: Shape) -> Shape:
        batch, channels, height, width = shapes[0]
        return batch, channels, self._extent(height, 0), self._extent(width, 1)

    def _extent(self, size: int, axis: int) -> int:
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

    def decline(self, shapes: Sequence[ImageShape]) -> str | None:
        large = max(*self.window, *self.stride) > _LARGEST_WINDOW
        return f"its window or stride is above {_LARGEST_WINDOW}" if large else None

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        channels, height, width = inputs[0].shape
        # With ceil_mode, the last window can reach beyond the padding.
        bottom, right = (
            max((count - 1) * self.stride[i] + self.window[i] - size - self.padding[i], 0)
            for i, (size, count) in enumerate(zip((height, width), output.shape[1:], strict=True))
        )
        padding = (self.padding[0], bottom, self.padding[1], right)
        spec = ConvSpec(1, channels, channels, (height, width), self.window, self.stride, padding)
        if self.kind == "max":
            if output.channels_last:
                return channels_last.largest(spec, inputs[0], output, target)
            return pooling.largest(spec, target)
        shares = [self._shares(axis, size) for axis, size in enumerate((height, width))]
        if output.channels_last:
            return channels_last.average(spec, shares, inputs[0], output, target)
        return pooling.average(spec, shares, target)

    def _shares(self, axis: int, size: int) -> NDArray[np.float32]:
        """One over the number of pixels that each window averages along `axis`."""
        starts = np.arange(self._extent(size, axis)) * self.stride[axis] - self.padding[axis]
        margin = self.padding[axis] if self.count_include_pad else 0
        pixels = np.minimum(starts + self.window[axis], size + margin) - np.maximum(starts, -margin)
        return (1 / np.maximum(pixels, 1)).astype(np.float32)

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization] | None:
        return [result] if self.kind == "max" else None

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return math.prod(self.window) <= channels_last.MOST_TAPS

    @classmethod
    def examples(cls) -> list[Example]:
        windows = [((3, 3), (2, 2), (1, 1)), ((2, 2), (2, 2), (1, 0)), ((1, 5), (3, 1), (0, 2))]
        return [
            (cls((0,), kind, *window, ceil_mode, not ceil_mode), [(2, 19, 10, 13)])
            for kind, window, ceil_mode in itertools.product(("max", "avg"), windows, (False, True))
        ]


OPERATORS = [Pool]
