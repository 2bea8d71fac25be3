"""Concatenation along channels. Each part is written where it belongs, so there is no kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.ir.quantization import Quantization
from convswap.ir.spec import Shape
from convswap.ir.types import CHANNEL_MULTIPLE, ImageShape
from convswap.ops.base import Chain, Example, Operation
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Concat(Operation):
    spellings = ("cat",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        given = chain.arguments(dim=0)
        if given is None or given["dim"] not in (1, -3):
            return None
        parts = chain.args[0]
        fits = all(chain.is_map(part) and chain.shape(part)[1] for part in parts)
        return cls(chain.read(*parts)) if fits else None

    def out_shape(self, *shapes: Shape) -> Shape:
        if len({(shape[0], shape[2:]) for shape in shapes}) != 1:
            raise InputError(f"cannot concatenate shapes {shapes} along channels")
        return (shapes[0][0], sum(shape[1] for shape in shapes), *shapes[0][2:])

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)

    def part_starts(self, shapes: Sequence[ImageShape]) -> list[int]:
        return [0, *itertools.accumulate(shape[0] for shape in shapes[:-1])]

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization]:
        starts = zip(self.part_starts(shapes), shapes, strict=True)
        return [result[start : start + shape[0]] for start, shape in starts]

    def channel_sources(self, shapes: Sequence[ImageShape]) -> list[tuple[int, int]]:
        return [(i, channel) for i, shape in enumerate(shapes) for channel in range(shape[0])]

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return all(shape[0] % CHANNEL_MULTIPLE == 0 for shape in shapes[:-1])

    @classmethod
    def examples(cls) -> list[Example]:
        return [(cls((0, 1, 0)), [(2, count, 3, 5), (2, 32, 3, 5)]) for count in (3, 16)]


OPERATORS = [Concat]
