"""Sparse least squares for one layer, by the alternating direction method of multipliers.

A filter responds most to an input shaped like itself. A few hundred images hold few such inputs,
so plain least squares mutes the detectors of whatever they do not show. Each row is therefore
also fitted on its own original weights, as if they were one more input.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.compress.calibration.regression import Covariance, Regression
from convswap.ir.precision import QUAD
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


# What `doubt` adds at its highest, in units of an input's variance. Each was chosen on held-out
# calibration photographs.
_OWN_INPUT = 5.0
_DOUBT_DAMPING = 0.12
_DOUBT_VARIANCE = 0.75
_LEAST_VARIANCE = 0.25  # credited to every input, as a share of the layer's average
# The penalty rises, so that the mask first moves freely and then settles. One inverse serves every
# iteration: the difference in penalty is made up from the previous dense rows.
_FIRST_PENALTY, _INVERTED_PENALTY, _LAST_PENALTY = 0.15, 0.45, 0.7
_RELAXATION = 1.3  # overshooting each dense step converges sooner
_RAMP = 0.3  # the share of the iterations over which the zeros come in
_POLISHING_STEPS = 2


@dataclass(frozen=True)
class Effort:
    """How hard to fit, and how far to trust the data."""

    images: int
    sensitivity_images: int
    least_samples: int
    samples_per_tap: int
    most_exact_taps: int  # a wider layer's covariance is approximated by frequency, if it can be
    damping: float  # pull towards the original weights, whatever the number of samples
    scarcity_damping: float  # further pull, times taps per sample
    iterations: int


def reconstruct(
    rows: Tensor, data: Regression, importance: Tensor, quota: Quota, effort: Effort, doubt: float
) -> Tensor:
    """Rows that meet the quota and best predict the targets, weighted by each row's importance.

    As `doubt` rises from 0 to 1, the original weights count for more and the data for less.
    """
    variance = data.inputs.variances()
    # The floor keeps a weight whose input happened to be silent from looking free to remove.
    floor = (_LEAST_VARIANCE + _DOUBT_VARIANCE * doubt) * variance.mean()
    scale = (variance + floor + 1e-20).sqrt()
    original, allowed = rows * scale, rows != 0
    damping = effort.damping + _DOUBT_DAMPING * doubt
    damping += effort.scarcity_damping * rows.shape[2] / data.count
    goal = data.cross / scale + (damping + _OWN_INPUT * doubt) * original
    covariance = data.inputs.divided(scale).plus(damping)
    own_input = F.normalize(original, dim=2, eps=1e-30) * (_OWN_INPUT * doubt) ** 0.5

    if quota == 0 and allowed.all():
        fitted, mask = _solver(covariance, own_input, 0)(goal), allowed
    else:
        fitted, mask = _alternate(
            covariance, own_input, goal, original, allowed, importance, quota, effort
        )
        fitted = _polish(covariance, own_input, goal, fitted, mask, _POLISHING_STEPS)
    # A survivor that came out as exactly zero would break the count.
    return torch.where(mask & (fitted == 0), rows, fitted / scale)


def _alternate(
    covariance: Covariance,
    own_input: Tensor,
    goal: Tensor,
    sparse: Tensor,
    allowed: Tensor,
    importance: Tensor,
    quota: Quota,
    effort: Effort,
) -> tuple[Tensor, Tensor]:
    """Alternate between the best dense rows near the sparse ones, and the nearest sparse rows."""
    weighting = importance.sqrt()
    solve = _solver(covariance, own_input, _INVERTED_PENALTY)
    dense, dual, mask = sparse, torch.zeros_like(sparse), allowed
    penalties = np.geomspace(_FIRST_PENALTY, _LAST_PENALTY, effort.iterations).tolist()
    for done, penalty in enumerate(penalties, start=1):
        pull = (goal - dual).add_(sparse, alpha=penalty)
        dense = solve(pull.add_(dense, alpha=_INVERTED_PENALTY - penalty))
        wanted = sparse.lerp(dense, _RELAXATION).add_(dual, alpha=1 / penalty)
        now, share = quota, 1 - max(1 - done / (_RAMP * effort.iterations), 0) ** 3
        if isinstance(quota, int):
            now = round(quota * share)
        elif isinstance(quota, Quads):
            now = replace(quota, zeros=round(quota.zeros * share))
        choose = survivors if done == effort.iterations else rough_survivors
        mask = choose(wanted.abs().mul_(weighting), allowed, now)
        sparse = wanted * mask
        dual = wanted.sub_(sparse).mul_(penalty)
    return sparse, mask


def _solver(
    covariance: Covariance, own_input: Tensor, penalty: float
) -> Callable[[Tensor], Tensor]:
    """Solves each row's `(covariance + penalty + outer(own_input, own_input)) row = goal`.

    The rows share one inverse, and Sherman-Morrison adds each one's own_input to it.
    """
    inverse = covariance.plus(penalty).inverse()
    correction = inverse.times(own_input)
    correction /= 1 + _dot(correction, own_input)

    def solve(goal: Tensor) -> Tensor:
        rows = inverse.times(goal)
        return rows.addcmul_(correction, _dot(rows, own_input), value=-1)

    return solve


def _polish(
    covariance: Covariance, own_input: Tensor, goal: Tensor, rows: Tensor, mask: Tensor, steps: int
) -> Tensor:
    """Conjugate gradients on the surviving weights, for all rows at once."""

    def bend(vectors: Tensor) -> Tensor:
        return covariance.times(vectors).addcmul_(own_input, _dot(vectors, own_input))

    residual = (goal - bend(rows)) * mask
    direction, energy = residual, _dot(residual, residual)
    for _ in range(steps):
        bent = bend(direction) * mask
        step = energy / _dot(direction, bent).clamp_min(1e-30)
        rows, residual = rows + step * direction, residual - step * bent
        previous, energy = energy, _dot(residual, residual)
        direction = residual + energy / previous.clamp_min(1e-30) * direction
    return rows


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(2, keepdim=True)
