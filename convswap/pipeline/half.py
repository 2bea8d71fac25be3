"""Decides how far half precision can go in a model, by its measured error.

bfloat16 keeps 8 bits, so a map with a large offset loses its signal in it. There are two remedies:
keep the maps after a layer in float32, or the layer itself. They are ranked by the error that each
removes locally, and the model's own error says how many are needed.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from convswap.compress.analysis.outputs import comparable
from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.data.batches import Batch
from convswap.compress.quantize.interception import phases_of
from convswap.frontend.module.forward import RegionNode
from convswap.frontend.module.wrapper import assemble, graphs_of, plain_copy
from convswap.ir.narrow import HalfLayer, NarrowLayer
from convswap.ir.spec import shape_of
from convswap.lowering.dataflow import Dataflow
from convswap.ops.region import Region
from convswap.pipeline.swap import PlannedModel, by_every_name
from convswap.runtime.notices import Silence
from convswap.support.errors import InputError

MOST_HALF_ERROR = 0.1  # root mean square, over the spread of the outputs
_WIDEN_MAPS, _KEEP_LAYER = range(2)
_Remedy = tuple[int, str]  # with the name of the layer's weight


def half_layers(
    planned: PlannedModel, names: Iterable[str], element: torch.dtype
) -> dict[str, NarrowLayer]:
    """Half-precision forms of the layers with these weights."""
    planar = not planned.examples[0].image.is_cpu
    return {
        name: HalfLayer(element, phases_of(planned.model, name), planar=planar) for name in names
    }


def within_error(
    planned: PlannedModel,
    layers: Mapping[str, NarrowLayer],
    batches: Sequence[Batch],
    most_error: float,
) -> dict[str, NarrowLayer]:
    """`layers` after the fewest remedies. `planned` is the float model. int8 counts as exact."""
    model = planned.model
    plain, twin = (plain_copy(model, share_parameters=True) for _ in range(2))
    simulated = assemble(
        twin, planned.captured.traces, planned.plan.plans, planned.examples[0], notices=Silence()
    )
    programs = (graph.review().program for graph in graphs_of(simulated))
    nodes = [n for p in programs if p for n in p.children() if isinstance(n, RegionNode)]
    expected = [comparable(batch.matching(model).call(plain)) for batch in batches]

    def remedied(remedies: Sequence[_Remedy]) -> dict[str, NarrowLayer]:
        wide, kept = (
            weights_named(model, (name for kind, name in remedies if kind == wanted))
            for wanted in (_WIDEN_MAPS, _KEEP_LAYER)
        )
        return {
            name: replace(layer, wide_maps=True) if name in wide else layer  # type: ignore[type-var]
            for name, layer in layers.items()
            if name not in kept
        }

    def is_fine(remedies: Sequence[_Remedy], errors: dict[_Remedy, float] | None = None) -> bool:
        chosen, spread = by_every_name(model, remedied(remedies)), OutputSpread()
        for node in nodes:
            node.runner = _Simulation(node.region, chosen, errors)
        for batch, before in zip(batches, expected, strict=True):
            after = comparable(batch.matching(model).call(twin))
            if any(
                b.isfinite().all() and not a.isfinite().all()
                for a, b in zip(after, before, strict=False)
            ):
                return False  # float16 has overflowed
            spread.add(len(batch), before, after)
        return (spread.relative_error() or 0.0) <= most_error

    errors: dict[_Remedy, float] = defaultdict(float)
    if is_fine((), errors):
        return dict(layers)
    worst = sorted(errors, key=errors.__getitem__, reverse=True)
    count = bisect.bisect_left(range(len(worst)), True, 1, key=lambda n: is_fine(worst[:n]))
    return remedied(worst[:count])


class _Simulation:
    """Stands in for a region's runner, and rounds only what is in half precision.

    If there are `errors`, it notes what each remedy would remove.
    """

    def __init__(
        self, region: Region, layers: Mapping[str, NarrowLayer], errors: dict[_Remedy, float] | None
    ) -> None:
        self._region, self._layers, self._errors = region, layers, errors

    def __call__(self, *inputs: Tensor, channels_last: bool) -> tuple[Tensor, ...] | None:
        region = self._region
        try:
            shapes = region.shapes([*map(shape_of, inputs)])
        except InputError:
            return None
        flow = Dataflow.of(region, shapes, region.narrow_layers(self._layers))
        names = {value: {region.convs[value].weight_name} for value in flow.quantized}

        def narrow(value: int, *arguments: Tensor) -> Tensor:
            exact = partial(flow.operations[value], *arguments)
            if flow.quantized[value].input:
                return exact()
            return self._noted(_KEEP_LAYER, names[value], flow.on_rounded(value, *arguments), exact)

        def stored(value: int, y: Tensor) -> Tensor:
            sources = flow.operations[value].inputs
            origins = names.setdefault(value, set().union(*(names.get(i, ()) for i in sources)))
            if (rounded := flow.as_stored(value, y)) is y:
                return y
            remedy = _WIDEN_MAPS if flow.types[value].channels_last else _KEEP_LAYER
            return self._noted(remedy, origins, rounded, lambda: y)

        layout = torch.channels_last if channels_last else torch.contiguous_format
        return tuple(
            y.contiguous(memory_format=layout) for y in flow.simulate(inputs, narrow, stored)
        )

    def _noted(
        self, remedy: int, names: Iterable[str], rounded: Tensor, exact: Callable[[], Tensor]
    ) -> Tensor:
        if self._errors is not None:
            y = exact()
            signal = y - y.mean((0, 2, 3) if y[0, 0].numel() > 1 else None, keepdim=True)
            error = float(((rounded - y).norm() / signal.norm()).nan_to_num(math.inf))
            for name in names:
                self._errors[remedy, name] = max(self._errors[remedy, name], error)
        return rounded


def weights_named(model: nn.Module, names: Iterable[str]) -> set[str]:
    """A tied weight has several names, and is quantised under its first."""
    by_any_name = dict(model.named_parameters(remove_duplicate=False))
    meant = {id(by_any_name[name]) for name in names if name in by_any_name}
    return {name for name, weight in model.named_parameters() if id(weight) in meant}
