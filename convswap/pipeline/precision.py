"""What is asked of `precision`, checked before any slow work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from convswap.compress.analysis.layers import CONVS
from convswap.support.errors import InputError
from convswap.support.suggest import some_of, unknown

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


def fake_quantizer_advice(model: nn.Module) -> str:
    """Empty unless the model rounds values for quantisation-aware training."""
    names = [
        name
        for name, module in model.named_modules()
        if any("FakeQuantize" in kind.__name__ for kind in type(module).__mro__)
        and bool(getattr(module, "fake_quant_enabled", getattr(module, "enabled", True)))
    ]
    if not names:
        return ""
    return (
        f"The model has fake quantisers ({some_of(names)}), which run in PyTorch and turn any "
        "rounding difference into a whole step. Load its weights into the model as it was before "
        'prepare_qat, with strict=False, and optimise that with precision="int8"'
    )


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
