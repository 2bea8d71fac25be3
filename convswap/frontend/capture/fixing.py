"""A trace for inputs of one size, in which sizes and what follows from them are constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.flow import Flow, operation_of, run_node, traced_tensor
from convswap.frontend.capture.trace import Ref, Trace, TracedNode, map_refs, needed_nodes

_EXPECT = "convswap.expect"


@torch.no_grad()
def with_fixed_sizes(trace: Trace, module: nn.Module, inputs: Sequence[Tensor]) -> Trace:
    """Its only reads of sizes are the guards on its inputs, and those of selections by value.

    So `Flow` counts an anchor grid among its constants. Each node has its shape at these sizes.
    Raises `Mismatch` if `trace` does not hold for them.
    """
    graph = trace.graph()
    flow, given = Flow(graph), iter(inputs)
    varying = _sized_by_values(graph, flow)
    values: dict[fx.Node, Any] = {}
    nodes: list[TracedNode] = []
    fixed: list[Any] = []  # for each old node, a number or its new node

    def add(node: TracedNode) -> Ref:
        nodes.append(node)
        return Ref(len(nodes) - 1)

    for node, traced in zip(graph.nodes, trace.nodes, strict=True):
        value: Any = None
        if node.op == "placeholder":
            value = next(given)
        elif node.op != "output":
            operands: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            value = run_node(node, module, *operands)
        values[node] = value
        args, kwargs = map_refs(lambda ref: fixed[ref.index], (traced.args, traced.kwargs))
        if node not in varying and (isinstance(value, int | float) or traced.target == _EXPECT):
            fixed.append(value)
            continue
        tensor = traced.tensor and replace(traced.tensor, shape=tuple(value.shape))
        fixed.append(ref := add(replace(traced, args=args, kwargs=kwargs, tensor=tensor)))
        if node.op == "placeholder":
            for axis, size in enumerate(value.shape):
                read = add(TracedNode("call_method", "size", (ref, axis)))
                add(TracedNode("call_function", _EXPECT, (read, size)))
    return replace(trace, nodes=needed_nodes(nodes))


def _sized_by_values(graph: fx.Graph, flow: Flow) -> set[fx.Node]:
    """All that follows a mask, an index or a number computed from the inputs' values."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        tensor = traced_tensor(node)
        selects = tensor is not None and not (tensor.dtype.is_floating_point and tensor.shape)
        selects |= operation_of(node).startswith("unique")
        if (selects and node in flow.data) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
