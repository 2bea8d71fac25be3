"""Decides how every convolution runs: time each alone, join them up, confirm in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from convswap.codegen.target import host_target
from convswap.ir.narrow import NarrowLayer
from convswap.ir.plan import LayerDecision, RegionPlan, Tiling
from convswap.ir.spec import Shape
from convswap.kernels.registry import implementation_names
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.layers import Prebuilt, layer_specs
from convswap.lowering.liveness import live_bytes
from convswap.ops.conv import Conv
from convswap.ops.region import Region
from convswap.runtime.constants import ConstantStore
from convswap.runtime.executable import Schedule
from convswap.runtime.loading import release_workspaces
from convswap.support.errors import InputError
from convswap.support.suggest import unknown
from convswap.tuning import timing_cache
from convswap.tuning.layer import Layer, TuningSettings
from convswap.tuning.layouts import Kind, cheapest_path, conversion_seconds, kind_of
from convswap.tuning.operations import better_in_torch
from convswap.tuning.race import ballast
from convswap.tuning.rehearsal import Choices, Rehearsal
from convswap.tuning.rules.ruleset import RuleSet
from convswap.tuning.search import measure_layers


@dataclass(frozen=True)
class RegionCall:
    """A region as the model calls it. `channels_last` is the layout of its inputs and outputs."""

    region: Region
    input_shapes: Sequence[Shape]
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    channels_last: bool = False


class PlannedRegion(NamedTuple):
    plan: RegionPlan
    decisions: list[LayerDecision]
    prebuilt: Prebuilt  # the very kernels and constants that were verified


@torch.no_grad()
def plan_regions(
    calls: Sequence[RegionCall],
    *,
    rules: RuleSet,
    force: str | None = None,
    options: Mapping[str, Tiling] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    quantized: Mapping[str, NarrowLayer] | None = None,
) -> list[PlannedRegion]:
    """`quantized` has the layers that run in int8, by the name of their weight."""
    if force is not None and force not in implementation_names():
        raise InputError(unknown("implementation", force, implementation_names()))
    report = progress or (lambda stage, done, total: None)
    settings = TuningSettings(rules, force, options or {}, _evict_bytes(calls, quantized or {}))
    flows = [_flow(call, quantized or {}) for call in calls]
    convs = {id(call.region): _folding_once(call.region) for call in calls}
    regions = [
        _layers(call, convs[id(call.region)], flow, settings)
        for call, flow in zip(calls, flows, strict=True)
    ]

    every_layer = [layer for layers in regions for layer in layers.values()]
    measure_layers(every_layer, partial(report, "Timing candidates"))

    results: list[PlannedRegion] = []
    stores = {key: ConstantStore() for key in convs}  # a region's sizes share what they can
    for call, flow, layers in zip(calls, flows, regions, strict=True):
        report("Confirming in place", len(results), len(calls))
        choices, schedule = _choose(call, flow, layers)
        native = any(kind_of(choice) is Kind.NATIVE for choice in choices.values())
        decisions, prebuilt = _decide(layers, choices, flow.batch, stores[id(call.region)])
        plan = RegionPlan(
            tuple((n, c, h, w) for n, c, h, w in call.input_shapes),
            {value: decision.choice for value, decision in decisions.items()},
            schedule.images_per_pass,
            schedule.pass_per_thread,
            schedule.cuda_graph,
            better_in_torch(flow) if native else frozenset(),
            flow.quantized,
        )
        results.append(PlannedRegion(plan, list(decisions.values()), prebuilt))
    report("Confirming in place", len(calls), len(calls))
    # Some of the candidates needed far more memory than the chosen ones will.
    release_workspaces()
    ballast.cache_clear()
    return results


def _flow(call: RegionCall, quantized: Mapping[str, NarrowLayer]) -> Dataflow:
    shapes = call.region.shapes([(n, c, h, w) for n, c, h, w in call.input_shapes])
    return Dataflow.of(call.region, shapes, call.region.narrow_layers(quantized))


def _folding_once(region: Region) -> dict[int, Conv]:
    return {v: replace(conv, weights=cache(conv.weights)) for v, conv in region.convs.items()}


def _layers(
    call: RegionCall, convs: Mapping[int, Conv], flow: Dataflow, settings: TuningSettings
) -> dict[int, Layer]:
    specs = layer_specs(flow, call.dtype, torch.device(call.device).type, host_target())
    return {value: Layer(convs[value], spec, settings) for value, spec in specs.items()}


def _choose(call: RegionCall, flow: Dataflow, layers: dict[int, Layer]) -> tuple[Choices, Schedule]:
    if not layers:
        return {}, Schedule()
    spec = next(iter(layers.values())).spec
    contenders = [layer.contenders() for layer in layers.values()]
    convs = call.region.convs  # their layers' keys stand for them, without their names
    wiring = [each.inputs if value in convs else each for value, each in flow.operations.items()]
    key = (
        wiring,
        flow.types,
        flow.batch,
        call.channels_last,
        [layer.key for layer in layers.values()],
        contenders,
    )
    if stored := timing_cache.recall(spec.device, *key):
        return dict(stored[0]), Schedule(**stored[1])

    outside = Kind.CHANNELS_LAST if call.channels_last else Kind.NCHW
    live, leaving = live_bytes(flow), sum(flow.types[value].image_bytes for value in flow.outputs)
    per_float = conversion_seconds(spec.dtype, spec.device, torch.get_num_threads())
    sizes = [layer.spec.batch * live[value] for value, layer in layers.items()]
    sizes.append(layers[max(layers)].spec.batch * leaving)
    conversions = [size / 4 * per_float for size in sizes]
    mixed = cheapest_path(contenders, conversions, outside)
    # Timed alone, PyTorch's conv does not show what it costs to break up a stretch.
    unbroken = [
        next((choice for _, choice in ranked if kind_of(choice) is Kind.NATIVE), fallback)
        for ranked, fallback in zip(contenders, mixed, strict=True)
    ]
    paths = [mixed] if mixed == unbroken else [mixed, unbroken]

    rehearsal = Rehearsal(flow, layers, outside)
    choices, schedule = rehearsal.fastest([dict(zip(layers, path, strict=True)) for path in paths])
    choices = rehearsal.refine(choices, schedule)
    timing_cache.remember((list(choices.items()), schedule), spec.device, *key)
    return choices, schedule


def _decide(
    layers: Mapping[int, Layer], choices: Choices, batch: int, store: ConstantStore
) -> tuple[dict[int, LayerDecision], Prebuilt]:
    """The weights go into one block, where they are verified and where the model will use them."""
    kernels = {v: k for v, layer in layers.items() if (k := layer.final_kernel(choices[v]))}
    kernels = store.place_kernels(kernels)
    decisions = {
        value: layer.decide(choices[value], batch, kernels.get(value), store)
        for value, layer in layers.items()
    }
    passed = (value for value in kernels if decisions[value].choice == choices[value])
    return decisions, {(value, layers[value].spec): kernels[value] for value in passed}


def _evict_bytes(calls: Sequence[RegionCall], quantized: Mapping[str, NarrowLayer]) -> int:
    """Roughly what passes through the CPU's caches between two runs of a layer."""
    weights = sum(
        math.prod(conv.weight_shape)
        * (layer.element if (layer := quantized.get(conv.weight_name)) else call.dtype).itemsize
        for call in calls
        if call.device == "cpu"
        for conv in call.region.convs.values()
    )
    target = host_target()
    if weights <= target.l2_bytes:
        return 0
    # Two classes only, so that similar networks share their timings.
    return (
        4 * target.l2_bytes
        if weights <= target.l3_bytes // 2
        else min(target.l3_bytes * 5 // 4, 2**27)
    )
