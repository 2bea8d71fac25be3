"""The plan in the file: choices by layer name, which any release may follow or replace."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from convswap.formats.saving.container import LayerHint, RegionHint
from convswap.frontend.capture.trace import Trace
from convswap.frontend.fusion.fuser import Fusion, PlacedRegion, placed_regions
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import OptimizedModel, graphs_of
from convswap.ir.ops.conv import Conv
from convswap.ir.plan import Choice, RegionPlan, Schedule
from convswap.ir.precision import NarrowLayer
from convswap.ir.region import Region
from convswap.ir.spec import Shape
from convswap.support.errors import InputError
from convswap.tuning.rules.reading import check_options

_LARGEST_NUMBER = 2**31
# The file's key for each field of a schedule.
_SCHEDULE_KEYS = {
    "micro_batch": "images_per_pass",
    "per_thread": "pass_per_thread",
    "cuda_graph": "cuda_graph",
}
_UNPLANNED = LayerHint("", "torch")
_DENSE = Choice("shift", "features")  # on more than one pixel, the runtime takes another method


def describe(fast: OptimizedModel) -> Iterator[RegionHint]:
    for graph in graphs_of(fast):
        for region, plans in graph.planned_regions():
            yield from (_region_hint(graph.trace, region, plan) for plan in plans)


def _region_hint(trace: Trace, region: Region, plan: RegionPlan) -> RegionHint:
    layers = []
    for value, conv in region.convs.items():
        choice = plan.choices.get(value, _UNPLANNED)
        options = dict(choice.tiling), dict(choice.lossy)
        layers.append(LayerHint(conv.name, choice.implementation, choice.method, *options))
    settings = {key: getattr(plan.schedule, name) for name, key in _SCHEDULE_KEYS.items()}
    return RegionHint(trace.path, plan.input_shapes, tuple(layers), settings, trace.sizes)


def check(hints: Sequence[RegionHint]) -> None:
    for hint in hints:
        sizes = [size for shape in hint.input_shapes for size in shape]
        if not all(0 < size < _LARGEST_NUMBER for size in sizes):
            raise InputError("its plan declares an absurd size")
        for layer in hint.layers:
            if not set(layer.lossy) <= {"compress_rate", "preserve_energy"}:
                raise InputError("its plan has a lossy option that this convswap does not know")
            check_options("fft", layer.lossy)


def plans_for(
    trace: Trace,
    module: nn.Module,
    hints: Sequence[RegionHint],
    quantized: Mapping[str, NarrowLayer],
) -> Plans:
    """No plans, which leave the graph as it was traced, if the file has none for this module."""
    own = [hint for hint in hints if (hint.module, hint.sizes) == (trace.path, trace.sizes)]
    plans = []
    for placed in placed_regions(Fusion(trace, module)) if own else ():
        layers = _int8_in(placed.region, quantized)
        plans.append(
            [dataclasses.replace(plan, quantized=layers) for plan in _region_plans(placed, own)]
        )
    return plans


def _int8_in(region: Region, quantized: Mapping[str, NarrowLayer]) -> dict[int, NarrowLayer]:
    layers, convs = region.narrow_layers(quantized), region.convs
    for value, layer in layers.items():
        conv = convs[value]
        if layer.input and len(layer.input.gain) != conv.weight_shape[1] * conv.groups:
            raise InputError(f"the gains of {conv.name[:80]!r} do not fit its input channels")
    return layers


def _region_plans(placed: PlacedRegion, hints: Sequence[RegionHint]) -> list[RegionPlan]:
    region = placed.region
    # Older files name only 2-D convolutions.
    named = {layer.name for hint in hints for layer in hint.layers}
    convs = {
        v: conv for v, conv in region.convs.items() if conv.origin == "conv2d" or conv.name in named
    }
    unnamed = dict.fromkeys(region.convs.keys() - convs.keys(), _DENSE)
    if fitting := [hint for hint in hints if _fits(hint, region, convs)]:
        return [
            RegionPlan(hint.input_shapes, _choices(convs, hint.layers) | unnamed, _schedule(hint))
            for hint in fitting
        ]
    # The graph was divided otherwise when it was saved, but each layer's choice still holds.
    by_name: dict[str, list[tuple[LayerHint, RegionHint]]] = defaultdict(list)  # for each size
    for hint in hints:
        for name, layer in {layer.name: layer for layer in reversed(hint.layers)}.items():
            by_name[name].append((layer, hint))
    traced = tuple(node.meta["traced"].tensor.shape for node in placed.inputs)
    entries = next((by_name[conv.name] for conv in convs.values() if conv.name in named), [])
    plans = []
    for size, shapes in enumerate([hint.input_shapes for _, hint in entries] or [traced]):
        if (fits := _takes(region, shapes)) or not size:
            choices = [by_name[conv.name][: size + 1] for conv in convs.values()]
            layers = [found[-1][0] if found else _UNPLANNED for found in choices]
            plans.append(RegionPlan(shapes if fits else traced, _choices(convs, layers) | unnamed))
    return plans


def _fits(hint: RegionHint, region: Region, convs: Mapping[int, Conv]) -> bool:
    same = [layer.name for layer in hint.layers] == [conv.name for conv in convs.values()]
    return same and _takes(region, hint.input_shapes)


def _takes(region: Region, shapes: Sequence[Shape]) -> bool:
    try:
        region.shapes(shapes)
    except InputError:
        return False
    return True


def _choices(convs: Mapping[int, Conv], layers: Sequence[LayerHint]) -> dict[int, Choice]:
    return {
        value: Choice(layer.implementation, layer.method, layer.tiling, layer.lossy)
        for value, layer in zip(convs, layers, strict=True)
    }


def _schedule(hint: RegionHint) -> Schedule:
    settings: dict[str, Any] = {}
    for name, key in _SCHEDULE_KEYS.items():
        value: Any = hint.schedule.get(key)
        if type(value) is type(getattr(Schedule, name)) and 0 <= value < _LARGEST_NUMBER:
            settings[name] = value
    return Schedule(**settings)
