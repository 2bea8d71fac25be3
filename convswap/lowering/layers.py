"""Builds a convolution as chosen, adapting a choice that was made for another size or machine."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import Target
from convswap.ir.narrow import NarrowLayer
from convswap.ir.plan import Choice, RegionPlan, Tiling
from convswap.ir.quantization import QuantizedLayer
from convswap.ir.spec import ConvSpec, NarrowCall
from convswap.kernels import registry
from convswap.kernels.base import Built
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.liveness import images_in_cache, opening, weight_bytes
from convswap.ops.region import Region
from convswap.support.errors import InputError

PLAIN_TORCH = Choice("torch", "eager", {"layout": "nchw"})
_DENSITY_STEP = 1.4

# Convolutions that are already built as a plan says, by their value and spec.
Prebuilt = Mapping[tuple[int, ConvSpec], PackedKernel]


def density_of(weight: Tensor) -> float:
    return int(torch.count_nonzero(weight)) / weight.numel()


def density_class(density: float) -> float:
    """Layers in one class are offered the same tilings and share their timings."""
    return min(_DENSITY_STEP ** round(math.log(max(density, 1e-3), _DENSITY_STEP)), 1.0)


def layer_specs(
    flow: Dataflow, dtype: torch.dtype, device: str, target: Target
) -> dict[int, ConvSpec]:
    """Each convolution as it is tuned and built: on the images that go through it together."""
    pass_size = min(flow.batch, images_in_cache(flow, target)) if device == "cpu" else flow.batch
    whole_batch, specs = takes_whole_batch(flow, target), {}
    early = opening(flow, target) if device == "cpu" else set()
    for value, conv in flow.region.convs.items():
        inputs = tuple(flow.input_types(value))
        channels, height, width = inputs[0].shape
        batch = flow.batch if value in whole_batch else pass_size
        if value in early:
            batch = min(batch, target.threads)
        specs[value] = conv.spec((batch, channels, height, width), dtype, device)
        if (layer := flow.quantized.get(value)) and layer.planar:
            specs[value] = replace(specs[value], dtype=layer.element)
        elif layer:
            specs[value] = replace(
                specs[value], narrow=NarrowCall(layer, inputs, flow.types[value])
            )
    return specs


def takes_whole_batch(flow: Dataflow, target: Target) -> set[int]:
    """A large head, whose weights would leave the cache between passes, and what follows it."""
    convs, values, together = flow.region.convs, set(), False
    for value in flow.operations:
        large = value in convs and weight_bytes(flow, value) > target.l3_bytes // 2
        if together := flow.types[value].pixels == 1 and (large or together):
            values.add(value)
    return values


def build_planned(
    flow: Dataflow, plan: RegionPlan, target: Target, prebuilt: Prebuilt | None = None
) -> Iterator[tuple[int, Choice, Built]]:
    """Each convolution's value, the choice that it could follow, and what that built."""
    convs = flow.region.convs
    sample, _ = next(iter(convs.values())).weights()
    for value, spec in layer_specs(flow, sample.dtype, sample.device.type, target).items():
        wanted = plan.choices.get(value, PLAIN_TORCH)
        packed = prebuilt.get((value, spec)) if prebuilt else None
        if packed is not None and packed.kernel.target == target:
            yield value, wanted, packed
        else:
            yield value, *build_nearest(wanted, spec, *convs[value].weights(), target)


def still_quantized(
    region: Region, plan: RegionPlan, just_built: Container[int] = ()
) -> dict[int, NarrowLayer]:
    """The plan's narrow layers, but for those whose weights have since left their grid."""
    convs, kept = region.convs, {}
    for value, layer in plan.quantized.items():
        if value in just_built or not isinstance(layer, QuantizedLayer):
            kept[value] = layer
            continue
        weight, _ = convs[value].weights()
        with contextlib.suppress(InputError):
            if weight.is_cpu and weight.dtype == torch.float32:
                layer.integers(weight)
                kept[value] = layer
    return kept


def build_choice(
    choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None, target: Target
) -> Built:
    implementation = registry.find(choice.implementation, choice.method, target)
    if implementation is None:
        raise InputError(f"there is no {choice.implementation} method {choice.method!r}")
    return registry.build(implementation, spec, weight, bias, {**choice.tiling, **choice.lossy})


def build_nearest(
    choice: Choice, spec: ConvSpec, weight: Tensor, bias: Tensor | None, target: Target
) -> tuple[Choice, Built]:
    """The closest thing to `choice` that the tuner could have picked here, else PyTorch's conv."""
    methods, _ = registry.accepting(choice.implementation, spec, choice.lossy, target)
    same = registry.find(choice.implementation, choice.method, target)
    if same is not None and registry.refusal(same, spec) is None:
        methods = [same, *methods]
    for method in methods:
        options = {key: value for key, value in choice.tiling.items() if key in method.options}
        offered = method.tilings(spec, density_class(density_of(weight)))
        nearest = max(offered, key=lambda tiling: _likeness(tiling, choice.tiling), default={})
        adapted = Choice(method.name, method.method, {**nearest, **options}, choice.lossy)
        with contextlib.suppress(InputError):
            return adapted, build_choice(adapted, spec, weight, bias, target)
    return PLAIN_TORCH, build_choice(PLAIN_TORCH, spec, weight, bias, target)


def _likeness(tiling: Tiling, wanted: Tiling) -> list[bool]:
    """Compares so that a tiling's earlier keys, which matter more, decide first."""
    return [wanted.get(key) == value for key, value in tiling.items()]
