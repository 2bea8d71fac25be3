"""Layers that multiply operands narrower than float32, and sum them in 32 bits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.filters import Phases
from convswap.support.comparing import LAYER_TOLERANCE
from convswap.support.errors import InputError


class Precision(NamedTuple):
    """A row of the table below: one kind of narrow operand."""

    element: torch.dtype  # in which a layer takes its input
    # Whether it needs each channel's range, from calibration data. Otherwise it is a cast.
    calibrated: bool
    tolerance: float  # of a kernel against torch on the same rounded operands


# Winograd rounds transformed half-precision operands, and so rounds differently from torch.
PRECISIONS = {
    "int8": Precision(torch.uint8, calibrated=True, tolerance=LAYER_TOLERANCE),
    "bfloat16": Precision(torch.bfloat16, calibrated=False, tolerance=2**-6),
    "float16": Precision(torch.float16, calibrated=False, tolerance=2**-9),
}


class NarrowLayer(ABC):
    """All that such a layer needs beside its float weights."""

    element: torch.dtype  # in which it takes its input
    input: Quantization | None  # for bytes, what they stand for
    phases: Phases | None
    # Whether the maps from here to the next narrow layers stay float32, as bfloat16 spoils them.
    wide_maps: bool
    # Whether it runs on a library's half-precision kernels, as on CUDA. Its result is then narrow
    # too, and every map keeps torch's layout.
    planar: bool = False

    @property
    def precision(self) -> str:
        return next(name for name, row in PRECISIONS.items() if row.element == self.element)

    @abstractmethod
    def round_input(self, x: Tensor, axis: int = 1) -> Tensor:
        """`x` as the layer sees it. `axis` has its channels."""

    def round_weight(self, weight: Tensor) -> Tensor:
        return weight


@dataclass(frozen=True, eq=False)
class HalfLayer(NarrowLayer):
    """Its weights stay float32 in the model, and are rounded after any norm is folded into them."""

    element: torch.dtype = torch.bfloat16
    phases: Phases | None = None
    wide_maps: bool = False
    planar: bool = False

    input = None

    def round_input(self, x: Tensor, axis: int = 1) -> Tensor:
        return x.to(self.element).to(x.dtype)

    def round_weight(self, weight: Tensor) -> Tensor:
        return self.round_input(weight)


# What an int8 layer computes, whichever kernel runs it:
#
#     u[c] = clamp(round(x[c] * gain[c]) + zero[c], 0, 255)
#     y[o] = bias[o] + step[o] * sum over c, taps of q[o, c, tap] * (u[c] - zero[c])
#
# The model holds ordinary float32 weights `q * step[o] * gain[c]`, so it also runs without kernels.
# The integers `q` are read back from those, even after a norm has been folded into them.
#
# What the clamp cuts off is counted for each image, as its *clipping*: the squared error that it is
# expected to cause in the model's outputs, as a share of what is allowed. At 1 the result is unfit.

LARGEST_BYTE, LARGEST_WEIGHT = 255, 127
QUAD = 4  # neighbouring channels, which one instruction multiplies and adds
# 255 times this fits in 16 bits, so weights of one sign that sum to no more cannot saturate.
SUM_BOUND = 128
RUNS = (16, 8, 4, 2, 1)
CLIPPING_LIMIT = 2**30  # what an image's integer counter holds for a clipping of 1
_OFF_GRID = 1e-3  # of a step; folding a norm in float32 moves a weight by about 1e-5
# So that a value which no 32-bit integer holds is unfit in any channel.
_LEAST_SENSITIVITY = 2.0**-60
# Where no sensitivity was measured, a map may exceed its ranges by this root mean square, in steps.
_UNMEASURED_EXCESS = 32


@dataclass(frozen=True, eq=False)
class Quantization:
    """How each channel of a value maps to bytes. Both are float32, and `zero` is a whole number."""

    gain: Tensor
    zero: Tensor
    # For each channel, the clipping of a value that lies one step outside the range.
    sensitivity: Tensor | None = None
    # One value with this much clipping is unfit by itself, as its error falls on few outputs.
    most_clipping: float = 1.0

    def __post_init__(self) -> None:
        gain, zero = self.gain, self.zero
        if gain.dim() != 1 or gain.shape != zero.shape:
            raise InputError("a quantisation needs one gain and one zero for each channel")
        whole = zero.round().clamp(0, LARGEST_BYTE)
        if not (gain.isfinite().all() and (gain > 0).all() and torch.equal(zero, whole)):
            raise InputError("a quantisation's gains must be positive, and its zeros bytes")
        measured = torch.zeros_like(gain) if self.sensitivity is None else self.sensitivity
        if measured.shape != gain.shape or not (measured >= 0).all() or not self.most_clipping > 0:
            raise InputError("a quantisation needs a sensitivity from 0 up for each channel")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Quantization):
            return NotImplemented
        return torch.equal(self.gain, other.gain) and torch.equal(self.zero, other.zero)

    def __hash__(self) -> int:
        return len(self.gain)

    def __getitem__(self, channels: slice | Tensor) -> Quantization:
        measured = None if self.sensitivity is None else self.sensitivity[channels]
        return Quantization(self.gain[channels], self.zero[channels], measured, self.most_clipping)

    def shared_with(self, other: Quantization) -> Quantization:
        """For bytes that two layers read, so that clipping them harms both."""
        if self.sensitivity is None or other.sensitivity is None:
            return self
        return replace(self, sensitivity=self.sensitivity + other.sensitivity)

    def sensitivity_on(self, pixels: int) -> Tensor:
        """Measured, or else assumed for a map of this size. One pixel is too few to judge by."""
        measured = self.sensitivity
        if measured is None:
            share = (pixels > 1) / (_UNMEASURED_EXCESS**2 * pixels * len(self.gain))
            measured = torch.full_like(self.gain, share)
        return measured.clamp(_LEAST_SENSITIVITY, 1 / _LEAST_SENSITIVITY)

    def clipping(self, x: Tensor) -> Tensor:
        """For each image of a batch of maps."""
        gain, zero = self._along(x, 1)
        steps = torch.addcmul(zero, x, gain)
        excess = steps - steps.clamp(0, LARGEST_BYTE)
        each = excess.square_() * self.sensitivity_on(x[0, 0].numel())[:, None, None]
        return each.where(each < self.most_clipping, 1).sum((1, 2, 3))

    def encode(self, x: Tensor, axis: int = 1) -> Tensor:
        """The bytes, in the dtype of `x`. NaN becomes 0, as the lowest values do."""
        gain, zero = self._along(x, axis)
        return torch.addcmul(zero, x, gain).nan_to_num_(0).clamp_(0, LARGEST_BYTE).round_()

    def decode(self, whole: Tensor, axis: int = 1) -> Tensor:
        gain, zero = self._along(whole, axis)
        return (whole - zero).div_(gain)

    def round(self, x: Tensor, axis: int = 1) -> Tensor:
        """`x` as an int8 layer sees it."""
        gain, zero = self._along(x, axis)
        return self.encode(x, axis).sub_(zero).div_(gain)

    def round_unclipped(self, x: Tensor, axis: int = 1) -> Tensor:
        """For float32 arithmetic, which has no need to clamp."""
        gain, zero = self._along(x, axis)
        return self.decode(torch.addcmul(zero, x, gain).round_(), axis)

    def _along(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        shape = (-1, *[1] * (x.dim() - 1 - axis % x.dim()))
        return self.gain.to(x).view(shape), self.zero.to(x).view(shape)


@dataclass(frozen=True, eq=False)
class QuantizedLayer(NarrowLayer):
    """All that an int8 layer needs beside its float weights, which it takes as `to_filters`."""

    input: Quantization
    peaks: Tensor  # for each output channel, the largest magnitude among its integers
    phases: Phases | None = None
    wide_maps: bool = False

    element = torch.uint8

    def round_input(self, x: Tensor, axis: int = 1) -> Tensor:
        return self.input.round(x, axis)

    def weight_gains(self, shape: tuple[int, ...]) -> Tensor:
        """The gain of the input that each weight meets, as (outputs, inputs of a group, 1)."""
        outputs, group_inputs = shape[:2]
        groups, rest = divmod(len(self.input.gain), group_inputs)
        if rest or not groups or outputs % groups or self.peaks.shape != (outputs,):
            raise InputError(f"the quantisation is not for a weight of shape {tuple(shape)}")
        return self.input.gain.view(groups, -1, 1).repeat_interleave(outputs // groups, 0)

    def integers(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`q` as int8 in the shape of `weight`, and `step`. Refuses weights that have moved."""
        if (weight.dtype, weight.device) != (self.input.gain.dtype, self.input.gain.device):
            raise InputError("its weights have been converted or moved since it was quantised")
        plain = weight.detach().reshape(*weight.shape[:2], -1) / self.weight_gains(weight.shape)
        lowest, highest = plain.flatten(1).aminmax(dim=1)
        step = torch.maximum(highest, -lowest) / self.peaks.clamp(1, LARGEST_WEIGHT)
        plain /= step.where(step > 0, 1)[:, None, None]
        whole = plain.round()
        if not plain.sub_(whole).abs_().max() <= _OFF_GRID:
            raise InputError("its weights have changed since it was quantised")
        return whole.to(torch.int8).view(weight.shape), step


def in_quads(weight: Tensor, channels: int = QUAD) -> Tensor:
    """(outputs, inputs, taps...) as [output][tap and quad][channel], the order of every kernel."""
    by_tap = weight.reshape(*weight.shape[:2], -1).mT
    return F.pad(by_tap, (0, -weight.shape[1] % channels)).reshape(len(weight), -1, channels)


def longest_run(quads: Tensor) -> int:
    """How many quads in a row can be summed in 16 bits for any input, or 0 if not even one can.

    Without a dot-product instruction, a quad's first pair goes to one 16-bit sum and its second to
    another. Runs start at multiples of their length.
    """
    longest = 0
    sums = torch.stack([quads.clamp(min=0), quads.clamp(max=0).neg()]).to(torch.int16)
    sums = sums[..., 0::2] + sums[..., 1::2]
    for run in reversed(RUNS):
        if sums.max() > SUM_BOUND:
            break
        longest, sums = run, F.pad(sums, (0, 0, 0, sums.shape[2] % 2))
        sums = sums[:, :, 0::2] + sums[:, :, 1::2]
    return longest
