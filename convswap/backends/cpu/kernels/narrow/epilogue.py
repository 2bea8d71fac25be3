"""From a pixel's sums to its stored output: scale, bias, residual, activation, rounding."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from convswap.backends.cpu.codegen.kernel import KernelBuilder
from convswap.backends.cpu.codegen.values import Index, Integers, Pointer, Vector
from convswap.backends.cpu.kernels.access import Bytes, load_stored, per_channel, store_floats
from convswap.backends.cpu.kernels.generated import pad_axis
from convswap.backends.cpu.kernels.narrow.base import Operands
from convswap.ir.types import CHANNEL_MULTIPLE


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
