"""`F.interpolate` in any 2-D mode, and adaptive average pooling, which is its `area` mode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.quantization import Quantization
from convswap.ir.spec import Pair, Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu import resampling
from convswap.ops.base import Chain, Example, Operation, pair
from convswap.support.errors import InputError

INTERPOLATE_ARGUMENTS = {
    "size": None,
    "scale_factor": None,
    "mode": "nearest",
    "align_corners": None,
    "recompute_scale_factor": None,
    "antialias": False,
}
# `_taps` relies on how far each of these reaches. Lanczos, for one, reaches further.
_MODES = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
_MOST_SHRINKAGE = 32  # taps are unrolled
_MOST_CHANNELS_LAST_SHRINKAGE = 2


@dataclass(frozen=True)
class Resize(Operation):
    size: Pair | None = None
    scale: tuple[float, float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale: bool | None = None
    antialias: bool = False

    spellings = ("interpolate", "adaptive_avg_pool2d")

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if chain.name == "interpolate":
            given = chain.unary(**INTERPOLATE_ARGUMENTS)
        elif given := chain.unary(output_size=None):
            given = {"size": given["output_size"], "scale": None, "mode": "area"}
        if given is None:
            return None
        return chain.sized(chain.read(chain.args[0]), cls._as_spelt, *given.values())

    @classmethod
    def _as_spelt(cls, inputs: tuple[int, ...], size: Any, scale: Any, *rest: Any) -> Resize:
        if size is not None:
            if pair(size) is None:
                raise InputError(f"cannot resize to {size}")
            return cls(inputs, pair(size), None, *rest)
        down, across = scale if isinstance(scale, tuple | list) else (scale, scale)
        return cls(inputs, None, (float(down), float(across)), *rest)

    def _extent(self, size: int, axis: int) -> int:
        return self.size[axis] if self.size else math.floor(size * (self.scale or (1, 1))[axis])

    def out_shape(self, *shapes: Shape) -> Shape:
        batch, channels, height, width = shapes[0]
        rows, columns = self._extent(height, 0), self._extent(width, 1)
        if min(rows, columns) < 1:
            raise InputError(f"a {height}x{width} map cannot be resized to {rows}x{columns}")
        return batch, channels, rows, columns

    def __call__(self, *inputs: Tensor) -> Tensor:
        options = (self.mode, self.align_corners, self.recompute_scale, self.antialias)
        return F.interpolate(inputs[0], self.size, self.scale, *options)

    def _shrinkage(self, image: ImageShape) -> list[int]:
        return [math.ceil(size / self._extent(size, axis)) for axis, size in enumerate(image[1:])]

    def decline(self, shapes: Sequence[ImageShape]) -> str | None:
        if self.mode not in _MODES:
            return f"there is no kernel for the mode {self.mode!r}"
        if max(self._shrinkage(shapes[0])) > _MOST_SHRINKAGE:
            return f"it shrinks more than {_MOST_SHRINKAGE} times"
        for axis, (size, scale) in enumerate(zip(shapes[0][1:], self.scale or (1, 1), strict=True)):
            if scale != 1 and self._extent(size, axis) == size:
                return "torch's own kernels differ on a scale that leaves a size as it is"
        return None

    def view_start(self, shape: ImageShape) -> int | None:
        """As in VGG, whose adaptive pool has nothing to do at the usual size."""
        return 0 if self.size == shape[1:] else None

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        b = KernelBuilder(target, inputs, output)
        read_off = self._picks if self.mode.startswith("nearest") else self._taps
        taps = (read_off(inputs[0].shape, axis) for axis in (0, 1))
        (resampling.channels_last if output.channels_last else resampling.planar)(b, *taps)
        return b.packed()

    def _picks(self, image: ImageShape, axis: int) -> resampling.Taps:
        """Read off a whole map, as its size decides which of torch's kernels rounds positions."""
        positions = torch.arange(image[axis + 1], dtype=torch.float32, device="cpu")
        numbered = (positions if axis else positions[:, None]).expand(1, 1, *image[1:])
        picks = self(numbered.contiguous())[0, 0].select(1 - axis, 0)[None]
        return resampling.Taps(picks.int().numpy(), np.ones(picks.shape, np.float32))

    def _taps(self, image: ImageShape, axis: int) -> resampling.Taps:
        """Read off what torch does to combs, so that every mode rounds positions as it does there.

        The teeth are too far apart for any output to meet two. One set of combs gives each weight.
        Another, whose teeth are as high as their number, then tells which tooth it was.
        """
        # An antialiased cubic spans four steps, and aligned corners can make a step twice as long.
        steps = 8 if self.align_corners and self.antialias else 4
        size, period = image[axis + 1], steps * self._shrinkage(image)[axis] + 2
        positions = torch.arange(size, device="cpu")
        teeth = (positions % period == torch.arange(period, device="cpu")[:, None]).float()
        combs = torch.stack([teeth, teeth * (positions // period)])[:, :, None].expand(
            -1, -1, 2, -1
        )
        along_rows = replace(
            self,
            size=self.size and (2, self.size[axis]),
            scale=self.scale and (1, self.scale[axis]),
        )
        weights, numbered = along_rows(combs.contiguous())[:, :, 0]
        used, comb = (weights != 0).sort(dim=0, descending=True, stable=True)
        count = int(used.sum(0).max())
        used, comb = used[:count], comb[:count]
        weights = weights.gather(0, comb)
        sources = (numbered.gather(0, comb) / weights).nan_to_num(0).round().int() * period + comb
        # A weight of 0 would turn infinity into NaN, so spare taps share the first one's weight.
        sources = sources.where(used, sources[:1]).clamp(0, size - 1)
        for tap in range(1, count):
            weights[0] = weights[0].where(used[tap], weights[0] / 2)
            weights[tap] = weights[tap].where(used[tap], weights[0])
        return resampling.Taps(sources.int().contiguous().numpy(), weights.contiguous().numpy())

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return max(self._shrinkage(shapes[0])) <= _MOST_CHANNELS_LAST_SHRINKAGE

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
