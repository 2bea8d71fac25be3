"""Keeps track of the map that holds each tensor, and writes the nodes that work on maps."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from convswap.frontend.capture.flow import Flow, traced_tensor, writes
from convswap.frontend.capture.operations import IN_REGION, expect, only_in_a_region
from convswap.frontend.capture.trace import CHECKS, TracedNode, TracedTensor, short_name
from convswap.frontend.fusion.patterns import arguments, name_of_node, shape, size_read
from convswap.ir.filters import Phases, to_filters

Axes = tuple[int, ...]
Size = int | fx.Node

# For each rank, where convolutions and pools expect its axes.
STANDARD: dict[int, Axes] = {1: (0,), 2: (0, 1), 3: (0, 1, 3), 4: (0, 1, 2, 3)}


class Unsupported(Exception):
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
    sizes: tuple[Size, ...] = (-1,)
    order: Axes = (0,)
    batches: tuple[fx.Node, ...] = ()  # sizes that the view took to be the map's batch size

    @property
    def permuted(self) -> list[Size]:
        """The tensor's own sizes, without the batch."""
        return [self.sizes[axis] for axis in self.order]


@dataclass(frozen=True)
class Volume:
    """A 5-D tensor whose planes lie one below the other in a map, perhaps with rows between."""

    map: fx.Node
    sizes: tuple[Size, ...]  # channels, depth, height, width
    pitch: Size | None = None  # rows from one plane to the next, if there are gaps


Form = Held | Split


def with_unused(axes: Axes) -> Axes:
    return (*axes, *(axis for axis in range(4) if axis not in axes))


def map_shape(sizes: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    return tuple(sizes[axes.index(axis)] if axis in axes else 1 for axis in range(4))


def stacked(sizes: Sequence[int]) -> tuple[int, ...]:
    batch, channels, depth, height, width = sizes
    return batch, channels, depth * height, width


def given(node: fx.Node, **defaults: Any) -> dict[str, Any]:
    """The arguments after the first, by name."""
    if (found := arguments(node, **defaults)) is None:
        raise Unsupported("it has arguments that convswap does not know")
    return found


def image_axis(dim: Any, rank: int) -> int:
    """`dim` counted from the front, if it is fixed and not the batch."""
    if type(dim) is not int or dim % rank == 0:
        raise Unsupported("it works across images")
    return dim % rank


class Maps:
    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        self.graph, self.flow, self.device = graph, Flow(graph), device
        self.forms: dict[fx.Node, Form | Volume] = {}  # of every tensor that is not its own map
        self._origins: dict[fx.Node, str] = {}
        self._moved: dict[tuple[Held, Axes, int], fx.Node] = {}
        self._guarded: dict[fx.Node, fx.Node] = {}  # a guard goes when its view does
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
        alike = tensor and result and tensor.dtype == result.dtype and len(tensor.shape) > 1
        if not (tensor and alike and tensor.dtype.is_floating_point and self.is_data(argument)):
            raise Unsupported("its input is not a batch of real values from the model's input")
        if argument not in self.forms:
            if len(shape(argument)) == 4:
                return Held(argument, STANDARD[4])
            self.forms[argument] = self._lifted(argument)
        if isinstance(form := self.forms[argument], Volume):
            return Split(self.without_gaps(form, shape(argument)).map, form.sizes, (0, 1, 2, 3))
        return form

    def without_gaps(self, volume: Volume, example: Sequence[int]) -> Volume:
        if volume.pitch is None:
            return volume
        _, depth, height, _ = volume.sizes
        sizes = (depth, height, volume.pitch, height)
        return Volume(self.emit("map_restack", stacked(example), volume.map, *sizes), volume.sizes)

    def held(self, argument: Any) -> Held:
        if len(shape(argument)) > 4 or not isinstance(form := self.form(argument), Held):
            raise Unsupported("its input has more than four axes")
        return form

    def along(self, held: Held, axes: Axes) -> fx.Node:
        """A map that holds the same tensor on other axes."""
        key = (held, axes, self.flow.epoch[self._node])
        if held.axes != axes and key not in self._moved:
            order = [held.order[with_unused(axes).index(axis)] for axis in range(4)]
            split = Split(held.map, self.sizes(held.map), tuple(axis - 1 for axis in order[1:]))
            example = [shape(held.map)[axis] for axis in order]
            self._moved[key] = self.rearranged(split, split.permuted, example)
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

    def filters(self, weight: Any, sizes: Sequence[int], phases: Phases | None = None) -> fx.Node:
        """The same weights, as those of a 2-D convolution."""
        return self.call(to_filters, weight, phases, like=weight, sizes=sizes)

    def emit(self, name: str, sizes: Sequence[int], *args: Any, shares: bool = False) -> fx.Node:
        """A node for the operator called `name`, whose map on the example has `sizes`."""
        traced = self._node.meta["traced"]
        tensor = TracedTensor(tuple(sizes), traced.tensor.dtype, shares=shares)
        target = f"{IN_REGION}{name}"
        traced = TracedNode("call_function", target, tensor=tensor, scope=traced.scope)
        node = self._add(traced, only_in_a_region, *args)
        node.meta["origin"], self._origins[node] = name_of_node(self._node), self._node.name
        return node

    def result(self, axes: Axes, name: str, *args: Any) -> Held:
        """The present node's tensor, from an operation on maps."""
        return Held(self.emit(name, map_shape(shape(self._node), axes), *args), axes)

    def again(self, axes: Axes, *args: Any) -> Held:
        """The present node's own operation, on maps and never in place."""
        held = self.result(axes, name_of_node(self._node), *args)
        held.map.kwargs = self._node.kwargs
        return held

    def rearranged(self, split: Split, sizes: Sequence[Size], example: Sequence[int]) -> fx.Node:
        """A map with each image of `split` in order, viewed with `sizes`."""
        arguments = (split.map, split.batches, tuple(sizes), split.sizes, split.order)
        return self.emit("map_rearrange", example, *arguments, shares=True)

    def replace(self, node: fx.Node, held: Held | Volume) -> None:
        """Whatever still reads `node` in torch then reads a view of the map."""
        tensor = self.as_tensor(held)
        if tensor is not held.map and node not in self.flow.unstable:
            self.forms[tensor] = held
        node.replace_all_uses_with(tensor)
        self.flow.data.add(tensor)
        if node in self.flow.unstable:
            self.flow.unstable.add(tensor)
        self.graph.erase_node(node)

    def as_tensor(self, held: Held | Volume) -> fx.Node:
        """The present node's tensor, with its own axes."""
        if isinstance(held, Volume):
            batch, channels, depth, *plane = example = shape(self._node)
            dense = Split(self.without_gaps(held, example).map)
            by_plane = (batch, channels * depth, *plane)
            planes = self.rearranged(dense, (-1, *held.sizes[2:]), by_plane)
            return self.view(planes, example, "unflatten", 1, (channels, -1))
        rank, traced = len(held.axes), self._node.meta["traced"].tensor
        standard = self.along(held, STANDARD[rank])
        if rank < 4:
            return self.view(standard, traced.shape, "flatten", rank - 1)
        if standard in self._origins:
            own = standard.meta["traced"]
            tensor = replace(own.tensor, channels_last=traced.channels_last)
            standard.meta["traced"] = replace(own, tensor=tensor)
        return standard

    def finish(self) -> dict[fx.Node, str]:
        """Measures maps in place of the tensors that they hold, and drops what nothing reads."""
        present = self._drop_unread()
        for node in self.graph.nodes:
            if (read := size_read(node)) and (form := self.forms.get(read[0])):
                if form.map in present and isinstance(form, Held):
                    node.args = (form.map, form.axes[read[1]])
                elif form.map in present and read[1] == 0:
                    node.args = (form.map, 0)
        present = self._drop_unread()
        return {node: name for node, name in self._origins.items() if node in present}

    def _drop_unread(self) -> set[fx.Node]:
        """Returns the nodes that are left."""
        left: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            acts = node.op in ("placeholder", "output") or node.meta["traced"].target in CHECKS
            if node in self._guarded:
                acts = self._guarded[node] in left
            if node.users or acts or writes(node):
                left.add(node)
            else:
                self.graph.erase_node(node)
        return left

    def _lifted(self, tensor: fx.Node) -> Form:
        """A view, made as early as can be, so that every read of a size can go to it."""
        sizes = shape(tensor)
        if len(sizes) > 5 or (len(sizes) == 5 and tensor in self.flow.unstable):
            raise Unsupported("its input has too many axes, or is written through a view")
        following = tensor.next
        while following.op == "placeholder":
            following = following.next
        with self.graph.inserting_before(following):
            if len(sizes) == 5:
                return self._lifted_volume(tensor)
            axes = STANDARD[len(sizes)]
            while len(sizes) < 4:
                sizes = (*sizes[:2], 1, *sizes[2:])
                tensor = self.view(tensor, sizes, "unsqueeze", 2)
        return Held(tensor, axes)

    def _lifted_volume(self, tensor: fx.Node) -> Split:
        batch, channels, depth, *plane = shape(tensor)
        guard = self.call(expect, self.size(tensor, 1), channels)
        planes = self.view(tensor, (batch, channels * depth, *plane), "flatten", 1, 2)
        self._guarded[guard] = planes
        count, *sides = self.sizes(planes)
        depths = self.call(operator.floordiv, count, channels)
        return Split(planes, (channels, depths, *sides), (0, 1, 2, 3))

    def view(self, source: fx.Node, example: Sequence[int], method: str, *args: Any) -> fx.Node:
        """One that torch makes, at a region's edge."""
        tensor = TracedTensor(tuple(example), source.meta["traced"].tensor.dtype, shares=True)
        return self._add(TracedNode("call_method", method, tensor=tensor), method, source, *args)

    def _add(self, traced: TracedNode, target: Any, *args: Any) -> fx.Node:
        node = self.graph.create_node(traced.op, target, args, name=short_name(traced.target))
        node.meta["traced"] = traced
        return node
