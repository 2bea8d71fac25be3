"""`activation(x * scale + shift)` per channel, or the activation alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.ir.activations import ACTIVATION_SPELLINGS, IDENTITY, Activation, activation_spelt
from convswap.ir.spec import Shape
from convswap.ir.types import ImageShape, ValueType
from convswap.kernels.cpu.elementwise import elementwise
from convswap.ops.base import Chain, Example, Operation, ScaleAndShift
from convswap.support.errors import InputError


@dataclass(frozen=True)
class Pointwise(Operation):
    activation: Activation = IDENTITY
    affine: ScaleAndShift | None = field(default=None, compare=False, repr=False)

    spellings = ACTIVATION_SPELLINGS | {
        "batch_norm",
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "neg",
        "clone",
    }

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        if affine := chain.take_affines():
            source, constants = affine
            return cls(chain.read(source), chain.take_activation(), constants)
        if chain.name == "clone" and chain.unary() is not None:
            return cls(chain.read(chain.args[0]))
        activation = activation_spelt(chain.name, chain.args[1:], chain.kwargs)
        if activation and chain.args and chain.is_map(chain.args[0]):
            return cls(chain.read(chain.args[0]), activation)
        return None

    def out_shape(self, *shapes: Shape) -> Shape:
        if self.affine is not None and len(self.affine()[0]) not in (1, shapes[0][1]):
            raise InputError(f"a per-channel scale does not match {shapes[0][1]} channels")
        return shapes[0]

    def __call__(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.affine is None:
            return self.activation(x.clone() if self.activation == IDENTITY else x)
        scale, shift = self.affine()
        return self.activation(torch.addcmul(shift[:, None, None], x, scale[:, None, None]))

    def kernel(
        self, inputs: Sequence[ValueType], output: ValueType, target: Target
    ) -> PackedKernel:
        activate = self.activation.emit
        if self.affine is None:
            return elementwise(inputs, output, target, activate)
        terms = [term.expand(output.shape[0]).contiguous() for term in self.affine()]
        return elementwise(inputs, output, target, lambda x, a, b: activate(x * a + b), terms)

    def takes_channels_last(self, shapes: Sequence[ImageShape]) -> bool:
        return True

    @classmethod
    def examples(cls) -> list[Example]:
        constants = torch.linspace(-2, 2, 19), torch.linspace(1, 0, 19)
        return [
            (cls((0,), Activation("silu")), [(2, 19, 9, 11)]),
            (cls((0,), Activation("relu"), lambda: constants), [(2, 19, 9, 11)]),
        ]


OPERATORS = [Pointwise]
