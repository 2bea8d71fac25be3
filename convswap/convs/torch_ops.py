"""What the implementations that are made of torch operations share."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.spec import Activation, ConvSpec, Pair

MEMORY_FORMATS = {"nchw": torch.contiguous_format, "channels_last": torch.channels_last}
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

_IN_PLACE: dict[str, Callable[[Tensor, Activation], Tensor]] = {
    "relu": lambda x, _: x.relu_(),
    "clamp": lambda x, activation: x.clamp_(activation.low, activation.high),
    "leaky_relu": lambda x, activation: F.leaky_relu_(x, activation.slope),
    "sigmoid": lambda x, _: x.sigmoid_(),
    "silu": lambda x, _: F.silu(x, inplace=True),
    "hardsigmoid": lambda x, _: F.hardsigmoid(x, inplace=True),
    "hardswish": lambda x, _: F.hardswish(x, inplace=True),
}


def finish_in_place(biased: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """The epilogue, overwriting `biased` wherever torch can."""
    if residual is not None:
        biased.add_(residual)
    apply = _IN_PLACE.get(activation.kind)
    return activation(biased) if apply is None else apply(biased, activation)


def split_padding(spec: ConvSpec) -> tuple[Pair, Callable[[Tensor], Tensor]]:
    """The symmetric padding that torch's convolutions take, and a function that adds the rest."""
    top, bottom, left, right = spec.padding
    rows, columns = min(top, bottom), min(left, right)
    rest = (left - columns, right - columns, top - rows, bottom - rows)
    return (rows, columns), (lambda x: F.pad(x, rest)) if any(rest) else (lambda x: x)


def decline_unless_float(spec: ConvSpec) -> str | None:
    return None if spec.dtype in FLOATS else f"does not run in {spec.dtype}"
