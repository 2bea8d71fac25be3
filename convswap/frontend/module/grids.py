"""Computes tensors that follow from sizes alone, such as anchor grids, once for each size."""

import functools
from collections.abc import Callable

from torch import fx

from convswap.frontend.capture.flow import Flow, reads_size, traced_tensor
from convswap.frontend.capture.trace import Trace
from convswap.frontend.fusion.fuser import graph_module

_SIZES_KEPT = 16
_FEWEST_OPERATIONS = 2  # that are worth a look-up and the memory


def remembering_grids(program: fx.GraphModule, trace: Trace) -> fx.GraphModule:
    """`program`, which was made from `trace`, with a look-up in place of each such tensor."""
    reusable = {id(node.meta["traced"]) for node in Flow(trace.graph()).reusable}
    graph = program.graph
    inside: set[fx.Node] = set()
    for node in graph.nodes:
        known = all(each in inside or reads_size(each) for each in node.all_input_nodes)
        if node.op == "get_attr" or (known and id(node.meta.get("traced")) in reusable):
            inside.add(node)
    ends = [node for node in graph.nodes if node in inside and not inside.issuperset(node.users)]
    grids = {end: found for end in ends if (found := _computation(program, end, inside))}
    for end, (compute, sizes) in grids.items():
        with graph.inserting_before(end):
            end.replace_all_uses_with(graph.call_function(_remembered(compute), sizes))
    if not grids:
        return program
    for node in reversed(graph.nodes):
        if node in inside and not node.users:
            graph.erase_node(node)
    return graph_module(_held(program, graph), graph)


def _computation(
    program: fx.GraphModule, end: fx.Node, inside: set[fx.Node]
) -> tuple[fx.GraphModule, tuple[fx.Node, ...]] | None:
    """A program for `end` alone, and the sizes that it takes."""
    needed, pending = {end}, [end]
    while pending:
        if (node := pending.pop()) in inside:
            pending += set(node.all_input_nodes) - needed
            needed.update(node.all_input_nodes)
    computed = (traced_tensor(node) for node in needed & inside if node.op != "get_attr")
    operations = sum(tensor is not None and not tensor.shares for tensor in computed)
    if operations < _FEWEST_OPERATIONS or needed <= inside:
        return None
    nodes = [node for node in program.graph.nodes if node in needed]
    graph = fx.Graph()
    sizes = tuple(node for node in nodes if node not in inside)
    copies = {node: graph.placeholder(node.name) for node in sizes}
    for node in filter(inside.__contains__, nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[end])
    return graph_module(_held(program, graph), graph), sizes


def _held(program: fx.GraphModule, graph: fx.Graph) -> dict[str, object]:
    names = (str(node.target) for node in graph.nodes if node.op in ("get_attr", "call_module"))
    return {name: getattr(program, name) for name in names}


def _remembered(compute: fx.GraphModule) -> Callable[..., object]:
    @functools.lru_cache(_SIZES_KEPT)
    def grid(*sizes: int) -> object:
        return compute.forward(*sizes)

    return grid
