"""Decides how every convolution runs: time each alone, join them up, confirm in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from convswap.codegen.target import current_target
from convswap.ir.plan import Candidate, LayerDecision, RegionPlan
from convswap.ir.region import Region
from convswap.ir.spec import Shape
from convswap.kernels.base import Tiling
from convswap.kernels.registry import implementation_names
from convswap.lowering.liveness import live_floats
from convswap.runtime.executable import Schedule
from convswap.runtime.layers import layer_specs
from convswap.runtime.program import release_workspaces
from convswap.support.errors import InputError
from convswap.support.suggest import unknown
from convswap.tuning import timing_cache
from convswap.tuning.layer import Layer, Policy
from convswap.tuning.layouts import Kind, cheapest_path, conversion_seconds, kind_of
from convswap.tuning.rehearsal import Choices, Rehearsal
from convswap.tuning.rules.ruleset import RuleSet
from convswap.tuning.trials import ballast


@dataclass(frozen=True)
class RegionCall:
    """A region as the model calls it. `channels_last` is the layout of its inputs and outputs."""

    region: Region
    input_shapes: Sequence[Shape]
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    channels_last: bool = False


@torch.no_grad()
def plan_regions(
    calls: Sequence[RegionCall],
    *,
    rules: RuleSet,
    force: str | None = None,
    options: Mapping[str, Tiling] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> list[tuple[RegionPlan, list[LayerDecision]]]:
    if force is not None and force not in implementation_names():
        raise InputError(unknown("implementation", force, implementation_names()))
    report = progress or (lambda stage, done, total: None)
    policy = Policy(rules, force, options or {}, _evict_bytes(calls))
    shapes = [
        call.region.shapes([(n, c, h, w) for n, c, h, w in call.input_shapes]) for call in calls
    ]
    regions = [_layers(call, each, policy) for call, each in zip(calls, shapes, strict=True)]

    every_layer = [layer for layers in regions for layer in layers.values()]
    known: dict[str, list[Candidate]] = {}
    for done, layer in enumerate(every_layer):
        report("Timing candidates", done, len(every_layer))
        layer.measure(known)
    report("Timing candidates", len(every_layer), len(every_layer))

    results: list[tuple[RegionPlan, list[LayerDecision]]] = []
    for call, region_shapes, layers in zip(calls, shapes, regions, strict=True):
        report("Confirming in place", len(results), len(calls))
        choices, schedule = _choose(call, region_shapes, layers)
        batch = region_shapes[0][0]
        decisions = {v: layer.decide(choices[v], batch) for v, layer in layers.items()}
        plan = RegionPlan(
            tuple(region_shapes[: call.region.input_count]),
            {value: decision.choice for value, decision in decisions.items()},
            schedule.images_per_pass,
            schedule.pass_per_thread,
            schedule.cuda_graph,
        )
        results.append((plan, list(decisions.values())))
    report("Confirming in place", len(calls), len(calls))
    # Some of the candidates needed far more memory than the chosen ones will.
    release_workspaces()
    ballast.cache_clear()
    return results


def _layers(call: RegionCall, shapes: list[Shape], policy: Policy) -> dict[int, Layer]:
    convs = call.region.convs
    specs = layer_specs(call.region, shapes, call.dtype, torch.device(call.device).type)
    return {value: Layer(convs[value], spec, policy) for value, spec in specs.items()}


def _choose(
    call: RegionCall, shapes: list[Shape], layers: dict[int, Layer]
) -> tuple[Choices, Schedule]:
    if not layers:
        return {}, Schedule()
    spec = next(iter(layers.values())).spec
    contenders = [layer.contenders() for layer in layers.values()]
    wiring = [(type(operation).__name__, operation.inputs) for operation in call.region.operations]
    key = (wiring, shapes, call.channels_last, [layer.key for layer in layers.values()], contenders)
    if stored := timing_cache.recall(spec.device, *key):
        return dict(stored[0]), Schedule(**stored[1])

    outside = Kind.CHANNELS_LAST if call.channels_last else Kind.NCHW
    live = live_floats(call.region, shapes)
    per_float = spec.batch * conversion_seconds(spec.dtype, spec.device, torch.get_num_threads())
    conversions = [live[value] * per_float for value in (*layers, len(shapes))]
    mixed = cheapest_path(contenders, conversions, outside)
    # Timed alone, PyTorch's conv does not show what it costs to break up a stretch.
    unbroken = [
        next((choice for _, choice in ranked if kind_of(choice) is Kind.NATIVE), fallback)
        for ranked, fallback in zip(contenders, mixed, strict=True)
    ]
    paths = [mixed] if mixed == unbroken else [mixed, unbroken]

    rehearsal = Rehearsal(call.region, shapes, layers, outside)
    choices, schedule = rehearsal.fastest([dict(zip(layers, path, strict=True)) for path in paths])
    choices = rehearsal.refine(choices, schedule)
    timing_cache.remember((list(choices.items()), schedule), spec.device, *key)
    return choices, schedule


def _evict_bytes(calls: Sequence[RegionCall]) -> int:
    """Roughly what passes through the CPU's caches between two runs of a layer."""
    weights = sum(
        math.prod(conv.weight_shape) * call.dtype.itemsize
        for call in calls
        if call.device == "cpu"
        for conv in call.region.convs.values()
    )
    target = current_target()
    if weights <= target.l2_bytes:
        return 0
    # Two classes only, so that similar networks share their timings.
    return (
        4 * target.l2_bytes
        if weights <= target.l3_bytes // 2
        else min(target.l3_bytes * 5 // 4, 2**27)
    )
