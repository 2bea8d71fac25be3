"""Emits the graph that runs: one node for each region, and every other node as it was traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx, nn

from convswap.frontend.capture.flow import Flow, writes
from convswap.frontend.capture.trace import attribute
from convswap.frontend.fusion.grouping import PlacedRegion


def rewrite(
    order: Iterable[PlacedRegion | fx.Node],
    flow: Flow,
    module: nn.Module,
    run_region: Callable[[int, PlacedRegion], nn.Module],
) -> fx.GraphModule:
    """It takes the trace's tensors and returns the leaves of its result."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    held: dict[str, Any] = {}
    regions = 0
    for item in order:
        if isinstance(item, PlacedRegion):
            name = f"region_{regions}"
            held[name] = run_region(regions, item)
            regions += 1
            results = graph.call_module(name, tuple(copies[node] for node in item.inputs))
            for index, node in enumerate(item.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, index))
                if item.channels_last and not node.meta["traced"].tensor.channels_last:
                    copies[node] = graph.call_method("contiguous", (copies[node],))
        elif item.op == "get_attr":
            copies[item] = graph.get_attr(item.name)
            held[item.name] = attribute(module, str(item.target))
        else:
            copies[item] = _copy(graph, item, copies, flow)
    return graph_module(held, graph)


def graph_module(held: dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    module = fx.GraphModule(held, graph, "Rewritten")
    vars(module).update(held)  # found without nn.Module's slow `__getattr__`
    graph.owning_module = None  # without this cycle, packed weights are freed as soon as unused
    return module


def _copy(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node], flow: Flow) -> fx.Node:
    copied = graph.node_copy(node, copies.__getitem__)
    if writes(node) and node not in flow.barriers:
        target: Any = node.args[0]
        if any(user is not node and user.target != "size" for user in target.users):
            # Phases may have moved a reader of the old value behind this write.
            with graph.inserting_before(copied):
                copied.update_arg(0, graph.call_method("clone", (copies[target],)))
    return copied
