"""Linear layers, as 1x1 convolutions of a map whose channels are their features."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from convswap.ops.base import Chain, Operation
from convswap.ops.conv import Conv


@dataclass(frozen=True)
class Linear(Conv):
    """On one vector for each image, as in a classifier's head."""

    spellings = ("map_linear",)
    convolves = founds_region = False

    @classmethod
    def match(cls, chain: Chain) -> Operation | None:
        source, weight, bias = chain.args
        outputs, features, _, _ = chain.shape(weight)
        constant = chain.is_constant(weight) and chain.is_constant(bias)
        if not (constant and outputs and features and chain.is_map(source)):
            return None
        weight_name = chain.parameter_name(weight)
        return cls(
            chain.read(source),
            weight_name.removesuffix(".weight") or "linear",
            (outputs, features, 1, 1),
            chain.constant((weight, bias)),  # unfolded, so that a large head is never copied
            activation=chain.take_activation(),
            weight_name=weight_name,
            origin=chain.origin,
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        weight, bias = self.weights()
        by_pixel = F.linear(inputs[0].movedim(1, -1), weight.flatten(1), bias)
        return self.activation(by_pixel.movedim(-1, 1))


@dataclass(frozen=True)
class PixelLinear(Conv):
    """On each pixel or token. Far from any convolution, tokens are better left as they lie."""

    spellings = ("map_pixel_linear",)
    founds_region = False


OPERATORS = [Linear, PixelLinear]
