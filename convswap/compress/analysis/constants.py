"""Telling a convolution that is a formula, such as a blur or a box decoder, from a learnt one."""

from __future__ import annotations

import torch
from torch import Tensor

_MOST_MAGNITUDES = 64
_MOST_NONZEROS = 1024  # in its distinct filters, which rules out learnt layers of few bits
_MOST_STEPS = 256


def is_constant(weight: Tensor, among_trainable: bool) -> bool:
    """Frozen, and made of few numbers.

    Whole models are frozen for inference too. There the numbers must also look designed.
    """
    if weight.requires_grad:
        return False
    # A glance at the first weights dismisses nearly every learnt layer.
    if len(weight.flatten()[: 16 * _MOST_MAGNITUDES].abs().unique()) > _MOST_MAGNITUDES + 1:
        return False
    filters = weight.detach().flatten(1).double().unique(dim=0)
    magnitudes = filters[filters != 0].abs().unique()
    if not 0 < len(magnitudes) <= _MOST_MAGNITUDES or filters.count_nonzero() > _MOST_NONZEROS:
        return False
    repeated = int(weight.count_nonzero()) >= 2 * len(magnitudes)
    steps = magnitudes / magnitudes[0]
    whole = bool(steps[-1] <= _MOST_STEPS) and torch.allclose(steps, steps.round(), atol=1e-3)
    return among_trainable or repeated or whole
