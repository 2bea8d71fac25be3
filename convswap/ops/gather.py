"""Some channels of channels-last maps, in any order.

No graph holds one. Lowering makes one from a run of concatenations, shuffles and slices.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from convswap.codegen.kernel import MAX_TENSORS, KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.quantization import Quantization
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu.channels_last import moving
from convswap.ops.base import Example, Operation

_MOST_CHANNELS = 2048  # they are unrolled


@dataclass(frozen=True)
class Gather(Operation):
    sources: tuple[tuple[int, int], ...] = field(repr=False)  # as `channel_sources` gives them

    @classmethod
    def of(cls, channels: Sequence[tuple[int, int]]) -> Gather | None:
        """From each channel's value and its channel there. None if no kernel takes so many."""
        inputs = tuple(dict.fromkeys(value for value, _ in channels))
        if len(inputs) >= MAX_TENSORS or len(channels) > _MOST_CHANNELS:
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

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        b = KernelBuilder(target, inputs, output)
        moving.gather(b, self.sources, self.matching_bytes(inputs, output))
        return b.packed()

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
