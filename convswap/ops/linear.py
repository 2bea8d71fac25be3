"""A linear layer, as the 1x1 convolution of a map whose channels are its features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from convswap.ops.base import Chain, Operation
from convswap.ops.conv import Conv


def linear_by_pixel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.movedim(1, -1), weight, bias).movedim(-1, 1)


@dataclass(frozen=True)
class Linear(Conv):
    spellings = ("map_linear",)
    convolves = False

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, weight, bias = chain.args
        outputs, features = chain.shape(weight)
        constant = chain.is_constant(weight) and chain.is_constant(bias)
        plain = outputs and features and (bias is None or chain.shape(bias) == (outputs,))
        if not (constant and plain and chain.is_map(source)):
            return None
        weight_name = chain.parameter_name(weight)
        return cls(
            chain.read(source),
            weight_name.removesuffix(".weight") or "linear",
            (outputs, features, 1, 1),
            partial(_as_filters, chain.constant((weight, bias))),
            activation=chain.take_activation(),
            weight_name=weight_name,
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        weight, bias = self.weights()
        return self.activation(linear_by_pixel(inputs[0], weight.flatten(1), bias))


def _as_filters(constants: Callable[[], Any]) -> tuple[Tensor, Tensor | None]:
    weight, bias = constants()
    return weight[:, :, None, None], bias


OPERATORS = [Linear]
