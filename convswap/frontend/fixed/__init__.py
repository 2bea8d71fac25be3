"""Rewrites a trace for one image size, as operations on maps that make a single region.

With its sizes known, any view or copy can be followed by running it on the numbers of the elements.
So tensors of any rank, windows folded into the batch and the like need no rules of their own.

What the trace does to one image is written down, and `batches` shows that it holds for any batch.
"""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from convswap.frontend.capture.flow import (
    Flow,
    given_to,
    nodes_in,
    operation_of,
    reads_size,
    run_node,
    viewed_source,
    writes,
)
from convswap.frontend.capture.operations import IN_REGION, Mismatch
from convswap.frontend.capture.structure import flatten
from convswap.frontend.capture.trace import (
    CHECKS,
    Ref,
    Trace,
    TracedNode,
    image_sizes,
    needed_nodes,
    sources_of,
)
from convswap.frontend.fixed import products
from convswap.frontend.fixed.batches import Runs, doubling_axis
from convswap.frontend.fixed.maps import Constant, Obstacles, Value, Writer
from convswap.frontend.fixed.rules import RULES
from convswap.frontend.fusion.canonical.maps import Unsupported
from convswap.frontend.fusion.patterns import name_of_node
from convswap.ir.ops.elementwise import COMPARISONS
from convswap.ir.ops.selection import TopK
from convswap.support.text import after
from convswap.support.torch_internals import storage_id

# They only move values. Other arguments than the first hold no values that reach the result.
_MOVES = {
    *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "view_attribute"),
    *("getitem", "narrow", "select", "index_select", "chunk", "split", "unbind", "tensor_split"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile", "flip", "roll"),
    *("cat", "stack", "pixel_unshuffle", "channel_shuffle", "assign"),
}
_NO_CHANGE = {"contiguous", "clone", "detach"}
_SECOND_IMAGE = 2**30  # is added to the numbers of its elements


def at_fixed_size(trace: Trace, module: nn.Module, inputs: Sequence[Tensor]) -> Trace:
    """For inputs of these sizes, at any batch. Raises `Obstacles`."""
    if len({tensor.shape[:1] for tensor in inputs}) != 1 or not inputs[0].dim():
        raise Obstacles("its inputs do not all start with the batch")
    with torch.no_grad():
        nodes = _Walk(trace.graph(), module).follow(inputs)
    return replace(trace, nodes=needed_nodes(nodes), sizes=image_sizes(inputs))


def exposing_choices(trace: Trace) -> Trace | None:
    """The same trace, but it returns what each choice in its region is made from, and its result.

    None if it makes no choice. The same plans serve both.
    """
    made = [
        (sources_of(node)[0], Ref(index))
        for index, node in enumerate(trace.nodes)
        if node.target.removeprefix(IN_REGION) in (*COMPARISONS, *TopK.names)
    ]
    refs, result = flatten(made, Ref)
    output = TracedNode("output", "output", (tuple(refs),))
    return replace(trace, nodes=(*trace.nodes[:-1], output), result=result) if made else None


class _Walk:
    def __init__(self, graph: fx.Graph, module: nn.Module) -> None:
        self._graph, self._module, self._flow = graph, module, Flow(graph)
        self._writer = Writer()
        self._runs = Runs(module)
        self._values: dict[fx.Node, Any] = {}  # of those that are computed from the input's values
        self._constants: dict[fx.Node, Constant] = {}
        self._from_weights: set[fx.Node] = set()
        self._bases: dict[fx.Node, fx.Node] = {}  # for a view, the node that made its memory
        self._before_products: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            onward = (user for user in node.users if not user.meta["traced"].scope)
            if name_of_node(node) in products.RULES or not self._before_products.isdisjoint(onward):
                self._before_products.add(node)

    def follow(self, inputs: Sequence[Tensor]) -> list[TracedNode]:
        examples, layers, obstacles = iter(inputs), list[str](), dict[tuple[str, str], str]()
        last_reader = {each: node for node in self._graph.nodes for each in node.all_input_nodes}
        (output,) = self._graph.find_nodes(op="output")
        returned = set(map(self._flow.memory.find, output.all_input_nodes))
        for node in self._graph.nodes:
            try:
                self._visit(node, next(examples) if node.op == "placeholder" else None)
            except (Unsupported, Mismatch, RuntimeError, IndexError) as error:
                name = operation_of(node) or {"placeholder": "input"}.get(node.op, node.op)
                cause = str(error) if isinstance(error, Unsupported) else "fails on another batch"
                obstacles.setdefault((name, cause), f"its {name} {after(layers)} {cause}")
                if not self._carry_on(node):
                    break
            layers += filter(None, [node.meta["traced"].scope])
            for done in (each for each in node.all_input_nodes if last_reader[each] is node):
                if done in self._flow.data and self._flow.memory.find(done) not in returned:
                    del self._runs.one[done], self._runs.two[done], self._values[done]
        if obstacles:
            raise Obstacles(*obstacles.values())
        return self._writer.nodes

    def _carry_on(self, node: fx.Node) -> bool:
        with contextlib.suppress(Unsupported, KeyError, TypeError):
            if node in self._flow.data and node.op != "placeholder":
                one, two = self._runs.of(node)
                self._values[node] = _placed(self._writer.stand_in(one), one, two)
                return True
        return False

    def _visit(self, node: fx.Node, example: Tensor | None) -> None:
        if node.op == "output":
            self._finish(node.args[0])
            return
        for images, run in enumerate((self._runs.one, self._runs.two), 1):
            if example is not None:
                run[node] = example.new_zeros((images, *example.shape[1:]))
            else:
                args, kwargs = given_to(node, run.__getitem__)
                if writes(node) and node in self._flow.data:  # its target may be a constant
                    args = (args[0].clone(), *args[1:])
                run[node] = run_node(node, self._module, args, kwargs)
        reads_weights = node.op == "get_attr" or self._from_weights & {*node.all_input_nodes}
        if reads_weights and not reads_size(node):
            self._from_weights.add(node)
        self._note_view(node)
        self._runs.check(node, from_data=node in self._flow.data)
        if node not in self._flow.data:
            if node.meta["traced"].target in CHECKS and node in self._from_weights:
                self._constant(node)  # the weights may change
        elif example is not None:
            self._values[node] = self._writer.input(node.meta["traced"], self._runs.one[node])
        elif node in self._flow.barriers and self._is_seen_through_an_alias(node):
            raise Unsupported("writes into a view")
        else:
            self._values[node] = _placed(self._compute(node), *self._runs.of(node))

    def _note_view(self, node: fx.Node) -> None:
        if (source := viewed_source(node)) in self._flow.data and source is not None:
            own = {*map(storage_id, flatten(self._runs.two[node])[0])}
            if own and own <= {*map(storage_id, flatten(self._runs.two[source])[0])}:
                self._bases[node] = self._bases.get(source, source)

    def _finish(self, leaves: Any) -> None:
        """Results that share memory still do: their views are taken after the region."""
        if not all(leaf in self._values for leaf in leaves):
            raise Unsupported("is not a tensor that starts with the batch")
        bases = [self._bases.get(leaf, leaf) for leaf in leaves]

        @functools.cache
        def returned(node: Any, shared: bool) -> Ref:
            if shared and node.op == "placeholder":
                return self._writer.placeholders[node.meta["traced"].target]
            if not (shared and node in self._bases):
                return self._writer.deliver(self._values[node])
            source = returned(node.args[0], True)
            traced, like = node.meta["traced"], self._runs.one[node]
            if name_of_node(node) in ("view", "reshape"):  # which may name the batch
                traced = replace(traced, op="call_method", target="reshape")
                return self._writer.view(traced, like, source, -1, *like.shape[1:])
            args, kwargs = fx.map_arg((node.args[1:], node.kwargs), self._argument)
            return self._writer.view(replace(traced, kwargs=kwargs), like, source, *args)

        shared = (bases.count(base) > 1 or base.op == "placeholder" for base in bases)
        self._writer.add("output", "output", tuple(map(returned, leaves, shared)))

    def _is_seen_through_an_alias(self, write: fx.Node) -> bool:
        """`x[i] *= 2` is not, since Python assigns the result to `x[i]` straight afterwards."""
        memory, target = self._flow.memory, cast(fx.Node, write.args[0])
        aliases = (
            n for n in self._graph.nodes if n < write and memory.find(n) is memory.find(write)
        )
        readers = (user for alias in aliases for user in alias.users if write < user)
        repeats = (*target.args, write) if name_of_node(target) == "getitem" else None
        return any(
            not reads_size(n) and (name_of_node(n), n.args) != ("assign", repeats) for n in readers
        )

    def _compute(self, node: fx.Node) -> Any:
        name, first = name_of_node(node), node.args[0] if node.args else None
        several = isinstance(self._values.get(first), tuple)  # type: ignore[arg-type]
        if several or name in _NO_CHANGE:
            whole = self._values[first]  # type: ignore[index]
            return whole[node.args[1]] if name == "getitem" else whole
        indexed = name == "getitem" and not self._flow.data.isdisjoint(nodes_in(node.args[1:]))
        reinterprets = name == "view" and torch.dtype in map(type, node.args)
        windows = (node.op, name) == ("call_method", "unfold")
        if (name in _MOVES or windows) and not (indexed or reinterprets):
            return self._move(node)
        if name not in RULES:
            raise Unsupported("has no kernel")
        before_product = node in self._before_products
        self._writer.working_on(node.meta["traced"], name, self._runs.one[node], before_product)
        args, kwargs = given_to(node, self._argument)
        try:
            return RULES[name](self._writer, *args, **kwargs)
        except (TypeError, AttributeError) as error:
            raise Unsupported("has no kernel for its arguments") from error

    def _move(self, node: fx.Node) -> Any:
        """Runs the node on numbers, for one image and for two."""
        moved = nodes_in(node.args[:1] or node.kwargs.get("tensors"))
        if name_of_node(node) == "assign":
            moved += nodes_in(node.args[2])
            dtypes = [getattr(self._runs.one[each], "dtype", None) for each in moved]
            if len(dtypes) < 2 or len(set(dtypes)) > 1:
                raise Unsupported("has a kernel only for a tensor of the same dtype")
        parts = [self._writer.value_of(self._argument(each)) for each in moved]
        if not name_of_node(node).endswith("_as"):  # those read only the other's sizes
            for each in (each for each in node.all_input_nodes if each not in moved):
                self._hold_indices(each)
        whole, numbered = self._writer.join(parts)
        results = []
        for images, run in enumerate((self._runs.one, self._runs.two), 1):
            own = {}
            for each, index in zip(moved, numbered, strict=True):
                axis = doubling_axis(*self._runs.of(each)) if images == 2 else None
                own[each] = index if axis is None else torch.cat([index, _of_second(index)], axis)
            args, kwargs = given_to(node, ChainMap(own, run).__getitem__)
            if name_of_node(node) in ("view", "view_as"):
                args = (args[0].contiguous(), *args[1:])
            elif writes(node):
                args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
            results.append(run_node(node, self._module, args, kwargs))

        def value(one: Tensor, two: Tensor) -> Value:
            axis = doubling_axis(one, two)
            halves = () if axis is None else two.chunk(2, axis)
            if not (halves and all(map(torch.equal, halves, (one, _of_second(one))))):
                raise Unsupported("mixes the images of a batch")
            return replace(whole, index=one)

        return value(*results) if isinstance(results[0], Tensor) else tuple(map(value, *results))

    def _hold_indices(self, node: fx.Node) -> None:
        """A move is built for their present values, so a guard notices if a buffer changes them."""
        if node in self._flow.data:
            raise Unsupported("has no kernel for computed indices")
        if isinstance(self._runs.one[node], Tensor):
            indices = self._argument(node)
            if node in self._from_weights:
                values = self._writer.add("call_method", "tolist", indices)
                self._writer.add("call_function", "convswap.expect", values, indices.value.tolist())

    def _argument(self, node: fx.Node) -> Any:
        if node in self._values:
            return self._values[node]
        self._runs.require_even(node)
        one = self._runs.one[node]
        return self._constant(node) if isinstance(one, Tensor) else one

    def _constant(self, node: fx.Node) -> Any:
        """What follows from weights is computed from them, as they may change."""
        value = self._runs.one[node]
        if node not in self._from_weights:
            return self._writer.literal(value.clone()) if isinstance(value, Tensor) else value
        if node in self._flow.unstable:
            raise Unsupported("reads a constant that is written through a view")
        if node not in self._constants:
            args, kwargs = given_to(node, self._constant)
            self._constants[node] = self._writer.constant(node.meta["traced"], value, args, kwargs)
        return self._constants[node]


def _placed(result: Any, one: Any, two: Any) -> Any:
    """`result`, knowing its dtype and the axis along which its images follow each other."""
    if one is None:
        return None
    if not isinstance(one, Tensor):
        return tuple(map(_placed, result, one, two))
    if (axis := doubling_axis(one, two)) is None:
        raise Unsupported("works across the images of a batch")
    if one.is_floating_point() and one.dtype != torch.float32:
        raise Unsupported(f"gives {one.dtype}")
    if not one.numel():
        raise Unsupported("gives an empty tensor")
    return result.known_as(axis, one.dtype)


def _of_second(index: Tensor) -> Tensor:
    return index | _SECOND_IMAGE  # which leaves the negative numbers of constants as they are
