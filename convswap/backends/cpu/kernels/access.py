"""Loads and stores a vector of one pixel's channels as floats, whatever their element."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.values import (
    ROUNDER,
    Flag,
    Index,
    Int,
    Integers,
    Pointer,
    Value,
    Vector,
)
from convswap.backends.cpu.kernels.generated import Floats, pad_axis
from convswap.ir.precision import CLIPPING_LIMIT, LARGEST_BYTE, Quantization
from convswap.ir.types import CHANNEL_MULTIPLE, ValueType

_ROUNDER_BITS = 0x4B400000


def per_channel(values: Tensor, multiple: int = CHANNEL_MULTIPLE) -> Floats:
    """As a constant from which whole vectors can be loaded."""
    return pad_axis(values.detach().to("cpu", torch.float32).numpy(), 0, multiple)


class Bytes:
    """Rounds numbers to bytes, and adds what it clips to each image's counter.

    A test of each register decides whether to count, so values within range cost next to nothing.
    With `rectified`, a number below 0 stands for 0, and none is NaN.
    """

    def __init__(
        self, b: KernelBuilder, rounding: Quantization, pixels: int, rectified: bool = False
    ) -> None:
        self._b, self._rectified, self._most = b, rectified, rounding.most_clipping
        self.sensitivities = b.carry(per_channel(rounding.sensitivity_on(pixels)))
        # With no counters nothing is outside, so that timing on arbitrary values takes no branch.
        self._counting = b.clipping_counters > 0

    def store(
        self,
        address: Pointer,
        channel: Index,
        values: Sequence[Vector],
        flip: int = 0,
        image: Index | None = None,
    ) -> None:
        """Side by side from `channel`. Nothing is counted for an `image` below 0.

        Without an `image`, the address is in the kernel's output.
        """
        b = self._b
        for start in _runs(len(values), 4):
            run, at = values[start], address + start.start * b.lanes
            packed, whole = _as_bytes(run)
            at.store_integers(packed ^ flip)
            table = self.sensitivities + (channel + start.start * b.lanes)
            self.count(run, whole, partial(_vector, table), address if image is None else image)

    def count(
        self,
        values: Sequence[Vector],
        whole: Sequence[Integers],
        sensitivity: Callable[[int], Vector],
        image: Index | Pointer,
    ) -> None:
        """`whole` are the nearest integers. An image may be given by an address in the output."""
        b = self._b
        with b.when(self._outside(values, whole), rarely=True):
            total = b.splat(0.0)
            for v, value in enumerate(values):
                kept = value if self._rectified else value.at_least(0.0)
                excess, weight = value - kept.at_most(LARGEST_BYTE), sensitivity(v)
                each = excess * weight * excess
                # The channels that pad a pixel have no sensitivity, and may hold NaN.
                unfit = each.compare("uge", self._most) & weight.compare("ogt", 0.0)
                total += b.select(unfit, b.splat(1.0), each.at_least_number(0.0))
            scaled = b.assign(f"extractelement {total.sum_lanes() * CLIPPING_LIMIT}, i32 0")
            amount = b.emit(Int, "i64", f"fptosi float {scaled} to i64")
            number = b.image_at(image) if isinstance(image, Pointer) else b.integer(image)
            with b.when(number >= 0):
                counter = b.clipping_counters.pointer("i64") + number
                b.assign(f"atomicrmw add {counter}, {amount} monotonic")

    def _outside(self, values: Sequence[Vector], whole: Sequence[Integers]) -> Flag:
        b = self._b
        if self._rectified:
            top = b.select(self._counting, b.splat(LARGEST_BYTE + 0.5), b.splat(math.inf))
            return functools.reduce(Vector.at_least, values).compare("ogt", top).any()
        high_bits = b.select(self._counting, b.zeros().filled(~LARGEST_BYTE), b.zeros())
        return (functools.reduce(operator.or_, whole) & high_bits).nonzero().any()


class Access:
    """For bytes, the kernel carries tables with an entry for each channel."""

    def __init__(self, b: KernelBuilder, type_: ValueType) -> None:
        self._element, self.bytes = type_.element, None
        if rounding := type_.quantization:
            tables = (rounding.gain, rounding.zero, 1 / rounding.gain)
            self.gains, self.zeros, self._steps = (b.carry(per_channel(each)) for each in tables)
            self.bytes = Bytes(b, rounding, type_.pixels)

    def load(self, pixel: Pointer, channel: Index) -> Vector:
        value = load_stored(pixel + channel, self._element)
        if self.bytes is None:
            return value
        return (value - (self.zeros + channel).load()) * (self._steps + channel).load()

    def store(self, pixel: Pointer, channel: Index, value: Vector) -> None:
        """Into the kernel's output."""
        if self.bytes is None:
            store_floats(pixel + channel, self._element, [value])
        else:
            scaled = value * (self.gains + channel).load() + (self.zeros + channel).load()
            self.bytes.store(pixel + channel, channel, [scaled])


def load_stored(address: Pointer, element: torch.dtype) -> Vector:
    """The numbers that are stored, so 0 to 255 for bytes."""
    if element == torch.float32:
        return address.load()
    words = address.load_integers(address.builder.lanes, 8 * element.itemsize).resized(32)
    return words.to_floats() if element == torch.uint8 else (words << 16).as_floats()


def store_floats(
    address: Pointer, element: torch.dtype, values: Sequence[Vector], *, natively: bool = False
) -> None:
    """Side by side, as float32 or bfloat16."""
    for start in _runs(len(values), 4 // element.itemsize):
        run, at = values[start], address + start.start * address.builder.lanes
        if element == torch.float32:
            at.store(run[0])
        else:
            at.store_integers(as_bfloat16(run, natively=natively))


def as_bfloat16(values: Sequence[Vector], *, natively: bool) -> Integers:
    """Of one or two vectors. Unless `natively`, ties round alike on every processor.

    Without the instruction, a NaN whose top 16 bits of fraction are all set would become 0.
    """
    b, count = values[0].builder, len(values) * values[0].builder.lanes
    if not (natively and b.target.has_bfloat16):
        halves = [(value.bits() + 0x8000).regrouped(16) for value in values]
        return halves[0].shuffle(range(1, 2 * count, 2), halves[-1])
    name = f"llvm.x86.avx512bf16.cvtne{'2' * (len(values) - 1)}ps2bf16.512"
    rounded = b.call(Value, f"<{count} x bfloat>", name, *reversed(values))
    return rounded.cast("bitcast", Integers, f"<{count} x i16>")


def plain_nan(value: Vector) -> Vector:
    """For values from outside, whose NaN may have any bits."""
    b = value.builder
    return b.select(value.compare("uno", value), b.splat(math.nan), value)


def _vector(table: Pointer, number: int) -> Vector:
    return (table + number * table.builder.lanes).load()


def _runs(count: int, most: int) -> Iterator[slice]:
    """Powers of two, since narrow elements are cheapest to store a whole register at a time."""
    start = 0
    while start < count:
        length = min(most, 1 << (count - start).bit_length() - 1)
        yield slice(start, start + length)
        start += length


def _as_bytes(values: Sequence[Vector]) -> tuple[Integers, list[Integers]]:
    """Of one, two or four vectors, with their nearest integers. From 2**31 up, bytes are 0."""
    b, whole = values[0].builder, list(map(nearest_integers, values))
    pack_words = b.target.x86_intrinsic("sse2.packssdw.128", "avx2.packssdw", "avx512.packssdw.512")
    pack_bytes = b.target.x86_intrinsic("sse2.packuswb.128", "avx2.packuswb", "avx512.packuswb.512")
    if pack_words is None or pack_bytes is None or (len(values), b.lanes) == (1, 16):
        parts = [clamped_to_bytes(each).resized(8) for each in whole]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [low.shuffle(range(2 * low.count), high) for low, high in pairs]
        return parts[0], whole
    four = whole * (4 // len(values))
    words = [b.call(Integers, b.zeros(16).type, pack_words, *four[i : i + 2]) for i in (0, 2)]
    packed = b.call(Integers, b.zeros(8).type, pack_bytes, *words)
    # Packing works within each 128 bits, which interleaves the vectors four channels at a time.
    order = [4 * block + v for v in range(len(values)) for block in range(b.lanes // 4)]
    return packed.regrouped(32).shuffle(order).regrouped(8), whole


def nearest_integers(value: Vector) -> Integers:
    """Exact among bytes. NaN gives a negative number, and anything else outside gives no byte."""
    b = value.builder
    name = b.target.x86_intrinsic("sse2.cvtps2dq", "avx.cvt.ps2dq.256", "avx512.mask.cvtps2dq.512")
    if name is None:
        return (value.at_least_number(-1.0) + ROUNDER).bits() - _ROUNDER_BITS
    every_lane = (b.zeros(), "i16 -1", "i32 4") if b.lanes == 16 else ()
    return b.call(Integers, b.zeros().type, name, value, *every_lane)


def clamped_to_bytes(whole: Integers) -> Integers:
    return whole.intrinsic("smax", 0).intrinsic("smin", LARGEST_BYTE)
