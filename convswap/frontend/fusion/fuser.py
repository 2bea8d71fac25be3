"""Asks the operators about each graph node, and gathers the fused operations that they match."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import fx, nn

from convswap.frontend.capture.flow import Flow
from convswap.frontend.capture.trace import Trace
from convswap.frontend.fusion.chain import NodeChain, Surroundings
from convswap.frontend.fusion.idioms import respell_heads, respell_products_and_means
from convswap.frontend.fusion.patterns import spelling
from convswap.ops.base import Operation
from convswap.ops.registry import operators


@dataclass(eq=False)
class Fused:
    """A chain of nodes of which only the last is read elsewhere, as one operation."""

    nodes: list[fx.Node]
    sources: list[fx.Node]
    operation: Operation  # its `inputs` count among `sources` until it joins a region


class Fusion:
    """The fused operations of a trace, in an order in which they can run."""

    def __init__(self, trace: Trace, module: nn.Module, *, epilogues: bool = True) -> None:
        self.graph = trace.graph()
        respell_products_and_means(self.graph)
        if epilogues:
            respell_heads(self.graph)
        self.flow = Flow(self.graph)
        device = next((t.device for t in trace.signature.types), torch.device("cpu"))
        around = Surroundings(self.flow, module, trace.path, device, epilogues)
        self.left = around.left  # convolutions that stay as they are, with the reason
        by_result: dict[fx.Node, Fused] = {}
        for first in (True, False):
            asked = [each for each in operators() if each.matches_first == first]
            for node in self.graph.nodes:
                if node not in around.taken and (fused := _match(node, asked, around)):
                    around.taken.update(fused.nodes)
                    by_result[fused.nodes[-1]] = fused
        self.operations = [by_result[node] for node in self.graph.nodes if node in by_result]


def _match(node: fx.Node, asked: list[type[Operation]], around: Surroundings) -> Fused | None:
    name = spelling(node)
    for operator in asked:
        if name in operator.spellings:
            chain = NodeChain(node, around)
            if operation := operator.match(chain):
                return Fused(chain.nodes, chain.sources, operation)
    return None
