"""A fixed model of what a convolution costs at each sparsity, so that pruning is reproducible."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from torch import nn

# All in units of the layer's time as a dense, direct convolution.
_SPARSE_OVERHEAD = 0.12
_SPARSE_PER_DENSITY = 1.15
_WINOGRAD_BY_MAP_SIDE: dict[float, float] = {4: 1.0, 7: 0.65, 14: 0.42, 28: 0.37}
_WINOGRAD_MIN_CHANNELS = 16
_SPARSE_MIN_CHANNELS = 8
# A 1x1 layer on a large map waits for memory, however few its weights.
_POINTWISE_FLOOR_BY_MAP_SIDE: dict[float, float] = {28: 0.0, 56: 0.3}


def interpolate(table: Mapping[float, float], at: float) -> float:
    """Linearly between the table's rising keys, and level beyond them."""
    return float(np.interp(at, list(table), list(table.values())))


def gains_from_zeros(conv: nn.Conv2d) -> bool:
    """False for stems and for depthwise and narrow-group layers, whose rows are too short."""
    return conv.in_channels // conv.groups >= _SPARSE_MIN_CHANNELS


def layer_cost(conv: nn.Conv2d, pixels: float, sparsity: np.ndarray) -> np.ndarray:
    """The time of the fastest implementation at each sparsity, in dense multiply-adds."""
    share = np.full_like(sparsity, _dense_share(conv, pixels), dtype=float)
    if gains_from_zeros(conv):
        share = np.minimum(share, _SPARSE_OVERHEAD + _SPARSE_PER_DENSITY * (1 - sparsity))
    if conv.kernel_size == (1, 1):
        share = np.maximum(share, _look_up(_POINTWISE_FLOOR_BY_MAP_SIDE, pixels))
    return share * conv.weight.numel() * pixels


def _dense_share(conv: nn.Conv2d, pixels: float) -> float:
    suits_winograd = (
        conv.kernel_size == (3, 3)
        and conv.stride == conv.dilation == (1, 1)
        and conv.groups == 1
        and min(conv.in_channels, conv.out_channels) >= _WINOGRAD_MIN_CHANNELS
    )
    return _look_up(_WINOGRAD_BY_MAP_SIDE, pixels) if suits_winograd else 1.0


def _look_up(by_map_side: Mapping[float, float], pixels: float) -> float:
    return interpolate(by_map_side, math.sqrt(pixels))
