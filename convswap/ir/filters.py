"""Any layer's weight as the filters of the 2-D convolution that runs it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Setting = int | Sequence[int]  # a stride or a dilation, as torch takes it


@dataclass(frozen=True)
class Phases:
    """A transposed convolution has a filter for each output channel and place in a stride."""

    stride: tuple[int, int]
    dilation: tuple[int, int]
    groups: int

    @classmethod
    def of(cls, rank: int, stride: Setting, dilation: Setting, groups: int) -> Phases:
        """From the settings of a layer whose weight has this rank."""
        return cls(_both_axes(stride, rank), _both_axes(dilation, rank), groups)

    def filter_shape(self, shape: Sequence[int]) -> tuple[int, int, int, int]:
        rows, columns = (
            (taps - 1) * apart // step + 1
            for taps, apart, step in zip(_kernel(shape), self.dilation, self.stride, strict=True)
        )
        outputs = shape[1] * self.groups * math.prod(self.stride)
        return outputs, shape[0] // self.groups, rows, columns

    def places(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each weight's filter, channel, row and column. They broadcast to a 4-D weight's shape."""
        _, channels, rows, columns = self.filter_shape(like.shape)
        sizes = (*like.shape[:2], *_kernel(like.shape))
        source, output, y, x = (
            torch.arange(size, device=like.device).view(-1, *[1] * (3 - axis))
            for axis, size in enumerate(sizes)
        )
        (down, across), y, x = self.stride, y * self.dilation[0], x * self.dilation[1]
        output = source // channels * like.shape[1] + output
        number = (output * down + y % down) * across + x % across
        return number, source % channels, rows - 1 - y // down, columns - 1 - x // across


def to_filters(weight: Tensor, phases: Phases | None = None) -> Tensor:
    """A sequence is one row, and a volume's taps in depth are further channels."""
    if weight.dim() == 5:
        return weight.flatten(1, 2)
    planar = weight.reshape(*weight.shape[:2], *_kernel(weight.shape))
    if phases is None:
        return planar
    filters = weight.new_zeros(phases.filter_shape(weight.shape))
    return filters.index_put_(phases.places(weight), planar)


def from_filters(filters: Tensor, like: Tensor, phases: Phases | None = None) -> Tensor:
    return (filters if phases is None else filters[phases.places(like)]).reshape(like.shape)


def _kernel(shape: Sequence[int]) -> Sequence[int]:
    return (1, 1, *shape[2:])[-2:]


def _both_axes(setting: Setting, rank: int) -> tuple[int, int]:
    sides = [setting] if isinstance(setting, int) else setting
    return 1 if rank == 3 else int(sides[0]), int(sides[-1])
