"""What the int8 implementations have in common."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.codegen.dot import dot_for
from convswap.codegen.kernel import KernelBuilder, PackedKernel
from convswap.ir.plan import Tiling
from convswap.ir.quantization import LARGEST_BYTE, QuantizedLayer
from convswap.ir.spec import ConvSpec
from convswap.kernels.cpu.generated import Native, conv_builder, within_memory_bound
from convswap.support.errors import InputError


@dataclass(frozen=True)
class IntegerLayer:
    """`y[o] = bias[o] + step[o] * (start[o] + the sum of weights[o] times the staged bytes)`"""

    spec: ConvSpec
    rounding: QuantizedLayer
    weights: Tensor
    step: Tensor
    bias: Tensor
    start: Tensor
    largest_sum: int  # for any input, with `start`

    @classmethod
    def of(cls, spec: ConvSpec, weight: Tensor, bias: Tensor | None, flip: int) -> IntegerLayer:
        assert spec.int8 is not None
        rounding = spec.int8.layer
        weights, step = rounding.integers(weight)
        by_input = weights.flatten(2).float().sum(2).view(spec.groups, -1, weights.shape[1])
        zeros = (rounding.input.zero - flip).view(spec.groups, -1, 1)
        start = -(by_input.double() @ zeros.double()).flatten().long()
        largest = LARGEST_BYTE * int(
            torch.linalg.vector_norm(weights.flatten(1).float(), 1, 1).max()
        )
        if largest >= 2**31:
            raise InputError("its sums could exceed 32 bits")
        bias = torch.zeros_like(step) if bias is None else bias
        return cls(spec, rounding, weights, step, bias, start, largest)


class Int8Native(Native):
    """The code depends on the integers too, so it is generated and packed in one go."""

    takes_floats, takes_int8 = False, True

    @abstractmethod
    def generate(self, b: KernelBuilder, layer: IntegerLayer, tiling: Tiling) -> None: ...

    def build(
        self, spec: ConvSpec, weight: Tensor, bias: Tensor | None, tiling: Tiling
    ) -> PackedKernel:
        b = conv_builder(spec, self.target)
        self.generate(b, IntegerLayer.of(spec, weight, bias, self.flip), tiling)
        packed = b.packed(overwrites=1 if spec.residual else None)
        within_memory_bound(packed.kernel)
        return packed

    @property
    def flip(self) -> int:
        return dot_for(self.target).flip
