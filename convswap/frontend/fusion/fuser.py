"""Joins graph nodes into fused operations: a convolution with its padding, norm and epilogue."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import fx, nn

from convswap.frontend.capture.flow import Flow, evaluate, operation_of
from convswap.frontend.capture.trace import Trace
from convswap.frontend.fusion.folding import folded_weights, scale_and_shift
from convswap.frontend.fusion.idioms import respell_heads, respell_products_and_means
from convswap.frontend.fusion.patterns import Affine, Patterns, arguments, pair, shape
from convswap.ir.region import Combine, Conv, Linear, Operation, Pointwise
from convswap.ir.spec import IDENTITY, Activation


@dataclass(eq=False)
class Fused:
    """A chain of nodes of which only the last is read elsewhere, as one operation."""

    nodes: list[fx.Node]
    sources: list[Any]
    operation: Operation  # its `inputs` are numbered when it joins a region


class Fusion:
    """The fused operations of a trace, in an order in which they can run."""

    def __init__(self, trace: Trace, module: nn.Module, *, epilogues: bool = True) -> None:
        self.graph = trace.graph()
        respell_products_and_means(self.graph)
        if epilogues:
            respell_heads(self.graph)
        self.flow = Flow(self.graph)
        self.left: dict[str, str] = {}  # convolutions that stay as they are, with the reason
        self._module, self._epilogues = module, epilogues
        self._device = next((t.device for t in trace.signature.types), torch.device("cpu"))
        self._match = Patterns(self.flow)
        self._taken: set[fx.Node] = set()
        by_result: dict[fx.Node, Fused] = {}
        for node in self.graph.nodes:
            if node not in self._taken and (fused := self._start(node)):
                self._taken.update(fused.nodes)
                by_result[fused.nodes[-1]] = fused
        self.operations = [by_result[node] for node in self.graph.nodes if node in by_result]

    def _start(self, node: fx.Node) -> Fused | None:
        if operation_of(node) == "conv2d":
            return self._conv(node)
        if operation_of(node) == "map_linear":
            return self._linear(node)
        if affine := self._match.affine(node):
            return self._pointwise(node, affine)
        if activation := self._match.activation(node):
            return Fused([node], [node.args[0]], Pointwise((), activation))
        if kind := self._match.binary(node):
            nodes = [node]
            return Fused(nodes, list(node.args), Combine((), kind, self._take_activation(nodes)))
        if pooling := self._match.pooling(node):
            return Fused([node], [node.args[0]], pooling)
        if concat := self._match.concat(node):
            parts: Any = node.args[0]
            return Fused([node], list(parts), concat)
        return None

    def _follower(self, node: fx.Node) -> fx.Node | None:
        """The only reader of `node`, if the two can run as one."""
        if len(node.users) != 1:
            return None
        (user,) = node.users
        free = user not in self._taken and self.flow.epoch[user] == self.flow.epoch[node]
        return user if free else None

    def _take_affines(self, nodes: list[fx.Node]) -> list[Affine]:
        affines = []
        while (user := self._follower(nodes[-1])) and (affine := self._match.affine(user)):
            nodes.append(user)
            affines.append(affine)
        return affines

    def _take_activation(self, nodes: list[fx.Node]) -> Activation:
        if (user := self._follower(nodes[-1])) and (activation := self._match.activation(user)):
            nodes.append(user)
            return activation
        return IDENTITY

    def _take_residual(self, nodes: list[fx.Node]) -> list[Any]:
        user = self._follower(nodes[-1])
        if user is None or self._match.binary(user) != "add" or len(user.all_input_nodes) != 2:
            return []
        (other,) = set(user.all_input_nodes) - {nodes[-1]}
        # On an example that has shrunk to one pixel, either side may be a gate that broadcasts.
        if shape(other) != shape(nodes[-1]) or shape(other)[2:] == (1, 1):
            return []
        nodes.append(user)
        return [other]

    def _pointwise(self, node: fx.Node, first: Affine) -> Fused:
        nodes, value = [node], node.meta["traced"].tensor
        affines = [first, *self._take_affines(nodes)]
        constants = partial(
            scale_and_shift, self._module, affines, value.shape[1], value.dtype, self._device
        )
        # Cached because, outside generated code, the runtime asks for these at every call.
        pointwise = Pointwise((), self._take_activation(nodes), cache(constants))
        return Fused(nodes, [first.source], pointwise)

    def _linear(self, node: fx.Node) -> Fused | None:
        weight: Any
        bias: Any
        source, weight, bias = node.args
        outputs, features = shape(weight)
        constant = self._match.is_constant(weight) and self._match.is_constant(bias)
        plain = outputs and features and (bias is None or shape(bias) == (outputs,))
        if not (constant and plain and self._match.is_map(source, node)):
            return None
        nodes, weights = [node], cache(partial(evaluate, (weight, bias), self._module))
        linear = Linear((), (outputs, features), weights, self._take_activation(nodes))
        return Fused(nodes, [source], linear)

    def _conv(self, node: fx.Node) -> Fused | None:
        name = node.meta["traced"].scope
        given = arguments(node, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1)
        conv = self._plain_conv(node, name, given)
        if isinstance(conv, str) or given is None:
            self.left.setdefault(name, str(conv))
            return None
        nodes = [node]
        source: Any = node.args[0]
        if self._epilogues and (padded := self._with_padding(conv, source, node)):
            conv, nodes, source = padded, [source, node], source.args[0]
        affines = self._take_affines(nodes)
        weights = partial(folded_weights, self._module, given["weight"], given["bias"], affines)
        residual = self._take_residual(nodes) if self._epilogues else []
        activation = self._take_activation(nodes) if self._epilogues else IDENTITY
        return Fused(
            nodes, [source, *residual], replace(conv, weights=weights, activation=activation)
        )

    def _plain_conv(self, node: fx.Node, name: str, given: dict[str, Any] | None) -> Conv | str:
        """The convolution without its weights and epilogue, or why there is none."""
        if given is None or not self._match.is_map(node.args[0], node):
            return "its input is not a batch of real feature maps computed from the model's input"
        if not all(map(self._match.is_constant, (given["weight"], given["bias"]))):
            return "its weights depend on the input"
        out_channels, in_channels, *kernel = shape(given["weight"])
        stride, dilation = pair(given["stride"]), pair(given["dilation"])
        padding = given["padding"]
        totals = pair(0 if isinstance(padding, str) else padding)
        if stride is None or dilation is None or totals is None or type(given["groups"]) is not int:
            return "its stride, padding or groups depend on the input"
        if not out_channels or not in_channels:
            return "it has no channels"
        height, width = (
            (kernel[axis] - 1) * dilation[axis] if padding == "same" else 2 * totals[axis]
            for axis in range(2)
        )
        sides = (height // 2, height - height // 2, width // 2, width - width // 2)
        weight_shape = (out_channels, in_channels, kernel[0], kernel[1])
        unset: Any = None
        return Conv((), name, weight_shape, unset, stride, sides, dilation, given["groups"])

    def _with_padding(self, conv: Conv, source: fx.Node, node: fx.Node) -> Conv | None:
        if self._follower(source) is not node:
            return None
        window = (conv.weight_shape[2:], conv.stride, conv.dilation)
        if self._match.same_padding(source) == window and not any(conv.padding):
            return replace(conv, same_padding=True)
        padding = self._match.padding(source)
        if padding is None or (padding[1] != "zeros" and any(conv.padding)):
            return None
        top, bottom, left, right = map(sum, zip(padding[0], conv.padding, strict=True))
        return replace(conv, padding=(top, bottom, left, right), padding_mode=padding[1])
