"""What is asked of `precision`, checked before any slow work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from convswap.compress.analysis.layers import CONVS
from convswap.support.errors import InputError
from convswap.support.suggest import unknown

UNTRAINED: ContextVar[bool] = ContextVar("untrained", default=False)


@contextmanager
def untrained_weights(untrained: bool) -> Iterator[None]:
    """Inside, no layer stays in float32 for its accuracy.

    Random weights give outputs that hardly vary, or explode, so most layers would seem sensitive.
    """
    token = UNTRAINED.set(untrained)
    try:
        yield
    finally:
        UNTRAINED.reset(token)


def check_precision(precision: object, model: nn.Module, calibration: object) -> None:
    if precision != "int8":
        raise InputError(unknown("precision", str(precision), ["int8"]))
    if isinstance(calibration, str) and calibration == "none":
        raise InputError("int8 needs images to find each layer's range: calibration cannot be none")
    for module in model.modules():
        if isinstance(module, (*CONVS, nn.Linear)):
            device, dtype = module.weight.device.type, module.weight.dtype
            if device != "cpu":
                raise InputError(f"int8 runs only on the CPU, and this model is on {device}")
            if dtype != torch.float32:
                raise InputError(
                    f"int8 starts from float32 weights, and this model's are "
                    f"{str(dtype).removeprefix('torch.')}: use model.float() or --dtype float32"
                )
