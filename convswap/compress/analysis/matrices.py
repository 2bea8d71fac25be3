"""A convolution as a matrix product: its weights as rows, and its inputs as patches."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.compress.analysis.tape import AtenCall


def as_map(tensor: Tensor) -> Tensor:
    """A sequence or a Conv1d's weight as a map of one row, and a matrix as one of a pixel."""
    return tensor if tensor.dim() == 4 else as_map(tensor[:, :, None])


def as_rows(weight: Tensor, groups: int) -> Tensor:
    """`[group, output channel, tap]`, with the input channel varying fastest among the taps."""
    return as_map(weight).permute(0, 2, 3, 1).reshape(groups, weight.shape[0] // groups, -1)


def as_weight(rows: Tensor, like: Tensor) -> Tensor:
    out_channels, in_channels, height, width = as_map(like).shape
    weight = rows.reshape(out_channels, height, width, in_channels).permute(0, 3, 1, 2)
    return torch.empty_like(like).copy_(weight.reshape(like.shape))


def patches(x: Tensor, call: AtenCall, pixels: Tensor) -> Tensor:
    """What a convolution reads for the given flat output pixels, `[group, pixel, tap]`."""
    _, weight, _, stride, padding, dilation, _, _, groups = call.args
    if weight.dim() == 3:
        x, weight, padding = as_map(x), as_map(weight), [0, *padding]
    (pad_y, pad_x), stride, dilation = ((v * 2)[:2] for v in (padding, stride, dilation))
    fields = x.permute(0, 2, 3, 1)
    if pad_y or pad_x:
        fields = F.pad(fields, (0, 0, pad_x, pad_x, pad_y, pad_y))
    for axis, taps in enumerate(weight.shape[2:]):
        span = (taps - 1) * dilation[axis] + 1
        fields = fields.unfold(axis + 1, span, stride[axis])[..., :: dilation[axis]]
    _, height, width = fields.shape[:3]
    where = (pixels // (height * width), pixels // width % height, pixels % width)
    chosen = fields.permute(0, 1, 2, 4, 5, 3)[where]  # [pixel, row, column, channel]
    return chosen.unflatten(3, (groups, -1)).permute(3, 0, 1, 2, 4).flatten(2)


def at_pixels(y: Tensor, pixels: Tensor) -> Tensor:
    """`[pixel, channel]` at the given flat pixels."""
    return as_map(y).permute(0, 2, 3, 1).flatten(0, 2)[pixels]


def sample_pixels(y: Tensor, count: int, generator: torch.Generator) -> Tensor:
    total = y.numel() // y.shape[1]
    return torch.randperm(total, generator=generator)[:count].sort().values.to(y.device)
