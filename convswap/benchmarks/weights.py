"""Weights for measuring speed, where accuracy does not matter. Both functions work in place."""

from __future__ import annotations

import torch
from torch import Tensor, nn


@torch.no_grad()
def enliven(model: nn.Module, x: Tensor) -> None:
    """Make freshly initialised BatchNorm layers act like trained ones.

    A scale that starts at zero folds into an all-zero convolution, which costs convswap nothing.
    Default statistics let activations fade into denormals, where outputs prove nothing.
    """
    generator = torch.Generator().manual_seed(0)

    def adopt_scale(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(norm, nn.BatchNorm2d)
        if norm.running_var is not None:
            # One figure for the layer: a channel's own is unstable on a small map.
            norm.running_var.fill_(inputs[0].float().square().mean().clamp_min(1e-3))
        if norm.weight is not None:
            norm.weight.copy_(torch.rand(norm.num_features, generator=generator) + 0.5)
        if norm.bias is not None:
            norm.bias.copy_(torch.randn(norm.num_features, generator=generator) / 10)

    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(adopt_scale) for norm in norms]
    try:
        model(x)
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def zero_smallest(weight: Tensor, share: float) -> None:
    order = weight.abs().flatten().argsort()
    keep = torch.ones(weight.numel(), dtype=torch.bool, device=weight.device)
    keep[order[: round(share * weight.numel())]] = False
    weight.masked_fill_(~keep.view(weight.shape), 0)


@torch.no_grad()
def prune_uniformly(model: nn.Module, share: float) -> None:
    """Zero the smallest `share` of the weights in every convolution but the first."""
    for conv in [module for module in model.modules() if isinstance(module, nn.Conv2d)][1:]:
        zero_smallest(conv.weight, share)


def conv_sparsity(model: nn.Module) -> float:
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Conv2d)]
    total = sum(weight.numel() for weight in weights)
    return sum(int((weight == 0).sum()) for weight in weights) / max(total, 1)
