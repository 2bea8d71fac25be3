"""A fixed model of what a convolution costs at each sparsity, so that pruning is reproducible."""

from __future__ import annotations

import math

import numpy as np
from torch import nn

# All in units of the layer's time as a dense, direct convolution.
_SPARSE_OVERHEAD = 0.05
_SPARSE_PER_DENSITY = 1.1
_WINOGRAD_BY_MAP_SIDE = {4: 1.0, 7: 0.85, 14: 0.6, 28: 0.42}
_WINOGRAD_MIN_CHANNELS = 16
_SPARSE_MIN_CHANNELS = 8


def gains_from_zeros(conv: nn.Conv2d) -> bool:
    """False for stems and for depthwise and narrow-group layers, whose rows are too short."""
    return conv.in_channels // conv.groups >= _SPARSE_MIN_CHANNELS


def layer_cost(conv: nn.Conv2d, pixels: float, sparsity: np.ndarray) -> np.ndarray:
    """The time of the fastest implementation at each sparsity, in dense multiply-adds."""
    share = np.full_like(sparsity, _dense_share(conv, pixels), dtype=float)
    if gains_from_zeros(conv):
        share = np.minimum(share, _SPARSE_OVERHEAD + _SPARSE_PER_DENSITY * (1 - sparsity))
    return share * conv.weight.numel() * pixels


def _dense_share(conv: nn.Conv2d, pixels: float) -> float:
    suits_winograd = (
        conv.kernel_size == (3, 3)
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and min(conv.in_channels, conv.out_channels) >= _WINOGRAD_MIN_CHANNELS
    )
    if not suits_winograd:
        return 1.0
    sides, shares = zip(*_WINOGRAD_BY_MAP_SIDE.items(), strict=True)
    return float(np.interp(math.sqrt(pixels), sides, shares))
