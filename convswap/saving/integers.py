"""An int8 layer's weight in the file: its integers, their steps, and how its input is rounded."""

from __future__ import annotations

import torch
from torch import Tensor

from convswap.ir.quantization import LARGEST_WEIGHT, Quantization, QuantizedLayer
from convswap.support.errors import InputError

_PARTS = {".step": torch.float32, ".gain": torch.float32, ".zero": torch.uint8}


def split(weight: Tensor, layer: QuantizedLayer) -> tuple[Tensor, dict[str, Tensor]] | None:
    """The integers, and the other tensors by the end of their name. None off the grid."""
    if not weight.is_cpu or weight.dtype != torch.float32:
        return None
    try:
        whole, step = layer.integers(weight.contiguous())
    except InputError:
        return None
    parts = zip(_PARTS.items(), (step, layer.input.gain, layer.input.zero), strict=True)
    return whole, {ending: part.to(dtype, copy=True) for (ending, dtype), part in parts}


def join(whole: Tensor, key: str, stored: dict[str, Tensor]) -> tuple[Tensor, QuantizedLayer]:
    if whole.dtype != torch.int8 or whole.dim() not in (2, 3, 4) or not whole.numel():
        raise InputError("its integers are not those of a layer")
    if whole.min() < -LARGEST_WEIGHT:
        raise InputError("an integer is out of range")
    for ending, dtype in _PARTS.items():
        if (part := stored.get(key + ending)) is None or part.dtype != dtype:
            raise InputError(f"its {ending[1:]}s are missing")
    step, gain, zero = (stored[key + ending].to(torch.float32, copy=True) for ending in _PARTS)
    if step.shape != whole.shape[:1] or not (step >= 0).all():
        raise InputError("it needs one step for each output channel, from 0 up")
    rows = whole.reshape(*whole.shape[:2], -1).float()
    layer = QuantizedLayer(Quantization(gain, zero), rows.abs().amax((1, 2)))
    weight = rows.mul_(step[:, None, None]).mul_(layer.weight_gains(tuple(whole.shape)))
    if not weight.isfinite().all():
        raise InputError("its values are not finite")
    return weight.view(whole.shape).detach(), layer
