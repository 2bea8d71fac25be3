"""What is asked of `precision`, checked before any slow work."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from convswap.compress.analysis.layers import CONVS
from convswap.support.errors import InputError
from convswap.support.precisions import PRECISIONS
from convswap.support.suggest import some_of, unknown
from convswap.support.torch_internals import cpu_has_bfloat16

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


def precisions_to_try(precision: str, device: torch.device) -> list[str]:
    if precision != "auto":
        return [precision]
    if device.type != "cpu":
        return ["float16", "bfloat16"]
    return ["int8", "bfloat16"] if cpu_has_bfloat16() else ["int8"]


def worth_trying(device: torch.device) -> str:
    """The next mode after an exact run, in one line."""
    if device.type != "cpu":
        return 'precision="float16" uses the tensor cores, and needs no calibration'
    if cpu_has_bfloat16():
        return 'precision="bfloat16" suits this processor; "auto" also tries int8'
    return 'precision="int8" is usually the fastest on this processor'


def check_precision(precision: object, model: nn.Module, calibration: object) -> None:
    if precision in ("float32", torch.float32):
        raise InputError("precision is for lossy modes: leave it out to stay in float32")
    if precision not in PRECISIONS:
        raise InputError(unknown("precision", str(precision), PRECISIONS))
    for module in model.modules():
        if isinstance(module, (*CONVS, nn.Linear)):
            device, dtype = module.weight.device, module.weight.dtype
            if precision == "int8" and device.type != "cpu":
                raise InputError(f"int8 runs only on the CPU, and this model is on {device.type}")
            if precision == "float16" and device.type == "cpu":
                raise InputError('float16 runs only on CUDA: on the CPU, use "bfloat16"')
            if dtype != torch.float32:
                raise InputError(
                    f"{precision} starts from float32 weights, and this model's are "
                    f"{str(dtype).removeprefix('torch.')}: use model.float() or --dtype float32"
                )
            without_data = isinstance(calibration, str) and calibration == "none"
            if without_data and "int8" in precisions_to_try(str(precision), device):
                raise InputError(
                    "int8 needs images to find each layer's range: calibration cannot be none"
                )
