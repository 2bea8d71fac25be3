"""Sparse least squares for one layer, by the alternating direction method of multipliers.

A filter responds most to an input shaped like itself. A few hundred images hold few such inputs,
so plain least squares mutes the detectors of whatever they do not show. Each row is therefore
also fitted on its own original weights, as if they were one more input.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.compress.calibration.regression import Covariance, Regression
from convswap.compress.prune.masks import Quads, Quota, rough_survivors, survivors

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
