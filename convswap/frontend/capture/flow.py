"""How values flow through a traced graph: what is constant, and what shares memory."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import fx, nn

from convswap.frontend.capture.trace import (
    CHECKS,
    SIZE_READS,
    TracedTensor,
    attribute,
    leaves_in,
    short_name,
)

Item = TypeVar("Item", bound=Hashable)

# Only the sizes of their tensor arguments reach the result.
_BLIND_TO_VALUES = {*SIZE_READS, "new_tensor"}


class Partition(Generic[Item]):
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        while (parent := self._parents.get(item, item)) is not item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def join(self, a: Item, b: Item) -> None:
        self._parents[self.find(a)] = self.find(b)


def traced_tensor(node: Any) -> TracedTensor | None:
    return node.meta["traced"].tensor if isinstance(node, fx.Node) else None


def operation_of(node: fx.Node) -> str:
    """One name for the function, the method and the in-place form of an operation."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = short_name(node.meta["traced"].target)
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


def writes(node: fx.Node) -> bool:
    tensor = traced_tensor(node)
    return tensor is not None and tensor.writes


def reads_size(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target in SIZE_READS


class Flow:
    """Later nodes read an in-place operation's own node, never the old one.

    So a write into a tensor without views is as good as pure. Any other write is a barrier, which
    nothing may cross.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.barriers: set[fx.Node] = set()
        self.epoch: dict[fx.Node, int] = {}  # barriers passed so far
        memory: Partition[fx.Node] = Partition()
        viewed: set[fx.Node] = set()
        for node in graph.nodes:
            if writes(node):
                target: Any = node.args[0]
                memory.join(node, target)
                if memory.find(node) in viewed:
                    self.barriers.add(node)
            elif _shares(node):
                for source in filter(_holds_tensors, node.all_input_nodes):
                    memory.join(node, source)
                viewed.add(memory.find(node))
            self.epoch[node] = len(self.barriers)
        self.memory = memory
        written = {memory.find(node) for node in graph.nodes if writes(node)}
        self.writes_outside = any(
            node.op in ("placeholder", "get_attr") and memory.find(node) in written
            for node in graph.nodes
        )
        unstable = {memory.find(node) for node in self.barriers}
        # Their memory is written through more than one name.
        self.unstable = {node for node in graph.nodes if memory.find(node) in unstable}
        self.constants: set[fx.Node] = set()
        self.data: set[fx.Node] = set()  # computed from the inputs' values, not just their sizes
        for node in graph.nodes:
            sources = node.all_input_nodes
            if node.op == "placeholder":
                self.data.add(node)
            elif self.constants.issuperset(sources) and memory.find(node) not in unstable:
                self.constants.add(node)
            elif operation_of(node) not in _BLIND_TO_VALUES and not self.data.isdisjoint(sources):
                self.data.add(node)
        exposed = written | set(map(memory.find, graph.output_node().all_input_nodes))
        # Given the sizes, one call's value of these can serve the next.
        self.reusable = {
            node
            for node in graph.nodes
            if not (node in self.data or reads_size(node) or node.op == "output")
            and node.meta["traced"].target not in CHECKS
            and memory.find(node) not in exposed
        }


def viewed_source(node: fx.Node) -> fx.Node | None:
    """The value whose memory it shares or overwrites, if any."""
    sources = filter(_holds_tensors, node.all_input_nodes)
    return next(sources, None) if writes(node) or _shares(node) else None


def _holds_tensors(node: fx.Node) -> bool:
    several = "expect_length" in (operation_of(node), *map(operation_of, node.users))
    return several or traced_tensor(node) is not None


def _shares(node: fx.Node) -> bool:
    tensor = traced_tensor(node)
    return _holds_tensors(node) if tensor is None else tensor.shares


def given_to(node: fx.Node, value: Callable[[fx.Node], Any]) -> Any:
    """Its arguments and keywords, with each node's `value`."""
    return fx.map_arg((node.args, node.kwargs), value)


def nodes_in(arguments: Any) -> list[fx.Node]:
    return leaves_in(arguments, fx.Node)


def run_node(node: fx.Node, module: nn.Module, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op == "get_attr":
        return attribute(module, target).detach()
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def evaluate(argument: Any, module: nn.Module, given: dict[fx.Node, Any] | None = None) -> Any:
    """The present value of an argument, from the module's own tensors and the `given` nodes."""
    known = dict(given or {})

    def compute(node: fx.Node) -> Any:
        if node not in known:
            args, kwargs = given_to(node, compute)
            if writes(node):
                args = (args[0].clone(), *args[1:])
            known[node] = run_node(node, module, args, kwargs)
        return known[node]

    try:
        return fx.map_arg(argument, compute)
    finally:
        known.clear()  # `compute` refers to itself, so only the collector would free these


_REPEATING = ("unfold", "expand", "expand_as", "broadcast_to", "as_strided")


def overlapping_views(graph: fx.Graph) -> set[fx.Node]:
    """With those that lead to them. Two overlap unless they are apart at every image size."""
    returned = graph.output_node().all_input_nodes
    by_memory = defaultdict(list)
    for node in dict.fromkeys([*returned, *graph.find_nodes(op="placeholder")]):
        lineage = [node]
        while source := viewed_source(lineage[0]):
            lineage.insert(0, source)
        by_memory[lineage[0]].append(lineage[1:])
    return {
        view
        for lineages in by_memory.values()
        for first, second in itertools.combinations(lineages, 2)
        if not _part_ways(first, second)
        for view in (*first, *second)
        if not writes(view)
    }


def _part_ways(first: list[fx.Node], second: list[fx.Node]) -> bool:
    """Whether two lines of views from one tensor fork into separate parts of it."""
    fork = next((pair for pair in zip(first, second, strict=False) if pair[0] is not pair[1]), None)
    if fork is None or any(operation_of(view) != "getitem" for view in fork):
        return False
    # The parts of a split are indexed like those of a tensor. Windows, though, share values.
    if any(operation_of(view) in _REPEATING for view in first[: first.index(fork[0])]):
        return False
    indices = [view.args[1] if isinstance(view.args[1], tuple) else view.args[1:] for view in fork]
    axes = [[item if item is None or item is ... else 0 for item in index] for index in indices]
    return axes[0] == axes[1] and any(map(_apart, *indices))


def _apart(a: Any, b: Any) -> bool:
    (a_start, a_stop), (b_start, b_stop) = _bounds(a), _bounds(b)
    return _before(a_stop, b_start) or _before(b_stop, a_start)


def _bounds(item: Any) -> tuple[Any, Any]:
    if type(item) is int:
        return item, item + 1 or None
    return (item.start, item.stop) if isinstance(item, slice) else (None, None)


def _before(stop: Any, start: Any) -> bool:
    if type(stop) is int and type(start) is int:  # from opposite ends, the size would decide
        return stop <= start and (stop < 0) == (start < 0)
    return stop is start and stop is not None
