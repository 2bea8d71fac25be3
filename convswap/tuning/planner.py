"""Decides how every convolution runs: time each alone, join them up, confirm in place."""

import enum
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from convswap.backends.base import Backend, WeightStore
from convswap.backends.devices import backend_for
from convswap.backends.implementation import Routine
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.conv import Conv
from convswap.ir.plan import Choice, LayerDecision, RegionPlan, Schedule, Tiling
from convswap.ir.precision import NarrowLayer
from convswap.ir.region import Region
from convswap.ir.spec import Shape
from convswap.runtime.building import Prebuilt
from convswap.support.progress import Progress, silent
from convswap.support.timer import time_interleaved
from convswap.tuning.in_place import Choices, InPlaceTiming
from convswap.tuning.layer import Layer, TuningSettings
from convswap.tuning.rules import RuleSet
from convswap.tuning.search import measure_layers
from convswap.tuning.timing import recall_timing, remember_timing
from convswap.tuning.trials import choose_kernels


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
    prebuilt: Prebuilt


@torch.no_grad()
def plan_regions(
    calls: Sequence[RegionCall],
    *,
    rules: RuleSet,
    force: str | None = None,
    options: Mapping[str, Tiling] | None = None,
    progress: Progress = silent,
    quantized: Mapping[str, NarrowLayer] | None = None,
) -> list[PlannedRegion]:
    """`quantized` has the narrow layers, by the name of their weight."""
    narrow = quantized or {}
    settings = TuningSettings(rules, force, options or {}, _evict_bytes(calls, narrow))
    convs = {id(call.region): _folding_once(call.region) for call in calls}
    regions = []
    for call in calls:
        region, backend = call.region, backend_for(call.device)
        shapes = tuple((n, c, h, w) for n, c, h, w in call.input_shapes)
        flow = Dataflow.of(region, region.shapes(shapes), region.narrow_layers(narrow), call.dtype)
        specs = backend.layer_specs(flow).items()
        layers = {value: Layer(convs[id(region)][value], spec, settings) for value, spec in specs}
        regions.append((call, backend, shapes, flow, layers))

    every_layer = [layer for *_, layers in regions for layer in layers.values()]
    measure_layers(every_layer, partial(progress, "Timing candidates"))

    results: list[PlannedRegion] = []
    stores: dict[int, WeightStore] = {}  # a region's sizes share what they can
    for call, backend, shapes, flow, layers in regions:
        progress("Confirming in place", len(results), len(calls))
        kernels, operators = choose_kernels(backend, flow)
        choices, schedule = _choose(call, flow, layers, operators)
        store = stores.setdefault(id(call.region), backend.weight_store())
        decisions, verified = _decide(layers, choices, flow.batch, store)
        choices = {value: decision.choice for value, decision in decisions.items()}
        plan = RegionPlan(shapes, choices, schedule, kernels, flow.quantized)
        prebuilt = Prebuilt(backend, verified | operators)
        results.append(PlannedRegion(plan, list(decisions.values()), prebuilt))
    progress("Confirming in place", len(calls), len(calls))
    for device in {call.device for call in calls}:
        # Some of the candidates needed far more memory than the chosen ones will.
        backend_for(device).release_memory()
    return results


def _folding_once(region: Region) -> dict[int, Conv]:
    return {v: replace(conv, weights=cache(conv.weights)) for v, conv in region.convs.items()}


def _choose(
    call: RegionCall, flow: Dataflow, layers: dict[int, Layer], operators: Mapping[int, Routine]
) -> tuple[Choices, Schedule]:
    if not layers:
        return {}, Schedule()
    spec, backend = next(iter(layers.values())).spec, backend_for(call.device)
    contenders = [layer.contenders() for layer in layers.values()]
    convs = call.region.convs  # their layers' keys stand for them, without their names
    wiring = [each.inputs if value in convs else each for value, each in flow.operations.items()]
    layer_keys = [layer.key for layer in layers.values()]
    key = (wiring, flow.types, flow.batch, call.channels_last, layer_keys, contenders)
    if stored := recall_timing(backend, *key):
        return dict(stored[0]), Schedule(**stored[1])

    outside = Kind.CHANNELS_LAST if call.channels_last else Kind.NCHW
    live, leaving = flow.live_bytes(), sum(flow.types[value].image_bytes for value in flow.outputs)
    per_float = conversion_seconds(backend, spec.dtype)
    sizes = [layer.spec.batch * live[value] for value, layer in layers.items()]
    sizes.append(layers[max(layers)].spec.batch * leaving)
    conversions = [size / 4 * per_float for size in sizes]
    mixed = cheapest_path(contenders, conversions, outside, backend)
    # Timed alone, PyTorch's conv does not show what it costs to break up a segment.
    unbroken = [
        next((choice for _, choice in ranked if backend.is_generated(choice)), fallback)
        for ranked, fallback in zip(contenders, mixed, strict=True)
    ]
    paths = [mixed] if mixed == unbroken else [mixed, unbroken]

    in_place = InPlaceTiming(flow, layers, operators, call.channels_last)
    choices, schedule = in_place.fastest([dict(zip(layers, path, strict=True)) for path in paths])
    choices = in_place.refine(choices, schedule)
    remember_timing((list(choices.items()), schedule), backend, *key)
    return choices, schedule


def _decide(
    layers: Mapping[int, Layer], choices: Choices, batch: int, store: WeightStore
) -> tuple[dict[int, LayerDecision], dict[int, Routine]]:
    """The weights go into one block, where they are verified and where the model will use them."""
    kernels = store.place(
        {v: k for v, each in layers.items() if (k := each.final_kernel(choices[v]))}
    )
    decisions = {v: layer.decide(choices[v], batch, kernels.get(v)) for v, layer in layers.items()}
    return decisions, {v: each for v, each in kernels.items() if decisions[v].choice == choices[v]}


def _evict_bytes(calls: Sequence[RegionCall], quantized: Mapping[str, NarrowLayer]) -> int:
    weights = sum(
        math.prod(conv.weight_shape)
        * (layer.element if (layer := quantized.get(conv.weight_name)) else call.dtype).itemsize
        for call in calls
        for conv in call.region.convs.values()
    )
    return max((backend_for(call.device).eviction_bytes(weights) for call in calls), default=0)


# Leaving a native segment and entering the next costs about this much Python.
_CALL_SECONDS = 20e-6


class Kind(enum.Enum):
    NATIVE = enum.auto()
    NCHW = enum.auto()
    CHANNELS_LAST = enum.auto()


def _kind(backend: Backend, choice: Choice) -> Kind:
    if backend.is_generated(choice):
        return Kind.NATIVE
    return Kind.CHANNELS_LAST if choice.channels_last else Kind.NCHW


def cheapest_path(
    contenders: Sequence[Sequence[tuple[float, Choice]]],
    conversions: Sequence[float],
    outside: Kind,
    backend: Backend,
) -> list[Choice]:
    """One choice for each layer, in execution order, by dynamic programming.

    `conversions` has the seconds to change the layout of everything that is live before each
    layer and after the last. `outside` is the layout of the region's inputs and outputs.
    """

    def edge(before: Kind, after: Kind, conversion: float) -> float:
        converts = (before is Kind.CHANNELS_LAST) != (after is Kind.CHANNELS_LAST)
        enters = after is Kind.NATIVE and before is not Kind.NATIVE
        return converts * conversion + enters * _CALL_SECONDS

    # The cheapest path so far that ends in each kind, and its seconds.
    paths: dict[Kind, tuple[float, list[Choice]]] = {outside: (0.0, [])}

    def cheapest_into(kind: Kind, conversion: float) -> tuple[float, list[Choice]]:
        costs = ((total + edge(k, kind, conversion), path) for k, (total, path) in paths.items())
        return min(costs, key=operator.itemgetter(0))

    for ranked, conversion in zip(contenders, conversions, strict=False):
        longer = {}
        for seconds, choice in ranked:
            if (kind := _kind(backend, choice)) not in longer:
                total, path = cheapest_into(kind, conversion)
                longer[kind] = total + seconds, [*path, choice]
        paths = longer
    return cheapest_into(outside, conversions[-1])[1]


@cache
def conversion_seconds(backend: Backend, dtype: torch.dtype) -> float:
    """To change the layout of one element, averaged over both directions."""
    planar = torch.ones((1, 128, 56, 56), dtype=dtype, device=backend.device)

    def there_and_back(x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last).contiguous()

    timer = backend.timer(there_and_back, [planar], {})
    spread = time_interleaved({0: timer.run}, budget=0, clock=operator.call)[0]
    return spread.median / (2 * planar.numel())
