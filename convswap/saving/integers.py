"""An int8 layer's weight in the file: its integers, their steps, and how its input is rounded."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from convswap.ir.filters import Phases, from_filters, to_filters
from convswap.ir.quantization import LARGEST_WEIGHT, Quantization, QuantizedLayer
from convswap.saving.schema import Transposed, Weight
from convswap.support.errors import InputError

_PARTS = {".step": torch.float32, ".gain": torch.float32, ".zero": torch.uint8}
_LARGEST_SETTING = 2**15


def split(weight: Tensor, layer: QuantizedLayer) -> tuple[Tensor, dict[str, Tensor]] | None:
    """The integers, and the other tensors by the end of their name. None off the grid."""
    if not weight.is_cpu or weight.dtype != torch.float32:
        return None
    try:
        whole, step = layer.integers(to_filters(weight.detach(), layer.phases).contiguous())
    except InputError:
        return None
    parts = zip(_PARTS.items(), (step, layer.input.gain, layer.input.zero), strict=True)
    whole = from_filters(whole, weight, layer.phases)
    stored = {ending: part.to(dtype, copy=True) for (ending, dtype), part in parts}
    if layer.input.sensitivity is not None:
        stored[".sensitivity"] = layer.input.sensitivity.clone()
    return whole, stored


def join(whole: Tensor, entry: Weight, stored: dict[str, Tensor]) -> tuple[Tensor, QuantizedLayer]:
    key, transposed = f"weights/{entry.names[0]}", entry.transposed
    if whole.dtype != torch.int8 or whole.dim() not in (2, 3, 4, 5) or not whole.numel():
        raise InputError("its integers are not those of a layer")
    if whole.min() < -LARGEST_WEIGHT:
        raise InputError("an integer is out of range")
    for ending, dtype in _PARTS.items():
        if (part := stored.get(key + ending)) is None or part.dtype != dtype:
            raise InputError(f"its {ending[1:]}s are missing")
    step, gain, zero = (stored[key + ending].to(torch.float32, copy=True) for ending in _PARTS)
    phases = checked_phases(transposed, whole) if transposed else None
    shape = phases.filter_shape(whole.shape) if phases else to_filters(whole).shape
    if step.shape != shape[:1] or not (step >= 0).all():
        raise InputError("it needs one step for each output channel, from 0 up")
    sensitivity = stored.get(f"{key}.sensitivity")
    sensitivity = None if sensitivity is None else sensitivity.to(torch.float32, copy=True)
    rounding = Quantization(gain, zero, sensitivity, entry.most_clipping)
    values = to_filters(whole).float()
    if phases is None:
        layer = QuantizedLayer(rounding, values.abs().amax((1, 2, 3)))
        steps, gains = step[:, None, None, None], layer.weight_gains(tuple(shape))[..., None]
    else:  # without making its filters, which a large dilation would fill with zeros
        filters, channels, _, _ = phases.places(whole)
        peaks = torch.zeros_like(step)
        peaks.scatter_reduce_(0, filters.flatten(), values.abs().flatten(), "amax")
        layer = QuantizedLayer(rounding, peaks, phases)
        steps, gains = step[filters], layer.weight_gains(tuple(shape))[filters, channels, 0]
    weight = values.mul_(steps).mul_(gains)
    if not weight.isfinite().all():
        raise InputError("its values are not finite")
    return weight.view(whole.shape).detach(), replace(layer, wide_maps=entry.wide_maps)


def checked_phases(transposed: Transposed, whole: Tensor) -> Phases:
    sane = all(0 < each < _LARGEST_SETTING for each in (*transposed.stride, *transposed.dilation))
    if (
        not sane
        or whole.dim() not in (3, 4)
        or transposed.groups < 1
        or len(whole) % transposed.groups
    ):
        raise InputError("its stride, dilation or groups are not those of a transposed convolution")
    return Phases(**vars(transposed))
