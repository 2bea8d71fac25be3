"""Finds every implementation: any module of this package that lists `IMPLEMENTATIONS`."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from torch import Tensor

from convswap import kernels
from convswap.codegen.target import Target, host_target
from convswap.ir.plan import Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels import cpu
from convswap.kernels import torch as in_torch
from convswap.kernels.base import Built, Implementation
from convswap.support.errors import InputError


def implementations(target: Target | None = None) -> tuple[Implementation, ...]:
    """For this processor, unless another is given."""
    return _implementations(target or host_target())


@cache
def _implementations(target: Target) -> tuple[Implementation, ...]:
    found = [
        kind(target)
        for package in (kernels, cpu, in_torch)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for kind in getattr(importlib.import_module(module.name), "IMPLEMENTATIONS", ())
    ]
    return tuple(sorted(found, key=lambda each: (each.rank, each.name, each.method)))


def implementation_names() -> list[str]:
    return list(dict.fromkeys(each.name for each in implementations()))


def find(name: str, method: str, target: Target | None = None) -> Implementation | None:
    return next((i for i in implementations(target) if (i.name, i.method) == (name, method)), None)


def refusal(implementation: Implementation, spec: ConvSpec) -> str | None:
    """Why it cannot run `spec`, or None if it can."""
    return implementation.decline(spec) if _suits(implementation, spec) else _no_kernel(spec)


def accepting(
    name: str, spec: ConvSpec, options: Tiling | None = None, target: Target | None = None
) -> tuple[list[Implementation], str]:
    """The methods of `name` worth timing on `spec`, and the reason if there is none."""
    named = [each for each in implementations(target) if each.name == name and _suits(each, spec)]
    able = [each for each in named if set(options or ()) <= set(each.options)]
    reasons = {each: each.decline(spec) for each in able}
    willing = [each for each, reason in reasons.items() if reason is None]
    if willing:
        return [each for each in willing if not each.last_resort] or willing, ""
    if not named:
        return [], _no_kernel(spec)
    if not able:
        return [], f"does not take the options {sorted(options or ())}"
    return [], "; ".join(dict.fromkeys(str(reason) for reason in reasons.values()))


def build(
    implementation: Implementation,
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    tiling: Tiling,
) -> Built:
    """Check the constants against `spec`, then build."""
    if tuple(weight.shape) != spec.weight_shape:
        raise InputError(f"weight has shape {tuple(weight.shape)}, expected {spec.weight_shape}")
    if bias is not None and tuple(bias.shape) != (spec.out_channels,):
        raise InputError(f"bias has shape {tuple(bias.shape)}, expected ({spec.out_channels},)")
    if reason := refusal(implementation, spec):
        raise InputError(f"{implementation.name} cannot run this convolution: {reason}")
    return implementation.build(spec, *in_dtype(spec, weight, bias), tiling)


def in_dtype(spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A float32 model's layer may run in half precision."""
    return weight.detach().to(spec.dtype), None if bias is None else bias.detach().to(spec.dtype)


def _suits(implementation: Implementation, spec: ConvSpec) -> bool:
    return spec.operands in implementation.operands


def _no_kernel(spec: ConvSpec) -> str:
    return f"has no {spec.precision} kernel"
