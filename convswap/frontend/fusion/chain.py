"""The graph as an operator sees it while matching. `ops.base.Chain` documents each method."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import fx, nn

from convswap.frontend.capture.flow import Flow, evaluate, nodes_in, traced_tensor
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.fusion import patterns
from convswap.frontend.fusion.patterns import Affine, affine_of, folded_weights, shape, size_read
from convswap.ir.activations import IDENTITY, Activation, activation_called
from convswap.ir.filters import Phases, to_filters
from convswap.ir.ops.base import Operation, ScaleAndShift, Weights
from convswap.ir.region import Formula, Sized
from convswap.ir.spec import Shape
from convswap.support.errors import InputError

_SIZES_KEPT = 4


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
        self.name, self.caller = patterns.name_of_node(node), node.meta["traced"].scope
        is_linear = self.name.endswith("linear")
        self.origin = node.meta.get("origin", "linear" if is_linear else self.name)
        self.is_functional = patterns.is_functional(node)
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
        given, result = traced_tensor(argument), traced_tensor(self._node)
        if given is None or result is None or argument not in self._flow.data:
            return False
        alike = given.dtype == result.dtype and len(given.shape) == len(result.shape) == 4
        return alike and given.dtype.is_floating_point and self._node not in self._flow.barriers

    def is_constant(self, argument: Any) -> bool:
        return not isinstance(argument, fx.Node) or argument in self._flow.constants

    def shape(self, argument: Any) -> tuple[int, ...]:
        return shape(argument)

    def constant(self, argument: Any) -> Callable[[], Any]:
        # Cached because, outside generated code, operations ask for constants at every call.
        return cache(partial(evaluate, argument, self._around.module))

    def weight_behind(self, filters: Any) -> tuple[str, Phases | None]:
        weight, phases = filters.args if filters.target is to_filters else (filters, None)
        name = f"{self._around.path}.{weight.target}".removeprefix(".")
        return name if weight.op == "get_attr" else "", phases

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
        sized = Sized(inputs, build, Formula(measured, formula[1]))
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
        free = self._around.epilogues and self.args[0] not in self._around.taken
        earlier = NodeChain(self.args[0], self._around)
        return earlier if free and earlier._next() else None

    def take_before(self) -> None:
        self.nodes.insert(0, self.args[0])

    def take_affines(self) -> tuple[Any, ScaleAndShift] | None:
        if (first := affine_of(self)) is None:
            return None
        affines, traced = [first, *self._following_affines()], self._node.meta["traced"].tensor
        # Plain numbers suit any count of channels, which for tokens changes with the size.
        channels = max(math.prod(self.shape(c)) for each in affines for c in (1, *each.constants))
        settings = (self._around.module, affines, channels, traced.dtype, self._around.device)
        return first.source, cache(partial(patterns.scale_and_shift, *settings))

    def take_weights(self, weight: Any, bias: Any) -> Weights:
        return partial(folded_weights, self._around.module, weight, bias, self._following_affines())

    def take_residual(self) -> list[Any]:
        last = self.nodes[-1]
        add = self._next() if self._around.epilogues else None
        if add is None or add.name != "add" or add.kwargs or len(add.args) != 2:
            return []
        others = [each for each in add.args if each is not last]
        if len(others) != 1 or not all(map(add.is_map, add.args)):
            return []
        # On an example that has shrunk to one pixel, either side may be a gate that broadcasts.
        if shape(others[0]) != shape(last) or shape(last)[2:] == (1, 1):
            return []
        self.nodes += add.nodes
        return others

    def take_activation(self) -> Activation:
        last = self.nodes[-1]
        user = self._next() if self._around.epilogues else None
        if user is None or user.args[:1] != (last,) or not user.is_map(last):
            return IDENTITY
        activation = activation_called(user.name, user.args[1:], user.kwargs)
        if activation is None or not activation.fuses:
            return IDENTITY
        self.nodes += user.nodes
        return activation

    def _following_affines(self) -> list[Affine]:
        affines = []
        while (user := self._next()) and (affine := affine_of(user)):
            self.nodes += user.nodes
            affines.append(affine)
        return affines

    def _next(self) -> NodeChain | None:
        """The only reader of the last node, if the two can run as one."""
        last = self.nodes[-1]
        if len(last.users) != 1:
            return None
        (user,) = last.users
        free = user not in self._around.taken and self._flow.epoch[user] == self._flow.epoch[last]
        return NodeChain(user, self._around) if free else None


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
