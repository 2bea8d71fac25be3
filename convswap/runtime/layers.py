"""Builds the step for a choice, adapting one that was made for another size or machine."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from convswap.ir.plan import Choice
from convswap.ir.region import Region
from convswap.ir.spec import ConvSpec, Shape
from convswap.kernels import registry
from convswap.kernels.base import Step, Tiling
from convswap.lowering.liveness import images_in_cache
from convswap.support.errors import InputError

PLAIN_TORCH = Choice("torch", "eager", {"layout": "nchw"})
_DENSITY_STEP = 1.4


def density_of(weight: Tensor) -> float:
    return int(torch.count_nonzero(weight)) / weight.numel()


def density_class(density: float) -> float:
    """Layers in one class are offered the same tilings and share their timings."""
    return min(_DENSITY_STEP ** round(math.log(max(density, 1e-3), _DENSITY_STEP)), 1.0)


def layer_specs(
    region: Region, shapes: Sequence[Shape], dtype: torch.dtype, device: str
) -> dict[int, ConvSpec]:
    """Each convolution as it is tuned and built: on the images that go through it together."""
    batch = shapes[0][0]
    if device == "cpu" and dtype == torch.float32:
        batch = min(batch, images_in_cache(region, shapes))
    return {
        value: conv.spec((batch, *shapes[conv.inputs[0]][1:]), dtype, device)
        for value, conv in region.convs.items()
    }


def build_choice(choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None) -> Step:
    implementation = registry.find(choice.implementation, choice.method)
    if implementation is None:
        raise InputError(f"there is no {choice.implementation} method {choice.method!r}")
    return registry.build_step(
        implementation, spec, weight, bias, {**choice.tiling, **choice.lossy}
    )


def build_nearest(
    choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None
) -> tuple[Choice, Step]:
    """The closest thing to `choice` that the tuner could have picked here, else PyTorch's conv."""
    methods, _ = registry.accepting(choice.implementation, spec, choice.lossy)
    same = registry.find(choice.implementation, choice.method)
    if same is not None and same.decline(registry.kernel_spec(spec)) is None:
        methods = [same, *methods]
    for method in methods:
        options = {key: value for key, value in choice.tiling.items() if key in method.options}
        offered = method.tilings(registry.kernel_spec(spec), density_class(density_of(weight)))
        nearest = max(offered, key=lambda tiling: _likeness(tiling, choice.tiling), default={})
        adapted = Choice(method.name, method.method, {**nearest, **options}, choice.lossy)
        with contextlib.suppress(InputError):
            return adapted, build_choice(adapted, spec, weight, bias)
    return PLAIN_TORCH, build_choice(PLAIN_TORCH, spec, weight, bias)


def _likeness(tiling: Tiling, wanted: Tiling) -> list[bool]:
    """Compares so that a tiling's earlier keys, which matter more, decide first."""
    return [wanted.get(key) == value for key, value in tiling.items()]
