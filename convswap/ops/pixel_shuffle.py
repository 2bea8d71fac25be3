"""Spreads groups of channels over blocks of pixels. It also ends a transposed convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.quantization import Quantization
from convswap.ir.spec import Padding, Pair, Shape
from convswap.ir.types import CHANNEL_MULTIPLE, ImageShape, ValueType
from convswap.kernels.cpu.channels_last import moving
from convswap.kernels.cpu.lanes import pick
from convswap.ops.base import Chain, Example, Operation
from convswap.support.errors import InputError

_WIDEST_BLOCK = 16  # the kernel has a shuffle for each pair of a block's columns


@dataclass(frozen=True)
class PixelShuffle(Operation):
    block: Pair
    crop: Padding = (0, 0, 0, 0)

    spellings = ("map_pixel_shuffle",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, block, crop = chain.args
        return chain.sized(chain.read(source), cls, block, crop) if chain.is_map(source) else None

    def out_shape(self, *shapes: Shape) -> Shape:
        (batch, channels, height, width), (top, bottom, left, right) = shapes[0], self.crop
        height, width = height * self.block[0] - top - bottom, width * self.block[1] - left - right
        if channels % math.prod(self.block) or min(height, width) < 1:
            raise InputError(f"cannot spread a map of shape {shapes[0]} over {self.block} blocks")
        return batch, channels // math.prod(self.block), height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        top, bottom, left, right = self.crop
        blocks = inputs[0].unflatten(1, (-1, *self.block)).permute(0, 1, 4, 2, 5, 3)
        return blocks.flatten(4).flatten(2, 3)[:, :, top : -bottom or None, left : -right or None]

    def decline(self, shapes: Sequence[ImageShape]) -> str | None:
        return (
            f"its blocks are wider than {_WIDEST_BLOCK}" if self.block[1] > _WIDEST_BLOCK else None
        )

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        (_, height, width), (channels, rows, columns) = inputs[0].shape, output.shape
        (down, across), (top, _, left, _) = self.block, self.crop
        b = KernelBuilder(target, inputs, output)
        if output.channels_last:
            moving.spread(b, self.block, (top, left), self.matching_bytes(inputs, output))
            return b.packed()
        for item in b.share(b.batch * (channels * rows)):
            image, line = item.split(channels * rows)
            channel, out_y = b.integer(line).split(rows)
            y, phase = b.integer(out_y + top).split(down)
            first = b.input(0, image) + ((channel * down + phase) * (across * height) + y) * width
            result = b.output(image) + line * columns
            for x in b.range(0, width, b.lanes):
                exist = b.mask(0, width - x) if width % b.lanes else None
                planes = [(first + (i * height * width + x)).load(exist) for i in range(across)]
                for start in range(0, across * b.lanes, b.lanes):
                    places = [divmod(start + lane, across)[::-1] for lane in range(b.lanes)]
                    at = x * across + (start - left)
                    whole = width % b.lanes == 0 and columns == width * across
                    mask = None if whole else b.mask(-at, columns - at)
                    (result + at).store(pick(planes, places), mask)
        return b.packed()

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        places = math.prod(self.block)
        return places <= _WIDEST_BLOCK and shapes[0][0] % (places * CHANNEL_MULTIPLE) == 0

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization]:
        return [result[torch.arange(shapes[0][0], device="cpu") // math.prod(self.block)]]

    @classmethod
    def examples(cls) -> list[Example]:
        return [
            (cls((0,), (2, 2)), [(2, 12, 3, 16)]),
            (cls((0,), (2, 3), (1, 2, 2, 1)), [(2, 12, 4, 19)]),
            (cls((0,), (2, 2)), [(2, 128, 3, 2)]),
            (cls((0,), (2, 3), (1, 2, 2, 1)), [(2, 96, 4, 5)]),
        ]


OPERATORS = [PixelShuffle]
