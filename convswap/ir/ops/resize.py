"""`F.interpolate` in any 2-D mode, and adaptive average pooling, which is its `area` mode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from convswap.ir.ops.base import Chain, Example, Operation, pair
from convswap.ir.precision import Quantization
from convswap.ir.spec import Pair, Shape
from convswap.ir.types import ImageShape
from convswap.support.errors import InputError

INTERPOLATE_ARGUMENTS = {
    "size": None,
    "scale_factor": None,
    "mode": "nearest",
    "align_corners": None,
    "recompute_scale_factor": None,
    "antialias": False,
}
_MOST_CHANNELS_LAST_SHRINKAGE = 2


@dataclass(frozen=True)
class Resize(Operation):
    size: Pair | None = None
    scale: tuple[float, float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale: bool | None = None
    antialias: bool = False

    names = ("interpolate", "adaptive_avg_pool2d")

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if chain.name == "interpolate":
            given = chain.unary(**INTERPOLATE_ARGUMENTS)
        elif given := chain.unary(output_size=None):
            given = {"size": given["output_size"], "scale": None, "mode": "area"}
        if given is None:
            return None
        return chain.sized(chain.read(chain.args[0]), cls._as_called, *given.values())

    @classmethod
    def _as_called(cls, inputs: tuple[int, ...], size: Any, scale: Any, *rest: Any) -> Resize:
        if size is not None:
            if pair(size) is None:
                raise InputError(f"cannot resize to {size}")
            return cls(inputs, pair(size), None, *rest)
        down, across = scale if isinstance(scale, tuple | list) else (scale, scale)
        return cls(inputs, None, (float(down), float(across)), *rest)

    def extent(self, size: int, axis: int) -> int:
        return self.size[axis] if self.size else math.floor(size * (self.scale or (1, 1))[axis])

    def out_shape(self, *shapes: Shape) -> Shape:
        batch, channels, height, width = shapes[0]
        rows, columns = self.extent(height, 0), self.extent(width, 1)
        if min(rows, columns) < 1:
            raise InputError(f"a {height}x{width} map cannot be resized to {rows}x{columns}")
        return batch, channels, rows, columns

    def __call__(self, *inputs: Tensor) -> Tensor:
        options = (self.mode, self.align_corners, self.recompute_scale, self.antialias)
        return F.interpolate(inputs[0], self.size, self.scale, *options)

    def shrinkage(self, image: ImageShape) -> list[int]:
        return [math.ceil(size / self.extent(size, axis)) for axis, size in enumerate(image[1:])]

    def view_start(self, shape: ImageShape) -> int | None:
        """As in VGG, whose adaptive pool has nothing to do at the usual size."""
        return 0 if self.size == shape[1:] else None

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return max(self.shrinkage(shapes[0])) <= _MOST_CHANNELS_LAST_SHRINKAGE

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization] | None:
        picks = self.mode.startswith("nearest") or self.size == shapes[0][1:]
        return [result] if picks else None

    @classmethod
    def examples(cls) -> list[Example]:
        resizes = [
            cls((0,), scale=(2, 2)),
            cls((0,), (7, 5), mode="nearest-exact"),
            cls((0,), scale=(2.5, 1.7), mode="bilinear"),
            cls((0,), (150, 100), mode="bilinear", align_corners=True),
            cls((0,), (4, 9), mode="bicubic", antialias=True),
            cls((0,), (3, 6), mode="area"),
            cls((0,), (10, 21), mode="area"),
        ]
        return [(resize, [(2, 3, 10, 21)]) for resize in resizes]


OPERATORS = [Resize]
