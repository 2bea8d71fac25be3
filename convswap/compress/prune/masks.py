"""The choice of which weights survive."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.ir.quantization import QUAD
from convswap.support.errors import InputError

_STRIDE = 13  # which few rows' lengths are a multiple of
_LEAST_SAMPLE = 16384


@dataclass(frozen=True)
class Pattern:
    """At most `kept` nonzero weights in every `block` consecutive input channels."""

    kept: int
    block: int

    @classmethod
    def parse(cls, text: str) -> Pattern:
        match = re.fullmatch(r"\s*([0-9]{1,6}):([0-9]{1,6})\s*", str(text))
        if not match or not 0 < int(match[1]) < int(match[2]):
            raise InputError(f"the pattern must be n:m with 0 < n < m, such as 2:4; got {text!r}")
        return cls(int(match[1]), int(match[2]))

    @property
    def sparsity(self) -> float:
        return 1 - self.kept / self.block

    def __str__(self) -> str:
        return f"{self.kept}:{self.block}"


@dataclass(frozen=True)
class Quads:
    """At least `zeros` zeros, placed for the sparse int8 kernel.

    In each `span` of a tap's input channels, all rows keep equally many fours of weights, each its
    own. How many differs from span to span.
    """

    zeros: int
    span: int
    channels: int


Quota = int | Pattern | Quads  # a plain number is of zeros anywhere in the layer


def survivors(scores: Tensor, allowed: Tensor, quota: Quota) -> Tensor:
    """The mask that meets the quota by dropping the lowest of the non-negative scores."""
    scores = scores.masked_fill(~allowed, -1)
    if isinstance(quota, Pattern):
        blocks = scores.reshape(-1, quota.block)
        best = blocks.topk(quota.kept, dim=1).indices
        mask = torch.zeros_like(blocks, dtype=torch.bool).scatter_(1, best, True)
        return mask.view(scores.shape) & allowed
    if isinstance(quota, Quads):
        return _in_quads(scores, quota) & allowed
    if quota == 0:
        return allowed
    flat = scores.cpu().numpy().ravel()
    threshold = np.partition(flat, quota - 1)[quota - 1]
    kept = flat > threshold
    surplus = flat.size - quota - np.count_nonzero(kept)
    if surplus:
        # Spread the survivors among equal scores, so that no row is emptied by its position.
        tied = np.flatnonzero(flat == threshold)
        kept[tied[np.arange(surplus) * len(tied) // surplus]] = True
    return torch.from_numpy(kept).view(scores.shape).to(allowed.device) & allowed


def rough_survivors(scores: Tensor, allowed: Tensor, quota: Quota) -> Tensor:
    """Close to `survivors`. Finding the exact threshold among many scores keeps to one thread."""
    if not isinstance(quota, int) or scores.numel() < _STRIDE * _LEAST_SAMPLE or not quota:
        return survivors(scores, allowed, quota)
    sample = (scores.flatten()[::_STRIDE] * allowed.flatten()[::_STRIDE]).cpu().numpy()
    rank = (quota - 1) // _STRIDE
    return (scores > float(np.partition(sample, rank)[rank])) & allowed


def _in_quads(scores: Tensor, quota: Quads) -> Tensor:
    """`scores` are rows, with the input channel varying fastest."""
    by_tap = scores.reshape(scores.shape[-2], -1, quota.channels)
    padded = F.pad(by_tap, (0, -quota.channels % quota.span), value=-1)
    spans = padded.reshape(len(padded), -1, quota.span)
    ordered, places = spans.sort(2, descending=True)
    worth = ordered.clamp_(min=0).square_().sum(0).view(-1, QUAD).sum(1)
    affordable = (scores.numel() - quota.zeros) // (QUAD * len(spans))
    kept = torch.zeros_like(worth, dtype=torch.bool)
    kept[worth.argsort(descending=True, stable=True)[:affordable]] = True
    by_rank = kept.repeat_interleave(QUAD).view(-1, quota.span).expand_as(spans)
    mask = torch.zeros_like(by_rank).scatter_(2, places, by_rank)
    return mask.view(padded.shape)[..., : quota.channels].reshape(scores.shape)
