"""Applies the lossy steps of a recipe, and searches among them by measured speed and loss."""

import torch
from torch import nn

from convswap.backends.base import Backend
from convswap.backends.devices import backend_for
from convswap.compress.weights import CONVS
from convswap.ir.precision import PRECISIONS
from convswap.recipe import Recipe
from convswap.support.errors import InputError
from convswap.support.text import dtype_name, option


def precisions_to_try(precision: str, backend: Backend) -> list[str]:
    return [*filter(backend.is_fast_in, backend.precisions)] if precision == "auto" else [precision]


def worth_trying(backend: Backend) -> str:
    """The next mode after an exact run, in one line."""
    fast = precisions_to_try("auto", backend)
    casts = [name for name in fast if not PRECISIONS[name].calibrated]
    if not casts:
        return "".join(
            f"{option('precision', n)} is usually the fastest on this processor" for n in fast[:1]
        )
    also = '; "auto" also tries int8' * ("int8" in fast)
    return f"{option('precision', casts[0])} suits this hardware, and needs no calibration{also}"


def check_precision(recipe: Recipe, model: nn.Module) -> None:
    if (precision := recipe.precision) is None:
        return
    for weight in (m.weight for m in model.modules() if isinstance(m, (*CONVS, nn.Linear))):
        backend = backend_for(weight.device)
        tried = precisions_to_try(precision, backend)
        if not tried or not set(tried) <= set(backend.precisions):
            others = " or ".join(f'"{name}"' for name in backend.precisions)
            raise InputError(
                f"{precision} does not run on {weight.device.type}, where this model is"
                + f": use {others}" * bool(others)
            )
        if weight.dtype != torch.float32:
            raise InputError(
                f"{precision} starts from float32 weights, and this model's are "
                f"{dtype_name(weight.dtype)}: use model.float()"
            )
        without_data = isinstance(recipe.calibration, str) and recipe.calibration == "none"
        if without_data and any(PRECISIONS[name].calibrated for name in tried):
            raise InputError(
                "int8 needs images to find each layer's range: calibration cannot be none"
            )
