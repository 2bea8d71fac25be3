"""Refuses a `precision` that cannot work, before any slow work."""

from __future__ import annotations

import torch
from torch import nn

from convswap.support.errors import InputError
from convswap.support.suggest import unknown


def check_precision(precision: object, model: nn.Module, calibration: object) -> None:
    if precision != "int8":
        raise InputError(unknown("precision", str(precision), ["int8"]))
    if isinstance(calibration, str) and calibration == "none":
        raise InputError("int8 needs images to find each layer's range: calibration cannot be none")
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            device, dtype = module.weight.device.type, module.weight.dtype
            if device != "cpu":
                raise InputError(f"int8 runs only on the CPU, and this model is on {device}")
            if dtype != torch.float32:
                raise InputError(
                    f"int8 starts from float32 weights, and this model's are "
                    f"{str(dtype).removeprefix('torch.')}: use model.float() or --dtype float32"
                )
