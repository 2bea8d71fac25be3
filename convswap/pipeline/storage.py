"""Finds the int8 layers after which maps must stay float32, as bfloat16 would harm the outputs.

bfloat16 keeps 8 bits, so a map with a large offset loses its signal in it. Each layer's maps are
ranked by their own error, and the model's measured error says how many have to be widened.
"""

from __future__ import annotations

import bisect
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from convswap.compress.analysis.outputs import comparable
from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.data.batches import Batch
from convswap.frontend.module.forward import RegionNode
from convswap.frontend.module.wrapper import assemble, graphs_of, plain_copy
from convswap.ir.quantization import QuantizedLayer
from convswap.ir.spec import shape_of
from convswap.lowering.dataflow import Dataflow
from convswap.ops.region import Region
from convswap.pipeline.swap import PlannedModel, by_every_name


class _Simulation:
    """Stands in for a region's runner. It rounds only the maps that are stored as bfloat16."""

    def __init__(self, region: Region, layers: Mapping[str, QuantizedLayer], errors: Any) -> None:
        self.region, self.layers, self.errors = region, layers, errors

    def __call__(self, *inputs: Tensor, channels_last: bool) -> tuple[Tensor, ...] | None:
        try:
            shapes = self.region.shapes([*map(shape_of, inputs)])
        except ValueError:
            return None
        flow = Dataflow.of(self.region, shapes, self.region.int8_layers(self.layers))
        origins: dict[int, set[str]] = defaultdict(set)

        def stored(value: int, y: Tensor) -> Tensor:
            if value in flow.quantized:
                origins[value] = {self.region.convs[value].weight_name}
            else:
                origins[value] = set().union(*(origins[i] for i in flow.operations[value].inputs))
            rounded = flow.in_bfloat16(value, y)
            if self.errors is not None and rounded is not y:
                error = float((rounded - y).norm() / (y - y.mean((0, 2, 3), keepdim=True)).norm())
                for name in origins[value]:
                    self.errors[name] = max(self.errors[name], error)
            return rounded

        layout = torch.channels_last if channels_last else torch.contiguous_format
        return tuple(
            y.contiguous(memory_format=layout) for y in flow.simulate(inputs, stored=stored)
        )


def needing_wide_maps(
    planned: PlannedModel,
    layers: Mapping[str, QuantizedLayer],
    batches: Sequence[Batch],
    most_error: float,
) -> set[str]:
    """The names of their weights. `planned` is the float model, and the error is of its outputs."""
    model, named = planned.model, by_every_name(planned.model, layers)
    plain, twin = (plain_copy(model, share_parameters=True) for _ in range(2))
    simulated = assemble(twin, planned.captured.traces, planned.plan.plans, planned.examples[0])
    programs = (graph.review().program for graph in graphs_of(simulated))
    nodes = [n for p in programs if p for n in p.children() if isinstance(n, RegionNode)]
    expected = [comparable(batch.matching(twin).call(plain)) for batch in batches]

    def is_fine(wide: Sequence[str], errors: dict[str, float] | None = None) -> bool:
        chosen = {name: replace(layer, wide_maps=name in wide) for name, layer in named.items()}
        for node in nodes:
            node.runner = _Simulation(node.region, chosen, errors)
        spread = OutputSpread()
        for batch, before in zip(batches, expected, strict=True):
            spread.add(len(batch), before, comparable(batch.matching(twin).call(twin)))
        return (spread.relative_error() or 0.0) <= most_error

    errors: dict[str, float] = defaultdict(float)
    with warnings.catch_warnings(action="ignore"):  # the returned model gives its own
        if is_fine((), errors):
            return set()
        worst = sorted(errors, key=errors.__getitem__, reverse=True)
        count = bisect.bisect_left(range(len(worst)), True, 1, key=lambda n: is_fine(worst[:n]))
    return weights_named(model, worst[:count])


def weights_named(model: nn.Module, names: Iterable[str]) -> set[str]:
    """A tied weight has several names, and is quantised under its first."""
    by_any_name = dict(model.named_parameters(remove_duplicate=False))
    meant = {id(by_any_name[name]) for name in names if name in by_any_name}
    return {name for name, weight in model.named_parameters() if id(weight) in meant}
