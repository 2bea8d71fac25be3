"""Respells products that stand for something simpler: a gate, or a handwritten SiLU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import fx

from convswap.frontend.capture.flow import Flow, operation_of, traced_tensor, writes


def respell_products(graph: fx.Graph) -> None:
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
