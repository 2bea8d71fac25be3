"""Tells whether a model's weights have changed, however they were written."""

from __future__ import annotations

import zlib

import torch
from torch import nn

from convswap.support.torch_internals import transient_buffers


def weights_checksum(model: nn.Module) -> int:
    """Of the values alone: the device and the memory format do not count, nor do counters."""
    weights: list[torch.Tensor] = list(model.parameters())
    for module in model.modules():
        weights += [
            buffer
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and name not in transient_buffers(module)
        ]
    checksum = 0
    for weight in weights:
        plain = type(weight) in (torch.Tensor, nn.Parameter) and weight.layout is torch.strided
        if plain and not weight.is_meta and weight.numel():
            flat = weight.detach().cpu().resolve_conj().resolve_neg().flatten()
            if flat.stride() != (1,):
                flat = flat.clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
