"""Follows a model's values from region to region, and refuses what happens to them in between.

Views and copies are not interpreted. They run, on tensors whose bits number the values of every
buffer, so each result shows where its values come from.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from convswap.frontend.capture.flow import (
    evaluate,
    nodes_in,
    operation_of,
    run_node,
    traced_tensor,
    writes,
)
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.capture.structure import Structure, flatten
from convswap.frontend.capture.trace import CHECKS, Trace
from convswap.frontend.fusion.fuser import Fusion, PlacedRegion, schedule
from convswap.ir.region import Region
from convswap.ir.spec import Shape, shape_of
from convswap.ir.types import PORT_ELEMENTS, Copy, Port
from convswap.support.errors import InputError
from convswap.support.text import after, dimensions

CASTS = ("to", "type", "float")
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
    outputs: dict[int, int]  # the buffer of each value that is needed


@dataclass(frozen=True)
class Rearrangement:
    moves: tuple[Copy, ...]
    inputs: tuple[int, ...]  # one for each move
    output: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Wiring:
    """Buffers are numbered as they appear."""

    batch: int
    inputs: dict[int, Port]
    outputs: dict[int, Port]
    parts: tuple[RegionUse | Rearrangement, ...]


def wire(fusion: Fusion, example: Example, outputs: Sequence[int] | None = None) -> Wiring:
    """`outputs` are the places of those that are wanted. What only the others need is left out."""
    batch = (*example.tensors[0].shape, 0)[0]
    if batch == 1:  # which hides whether images stay apart, and what `squeeze()` leaves
        with contextlib.suppress(Mismatch, RuntimeError):  # some models take no other batch
            return _Walk(fusion, batch, _OTHER_BATCH).follow(example, outputs)
    try:
        return _Walk(fusion, batch, batch).follow(example, outputs)
    except Mismatch as mismatch:
        raise InputError(f"its graph does not hold at this size: {mismatch}") from None


def output_labels(trace: Trace) -> list[str]:
    return [f"output{path}" for path in _paths(trace.result)]


def runs_in_torch(fusion: Fusion, node: fx.Node) -> str:
    scope = node.meta["traced"].scope
    if "conv" in operation_of(node) and (reason := fusion.left.get(scope)):
        return f"{scope or 'a convolution'} runs in PyTorch, since {reason}"
    earlier = [each.meta["traced"].scope for each in fusion.graph.nodes if each < node]
    return f"its {operation_of(node)} {after(earlier)} runs in PyTorch"


class _Walk:
    def __init__(self, fusion: Fusion, planned_batch: int, batch: int) -> None:
        self._trace, self._module, self._fusion = fusion.trace, fusion.module, fusion
        self._planned_batch, self._batch = planned_batch, batch
        self._values: dict[fx.Node, Any] = {}
        self._firsts, self._sizes = [0], list[int]()  # each buffer's first number, and image size
        self._dtypes: list[torch.dtype] = []  # of each buffer. Its numbers are float32 all the same
        self._parts: list[RegionUse | Rearrangement] = []
        self._order = schedule(fusion)

    def follow(self, example: Example, wanted: Sequence[int] | None) -> Wiring:
        labels = output_labels(self._trace)
        results: Any = self._fusion.graph.output_node().args[0]
        leaves = {labels[n]: results[n] for n in (range(len(labels)) if wanted is None else wanted)}
        if not leaves or not all(leaf in self._fusion.flow.data for leaf in leaves.values()):
            raise InputError("not all that it returns is computed from its input")
        inputs, needed = self._take_inputs(example), self._needed_for(leaves.values())
        regions = itertools.count()
        for item in self._order:
            if isinstance(item, PlacedRegion):
                self._pass_region(next(regions), item, needed)
            elif (
                item in needed
                and item.op != "placeholder"
                and item not in self._fusion.flow.constants
            ):
                self._values[item] = self._pass_node(item)
        outputs: dict[int, Port] = {}
        for label, leaf in leaves.items():
            value, dtype = self._values[leaf], leaf.meta["traced"].tensor.dtype
            if dtype != torch.float32 and not _casts(leaf):
                raise InputError(f"{label} is {dtype}, and no kernel computes it")
            buffer = self._buffer_of(value, label, [*inputs, *outputs], dtype)
            outputs[buffer] = Port(label, tuple(value.shape[1:]), dtype)
        return Wiring(self._planned_batch, inputs, outputs, tuple(self._parts))

    def _needed_for(self, leaves: Iterable[fx.Node]) -> set[fx.Node]:
        needed = set(leaves)
        for item in reversed(self._order):
            if isinstance(item, PlacedRegion):
                needed.update(() if needed.isdisjoint(item.outputs) else item.inputs)
            elif (
                item in needed
                or item in self._fusion.flow.barriers
                or item.meta["traced"].target in CHECKS
            ):
                needed.update([item, *item.all_input_nodes])
        return needed

    def _take_inputs(self, example: Example) -> dict[int, Port]:
        """In the example's order. The graph's own is alphabetical."""
        signature = self._trace.signature
        nodes = self._fusion.graph.find_nodes(op="placeholder")
        tensors = signature.tensors(example.args, example.kwargs) or []
        arguments = zip(signature.arguments.keys, signature.arguments.children, strict=True)
        labels = (f"{name}{path}" for name, argument in arguments for path in _paths(argument))
        places = dict(zip(map(id, tensors), zip(nodes, labels, strict=True), strict=True))
        ports = {}
        for tensor in example.tensors:
            node, label = places[id(tensor)]
            if tensor.dtype not in PORT_ELEMENTS:
                raise InputError(f"its input {label} is {tensor.dtype}, not float32 or an integer")
            if tensor.shape[:1] != (self._planned_batch,) or not tensor.numel():
                raise InputError(
                    f"its input {label} has shape {tuple(tensor.shape)}, and an export's inputs "
                    f"must all start with the batch, and not be empty"
                )
            port = Port(label, tuple(tensor.shape[1:]), tensor.dtype)
            ports[self._fill(node, port.shape, port.dtype)] = port
        return ports

    def _pass_region(self, index: int, placed: PlacedRegion, needed: set[fx.Node]) -> None:
        if needed.isdisjoint(placed.outputs):
            return
        region, given = placed.region, [self._values[node] for node in placed.inputs]
        part = f"the input of {next(iter(region.convs.values())).name}"
        inputs = tuple(self._buffer_of(tensor, part) for tensor in given)
        input_shapes = tuple((self._planned_batch, *shape_of(tensor)[1:]) for tensor in given)
        shapes = region.shapes(input_shapes)
        results = zip(placed.outputs, region.outputs, strict=True)
        outputs = {v: self._fill(node, shapes[v][1:]) for node, v in results if node in needed}
        self._parts.append(RegionUse(index, region, input_shapes, inputs, outputs))

    def _pass_node(self, node: fx.Node) -> Any:
        data, name, traced = self._fusion.flow.data, operation_of(node), traced_tensor(node)
        if node not in data:
            return self._call(node)
        moved = nodes_in(node.args[:1] or node.kwargs)
        if _casts(node):  # which the kernel that copies a caller's buffer does
            return self._values[moved[0]]
        may_move = name in _COPIES or traced is None or traced.shares
        # A constant among the moved tensors would pass for a buffer's numbers.
        if may_move and data >= set(moved) and not writes(node):
            result = self._call(node)
            given = flatten([self._values[each] for each in moved])[0]
            memory = {t.untyped_storage().data_ptr() for t in given}
            tensors = flatten(result)[0]
            views = all(t.untyped_storage().data_ptr() in memory for t in tensors)
            if (
                tensors
                and (views or name in _COPIES)
                and all(t.dtype == torch.float32 for t in tensors)
            ):
                return result
        raise InputError(runs_in_torch(self._fusion, node))

    def _call(self, node: fx.Node) -> Any:
        args, kwargs = evaluate((node.args, node.kwargs), self._module, self._values)
        return run_node(node, self._module, args, kwargs)

    def _fill(self, node: fx.Node, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> int:
        """Make a new buffer the node's value, in the layout on which a later `view` may rely."""
        buffer, traced = self._new_buffer(math.prod(shape), dtype), traced_tensor(node)
        numbers = torch.arange(*self._firsts[-2:], dtype=torch.int32, device="cpu")
        self._values[node] = numbers.view(torch.float32).view(self._batch, *shape)
        if traced and traced.channels_last:
            self._values[node] = self._values[node].contiguous(memory_format=torch.channels_last)
        return buffer

    def _new_buffer(self, size: int, dtype: torch.dtype) -> int:
        self._dtypes.append(dtype)
        self._sizes.append(size)
        self._firsts.append(self._firsts[-1] + self._batch * size)
        return len(self._sizes) - 1

    def _buffer_of(
        self,
        value: Tensor,
        part: str,
        taken: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
    ) -> int:
        """A buffer that holds just these values, in order. It is none of those `taken`."""
        if value.shape[:1] != (self._batch,) or not value.numel():
            raise InputError(
                f"{part} has shape {dimensions(value.shape)} at a batch of {self._batch}, and in "
                f"an export every tensor must start with the batch, and not be empty"
            )
        numbers = value.contiguous().view(torch.int32).numpy().reshape(self._batch, -1)
        buffers = np.searchsorted(self._firsts, numbers[0], "right") - 1
        sizes, picks = np.take(self._sizes, buffers), numbers[0] - np.take(self._firsts, buffers)
        apart = (np.array_equal(row, numbers[0] + i * sizes) for i, row in enumerate(numbers))
        if not all(apart):
            raise InputError(f"{part} mixes the images of a batch")
        sources = np.unique(buffers).tolist()
        whole = len(sources) == 1 and np.array_equal(picks, np.arange(sizes[0]))
        if whole and sources[0] not in taken and self._dtypes[sources[0]] == dtype:
            return sources[0]
        moves = tuple(
            Copy(self._sizes[n], self._dtypes[n], picks[buffers == n], np.flatnonzero(buffers == n))
            for n in sources
        )
        output = self._new_buffer(len(picks), dtype)
        self._parts.append(Rearrangement(moves, tuple(sources), output, dtype))
        return output


def _casts(node: fx.Node) -> bool:
    """Whether it turns integers into float32, or float32 into integers that are only returned."""
    given, result = (traced_tensor(each) for each in ((*node.args, None)[0], node))
    if operation_of(node) not in (*CASTS, "long", "int", "bool") or not (given and result):
        return False
    leaves = all(user.op == "output" for user in node.users) and given.dtype == torch.float32
    known = given.dtype != result.dtype and {given.dtype, result.dtype} <= PORT_ELEMENTS.keys()
    return known and (result.dtype == torch.float32 or leaves)


def _paths(structure: Structure) -> Iterator[str]:
    """How Python code would reach each leaf."""
    if structure.form == "slot":
        yield ""
    for position, child in enumerate(structure.children):
        key = structure.keys[position] if structure.keys else position
        step = f".{key}" if structure.form == "record" else f"[{key!r}]"
        yield from (step + rest for rest in _paths(child))
