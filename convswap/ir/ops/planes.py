"""Operators that lay a map out for a 2-D convolution: padding, pixel shuffles and volumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.ops.base import Chain, Example, Operation, all_ints
from convswap.ir.precision import Quantization
from convswap.ir.spec import Padding, Pair, Shape
from convswap.ir.types import CHANNEL_MULTIPLE, ImageShape
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Pad(Operation):
    padding: Padding
    mode: str = "constant"
    value: float = 0.0

    names = ("pad",)

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        pad = padding_of(chain)
        return pad and replace(pad, inputs=chain.read(chain.args[0]))

    def out_shape(self, *shapes: Shape) -> Shape:
        (batch, channels, height, width), (top, bottom, left, right) = shapes[0], self.padding
        room = min(height - max(top, bottom), width - max(left, right))
        if (self.mode == "reflect" and room < 1) or (self.mode == "circular" and room < 0):
            raise InputError(f"a {height}x{width} map is too small for its {self.mode} padding")
        return batch, channels, top + height + bottom, left + width + right

    def __call__(self, *inputs: Tensor) -> Tensor:
        top, bottom, left, right = self.padding
        return F.pad(inputs[0], (left, right, top, bottom), self.mode, self.value or None)

    @classmethod
    def examples(cls) -> list[Example]:
        pads = [cls((0,), (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")]
        return [(pad, [(2, 3, 4, 19)]) for pad in (*pads, cls((0,), (2, 0, 1, 1), value=-1.5))]


def padding_of(chain: Chain) -> Pad | None:
    """The node as a `Pad` with no inputs yet, if it adds to height and width alone."""
    given = chain.unary(pad=None, mode="constant", value=None) if chain.name == "pad" else None
    if given is None or not all_ints(sides := given["pad"]):
        return None
    value = given["value"] or 0.0
    if min(sides, default=0) < 0 or any(sides[4:]) or not isinstance(value, int | float):
        return None
    left, right, top, bottom = (*sides, 0, 0, 0, 0)[:4]
    return Pad((), (top, bottom, left, right), given["mode"], float(value))


WIDEST_BLOCK = 16  # the kernel has a shuffle for each pair of a block's columns


@dataclass(frozen=True)
class PixelShuffle(Operation):
    block: Pair
    crop: Padding = (0, 0, 0, 0)

    names = ("map_pixel_shuffle",)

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

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        places = math.prod(self.block)
        return places <= WIDEST_BLOCK and shapes[0][0] % (places * CHANNEL_MULTIPLE) == 0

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


@dataclass(frozen=True)
class Restack(Operation):
    """Moves the planes of a volume, which a map holds one below the other.

    A 3-D convolution is a 2-D one whose channels are each input channel at each tap in depth, on
    planes with rows of zeros between them. This lays those out, and closes the gaps again.
    """

    depth: int
    height: int
    pitch: int  # rows from one plane to the next
    new_pitch: int
    # The window along the depth.
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    names = ("map_restack",)

    @property
    def new_depth(self) -> int:
        return windows(self.depth, self.taps, self.stride, self.padding, self.dilation)

    def out_shape(self, *shapes: Shape) -> Shape:
        batch, channels, rows, width = shapes[0]
        held = (self.depth - 1) * self.pitch + self.height <= rows
        if not (held and 0 < self.height <= min(self.pitch, self.new_pitch) and self.new_depth > 0):
            raise InputError(f"a volume of {self.depth} planes of {self.height} rows does not fit")
        return batch, channels * self.taps, self.new_depth * self.new_pitch, width

    def __call__(self, *inputs: Tensor) -> Tensor:
        planes = inputs[0].unfold(2, self.height, self.pitch)[:, :, : self.depth].mT
        padded = F.pad(planes, (0, 0, 0, self.new_pitch - self.height, self.padding, self.padding))
        taps = padded.unfold(2, (self.taps - 1) * self.dilation + 1, self.stride)
        return taps[..., :: self.dilation].movedim(-1, 2).flatten(3, 4).flatten(1, 2)

    @classmethod
    def examples(cls) -> list[Example]:
        settings = [(6, 3, 1, 1), (8, 2, 2, 3, 2), (5,)]
        return [(cls((0,), 4, 5, 7, *each), [(2, 3, 27, 9)]) for each in settings]


def windows(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1


OPERATORS = [Pad, PixelShuffle, Restack]
