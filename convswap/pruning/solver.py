"""Sparse least squares for one layer, by the alternating direction method of multipliers."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.pruning.masks import Quota, survivors
from convswap.pruning.moments import Moments, product


@dataclass(frozen=True)
class Effort:
    """How hard to fit, and how far to trust the data."""

    images: int
    samples_per_tap: int
    damping: float  # pull towards the original weights, whatever the number of samples
    scarcity_damping: float  # further pull, times taps per sample
    penalties: tuple[float, ...]  # rising, so that the mask first moves freely and then settles
    iterations: int  # at each penalty
    least_variance: float  # credited to every input, as a share of the layer's average
    repairs_shortcuts: bool  # whether a layer aims at the residual sum that it feeds


def reconstruct(
    rows: Tensor, moments: Moments, importance: Tensor, quota: Quota, effort: Effort
) -> Tensor:
    """Rows that meet the quota and best predict the targets, weighted by each row's importance."""
    variance = moments.inputs.diagonal(dim1=1, dim2=2).clamp_min(0)
    # The floor keeps a weight whose input happened to be silent from looking free to remove.
    scale = (variance + effort.least_variance * variance.mean() + 1e-20).sqrt().unsqueeze(1)
    covariance = moments.inputs / scale / scale.mT
    original, allowed = rows * scale, rows != 0
    damping = effort.damping + effort.scarcity_damping * rows.shape[2] / moments.count
    goal = moments.cross / scale + damping * original
    covariance.diagonal(dim1=1, dim2=2).add_(damping)

    if quota == 0 and allowed.all():
        fitted = torch.cholesky_solve(goal.mT, torch.linalg.cholesky(covariance)).mT
        mask = allowed
    else:
        fitted, mask = _alternate(covariance, goal, original, allowed, importance, quota, effort)
    # A survivor that came out as exactly zero would break the count.
    return torch.where(mask & (fitted == 0), rows, fitted / scale)


def _alternate(
    covariance: Tensor,
    goal: Tensor,
    sparse: Tensor,
    allowed: Tensor,
    importance: Tensor,
    quota: Quota,
    effort: Effort,
) -> tuple[Tensor, Tensor]:
    """Alternate between the best dense rows near the sparse ones, and the nearest sparse rows."""
    weighting = importance.sqrt()
    dual, mask = torch.zeros_like(sparse), allowed
    for stage, penalty in enumerate(effort.penalties):
        shifted = covariance.clone()
        shifted.diagonal(dim1=1, dim2=2).add_(penalty)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(shifted)).mT
        for iteration in range(effort.iterations):
            dense = product(torch.add(goal - dual, sparse, alpha=penalty), inverse)
            wanted = torch.add(dense, dual, alpha=1 / penalty)
            now = quota
            if stage == 0 and isinstance(quota, int):
                now = round(quota * (1 - (1 - (iteration + 1) / effort.iterations) ** 3))
            mask = survivors(wanted.abs().mul_(weighting), allowed, now)
            sparse = wanted * mask
            dual = wanted.sub_(sparse).mul_(penalty)
    return _polish(covariance, goal, sparse, mask, effort.iterations), mask


def _polish(covariance: Tensor, goal: Tensor, rows: Tensor, mask: Tensor, steps: int) -> Tensor:
    """Conjugate gradients on the surviving weights, for all rows at once."""
    residual = (goal - product(rows, covariance)) * mask
    direction, energy = residual, residual.square().sum(2, keepdim=True)
    for _ in range(steps):
        bent = product(direction, covariance) * mask
        step = energy / (direction * bent).sum(2, keepdim=True).clamp_min(1e-30)
        rows, residual = rows + step * direction, residual - step * bent
        previous, energy = energy, residual.square().sum(2, keepdim=True)
        direction = residual + energy / previous.clamp_min(1e-30) * direction
    return rows
