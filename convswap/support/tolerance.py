"""How far a result is from its reference, and how far it may be."""

import math

import torch
from torch import Tensor

LAYER_TOLERANCE = 1e-4
MODEL_TOLERANCE = 1e-3
TF32_EPSILON = 2**-10  # the spacing of TF32 numbers above 1


def scaled_error(actual: Tensor, expected: Tensor, scale: float | None = None) -> float:
    """The largest error relative to `scale`, by default the reference's largest finite value.

    It is infinite if the shapes differ, or if the two are not finite in the same places.
    """
    if actual.shape != expected.shape:
        return math.inf
    if expected.numel() == 0:
        return 0.0
    precision = torch.promote_types(expected.dtype, torch.float32)
    actual, expected = actual.detach().to(precision), expected.detach().to(precision)
    error = (actual - expected).abs().max().item()
    if not math.isfinite(error):
        finite = expected.isfinite()
        if not torch.equal(actual.isfinite(), finite):
            return math.inf
        actual, expected = actual.where(finite, 0), expected.where(finite, 0)
        error = (actual - expected).abs().max().item()
    if error == 0:
        return 0.0
    if scale is None:
        scale = expected.abs().max().item()
    return error / scale if scale else math.inf
