"""Canonicalises work on tensors of any rank and axis order as operations on 4-D planar maps.

A sequence is a map of one row, and a permuted tensor is the same map under other axis names. So
Conv1d is a 1xk Conv2d, and ConvNeXt's permute, LayerNorm, Linear and permute move no data.
"""

from collections.abc import Collection

import torch
from torch import fx

from convswap.frontend.capture.flow import writes
from convswap.frontend.capture.operations import only_in_a_region
from convswap.frontend.fusion.canonical import arithmetic, views, volumes
from convswap.frontend.fusion.canonical import convolutions as layers
from convswap.frontend.fusion.canonical.maps import Maps, Unsupported
from convswap.frontend.fusion.patterns import name_of_node

_COMPUTED = {**arithmetic.RULES, **layers.RULES}


def canonicalise(
    graph: fx.Graph, kept: Collection[str], device: torch.device, left: dict[str, str]
) -> dict[fx.Node, str]:
    """The new nodes that only a region can run, each with the name of the node that it is for.

    Nodes whose names are in `kept` stay as they are. `left` gains the layers that have to.
    """
    maps = Maps(graph, device)
    for node in list(graph.nodes):
        if node.op == "output":
            views.deliver_results(maps, node)
        elif node in maps.flow.data and node not in maps.flow.barriers and node.name not in kept:
            try:
                with maps.working_on(node):
                    _canonicalise(maps, node)
            except Unsupported as refusal:
                if (scope := node.meta["traced"].scope) and name_of_node(node) != "linear":
                    left.setdefault(scope, str(refusal))
    return maps.finish()


def _canonicalise(maps: Maps, node: fx.Node) -> None:
    name = name_of_node(node)
    if node.target is only_in_a_region:  # a fixed-size trace is on maps already
        node.args = fx.map_arg(node.args, lambda a: maps.standard(a) if a in maps.forms else a)  # type: ignore[assignment]
    elif name in volumes.RULES and volumes.reads_volume(node):
        maps.replace(node, volumes.RULES[name](maps, node))
    elif name in _COMPUTED and (held := _COMPUTED[name](maps, node)):
        maps.replace(node, held)
    elif name in views.RULES and node not in maps.flow.unstable and not writes(node):
        # The view stays for any reader in torch, to which it costs nothing.
        maps.forms[node] = views.RULES[name](maps, node)
