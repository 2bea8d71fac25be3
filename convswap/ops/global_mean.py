"""The mean of each channel, as a 1x1 map."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.codegen.values import Value
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu.channels_last import pooling
from convswap.ops.base import Chain, Example, Operation, all_ints, pair

_SPATIAL = ({2, 3}, {-1, -2}, {2, -1}, {3, -2})


@dataclass(frozen=True)
class GlobalMean(Operation):
    spellings = ("adaptive_avg_pool2d", "mean")

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if chain.name == "mean":
            given = chain.unary(dim=None, keepdim=False)
            whole = given is not None and is_spatial(given["dim"])
        else:
            given = chain.unary(output_size=None)
            whole = given is not None and pair(given["output_size"]) == (1, 1)
        return cls(chain.read(chain.args[0])) if whole else None

    def out_shape(self, *shapes: Shape) -> Shape:
        return (*shapes[0][:2], 1, 1)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].mean((2, 3), keepdim=True)

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        if output.channels_last:
            return pooling.mean(inputs[0], output, target)
        channels, pixels = inputs[0].shape[0], inputs[0].pixels
        b = KernelBuilder(target, inputs, output)
        for item in b.share(b.batch * channels):
            image, channel = item.split(channels)
            plane = b.input(0, image) + channel * pixels
            # Summing in blocks keeps the rounding error small on large maps.
            block = b.lanes * max(math.isqrt(pixels // b.lanes), 16)
            total = b.variable(b.splat(0.0))
            for start in b.range(0, pixels, block):
                part = b.variable(b.splat(0.0))
                for x in b.range(start, b.min(start + block, pixels), b.lanes):
                    mask = b.mask(0, pixels - x) if pixels % b.lanes else None
                    part.value += (plane + x).load(mask)
                total.value += part.value
            mean = total.value.sum_lanes() / float(pixels)
            first = b.emit(Value, "float", f"extractelement {mean}, i32 0")
            b.do(f"store {first}, {b.output(image) + channel}")
        return PackedKernel(b.finish())

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return True

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0,)), [shape]) for shape in ((2, 19, 9, 11), (1, 70, 40, 41))]


def is_spatial(dims: Any) -> bool:
    return all_ints(dims) and set(dims) in _SPATIAL


OPERATORS = [GlobalMean]
