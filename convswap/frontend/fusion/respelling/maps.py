"""Keeps track of the map that holds each tensor, and writes the nodes that work on maps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import fx

from convswap.frontend.capture.flow import Flow, traced_tensor, writes
from convswap.frontend.capture.trace import CHECKS, TracedNode, TracedTensor
from convswap.frontend.fusion.formulas import size_read
from convswap.frontend.fusion.patterns import arguments, shape, spelling

Axes = tuple[int, ...]
Size = int | fx.Node

# For each rank, where convolutions and pools expect its axes.
STANDARD: dict[int, Axes] = {1: (0,), 2: (0, 1), 3: (0, 1, 3), 4: (0, 1, 2, 3)}


class Unspellable(Exception):
    """The node stays as it is."""


@dataclass(frozen=True)
class Held:
    """A tensor whose axes are these of a map. The map's other axes have a size of 1."""

    map: fx.Node
    axes: Axes

    @property
    def order(self) -> Axes:
        """Every axis of the map, the tensor's own first."""
        return with_unused(self.axes)


@dataclass(frozen=True)
class Split:
    """A tensor of higher rank: each image of a map, viewed with these sizes and then permuted."""

    map: fx.Node
    sizes: tuple[Size, ...]
    order: Axes
    batches: tuple[fx.Node, ...] = ()  # sizes that the view took to be the map's batch size


Form = Held | Split


def with_unused(axes: Axes) -> Axes:
    return (*axes, *(axis for axis in range(4) if axis not in axes))


def map_shape(sizes: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    return tuple(sizes[axes.index(axis)] if axis in axes else 1 for axis in range(4))


def given(node: fx.Node, **defaults: Any) -> dict[str, Any]:
    """The arguments after the first, by name."""
    if (found := arguments(node, **defaults)) is None:
        raise Unspellable("it has arguments that convswap does not know")
    return found


def image_axis(dim: Any, rank: int) -> int:
    """`dim` counted from the front, if it is fixed and not the batch."""
    if type(dim) is not int or dim % rank == 0:
        raise Unspellable("it works across images")
    return dim % rank


class Maps:
    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        self.graph, self.flow, self.device = graph, Flow(graph), device
        self.forms: dict[fx.Node, Form] = {}  # of every tensor that is not its own map
        self._origins: dict[fx.Node, str] = {}
        self._moved: dict[tuple[Held, Axes, int], fx.Node] = {}
        self._node: Any = None

    @contextlib.contextmanager
    def working_on(self, node: fx.Node, before: fx.Node | None = None) -> Iterator[None]:
        self._node = node
        with self.graph.inserting_before(before or node):
            yield

    # Reading

    def is_data(self, argument: Any) -> bool:
        return traced_tensor(argument) is not None and argument in self.flow.data

    def is_plain(self, argument: Any) -> bool:
        """Whether operators can take it as it is."""
        return len(shape(argument)) == 4 and argument not in self.forms

    def form(self, argument: Any) -> Form:
        tensor, result = traced_tensor(argument), traced_tensor(self._node)
        alike = (
            tensor and result and tensor.dtype == result.dtype and tensor.dtype.is_floating_point
        )
        if not (alike and self.is_data(argument) and len(shape(argument)) > 1):
            raise Unspellable("its input is not a batch of real values from the model's input")
        if argument not in self.forms:
            if len(shape(argument)) == 4:
                return Held(argument, STANDARD[4])
            self.forms[argument] = self._lifted(argument)
        return self.forms[argument]

    def held(self, argument: Any) -> Held:
        if not isinstance(form := self.form(argument), Held):
            raise Unspellable("its input has more than four axes")
        return form

    def along(self, held: Held, axes: Axes) -> fx.Node:
        """A map that holds the same tensor on other axes."""
        key = (held, axes, self.flow.epoch[self._node])
        if held.axes != axes and key not in self._moved:
            order = [held.order[with_unused(axes).index(axis)] for axis in range(4)]
            sizes = self.sizes(held.map)
            self._moved[key] = self.rearranged(
                Split(held.map, sizes, tuple(axis - 1 for axis in order[1:])),
                [sizes[axis - 1] for axis in order[1:]],
                tuple(shape(held.map)[axis] for axis in order),
            )
        return self._moved.get(key, held.map)

    def standard(self, argument: Any) -> fx.Node:
        held = self.held(argument)
        return self.along(held, STANDARD[len(held.axes)])

    def size(self, map_: fx.Node, axis: int) -> fx.Node:
        return self._add(TracedNode("call_method", "size"), "size", map_, axis)

    def sizes(self, map_: fx.Node) -> tuple[fx.Node, ...]:
        """Of one image."""
        return tuple(self.size(map_, axis) for axis in (1, 2, 3))

    # Writing

    def call(
        self, function: Callable[..., Any], *args: Any, like: Any = None, sizes: Sequence[int] = ()
    ) -> fx.Node:
        """A function of constants and sizes. A tensor that it gives is `like` but for `sizes`."""
        tensor = like and TracedTensor(tuple(sizes), like.meta["traced"].tensor.dtype)
        name = f"convswap.{function.__name__}"
        return self._add(TracedNode("call_function", name, tensor=tensor), function, *args)

    def emit(self, name: str, sizes: Sequence[int], *args: Any, shares: bool = False) -> fx.Node:
        """A node for the operator that is spelt `name`, whose map on the example has `sizes`."""
        traced = self._node.meta["traced"]
        tensor = TracedTensor(tuple(sizes), traced.tensor.dtype, shares=shares)
        target = f"torch.nn.functional.{name}"
        traced = TracedNode("call_function", target, tensor=tensor, scope=traced.scope)
        node = self._add(traced, _only_in_a_region, *args)
        node.meta["origin"], self._origins[node] = spelling(self._node), self._node.name
        return node

    def result(self, axes: Axes, name: str, *args: Any, shares: bool = False) -> Held:
        """The present node's tensor, from an operation on maps."""
        return Held(self.emit(name, map_shape(shape(self._node), axes), *args, shares=shares), axes)

    def again(self, axes: Axes, *args: Any, kwargs: Mapping[str, Any] | None = None) -> Held:
        """The present node's own operation, on maps and never in place."""
        held = self.result(axes, spelling(self._node), *args)
        held.map.kwargs = dict(self._node.kwargs if kwargs is None else kwargs)
        return held

    def rearranged(self, split: Split, sizes: Sequence[Size], example: Sequence[int]) -> fx.Node:
        """A map with each image of `split` in order, viewed with `sizes`."""
        arguments = (split.map, split.batches, tuple(sizes), split.sizes, split.order)
        return self.emit("map_rearrange", example, *arguments, shares=True)

    def replace(self, node: fx.Node, held: Held) -> None:
        """Whatever still reads `node` in torch then reads a view of the map."""
        tensor = self.as_tensor(held)
        if tensor is not held.map and node not in self.flow.unstable:
            self.forms[tensor] = held
        node.replace_all_uses_with(tensor)
        self.flow.data.add(tensor)
        if node in self.flow.unstable:
            self.flow.unstable.add(tensor)
        self.graph.erase_node(node)

    def as_tensor(self, held: Held) -> fx.Node:
        """The present node's tensor, with its own axes."""
        rank, traced = len(held.axes), self._node.meta["traced"].tensor
        standard = self.along(held, STANDARD[rank])
        if rank < 4:
            flat = TracedNode(
                "call_method", "flatten", tensor=replace(traced, shares=True, writes=False)
            )
            return self._add(flat, "flatten", standard, rank - 1)
        if standard in self._origins:
            own = standard.meta["traced"]
            tensor = replace(own.tensor, channels_last=traced.channels_last)
            standard.meta["traced"] = replace(own, tensor=tensor)
        return standard

    def finish(self) -> dict[fx.Node, str]:
        """Measures maps in place of the tensors that they hold, and drops what nothing reads."""
        for node in self.graph.nodes:
            if (read := size_read(node)) and (form := self.forms.get(read[0])):
                if isinstance(form, Held) and read[0] is not form.map:
                    node.args = (form.map, form.axes[read[1]])
                elif read[1] == 0:
                    node.args = (form.map, 0)
        for node in reversed(self.graph.nodes):
            acts = node.op in ("placeholder", "output") or node.meta["traced"].target in CHECKS
            if not (node.users or acts or writes(node)):
                self.graph.erase_node(node)
        return {node: self._origins[node] for node in self.graph.nodes if node in self._origins}

    def _lifted(self, tensor: fx.Node) -> Held:
        """A view, made as early as can be, so that every read of a size can go to it."""
        sizes, traced = shape(tensor), tensor.meta["traced"].tensor
        if len(sizes) > 4:
            raise Unspellable("its input has more than four axes")
        following = tensor.next
        while following.op == "placeholder":
            following = following.next
        axes = STANDARD[len(sizes)]
        with self.graph.inserting_before(following):
            while len(sizes) < 4:
                sizes = (*sizes[:2], 1, *sizes[2:])
                view = TracedTensor(sizes, traced.dtype, shares=True)
                tensor = self._add(
                    TracedNode("call_method", "unsqueeze", tensor=view), "unsqueeze", tensor, 2
                )
        return Held(tensor, axes)

    def _add(self, traced: TracedNode, target: Any, *args: Any) -> fx.Node:
        node = self.graph.create_node(
            traced.op, target, args, name=traced.target.rpartition(".")[2]
        )
        node.meta["traced"] = traced
        return node


def _only_in_a_region(*args: Any, **kwargs: Any) -> NoReturn:
    raise AssertionError("a respelt node was left outside every region")
