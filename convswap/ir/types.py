"""The type of a value in a region: its shape, element, layout and quantisation."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from convswap.ir.precision import LARGEST_BYTE, Quantization

ImageShape = tuple[int, ...]  # of one image: channels, height, width

# A pixel's channels are padded to the widest vector, so that types are the same on every target.
CHANNEL_MULTIPLE = 16


@dataclass(frozen=True)
class ValueType:
    """Planar values are float32, as torch stores them. Those around int8 layers are channels-last.

    There, images follow each other with no gap, and the channels that pad a pixel hold anything.
    """

    shape: ImageShape
    element: torch.dtype = torch.float32  # or bfloat16, or uint8 with a quantisation
    pitch: int = 0  # if channels-last, the elements from one pixel to the next
    quantization: Quantization | None = field(default=None, repr=False)

    @classmethod
    def by_pixel(
        cls,
        shape: ImageShape,
        element: torch.dtype = torch.float32,
        quantization: Quantization | None = None,
    ) -> ValueType:
        """A channels-last type that is no part of a wider one."""
        return cls(shape, element, _padded(shape[0]), quantization)

    @property
    def channels_last(self) -> bool:
        return self.pitch > 0

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def padded_channels(self) -> int:
        """What a kernel may read or write of each pixel."""
        return min(_padded(self.shape[0]), self.pitch)

    @property
    def stored_shape(self) -> ImageShape:
        return (*self.shape[1:], self.pitch) if self.channels_last else self.shape

    @property
    def image_bytes(self) -> int:
        return math.prod(self.stored_shape) * self.element.itemsize

    @property
    def reach(self) -> int:
        """Bytes from the start of an image to the end of its last pixel."""
        return self.image_bytes - (self.pitch - self.padded_channels) * self.element.itemsize

    def channels(self, first: int, count: int) -> tuple[ValueType, int]:
        """Some of the channels where they lie, and the byte at which they start."""
        quantization = self.quantization and self.quantization[first : first + count]
        part = ValueType((count, *self.shape[1:]), self.element, self.pitch, quantization)
        return part, first * (1 if self.channels_last else self.pixels) * self.element.itemsize

    def encode(self, x: Tensor) -> Tensor:
        """A batch of ordinary maps, as kernels store it."""
        if not self.channels_last:
            return x
        rounded = (self.quantization.encode(x) if self.quantization else x).to(self.element)
        return F.pad(rounded.movedim(1, -1), (0, self.pitch - self.shape[0])).contiguous()

    def decode(self, stored: Tensor) -> Tensor:
        if not self.channels_last:
            return stored
        x = stored[..., : self.shape[0]].movedim(-1, 1).float()
        return self.quantization.decode(x) if self.quantization else x

    def rounded_towards(self, exact: Tensor, actual: Tensor) -> Tensor:
        """`exact`, moved towards `actual` as far as storing it in this type could move it."""
        if self.quantization:
            shape = (-1, *[1] * (exact.dim() - 2))
            gain, zero = self.quantization.gain.view(shape), self.quantization.zero.view(shape)
            exact, slack = exact.clamp(-zero / gain, (LARGEST_BYTE - zero) / gain), 0.5 / gain
        elif self.element == torch.bfloat16:
            slack = exact.abs() * (torch.finfo(self.element).eps / 2)
        else:
            return exact
        return exact + (actual - exact).clamp(-slack, slack).nan_to_num(0, 0, 0)


# What a caller's buffer may hold, and its type in C.
PORT_ELEMENTS = {
    torch.float32: "float",
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    **{getattr(torch, f"int{bits}"): f"int{bits}_t" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Port:
    """One of the dense buffers that an export takes or gives."""

    label: str  # the model's own name for it, which may be any text
    shape: tuple[int, ...]  # without the batch
    dtype: torch.dtype = torch.float32

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Copy(NamedTuple):
    """For each image, `result[to] = source[picks]`."""

    source_size: int
    source_dtype: torch.dtype
    picks: NDArray
    to: NDArray


def _padded(channels: int) -> int:
    return channels + -channels % CHANNEL_MULTIPLE
