"""Folds per-channel scales and shifts into constants, on demand, from the model's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.flow import evaluate
from convswap.frontend.fusion.patterns import Affine


@torch.no_grad()
def folded_weights(
    module: nn.Module, weight_node: fx.Node, bias_node: fx.Node | None, affines: Sequence[Affine]
) -> tuple[Tensor, Tensor | None]:
    weight, bias = evaluate((weight_node, bias_node), module)
    dtype = weight.dtype
    if affines:
        scale, shift = _compose(module, affines, weight.shape[0], weight.device)
        bias = shift if bias is None else bias * scale + shift
        weight = weight * scale.to(torch.promote_types(dtype, torch.float32)).view(-1, 1, 1, 1)
    return _flush(weight, dtype, in_place=bool(affines)), None if bias is None else _flush(
        bias, dtype
    )


@torch.no_grad()
def scale_and_shift(
    module: nn.Module,
    affines: Sequence[Affine],
    channels: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    scale, shift = _compose(module, affines, channels, device)
    return _flush(scale, dtype), _flush(shift, dtype)


def _compose(
    module: nn.Module, affines: Sequence[Affine], channels: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    def widen(constant: Any) -> Any:
        return constant.flatten().to(scale) if isinstance(constant, Tensor) else constant

    precision = torch.float32 if device.type == "mps" else torch.float64
    scale = torch.ones(channels, dtype=precision, device=device)
    shift = torch.zeros_like(scale)
    for affine in affines:
        factor, offset = affine.terms(*map(widen, evaluate(affine.constants, module)))
        scale, shift = scale * factor, shift * factor + offset
    return scale, shift


def _flush(constant: Tensor, dtype: torch.dtype, in_place: bool = False) -> Tensor:
    """Zero what is subnormal, or would make a product so: CPUs are many times slower on those."""
    limits = torch.finfo(torch.promote_types(dtype, torch.float32))
    flushed = torch.hardshrink(
        constant, limits.tiny / limits.eps, out=constant if in_place else None
    )
    return flushed.to(dtype).contiguous()
