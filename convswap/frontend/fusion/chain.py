"""The graph as an operator sees it while matching. `ops.base.Chain` documents each method."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import fx, nn

from convswap.frontend.capture.flow import Flow, evaluate, nodes_in
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.fusion import patterns
from convswap.frontend.fusion.patterns import (
    Affine,
    affine_of,
    folded_weights,
    is_functional,
    name_of_node,
    scale_and_shift,
    shape,
)
from convswap.ir.activations import IDENTITY, Activation, activation_called
from convswap.ir.filters import Phases, to_filters
from convswap.ir.ops.base import Operation, ScaleAndShift, Weights
from convswap.ir.region import Formula, Sized
from convswap.ir.spec import Shape
from convswap.support.errors import InputError


@dataclass(eq=False)
class Fused:
    """A chain of nodes of which only the last is read elsewhere, as one operation."""

    nodes: list[fx.Node]
    sources: list[fx.Node]  # that it reads or measures
    operation: Operation  # it counts among `sources` until it joins a region


@dataclass
class Surroundings:
    """What all the chains of one graph share."""

    flow: Flow
    module: nn.Module
    path: str  # of the module in the model
    device: torch.device
    epilogues: bool  # whether operators may take more than scales and shifts
    taken: set[fx.Node] = field(default_factory=set)
    left: dict[str, str] = field(default_factory=dict)


class NodeChain:
    def __init__(self, node: fx.Node, surroundings: Surroundings) -> None:
        self._node, self._around, self._flow = node, surroundings, surroundings.flow
        self.name, self.caller = name_of_node(node), node.meta["traced"].scope
        self.origin, self.is_functional = (
            node.meta.get("origin", "linear" if self.name.endswith("linear") else self.name),
            is_functional(node),
        )
        self.args: tuple[Any, ...] = node.args
        self.kwargs: Any = node.kwargs
        self.nodes = [node]
        self.sources: list[fx.Node] = []
        self._batches: tuple[int, ...] = ()

    def arguments(self, **defaults: Any) -> dict[str, Any] | None:
        return patterns.arguments(self._node, **defaults)

    def unary(self, **defaults: Any) -> dict[str, Any] | None:
        return self.arguments(**defaults) if self.args and self.is_map(self.args[0]) else None

    def is_map(self, argument: Any) -> bool:
        return patterns.is_map(argument, self._node, self._flow)

    def is_constant(self, argument: Any) -> bool:
        return patterns.is_constant(argument, self._flow)

    def is_affine(self) -> bool:
        return affine_of(self._node, self._flow) is not None

    def shape(self, argument: Any) -> tuple[int, ...]:
        return patterns.shape(argument)

    def constant(self, argument: Any) -> Callable[[], Any]:
        # Cached because, outside generated code, operations ask for constants at every call.
        return cache(partial(evaluate, argument, self._around.module))

    def parameter_name(self, argument: Any) -> str:
        argument, _ = _weight_behind(argument)
        if not isinstance(argument, fx.Node) or argument.op != "get_attr":
            return ""
        return f"{self._around.path}.{argument.target}".removeprefix(".")

    def phases(self, argument: Any) -> Phases | None:
        return _weight_behind(argument)[1]

    def read(self, *arguments: Any) -> tuple[int, ...]:
        self.sources += arguments
        return tuple(range(len(self.sources) - len(arguments), len(self.sources)))

    def sized(
        self, inputs: tuple[int, ...], build: Callable[..., Operation], *arguments: Any
    ) -> Operation | None:
        formula = formula_for(arguments, self._flow, self._around.module)
        if formula is None or not all(map(self._has_this_batch, formula[0])):
            return None
        measured = (*self.read(*formula[0]), *self._batches)
        count, values = len(formula[0]), formula[1]
        sized = Sized(inputs, build, Formula(measured, lambda *shapes: values(*shapes[:count])))
        shapes: Any = [*map(self.shape, self.sources)]
        try:
            operation = sized.at(shapes)
            if operation.out_shape(*(shapes[i] for i in inputs)) != self.shape(self._node):
                return None
        except InputError:
            return None
        return sized if measured else operation

    def share_batch(self, size: Any) -> bool:
        read = size_read(size)
        if read is None or read[1] != 0 or not self._has_this_batch(read[0]):
            return False
        self._batches += self.read(read[0])
        return True

    def _has_this_batch(self, node: fx.Node) -> bool:
        return self.is_map(node) and self.shape(node)[0] == self.shape(self._node)[0]

    def leave(self, reason: str) -> None:
        self._around.left.setdefault(self.caller, reason)

    def before(self) -> NodeChain | None:
        source = self.args[0]
        free = self._around.epilogues and source not in self._around.taken
        joined = free and self._follower(source) is self._node
        return NodeChain(source, self._around) if joined else None

    def take_before(self) -> None:
        self.nodes.insert(0, self.args[0])

    def take_affines(self) -> tuple[Any, ScaleAndShift] | None:
        if (first := affine_of(self._node, self._flow)) is None:
            return None
        affines, traced = [first, *self._following_affines()], self._node.meta["traced"].tensor
        # Plain numbers suit any count of channels, which for tokens changes with the size.
        channels = max(math.prod(self.shape(c)) for each in affines for c in (1, *each.constants))
        like = (channels, traced.dtype, self._around.device)
        return first.source, cache(partial(scale_and_shift, self._around.module, affines, *like))

    def take_weights(self, weight: Any, bias: Any) -> Weights:
        return partial(folded_weights, self._around.module, weight, bias, self._following_affines())

    def take_residual(self) -> list[Any]:
        last = self.nodes[-1]
        user = self._follower(last) if self._around.epilogues else None
        if user is None or name_of_node(user) != "add" or user.kwargs or len(user.args) != 2:
            return []
        others = [each for each in user.args if each is not last]
        if len(others) != 1 or not all(patterns.is_map(a, user, self._flow) for a in user.args):
            return []
        # On an example that has shrunk to one pixel, either side may be a gate that broadcasts.
        if self.shape(others[0]) != self.shape(last) or self.shape(last)[2:] == (1, 1):
            return []
        self.nodes.append(user)
        return others

    def take_activation(self) -> Activation:
        last = self.nodes[-1]
        user = self._follower(last) if self._around.epilogues else None
        if user is None or user.args[:1] != (last,) or not patterns.is_map(last, user, self._flow):
            return IDENTITY
        activation = activation_called(name_of_node(user), user.args[1:], user.kwargs)
        if activation is None or not activation.fuses:
            return IDENTITY
        self.nodes.append(user)
        return activation

    def _following_affines(self) -> list[Affine]:
        affines = []
        while (user := self._follower(self.nodes[-1])) and (affine := affine_of(user, self._flow)):
            self.nodes.append(user)
            affines.append(affine)
        return affines

    def _follower(self, node: fx.Node) -> fx.Node | None:
        """The only reader of `node`, if the two can run as one."""
        if len(node.users) != 1:
            return None
        (user,) = node.users
        free = user not in self._around.taken and self._flow.epoch[user] == self._flow.epoch[node]
        return user if free else None


def _weight_behind(filters: Any) -> tuple[Any, Phases | None]:
    return filters.args if getattr(filters, "target", None) is to_filters else (filters, None)


_SIZES_KEPT = 4


def size_read(node: Any) -> tuple[fx.Node, int] | None:
    """The tensor and the axis, if the node is `tensor.size(axis)`."""
    if not isinstance(node, fx.Node) or (node.op, node.target) != ("call_method", "size"):
        return None
    return node.args if len(node.args) == 2 else None  # type: ignore[return-value]


def formula_for(
    arguments: Any, flow: Flow, module: nn.Module
) -> tuple[list[fx.Node], Callable[..., Any]] | None:
    """The maps that `arguments` measure, and a function of their shapes that gives the values.

    None if they also depend on the input's values, or on the batch size: one program takes any.
    """
    pending = nodes_in(arguments)
    seen: set[fx.Node] = set()
    reads: dict[fx.Node, tuple[fx.Node, int]] = {}
    while pending:
        if (node := pending.pop()) in seen or node in flow.constants:
            continue
        seen.add(node)
        if (read := size_read(node)) and read[0] in flow.data:
            if read[1] == 0 or len(shape(read[0])) != 4:
                return None
            reads[node] = read
        elif node in flow.data or node in flow.unstable:
            return None
        else:
            pending += node.all_input_nodes
    measured = list(dict.fromkeys(source for source, _ in reads.values()))

    @lru_cache(_SIZES_KEPT)
    def values(*shapes: Shape) -> Any:
        sizes = {node: shapes[measured.index(each)][axis] for node, (each, axis) in reads.items()}
        try:
            return evaluate(arguments, module, sizes)
        except (Mismatch, ArithmeticError, AssertionError, IndexError, RuntimeError) as error:
            raise InputError(str(error)) from None

    return measured, values
