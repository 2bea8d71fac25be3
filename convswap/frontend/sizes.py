"""Chooses the traces of a model: general ones, and before them one for each planned size.

A size gets its own trace if the model's Python looks at sizes, or if the general trace leaves work
outside one region that `frontend.fixed` can bring into it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from convswap.backends.base import Backend
from convswap.frontend.capture.flow import operation_of, viewed_source
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.trace import Trace, image_sizes
from convswap.frontend.capture.tracer import capture
from convswap.frontend.fixed import at_fixed_size
from convswap.frontend.fixed.maps import Obstacles
from convswap.frontend.fusion.fuser import Fusion, nodes_in_regions, placed_regions
from convswap.frontend.fusion.patterns import shape
from convswap.frontend.wiring import CASTS, runs_in_torch, wire
from convswap.ir.dataflow import Dataflow
from convswap.support.errors import InputError
from convswap.support.text import after


@dataclass(frozen=True)
class Traces:
    all: list[Trace]  # those for one size, then the general ones
    refusals: dict[str, str]  # that hold at the planned sizes
    export_blockers: list[str]


def trace_sizes(model: nn.Module, examples: Sequence[Example], first: Example) -> Traces:
    """`first` gives the general traces."""
    general, sized, blockers = capture(model, first), list[Trace](), list[str]()
    refusals, done = general.refusals, set[object]()
    for example in examples:
        if (size := image_sizes(example.tensors)) in done:
            continue
        found = capture(model, example, pins=True) if general.depends_on_size else general
        if (trace := found.whole) is None:
            refusals = found.refusals | general.refusals
            blockers += found.why_not_whole()
            continue
        trace, obstacles = _as_one_region(trace, model, example)
        blockers += obstacles
        if trace.sizes:
            sized.append(trace)
            refusals = {} if example is examples[0] else refusals
        if not (obstacles and trace.sizes):  # whose guards may hold it to its batch
            done.add(size)
    return Traces([*sized, *general.traces], refusals, list(dict.fromkeys(blockers)))


def _as_one_region(trace: Trace, model: nn.Module, example: Example) -> tuple[Trace, list[str]]:
    """The better form of `trace`, and what keeps that from being exported."""
    weights = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if not example.backend.runs_whole_models or weights - {torch.float32}:
        return trace, ["only a float32 model on the CPU exports"]
    fusion, obstacles = Fusion(trace, model), []
    if trace.sizes or not is_one_region(fusion):
        try:
            inputs = trace.signature.tensors(example.args, example.kwargs) or ()
            fixed = at_fixed_size(trace, model, inputs)
            if not (obstacles := _left_outside(own := Fusion(fixed, model))):
                return fixed, kernel_blockers(own, example.backend)
        except Obstacles as found:
            obstacles = list(found.args)
    try:
        wire(fusion, example)
    except InputError as refusal:
        return trace, obstacles or [str(refusal)]
    return trace, kernel_blockers(fusion, example.backend)


def is_one_region(fusion: Fusion) -> bool:
    """Whether all else that it does with the input's values is to view them."""
    return len(placed_regions(fusion)) == 1 and all(
        operation_of(n) in _VIEWS for n in _outside(fusion)
    )


def _left_outside(fusion: Fusion) -> list[str]:
    """Of a fixed-size trace, in which only casts and views belong outside the region."""
    edges = (*_VIEWS, *CASTS)
    left = [n for n in _outside(fusion) if operation_of(n) not in edges and not viewed_source(n)]
    if len(placed_regions(fusion)) == 1 and not left:
        return []
    return [runs_in_torch(fusion, node) for node in left[:1]] or ["its parts share no values"]


def _outside(fusion: Fusion) -> list[fx.Node]:
    inside = nodes_in_regions(fusion)
    data = (node for node in fusion.graph.nodes if node in fusion.flow.data and node not in inside)
    return [node for node in data if node.op not in ("placeholder", "output")]


def kernel_blockers(fusion: Fusion, backend: Backend) -> list[str]:
    """The operations in its regions that have no generated kernel, on the example."""
    found = []
    for placed in placed_regions(fusion):
        shapes: Any = [shape(node) for node in placed.inputs]
        flow = Dataflow.of(placed.region, placed.region.shapes(shapes))
        for value in sorted(flow.operations.keys() - placed.region.convs.keys()):
            if not (flow.is_alias(value) or backend.operator_kernels(flow, value)):
                found.append(f"{operation_at(flow, value)} has no kernel for its arguments")
    return found


def operation_at(flow: Dataflow, value: int) -> str:
    earlier = [conv.name for number, conv in flow.region.convs.items() if number < value]
    return f"its {type(flow.operations[value]).__name__} {after(earlier)}"


_VIEWS = ("flatten", "view", "reshape", "squeeze", "unsqueeze", "permute", "contiguous")
