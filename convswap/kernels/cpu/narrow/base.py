"""What the narrow implementations have in common."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.codegen.dot import Dot, dot_for
from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.ir.narrow import NarrowLayer
from convswap.ir.plan import Tiling
from convswap.ir.quantization import LARGEST_BYTE, QUAD, QuantizedLayer
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.generated import Native, conv_builder, within_memory_bound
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
