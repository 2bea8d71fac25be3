"""Respells common idioms as the operations on feature maps that patterns know."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from convswap.frontend.capture.flow import Flow, operation_of, traced_tensor, writes
from convswap.frontend.capture.operations import expect
from convswap.frontend.capture.trace import TracedNode, TracedTensor
from convswap.frontend.fusion.patterns import arguments, shape
from convswap.ir.activations import ACTIVATION_SPELLINGS
from convswap.ops.flatten import map_flatten
from convswap.ops.global_mean import is_spatial
from convswap.ops.linear import linear_by_pixel

_FLATTENINGS = ("flatten", "view", "reshape")
_POOLINGS = ("adaptive_avg_pool2d", "mean")  # one pixel on the example, so one at any size


def map_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """At another size, the view that this replaces may have split the map into several rows."""
    expect(x.shape[1], weight.shape[1])
    return linear_by_pixel(x, weight, bias)


def respell_products_and_means(graph: fx.Graph) -> None:
    flow = Flow(graph)
    for node in list(graph.nodes):
        if operation_of(node) == "mean":
            _keep_mean_dims(node)
        elif operation_of(node) == "mul" and len(node.args) == 2 and not writes(node):
            for x, factor in (node.args, node.args[::-1]):
                alone = traced_tensor(factor) and len(factor.users) == 1 and not writes(factor)
                if alone and flow.epoch[factor] == flow.epoch[node] and _absorb(node, x, factor):
                    graph.erase_node(factor)
                    break


def respell_heads(graph: fx.Graph) -> None:
    """Move the flattening of a map behind the linear layers and activations that follow it."""
    flow = Flow(graph)
    moved: set[fx.Node] = set()
    for node in list(graph.nodes):
        flat: Any = node.args[0] if node.args else None
        if not _flattens_a_map(flat) or flow.epoch[flat] != flow.epoch[node]:
            continue
        if operation_of(node) == "linear" and (given := arguments(node, weight=None, bias=None)):
            if len(shape(given["weight"])) != 2:
                continue
            features = flat.args[0] if flat in moved else _one_pixel(flat, before=node)
            on_map = _insert(node, "call_function", map_linear, (features, *given.values()), {})
            on_map.meta["traced"] = TracedNode("call_function", "map_linear", tensor=_as_map(node))
        elif operation_of(node) in ACTIVATION_SPELLINGS and flat in moved and len(flat.users) == 1:
            if node.all_input_nodes != [flat]:
                continue
            on_map = _insert(
                node, node.op, node.target, (flat.args[0], *node.args[1:]), node.kwargs
            )
            on_map.meta["traced"] = replace(node.meta["traced"], tensor=_as_map(node))
        else:
            continue
        _become_flatten(node, on_map)
        moved.add(node)
        _erase_if_unread(flat)


def _one_pixel(flat: fx.Node, before: fx.Node) -> fx.Node:
    """The flattened map's values as the channels of one pixel."""
    source: Any = flat.args[0]
    if shape(source)[2:] == (1, 1) and operation_of(source) in _POOLINGS:
        return source
    pixel = _insert(before, "call_function", map_flatten, (source,), {})
    pixel.meta["traced"] = TracedNode("call_function", "map_flatten", tensor=_as_map(flat))
    return pixel


def _flattens_a_map(node: Any) -> bool:
    if len(shape(node)) != 2 or operation_of(node) not in _FLATTENINGS or not node.args:
        return False
    source = node.args[0]
    same_dtype = (
        len(shape(source)) == 4 and source.meta["traced"].tensor.dtype == _as_map(node).dtype
    )
    return same_dtype and shape(source)[0] == shape(node)[0]


def _erase_if_unread(node: fx.Node) -> None:
    """With the sizes that only it read, which would make their tensors leave the region."""
    if not node.users:
        sizes = [source for source in node.all_input_nodes if operation_of(source) == "size"]
        node.graph.erase_node(node)
        for size in sizes:
            _erase_if_unread(size)


def _absorb(product: fx.Node, x: Any, factor: fx.Node) -> bool:
    if operation_of(factor) == "expand_as" and factor.args[1:] == (x,):
        product.args = (x, factor.args[0])
        return True
    if operation_of(factor) == "sigmoid" and factor.args == (x,):
        product.op, product.target, product.args = "call_function", F.silu, (x,)
        product.meta["traced"] = replace(product.meta["traced"], target="torch.nn.functional.silu")
        return True
    return False


def _keep_mean_dims(node: fx.Node) -> None:
    given = arguments(node, dim=None, keepdim=False)
    if given is None or given["keepdim"] or not is_spatial(given["dim"]):
        return
    if len(shape(node.args[0])) == 4:
        mean = _insert(node, "call_method", "mean", (node.args[0], (2, 3), True), {})
        mean.meta["traced"] = TracedNode("call_method", "mean", tensor=_as_map(node))
        _become_flatten(node, mean)


def _insert(before: fx.Node, op: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        return before.graph.create_node(op, target, args, dict(kwargs))


def _as_map(flat: fx.Node) -> TracedTensor:
    value: TracedTensor = flat.meta["traced"].tensor
    return replace(value, shape=(*value.shape, 1, 1))


def _become_flatten(node: fx.Node, source: fx.Node) -> None:
    node.op, node.target, node.args, node.kwargs = "call_method", "flatten", (source, 1), {}
    flat = replace(node.meta["traced"].tensor, shares=True, writes=False)
    node.meta["traced"] = TracedNode("call_method", "flatten", tensor=flat)
