"""What the narrow implementations share: operands, blocks of products, and the epilogue."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from convswap.backends.cpu.codegen.builder import Builder, Variable
from convswap.backends.cpu.codegen.dot import Dot, MultiplyAdd, dot_for, widened
from convswap.backends.cpu.codegen.kernel import KernelBuilder, PackedKernel
from convswap.backends.cpu.codegen.memory import CACHE_LINE, ceil_div
from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Index, Int, Integers, Pointer, Vector
from convswap.backends.cpu.kernels.access import Bytes, load_stored, per_channel, store_floats
from convswap.backends.cpu.kernels.generated import Native, check_workspace, conv_builder, pad_axis
from convswap.ir.plan import Tiling
from convswap.ir.precision import LARGEST_BYTE, QuantizedLayer
from convswap.ir.spec import ConvSpec
from convswap.ir.types import CHANNEL_MULTIPLE
from convswap.support.errors import InputError


class Operands:
    """`y[o] = bias[o] + step[o] * (start[o] + the sum of weights[o] times the staged inputs)`"""

    def __init__(self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, flip: int) -> None:
        assert spec.narrow is not None
        self.spec, self.rounding = spec, spec.narrow.layer
        self.element_bytes = self.rounding.element.itemsize
        self.weights, self.step = weight, weight.new_ones(len(weight))  # `stored` rounds floats
        self.bias = torch.zeros_like(self.step) if bias is None else bias
        self.start = torch.zeros_like(self.step).long()
        self.largest_sum = 0  # of integers, for any input, with `start`
        if isinstance(self.rounding, QuantizedLayer):
            self.weights, self.step = self.rounding.integers(weight)
            taps = self.weights.flatten(2).float()
            by_input = taps.sum(2).view(spec.groups, -1, taps.shape[1])
            zeros = (self.rounding.input.zero - flip).view(spec.groups, -1, 1)
            self.start = -(by_input.double() @ zeros.double()).flatten().long()
            magnitudes = torch.linalg.vector_norm(taps.flatten(1), 1, 1)
            self.largest_sum = LARGEST_BYTE * int(magnitudes.max())
        if self.largest_sum >= 2**31:
            raise InputError("its sums could exceed 32 bits")

    def stored(self, weights: Tensor) -> Tensor:
        """As integers with the bits that the kernel multiplies."""
        return weights.bfloat16().view(torch.int16) if weights.is_floating_point() else weights


class NarrowNative(Native):
    """The code depends on the integers too, so it is generated and packed in one go."""

    operands = ("int8",)

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.dot = dot_for(target, *self.operands)
        self.element_bytes = 1 if self.operands == ("int8",) else 2

    @abstractmethod
    def generate(self, b: KernelBuilder, layer: Operands, tiling: Tiling) -> None: ...

    def build(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling
    ) -> PackedKernel:
        b = conv_builder(spec, self.target)
        self.generate(b, Operands(spec, weight, bias, self.flip), tiling)
        packed = b.packed(overwrites=1 if spec.residual else None)
        check_workspace(packed.kernel)
        return packed

    @property
    def flip(self) -> int:
        return self.dot.flip


class Chunks:
    """Output channels in `count` chunks, each `width` wide."""

    def __init__(self, channels: int, vectors: int, lanes: int) -> None:
        self.vectors, self.width = vectors, vectors * lanes
        self.count = ceil_div(channels, self.width)
        self._last_vectors = ceil_div(channels - (self.count - 1) * self.width, lanes)

    def vectors_in(self, b: Builder, chunk: Int) -> Iterator[int]:
        """A branch for the whole chunks, and one for a shorter last one."""
        last = self._last_vectors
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
def sums_of_run(sums: Sums, dot: Dot) -> Iterator[Sums]:
    """What one run of steps adds to: `sums`, or 16-bit sums that join them at the run's end."""
    if dot.sum_width == 32:
        yield sums
        return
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


class Epilogue:
    """Its tables are padded to chunks of `width` channels. Sums come `scale` times too large."""

    def __init__(self, b: KernelBuilder, layer: Operands, width: int, scale: int = 1) -> None:
        self._b, self._spec, self._width = b, layer.spec, width
        self._starts = b.carry(pad_axis((layer.start * scale).numpy().astype(np.int32), 0, width))
        self._low = self._high = self._gains = self._zeros = None
        self._of_floats = layer.rounding.input is None
        step, bias, rounding = layer.step / scale, layer.bias, b.output_type.quantization
        limits, rectified = layer.spec.activation.limits, False
        # Clamping commutes with scaling, so one multiply-add can do for both scales.
        self._folded = rounding is not None and limits is not None and not layer.spec.residual
        if rounding and limits and self._folded:
            step, bias = step * rounding.gain, bias * rounding.gain + rounding.zero
            low, high = (limit * rounding.gain + rounding.zero for limit in limits)
            # Storing bytes then clamps as the activation would. Float sums may be NaN.
            rectified = not low.any() and not self._of_floats
            self._low = self._table(low) if low.isfinite().any() and not rectified else None
            self._high = self._table(high) if high.isfinite().any() else None
        elif rounding:
            self._gains, self._zeros = self._table(rounding.gain), self._table(rounding.zero)
        self._steps, self._biases = self._table(step), self._table(bias)
        self._bytes = rounding and Bytes(b, rounding, b.output_type.pixels, rectified)

    def _table(self, values: Tensor) -> Pointer:
        return self._b.carry(per_channel(values, math.lcm(self._width, CHANNEL_MULTIPLE)))

    def start(self, channel: Index) -> Integers:
        """What sums begin with, which takes the inputs' zeros out."""
        return (self._starts + channel).load_integers(self._b.lanes, 32)

    def prefetch(self, pixel: Index, channel: Index) -> None:
        """Pixels count through the whole batch."""
        b = self._b
        for position in range(1, len(b.input_types) + 1):
            type_ = (*b.input_types, b.output_type)[position]
            for at in range(0, self._width, 64 // type_.element.itemsize):
                (b.input(position, 0) + (pixel * type_.pitch + channel + at)).prefetch()

    def store(self, pixel: Index, channel: Index, sums: Sequence[Integers]) -> None:
        """`sums` are neighbouring vectors of channels, all of which exist."""
        b = self._b
        values = b.in_step(
            lambda v: self._finish(pixel, channel + v * b.lanes, sums[v]), range(len(sums))
        )
        output = b.output(0) + (pixel * b.output_type.pitch + channel)
        if self._bytes:
            self._bytes.store(output, channel, values)
        else:
            store_floats(output, b.output_type.element, values, natively=self._of_floats)

    def _finish(self, pixel: Index, channel: Index, sums: Integers) -> Vector:
        y = sums.as_floats() if self._of_floats else sums.to_floats()
        if self._folded or not self._of_floats:
            y *= (self._steps + channel).load()
        y += (self._biases + channel).load()
        if self._spec.residual:
            residual = self._b.input_types[1]
            address = self._b.input(1, 0) + (pixel * residual.pitch + channel)
            assert residual.element != torch.uint8
            y += load_stored(address, residual.element)
        if self._gains is not None and self._zeros is not None:
            y = self._spec.activation.emit_for_bytes(y)
            y = y * (self._gains + channel).load() + (self._zeros + channel).load()
        elif not self._folded:
            y = self._spec.activation.emit(y)
        if self._low is not None:
            y = y.at_least((self._low + channel).load())
        return y if self._high is None else y.at_most((self._high + channel).load())
