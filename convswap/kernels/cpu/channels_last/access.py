"""Loads and stores a vector of one pixel's channels as floats, whatever their element."""

from __future__ import annotations

from collections.abc import Sequence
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


def store_rounded(address: Pointer, element: torch.dtype, *values: Vector, flip: int = 0) -> None:
    """Side by side. Narrow elements are cheapest to store a whole register at a time."""
    lanes, most = address.builder.lanes, 4 // element.itemsize
    while values:
        count = min(most, 1 << len(values).bit_length() - 1)
        if element == torch.float32:
            address.store(values[0])
        elif element == torch.uint8:
            address.store_integers(_as_bytes(values[:count]) ^ flip)
        else:
            halves = [(value.bits() + 0x8000).regrouped(16) for value in values[:count]]
            address.store_integers(halves[0].shuffle(range(1, 2 * count * lanes, 2), halves[-1]))
        address, values = address + count * lanes, values[count:]


def _as_bytes(values: Sequence[Vector]) -> Integers:
    """Of one, two or four vectors."""
    b = values[0].builder
    pack_words = b.target.x86_intrinsic("sse2.packssdw.128", "avx2.packssdw", "avx512.packssdw.512")
    pack_bytes = b.target.x86_intrinsic("sse2.packuswb.128", "avx2.packuswb", "avx512.packuswb.512")
    if pack_words is None or pack_bytes is None or (len(values), b.lanes) == (1, 16):
        parts = [nearest_bytes(value).resized(8) for value in values]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [low.shuffle(range(2 * low.count), high) for low, high in pairs]
        return parts[0]
    # NaN converts to the lowest integer, and packing saturates that to 0 like any negative one.
    whole = [_nearest_on_x86(value.at_most(LARGEST_BYTE)) for value in values] * (4 // len(values))
    words = [b.call(Integers, b.zeros(16).type, pack_words, *whole[i : i + 2]) for i in (0, 2)]
    packed = b.call(Integers, b.zeros(8).type, pack_bytes, *words)
    # Packing works within each 128 bits, which interleaves the vectors four channels at a time.
    order = [4 * block + v for v in range(len(values)) for block in range(b.lanes // 4)]
    return packed.regrouped(32).shuffle(order).regrouped(8)


def _nearest_on_x86(value: Vector) -> Integers:
    b = value.builder
    name = b.target.x86_intrinsic("sse2.cvtps2dq", "avx.cvt.ps2dq.256", "avx512.mask.cvtps2dq.512")
    every_lane = (b.zeros(), "i16 -1", "i32 4") if b.lanes == 16 else ()
    return b.call(Integers, b.zeros().type, str(name), value, *every_lane)


def nearest_bytes(value: Vector) -> Integers:
    """In the low byte of each lane. NaN gives 0."""
    b = value.builder
    clamped = b.select(value.compare("ogt", 0.0), value, b.splat(0.0)).at_most(LARGEST_BYTE)
    return (clamped + ROUNDER).bits()
