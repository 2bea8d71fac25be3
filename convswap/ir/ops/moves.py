"""Operators that only move values: concatenation, slices, reshapes and permutations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from convswap.ir.ops.base import Chain, Example, Operation, all_ints
from convswap.ir.precision import Quantization
from convswap.ir.spec import Shape
from convswap.ir.types import CHANNEL_MULTIPLE, ImageShape
from convswap.support.errors import InputError

_MOST_GATHERED_CHANNELS, _MOST_GATHERED_INPUTS = 2048, 2  # a kernel unrolls them


class Axis(NamedTuple):
    """One loop of a strided copy."""

    size: int
    source_step: int
    result_step: int


def dense_steps(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements in the same order. There is at least one."""
    kept: list[Axis] = []
    for axis in (each for each in axes if each.size > 1):
        if kept and kept[-1][1:] == (axis.size * axis.source_step, axis.size * axis.result_step):
            axis = axis._replace(size=kept.pop().size * axis.size)
        kept.append(axis)
    return kept or [Axis(1, 1, 1)]


def is_one_run(axes: Iterable[Axis]) -> bool:
    return [axis[1:] for axis in merged(axes)] == [(1, 1)]


@dataclass(frozen=True)
class Concat(Operation):
    names = ("cat",)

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


@dataclass(frozen=True)
class Gather(Operation):
    """Some channels of channels-last maps, in any order.

    No graph holds one. `Dataflow` makes one from a run of concatenations, shuffles and slices.
    """

    sources: tuple[tuple[int, int], ...] = field(repr=False)  # as `channel_sources` gives them

    @classmethod
    def of(cls, channels: Sequence[tuple[int, int]]) -> Gather | None:
        """From each channel's value and its channel there. None if no kernel takes so many."""
        inputs = tuple(dict.fromkeys(value for value, _ in channels))
        if len(inputs) > _MOST_GATHERED_INPUTS or len(channels) > _MOST_GATHERED_CHANNELS:
            return None
        return cls(inputs, tuple((inputs.index(value), channel) for value, channel in channels))

    def origin(self, channel: int) -> tuple[int, int]:
        """The value that a channel comes from, and its channel there."""
        position, source = self.sources[channel]
        return self.inputs[position], source

    def out_shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], len(self.sources), *shapes[0][2:])

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, 1)[:, self._in_joined([x.shape[1:] for x in inputs])]

    def _in_joined(self, shapes: Sequence[ImageShape]) -> list[int]:
        """The sources, as channels of the inputs side by side."""
        starts = [0, *itertools.accumulate(shape[0] for shape in shapes)]
        return [starts[position] + channel for position, channel in self.sources]

    def input_quantizations(
        self, result: Quantization, shapes: Sequence[ImageShape]
    ) -> list[Quantization] | None:
        counts = [shape[0] for shape in shapes]
        sources, order = torch.tensor(self._in_joined(shapes), device="cpu").sort()
        once_each = sources.tolist() == list(range(sum(counts)))
        return [result[part] for part in order.split(counts)] if once_each else None

    @classmethod
    def examples(cls) -> list[Example]:
        return []  # it has no planar form, and tests of its own


@dataclass(frozen=True)
class Join(Operation):
    axis: int

    names = ("map_join",)
    arity = 2

    def out_shape(self, *shapes: Shape) -> Shape:
        if len({(*shape[: self.axis], *shape[self.axis + 1 :]) for shape in shapes}) != 1:
            raise InputError(f"cannot concatenate shapes {shapes} along axis {self.axis}")
        (batch, channels, height, width), more = shapes[0], shapes[1][self.axis]
        return batch, channels, height + more * (self.axis == 2), width + more * (self.axis == 3)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, self.axis)

    @classmethod
    def examples(cls) -> list[Example]:
        return [
            (cls((0, 1), 2), [(2, 3, 2, 5), (2, 3, 7, 5)]),
            (cls((0, 1), 3), [(2, 3, 2, 37), (2, 3, 2, 1)]),
        ]


@dataclass(frozen=True)
class Rearrange(Operation):
    """`image.reshape(split).permute(order).reshape(shape)`. Each shape may hold one -1."""

    shape: tuple[int, ...]
    split: tuple[int, ...] = (-1,)
    order: tuple[int, ...] = (0,)

    names = ("map_rearrange",)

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

    def axes(self, image: ImageShape) -> list[Axis]:
        split = _completed(self.split, image)
        sizes, steps = ([each[i] for i in self.order] for each in (split, dense_steps(split)))
        return [*map(Axis, sizes, steps, dense_steps(sizes))]

    def view_start(self, shape: ImageShape) -> int | None:
        return 0 if is_one_run(self.axes(shape)) else None

    def channel_sources(self, shapes: Sequence[ImageShape]) -> list[tuple[int, int]] | None:
        image, split = shapes[0], _completed(self.split, shapes[0])
        moved = max((i + 1 for i, axis in enumerate(self.order) if axis != i), default=0)
        planes, rest = divmod(math.prod(split[moved:]), math.prod(image[1:]))
        if rest or tuple(_completed(self.shape, image)) != image:
            return None
        channels = np.arange(image[0]).reshape(*split[:moved], planes)
        return [(0, c) for c in channels.transpose(*self.order[:moved], moved).ravel().tolist()]

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        same_channels = _completed(self.shape, shapes[0])[0] == shapes[0][0]
        return same_channels and self.view_start(shapes[0]) == 0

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


Bounds = tuple[int | None, int | None, int | None]  # of a Python slice
WHOLE: Bounds = (None, None, None)


@dataclass(frozen=True)
class Slice(Operation):
    channels: Bounds = WHOLE
    rows: Bounds = WHOLE
    columns: Bounds = WHOLE

    names = ("map_slice",)

    @property
    def _slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in (self.channels, self.rows, self.columns)]

    def _ranges(self, image: ImageShape) -> list[range]:
        return [range(size)[part] for size, part in zip(image, self._slices, strict=True)]

    def out_shape(self, *shapes: Shape) -> Shape:
        channels, height, width = map(len, self._ranges(shapes[0][1:]))
        if not channels * height * width:
            raise InputError(f"a slice of a map of shape {shapes[0]} is empty")
        return shapes[0][0], channels, height, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0][(slice(None), *self._slices)]

    def axes(self, image: ImageShape) -> tuple[list[Axis], int]:
        """With the element at which the part starts."""
        parts = [*zip(self._ranges(image), dense_steps(image), strict=True)]
        sizes, steps = [len(part) for part, _ in parts], [part.step * step for part, step in parts]
        start = sum(part.start * step for part, step in parts)
        return [*map(Axis, sizes, steps, dense_steps(sizes))], start

    def view_start(self, shape: ImageShape) -> int | None:
        axes, start = self.axes(shape)
        return start if is_one_run(axes) else None

    def channel_sources(self, shapes: Sequence[ImageShape]) -> list[tuple[int, int]] | None:
        channels, *rest = self._ranges(shapes[0])
        return [(0, c) for c in channels] if tuple(map(len, rest)) == shapes[0][1:] else None

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        channels = self._ranges(shapes[0])[0]
        aligned = channels.step == 1 and channels.start % CHANNEL_MULTIPLE == 0
        return aligned and self.channel_sources(shapes) is not None

    @classmethod
    def examples(cls) -> list[Example]:
        parts: list[dict[str, Bounds]] = [
            {"channels": (16, -1, None)},
            {"rows": (1, None, 2), "columns": (1, None, 2)},
            {"channels": (1, None, 2), "columns": (2, -1, None)},
            {"columns": (-1, None, None)},
            {"rows": (1, 3, None), "columns": (None, None, 6)},
        ]
        return [(cls((0,), **part), [(2, 21, 4, 39)]) for part in parts]


OPERATORS = [Concat, Join, Rearrange, Slice]
