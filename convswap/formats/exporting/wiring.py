"""Follows a model's values from region to region, and refuses what happens to them in between.

Views and copies are not interpreted. They run, on tensors whose bits number the values of every
buffer, so each result shows where its values come from.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from convswap.backends.cpu.export.bundle import Port
from convswap.backends.cpu.export.rearranging import Move
from convswap.frontend.capture.flow import evaluate, operation_of, run_node, traced_tensor, writes
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.structure import Structure, flatten
from convswap.frontend.capture.trace import Trace
from convswap.frontend.fusion.fuser import Fusion
from convswap.frontend.fusion.grouping import PlacedRegion, schedule
from convswap.ir.region import Region
from convswap.ir.spec import Shape, shape_of
from convswap.support.errors import InputError
from convswap.support.text import dimensions

REMEDY = (
    "Optimise and export a module that leaves this part out, and do it in the calling program; "
    "or serve the whole model from Python, with convswap.save"
)
# They may copy, but compute nothing. Views need no list, as they are seen to share memory.
_COPIES = {
    *("cat", "concat", "concatenate", "stack", "getitem", "index_select", "flip", "roll", "repeat"),
    *("reshape", "reshape_as", "flatten", "contiguous", "clone", "to"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
_OTHER_BATCH = 3


@dataclass(frozen=True)
class RegionUse:
    index: int  # among the graph's regions
    region: Region
    shapes: tuple[Shape, ...]  # of its inputs, at the planned batch
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Rearrangement:
    moves: tuple[Move, ...]
    inputs: tuple[int, ...]  # one for each move
    output: int


@dataclass(frozen=True)
class Wiring:
    """Buffers are numbered as they appear."""

    batch: int
    inputs: dict[int, Port]
    outputs: dict[int, Port]
    parts: tuple[RegionUse | Rearrangement, ...]


def wire(trace: Trace, module: nn.Module, example: Example) -> Wiring:
    batch = (*example.tensors[0].shape, 0)[0]
    if batch == 1:  # which hides whether images stay apart, and what `squeeze()` leaves
        with contextlib.suppress(Mismatch, RuntimeError):  # some models take no other batch
            return _Walk(trace, module, batch, _OTHER_BATCH).follow(example)
    return _Walk(trace, module, batch, batch).follow(example)


class _Walk:
    def __init__(self, trace: Trace, module: nn.Module, planned_batch: int, batch: int) -> None:
        self._trace, self._module, self._fusion = trace, module, Fusion(trace, module)
        self._planned_batch, self._batch = planned_batch, batch
        self._values: dict[fx.Node, Any] = {}
        self._firsts, self._sizes = [0], list[int]()  # each buffer's first number, and image size
        self._parts: list[RegionUse | Rearrangement] = []

    def follow(self, example: Example) -> Wiring:
        inputs, regions, leaves = self._take_inputs(example), 0, []
        for item in schedule(self._fusion):
            if isinstance(item, PlacedRegion):
                self._pass_region(regions, item)
                regions += 1
            elif item.op == "output":
                leaves = _nodes(item.args)
            elif item.op != "placeholder" and item not in self._fusion.flow.constants:
                self._values[item] = self._pass_node(item)
        labels = [f"output{path}" for path in _paths(self._trace.result)]
        if not labels or len(leaves) != len(labels) or not self._fusion.flow.data >= set(leaves):
            raise InputError(f"not all that it returns is computed from its input. {REMEDY}")
        outputs: dict[int, Port] = {}
        for label, leaf in zip(labels, leaves, strict=True):
            value = self._values[leaf]
            outputs[self._buffer_of(value, label, [*inputs, *outputs])] = Port(
                label, tuple(value.shape[1:])
            )
        return Wiring(self._planned_batch, inputs, outputs, tuple(self._parts))

    def _take_inputs(self, example: Example) -> dict[int, Port]:
        """In the example's order. The graph's own is alphabetical."""
        signature = self._trace.signature
        nodes = self._fusion.graph.find_nodes(op="placeholder")
        tensors = signature.tensors(example.args, example.kwargs) or []
        labels = (
            f"{name}{path}"
            for name, argument in zip(
                signature.arguments.keys, signature.arguments.children, strict=True
            )
            for path in _paths(argument)
        )
        places = dict(zip(map(id, tensors), zip(nodes, labels, strict=True), strict=True))
        ports = {}
        for tensor in example.tensors:
            node, label = places[id(tensor)]
            if tensor.dtype != torch.float32:
                raise InputError(f"its input {label} is {tensor.dtype}, not float32. {REMEDY}")
            if tensor.shape[:1] != (self._planned_batch,) or not tensor.numel():
                raise InputError(
                    f"its input {label} has shape {tuple(tensor.shape)}, and an export's inputs "
                    f"must all start with the batch, and not be empty. {REMEDY}"
                )
            ports[self._fill(node, tensor.shape[1:])] = Port(label, tuple(tensor.shape[1:]))
        return ports

    def _pass_region(self, index: int, placed: PlacedRegion) -> None:
        region, given = placed.region, [self._values[node] for node in placed.inputs]
        part = f"the input of {next(iter(region.convs.values())).name}"
        inputs = tuple(self._buffer_of(tensor, part) for tensor in given)
        input_shapes = tuple((self._planned_batch, *shape_of(tensor)[1:]) for tensor in given)
        shapes = region.shapes(input_shapes)
        results = zip(placed.outputs, region.outputs, strict=True)
        outputs = tuple(self._fill(node, shapes[value][1:]) for node, value in results)
        self._parts.append(RegionUse(index, region, input_shapes, inputs, outputs))

    def _pass_node(self, node: fx.Node) -> Any:
        data, name, traced = self._fusion.flow.data, operation_of(node), traced_tensor(node)
        if node not in data:
            return self._call(node)
        moved = _nodes(node.args[:1] or node.kwargs)
        may_move = name in _COPIES or traced is None or traced.shares
        # A constant among the moved tensors would pass for a buffer's numbers.
        if may_move and data >= set(moved) and not writes(node):
            result = self._call(node)
            memory = {t.untyped_storage().data_ptr() for t in flatten([*self._given(moved)])[0]}
            tensors = flatten(result)[0]
            views = all(t.untyped_storage().data_ptr() in memory for t in tensors)
            if (
                tensors
                and (views or name in _COPIES)
                and all(t.dtype == torch.float32 for t in tensors)
            ):
                return result
        raise InputError(f"{self._describe(node)}. {REMEDY}")

    def _call(self, node: fx.Node) -> Any:
        return run_node(node, self._module, *self._given((node.args, node.kwargs)))

    def _given(self, arguments: Any) -> Any:
        values = self._values
        return fx.map_arg(
            arguments, lambda n: values[n] if n in values else evaluate(n, self._module)
        )

    def _describe(self, node: fx.Node) -> str:
        scope = node.meta["traced"].scope
        if "conv" in operation_of(node) and (reason := self._fusion.left.get(scope)):
            return f"{scope or 'a convolution'} runs in PyTorch, since {reason}"
        earlier = [each.meta["traced"].scope for each in self._fusion.graph.nodes if each < node]
        layer = next(filter(None, reversed(earlier)), "")
        where = f"after {layer}" if layer else "before the first convolution"
        return f"its {operation_of(node)} {where} runs in PyTorch"

    def _fill(self, node: fx.Node, shape: Sequence[int]) -> int:
        """Make a new buffer the node's value, in the layout on which a later `view` may rely."""
        buffer, traced = self._new_buffer(math.prod(shape)), traced_tensor(node)
        numbers = torch.arange(*self._firsts[-2:], dtype=torch.int32, device="cpu")
        self._values[node] = numbers.view(torch.float32).view(self._batch, *shape)
        if traced and traced.channels_last:
            self._values[node] = self._values[node].contiguous(memory_format=torch.channels_last)
        return buffer

    def _new_buffer(self, size: int) -> int:
        self._sizes.append(size)
        self._firsts.append(self._firsts[-1] + self._batch * size)
        return len(self._sizes) - 1

    def _buffer_of(self, value: Tensor, part: str, taken: Sequence[int] = ()) -> int:
        """A buffer that holds just these values, in order. It is none of those `taken`."""
        if value.shape[:1] != (self._batch,) or not value.numel():
            raise InputError(
                f"{part} has shape {dimensions(value.shape)} at a batch of {self._batch}, and in "
                f"an export every tensor must start with the batch, and not be empty. {REMEDY}"
            )
        numbers = value.contiguous().view(torch.int32).numpy().reshape(self._batch, -1)
        buffers = np.searchsorted(self._firsts, numbers[0], "right") - 1
        sizes, picks = np.take(self._sizes, buffers), numbers[0] - np.take(self._firsts, buffers)
        apart = (np.array_equal(row, numbers[0] + i * sizes) for i, row in enumerate(numbers))
        if not all(apart):
            raise InputError(f"{part} mixes the images of a batch. {REMEDY}")
        sources = np.unique(buffers).tolist()
        whole = len(sources) == 1 and np.array_equal(picks, np.arange(sizes[0]))
        if whole and sources[0] not in taken:
            return sources[0]
        moves = tuple(
            Move(self._sizes[source], picks[buffers == source], np.flatnonzero(buffers == source))
            for source in sources
        )
        self._parts.append(Rearrangement(moves, tuple(sources), self._new_buffer(len(picks))))
        return len(self._sizes) - 1


def _nodes(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _paths(structure: Structure) -> Iterator[str]:
    """How Python code would reach each leaf."""
    if structure.form == "slot":
        yield ""
    for position, child in enumerate(structure.children):
        key = structure.keys[position] if structure.keys else position
        step = f".{key}" if structure.form == "record" else f"[{key!r}]"
        yield from (step + rest for rest in _paths(child))
