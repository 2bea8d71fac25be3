"""Asks the operators about each graph node, and gathers the fused operations that they match."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from convswap.frontend.capture.flow import Flow, Partition, operation_of, traced_tensor, writes
from convswap.frontend.capture.trace import Trace
from convswap.frontend.fusion.canonical import canonicalise
from convswap.frontend.fusion.chain import Fused, NodeChain, Surroundings
from convswap.frontend.fusion.grouping import nodes_in_regions
from convswap.frontend.fusion.overlap import overlapping_views
from convswap.frontend.fusion.patterns import name_of_node
from convswap.ir.ops import operators
from convswap.ir.ops.base import Operation


class Fusion:
    """The fused operations of a trace, in an order in which they can run."""

    def __init__(self, trace: Trace, module: nn.Module, *, epilogues: bool = True) -> None:
        self.trace, self.module = trace, module
        self.left: dict[str, str] = {}  # layers that stay as they are, with the reason
        device = next((t.device for t in trace.signature.types), torch.device("cpu"))
        # Only a region can run a canonical node, so one that ends up in none is put back as it was.
        # So are views that overlap other results, since a region's results share no memory.
        kept = {node.name for node in overlapping_views(trace.graph())}
        while True:
            self.graph = trace.graph()
            canonicalise_products(self.graph)
            origins = canonicalise(self.graph, kept, device, self.left) if epilogues else {}
            self.flow = Flow(self.graph)
            around = Surroundings(self.flow, module, trace.path, device, epilogues, left=self.left)
            self.operations = _measuring_their_own(_match_all(self.graph, around))
            if not (stranded := origins.keys() - nodes_in_regions(self)):
                break
            kept.update(origins[node] for node in stranded)


def _match_all(graph: fx.Graph, around: Surroundings) -> list[Fused]:
    by_result: dict[fx.Node, Fused] = {}
    for first in (True, False):
        asked = [each for each in operators() if each.matches_first == first]
        for node in graph.nodes:
            if node not in around.taken and (fused := _match(node, asked, around)):
                around.taken.update(fused.nodes)
                by_result[fused.nodes[-1]] = fused
    return [by_result[node] for node in graph.nodes if node in by_result]


def _measuring_their_own(operations: list[Fused]) -> list[Fused]:
    """Without those that measure an unrelated map, whose batch may only happen to be theirs."""
    related: Partition[fx.Node] = Partition()
    for fused in operations:
        for position in fused.operation.inputs:
            related.join(fused.sources[position], fused.nodes[-1])
    kept = [fused for fused in operations if len(set(map(related.find, fused.sources))) == 1]
    return kept if len(kept) == len(operations) else _measuring_their_own(kept)


def _match(node: fx.Node, asked: list[type[Operation]], around: Surroundings) -> Fused | None:
    name = name_of_node(node)
    for operator in asked:
        if name in operator.names:
            chain = NodeChain(node, around)
            if operation := operator.match(chain):
                return Fused(chain.nodes, chain.sources, operation)
    return None


def canonicalise_products(graph: fx.Graph) -> None:
    flow = Flow(graph)
    for node in list(graph.nodes):
        if operation_of(node) == "mul" and len(node.args) == 2 and not writes(node):
            for x, factor in (node.args, node.args[::-1]):
                alone = traced_tensor(factor) and len(factor.users) == 1 and not writes(factor)
                if alone and flow.epoch[factor] == flow.epoch[node] and _absorb(node, x, factor):
                    graph.erase_node(factor)
                    break


def _absorb(product: fx.Node, x: Any, factor: fx.Node) -> bool:
    if operation_of(factor) == "expand_as" and factor.args[1:] == (x,):
        product.args = (x, factor.args[0])
        return True
    if operation_of(factor) == "sigmoid" and factor.args == (x,):
        product.op, product.target, product.args = "call_function", F.silu, (x,)
        product.meta["traced"] = replace(product.meta["traced"], target="torch.nn.functional.silu")
        return True
    return False
