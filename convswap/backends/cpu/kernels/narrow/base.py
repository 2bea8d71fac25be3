"""What the narrow implementations share: operands, chunks of channels, and blocks of products."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.backends.cpu.codegen.builder import Builder, Variable
from convswap.backends.cpu.codegen.dot import Dot, MultiplyAdd, dot_for, widened
from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import CACHE_LINE, ceil_div
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Int, Integers, Pointer
from convswap.backends.cpu.kernels.generated import (
    Native,
    conv_builder,
    pad_axis,
    within_memory_bound,
)
from convswap.ir.plan import Tiling
from convswap.ir.precision import NarrowLayer
from convswap.ir.quantization import LARGEST_BYTE, QUAD, QuantizedLayer
from convswap.ir.spec import ConvSpec
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Operands:
    """`y[o] = bias[o] + step[o] * (start[o] + the sum of weights[o] times the staged inputs)`"""

    spec: ConvSpec
    rounding: NarrowLayer
    weights: Tensor  # int8, or float32 that `stored` rounds
    step: Tensor
    bias: Tensor
    start: Tensor
    largest_sum: int = 0  # of integers, for any input, with `start`

    @property
    def element_bytes(self) -> int:
        return self.rounding.element.itemsize

    @property
    def per_word(self) -> int:
        return QUAD // self.element_bytes

    def stored(self, weights: Tensor) -> Tensor:
        """As integers with the bits that the kernel multiplies."""
        return weights.bfloat16().view(torch.int16) if weights.is_floating_point() else weights

    @classmethod
    def of(cls, spec: ConvSpec, weight: Tensor, bias: Tensor | None, flip: int) -> Operands:
        assert spec.narrow is not None
        rounding, ones = spec.narrow.layer, weight.new_ones(len(weight))
        bias = torch.zeros_like(ones) if bias is None else bias
        if not isinstance(rounding, QuantizedLayer):
            return cls(spec, rounding, weight, ones, bias, torch.zeros_like(ones).long())
        weights, step = rounding.integers(weight)
        by_input = weights.flatten(2).float().sum(2).view(spec.groups, -1, weights.shape[1])
        zeros = (rounding.input.zero - flip).view(spec.groups, -1, 1)
        start = -(by_input.double() @ zeros.double()).flatten().long()
        largest = LARGEST_BYTE * int(
            torch.linalg.vector_norm(weights.flatten(1).float(), 1, 1).max()
        )
        if largest >= 2**31:
            raise InputError("its sums could exceed 32 bits")
        return cls(spec, rounding, weights, step, bias, start, largest)


class NarrowNative(Native):
    """The code depends on the integers too, so it is generated and packed in one go."""

    operands = ("int8",)

    @abstractmethod
    def generate(self, b: KernelBuilder, layer: Operands, tiling: Tiling) -> None: ...

    def build(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling
    ) -> PackedKernel:
        b = conv_builder(spec, self.target)
        self.generate(b, Operands.of(spec, weight, bias, self.flip), tiling)
        packed = b.packed(overwrites=1 if spec.residual else None)
        within_memory_bound(packed.kernel)
        return packed

    @property
    def dot(self) -> Dot:
        return dot_for(self.target, *self.operands)

    @property
    def flip(self) -> int:
        return self.dot.flip

    @property
    def element_bytes(self) -> int:
        return 1 if self.operands == ("int8",) else 2


@dataclass(frozen=True)
class Chunks:
    channels: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> int:
        return ceil_div(self.channels, self.width)

    def vectors_in(self, b: Builder, chunk: Int) -> Iterator[int]:
        """A branch for the whole chunks, and one for a shorter last one."""
        last = ceil_div(self.channels - (self.count - 1) * self.width, self.lanes)
        for whole in b.either(last == self.vectors or (self.count > 1 and chunk < self.count - 1)):
            yield self.vectors if whole else last

    def interleave(self, words: NDArray) -> NDArray:
        """[output][step][part of a 32-bit word] as [chunk][step][output][part]."""
        whole = np.ascontiguousarray(pad_axis(words, 0, self.width)).view(np.int32)
        return np.ascontiguousarray(whole.reshape(self.count, self.width, -1).transpose(0, 2, 1))


class Lookahead:
    """Prefetches the next weights evenly, while several passes go over the present ones."""

    def __init__(self, b: Builder, upcoming: Pointer, passes: int) -> None:
        self._next, self._passes = b.variable(upcoming.of("i8")), passes

    def advance(self, used_bytes: int) -> None:
        share = ceil_div(used_bytes, self._passes)
        for line in range(0, share, CACHE_LINE):
            (self._next.value + line).prefetch(level=2)
        self._next.value += share


Sums = Sequence[Sequence[Variable[Integers]]]  # [pixel or tile][vector of output channels]
_SMALL_BLOCK = 10


def add_products(
    sums: Sums, words: Sequence[Pointer], weights: Pointer, dot: Dot, multiply_add: MultiplyAdd
) -> None:
    """sums[i][v] += the word at words[i] times weights[v]. Weights with no register reload."""
    b, vectors = weights.builder, len(sums[0])
    addresses = [weights.of("i32") + v * b.lanes for v in range(vectors)]
    room = b.target.registers - dot.spare_registers - len(sums) * vectors
    held = [address.load_integers(b.lanes, 32) for address in addresses[: max(room, 0)]]
    for address, totals in zip(words, sums, strict=True):
        word = address.broadcast_word()
        reloaded = [each.load_integers(b.lanes, 32, afresh=True) for each in addresses[len(held) :]]
        for total, weight in zip(totals, held + reloaded, strict=True):
            total.value = multiply_add(total.value, word, weight).settled()


@contextlib.contextmanager
def narrow_sums(sums: Sums) -> Iterator[Sums]:
    """16-bit sums for one run of steps, which are added to `sums` at its end."""
    b = sums[0][0].value.builder
    narrow = [[b.variable(b.zeros(16)) for _ in totals] for totals in sums]
    yield narrow
    for totals, parts in zip(sums, narrow, strict=True):
        for total, part in zip(totals, parts, strict=True):
            total.value += widened(part.value)


def unrolling(sums: Sums, steps: int) -> int:
    """A divisor of `steps`. A large block gains little from it."""
    if len(sums) * len(sums[0]) <= _SMALL_BLOCK:
        return math.gcd(steps, 4)
    return math.gcd(steps, 2) if sums[0][0].value.builder.target.issue_bound else 1


def block_length(count: int, vectors: int, most: int, target: Target, dot: Dot) -> int:
    """How many of `count` pixels or tiles to take together, so that least is wasted."""
    # x86 can multiply straight from memory, though that may be issued as two instructions.
    held = vectors - (vectors > 2 and target.x86 and not target.issue_bound)
    most = max(min((target.registers - dot.spare_registers - held) // vectors, most, count), 1)
    return best_length(count, most)


def best_length(count: int, most: int) -> int:
    """Loading a block's weights counts as half a pixel more."""
    return min(range(most, 0, -1), key=lambda length: ceil_div(count, length) * (length + 0.5))
