"""Finds every implementation: any module of this package that lists `IMPLEMENTATIONS`."""

from __future__ import annotations

import importlib
import pkgutil
from dataclasses import replace
from functools import cache

from torch import Tensor

from convswap import kernels
from convswap.ir.spec import ConvSpec
from convswap.kernels import cpu
from convswap.kernels import torch as in_torch
from convswap.kernels.base import Implementation, Step, Tiling
from convswap.support.errors import InputError


@cache
def implementations() -> tuple[Implementation, ...]:
    found: list[Implementation] = []
    modules = [
        module
        for package in (kernels, cpu, in_torch)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ]
    for module in modules:
        found += getattr(importlib.import_module(module.name), "IMPLEMENTATIONS", ())
    return tuple(sorted(found, key=lambda each: (each.rank, each.name, each.method)))


def implementation_names() -> list[str]:
    return list(dict.fromkeys(each.name for each in implementations()))


def find(name: str, method: str) -> Implementation | None:
    return next((i for i in implementations() if (i.name, i.method) == (name, method)), None)


def kernel_spec(spec: ConvSpec) -> ConvSpec:
    """`spec` as implementations see it: padding other than zeros is already applied."""
    if spec.padding_mode == "zeros":
        return spec
    return replace(spec, in_size=spec.padded_size, padding=(0, 0, 0, 0), padding_mode="zeros")


def accepting(
    name: str, spec: ConvSpec, options: Tiling | None = None
) -> tuple[list[Implementation], str]:
    """The methods of `name` worth timing on `spec`, and the reason if there is none."""
    spec = kernel_spec(spec)
    named = [each for each in implementations() if each.name == name]
    able = [each for each in named if set(options or ()) <= set(each.options)]
    reasons = {each: each.decline(spec) for each in able}
    willing = [each for each, reason in reasons.items() if reason is None]
    if willing:
        return [each for each in willing if not each.last_resort] or willing, ""
    if not able:
        return [], f"does not take the options {sorted(options or ())}"
    return [], "; ".join(dict.fromkeys(str(reason) for reason in reasons.values()))


def build_step(
    implementation: Implementation,
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    tiling: Tiling,
) -> Step:
    """Check the constants against `spec`, then build, for any padding mode."""
    if tuple(weight.shape) != spec.weight_shape:
        raise InputError(f"weight has shape {tuple(weight.shape)}, expected {spec.weight_shape}")
    if bias is not None and tuple(bias.shape) != (spec.out_channels,):
        raise InputError(f"bias has shape {tuple(bias.shape)}, expected ({spec.out_channels},)")
    if reason := implementation.decline(kernel_spec(spec)):
        raise InputError(f"{implementation.name} cannot run this convolution: {reason}")
    bias = None if bias is None else bias.detach()
    step = implementation.build(kernel_spec(spec), weight.detach(), bias, tiling)
    if spec.padding_mode == "zeros" or not any(spec.padding):
        return step
    return lambda x, *residual: step(spec.pad(x), *residual)
