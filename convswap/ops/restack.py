"""Moves the planes of a volume, which a map holds one below the other.

A 3-D convolution is a 2-D one whose channels are each input channel at each tap in depth, on planes
with rows of zeros between them. This lays those out, and closes the gaps again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.codegen.target import Target
from convswap.ir.spec import Shape
from convswap.ir.types import ValueType
from convswap.ops.base import Chain, Example, Operation
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Restack(Operation):
    depth: int
    height: int
    pitch: int  # rows from one plane to the next
    new_pitch: int
    # The window along the depth.
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    spellings = ("map_restack",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, *sizes = chain.args
        return chain.sized(chain.read(source), cls, *sizes) if chain.is_map(source) else None

    @property
    def _new_depth(self) -> int:
        return windows(self.depth, self.taps, self.stride, self.padding, self.dilation)

    def out_shape(self, *shapes: Shape) -> Shape:
        batch, channels, rows, width = shapes[0]
        held = (self.depth - 1) * self.pitch + self.height <= rows
        if not (
            held and 0 < self.height <= min(self.pitch, self.new_pitch) and self._new_depth > 0
        ):
            raise InputError(f"a volume of {self.depth} planes of {self.height} rows does not fit")
        return batch, channels * self.taps, self._new_depth * self.new_pitch, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        planes = inputs[0].unfold(2, self.height, self.pitch)[:, :, : self.depth].mT
        padded = F.pad(planes, (0, 0, 0, self.new_pitch - self.height, self.padding, self.padding))
        taps = padded.unfold(2, (self.taps - 1) * self.dilation + 1, self.stride)
        return taps[..., :: self.dilation].movedim(-1, 2).flatten(3, 4).flatten(1, 2)

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        (_, rows, width), planes = inputs[0].shape, output.shape[0] * self._new_depth
        floats, room = self.height * width, self.new_pitch * width
        b = KernelBuilder(target, inputs, output)
        for item in b.share(b.batch * planes):
            image, plane = item.split(planes)
            new_channel, new_z = b.integer(plane).split(self._new_depth)
            channel, tap = new_channel.split(self.taps)
            z = b.integer(new_z * self.stride + tap * self.dilation - self.padding)
            source = b.input(0, image) + (channel * rows + z * self.pitch) * width
            result = b.output(image) + plane * room
            copied = b.select(z.within(self.depth), b.integer(floats), b.integer(0))
            for x in b.range(0, room, b.lanes):
                for whole in b.either(x + b.lanes <= copied):
                    values = (source + x).load(None if whole else b.mask(0, copied - x))
                    (result + x).store(values, None if whole else b.mask(0, room - x))
        return b.packed()

    @classmethod
    def examples(cls) -> list[Example]:
        settings = [(6, 3, 1, 1), (8, 2, 2, 3, 2), (5,)]
        return [(cls((0,), 4, 5, 7, *each), [(2, 3, 27, 9)]) for each in settings]


def windows(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1


OPERATORS = [Restack]
