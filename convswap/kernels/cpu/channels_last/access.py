"""Loads and stores a vector of one pixel's channels as floats, whatever their element."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.codegen.kernel import KernelBuilder
from convswap.codegen.values import ROUNDER, Index, Integers, Pointer, Vector
from convswap.ir.quantization import LARGEST_BYTE
from convswap.ir.types import CHANNEL_MULTIPLE, ValueType
from convswap.kernels.cpu.generated import Floats, pad_axis


def per_channel(values: Tensor, multiple: int = CHANNEL_MULTIPLE) -> Floats:
    """As a constant from which whole vectors can be loaded."""
    return pad_axis(values.detach().to("cpu", torch.float32).numpy(), 0, multiple)


@dataclass(frozen=True)
class Access:
    """Bytes also need tables, with an entry for each channel."""

    element: torch.dtype
    gains: Pointer | None = None
    zeros: Pointer | None = None
    steps: Pointer | None = None

    @classmethod
    def carried(cls, b: KernelBuilder, type_: ValueType) -> Access:
        if (rounding := type_.quantization) is None:
            return cls(type_.element)
        tables = (rounding.gain, rounding.zero, 1 / rounding.gain)
        return cls(type_.element, *(b.carry(per_channel(table)) for table in tables))

    def load(self, pixel: Pointer, channel: Index) -> Vector:
        value = load_stored(pixel + channel, self.element)
        if self.zeros is None or self.steps is None:
            return value
        return (value - (self.zeros + channel).load()) * (self.steps + channel).load()

    def store(self, pixel: Pointer, channel: Index, value: Vector) -> None:
        if self.gains is not None and self.zeros is not None:
            value = value * (self.gains + channel).load() + (self.zeros + channel).load()
        store_rounded(pixel + channel, self.element, value)


def load_stored(address: Pointer, element: torch.dtype) -> Vector:
    """The numbers that are stored, so 0 to 255 for bytes."""
    if element == torch.float32:
        return address.load()
    words = address.load_integers(address.builder.lanes, 8 * element.itemsize).resized(32)
    return words.to_floats() if element == torch.uint8 else (words << 16).as_floats()


def store_rounded(address: Pointer, element: torch.dtype, value: Vector) -> None:
    if element == torch.float32:
        address.store(value)
    elif element == torch.uint8:
        address.store_integers(nearest_bytes(value).resized(8))
    else:
        address.store_integers(((value.bits() + 0x8000) >> 16).resized(16))


def nearest_bytes(value: Vector) -> Integers:
    """In the low byte of each lane. NaN gives 0."""
    b = value.builder
    clamped = b.select(value.compare("ogt", 0.0), value, b.splat(0.0)).at_most(LARGEST_BYTE)
    return (clamped + ROUNDER).bits()
