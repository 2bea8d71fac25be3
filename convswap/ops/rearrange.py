"""Reshapes, permutations and channel shuffles. Those that keep the order cost no copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.quantization import Quantization
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu import strided
from convswap.ops.base import Chain, Example, Operation, all_ints
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Rearrange(Operation):
    """`image.reshape(split).permute(order).reshape(shape)`. Each shape may hold one -1."""

    shape: tuple[int, ...]
    split: tuple[int, ...] = (-1,)
    order: tuple[int, ...] = (0,)

    spellings = ("map_rearrange",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, batches, *sizes = chain.args
        if not (chain.is_map(source) and all(map(chain.share_batch, batches))):
            return None
        return chain.sized(chain.read(source), cls, *sizes)

    def out_shape(self, *shapes: Shape) -> Shape:
        _completed(self.split, shapes[0][1:])
        channels, height, width = _completed(self.shape, shapes[0][1:])
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        (x,), order = inputs, (axis + 1 for axis in self.order)
        return x.reshape(len(x), *self.split).permute(0, *order).reshape(len(x), *self.shape)

    def _axes(self, image: ImageShape) -> list[strided.Axis]:
        split = _completed(self.split, image)
        sizes, steps = (
            [each[i] for i in self.order] for each in (split, strided.dense_steps(split))
        )
        return [*map(strided.Axis, sizes, steps, strided.dense_steps(sizes))]

    def view_start(self, shape: ImageShape) -> int | None:
        return 0 if strided.is_one_run(self._axes(shape)) else None

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        b = KernelBuilder(target, inputs, output)
        strided.copy(b, self._axes(inputs[0].shape))
        return b.packed()

    def channel_sources(self, shapes: Sequence[ImageShape]) -> list[tuple[int, int]] | None:
        image, split = shapes[0], _completed(self.split, shapes[0])
        moved = max((i + 1 for i, axis in enumerate(self.order) if axis != i), default=0)
        planes, rest = divmod(math.prod(split[moved:]), math.prod(image[1:]))
        if rest or tuple(_completed(self.shape, image)) != image:
            return None
        channels = np.arange(image[0]).reshape(*split[:moved], planes)
        return [(0, c) for c in channels.transpose(*self.order[:moved], moved).ravel().tolist()]

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return (
            self.view_start(shapes[0]) == 0 and _completed(self.shape, shapes[0])[0] == shapes[0][0]
        )

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization]:
        return [result]

    @classmethod
    def examples(cls) -> list[Example]:
        return [
            (cls((0,), (-1, 1, 1)), [(2, 5, 3, 4)]),
            (cls((0,), (6, 5, 7), (2, 3, -1), (1, 0, 2)), [(2, 6, 5, 7)]),
            (cls((0,), (5, 7, 19), (19, -1), (1, 0)), [(2, 19, 5, 7)]),
            (cls((0,), (5, 7, 3), (3, -1), (1, 0)), [(2, 3, 5, 7)]),
            (cls((0,), (3, 5, 7), (-1, 3), (1, 0)), [(2, 5, 7, 3)]),
            (cls((0,), (12, 2, -1), (3, 2, 2, 19, 2), (0, 2, 4, 1, 3)), [(2, 3, 4, 38)]),
        ]


def _completed(sizes: Sequence[int], image: ImageShape) -> list[int]:
    total, known = math.prod(image), abs(math.prod(sizes))
    completed = [total // (known or 1) if size == -1 else size for size in sizes]
    if not all_ints(completed) or math.prod(completed) != total or min(completed) < 1:
        raise InputError(f"a view as {tuple(sizes)} does not fit one image of shape {image}")
    return completed


OPERATORS = [Rearrange]
