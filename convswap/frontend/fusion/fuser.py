"""Fuses a trace's nodes, gathers them into the largest regions, and writes the graph of those."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from convswap.frontend.capture.flow import (
    Flow,
    Partition,
    evaluate,
    operation_of,
    overlapping_views,
    traced_tensor,
    writes,
)
from convswap.frontend.capture.trace import CHECKS, Trace, attribute
from convswap.frontend.fusion.canonical import canonicalise
from convswap.frontend.fusion.chain import Fused, NodeChain, Surroundings, formula_for
from convswap.frontend.fusion.patterns import name_of_node, size_read
from convswap.ir.ops import operators
from convswap.ir.ops.base import Operation
from convswap.ir.ops.conv import Conv
from convswap.ir.region import Formula, Region


class Fusion:
    """The fused operations of a trace, in an order in which they can run."""

    def __init__(self, trace: Trace, module: nn.Module, *, epilogues: bool = True) -> None:
        self.trace, self.module = trace, module
        self.left: dict[str, str] = {}  # layers that stay as they are, with the reason
        device = next((t.device for t in trace.signature.types), torch.device("cpu"))
        # Only a region can run a canonical node, so one that ends up in none is put back as it was.
        # So are views that overlap other results, since a region's results share no memory.
        kept = {node.name for node in overlapping_views(trace.graph())}
        while True:
            self.graph = trace.graph()
            canonicalise_products(self.graph)
            origins = canonicalise(self.graph, kept, device, self.left) if epilogues else {}
            self.flow = Flow(self.graph)
            around = Surroundings(self.flow, module, trace.path, device, epilogues, left=self.left)
            self.operations = _measuring_their_own(_match_all(self.graph, around))
            if not (stranded := origins.keys() - nodes_in_regions(self)):
                break
            kept.update(origins[node] for node in stranded)


def _match_all(graph: fx.Graph, around: Surroundings) -> list[Fused]:
    by_result: dict[fx.Node, Fused] = {}
    for convolutions in (True, False):  # those go first, as they take in the padding before them
        asked = [each for each in operators() if issubclass(each, Conv) == convolutions]
        for node in graph.nodes:
            if node not in around.taken and (fused := _match(node, asked, around)):
                around.taken.update(fused.nodes)
                by_result[fused.nodes[-1]] = fused
    return [by_result[node] for node in graph.nodes if node in by_result]


def _measuring_their_own(operations: list[Fused]) -> list[Fused]:
    """Drops operations that read the size of an unrelated map, whose batch size may differ."""
    related: Partition[fx.Node] = Partition()
    for fused in operations:
        for position in fused.operation.inputs:
            related.join(fused.sources[position], fused.nodes[-1])
    kept = [fused for fused in operations if len(set(map(related.find, fused.sources))) == 1]
    return kept if len(kept) == len(operations) else _measuring_their_own(kept)


def _match(node: fx.Node, asked: list[type[Operation]], around: Surroundings) -> Fused | None:
    name = name_of_node(node)
    for kind in asked:
        if name in kind.names:
            chain = NodeChain(node, around)
            if operation := kind.match(chain):
                return Fused(chain.nodes, chain.sources, operation)
    return None


def canonicalise_products(graph: fx.Graph) -> None:
    flow = Flow(graph)
    for node in list(graph.nodes):
        if operation_of(node) == "mul" and len(node.args) == 2 and not writes(node):
            for x, factor in (node.args, node.args[::-1]):
                alone = traced_tensor(factor) and len(factor.users) == 1 and not writes(factor)
                if alone and flow.epoch[factor] == flow.epoch[node] and _absorb(node, x, factor):
                    graph.erase_node(factor)
                    break


def _absorb(product: fx.Node, x: Any, factor: fx.Node) -> bool:
    if operation_of(factor) == "expand_as" and factor.args[1:] == (x,):
        product.args = (x, factor.args[0])
        return True
    if operation_of(factor) == "sigmoid" and factor.args == (x,):
        product.op, product.target, product.args = "call_function", F.silu, (x,)
        product.meta["traced"] = replace(product.meta["traced"], target="torch.nn.functional.silu")
        return True
    return False


@dataclass(frozen=True, eq=False)
class PlacedRegion:
    """A region, and where it sits in the traced graph."""

    region: Region
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    # The layout that the original gave, on which a later `.view()` may rely.
    channels_last: bool


class _Group:
    """The operations that will be one region."""

    def __init__(self, members: list[Fused]) -> None:
        self.members = members
        self.nodes = {node for fused in members for node in fused.nodes}
        self.inputs = tuple(
            dict.fromkeys(s for fused in members for s in fused.sources if s not in self.nodes)
        )
        self.results = [fused.nodes[-1] for fused in members]
        self.number = {node: index for index, node in enumerate([*self.inputs, *self.results])}
        self.checks: list[Formula] = []

    def placed(self, needed: Collection[fx.Node]) -> PlacedRegion:
        operations = tuple(
            fused.operation.renumbered([self.number[s] for s in fused.sources].__getitem__)
            for fused in self.members
        )
        outputs = tuple(node for node in self.results if node in needed)
        numbers = tuple(self.number[node] for node in outputs)
        region = Region(len(self.inputs), operations, numbers, tuple(self.checks))
        channels_last = any(node.meta["traced"].tensor.channels_last for node in outputs)
        return PlacedRegion(region, self.inputs, outputs, channels_last)


def schedule(fusion: Fusion) -> list[PlacedRegion | fx.Node]:
    """Regions and the remaining nodes, in an order in which they can run."""
    phases = _phases(fusion)
    groups = _groups(fusion, phases)
    covered = {node for group in groups for node in group.nodes}
    unread = _take_in_sizes(fusion, groups, covered)
    needed = {node for group in groups for node in group.inputs}
    rest: dict[int, list[fx.Node]] = defaultdict(list)
    for node in fusion.graph.nodes:
        if node not in covered and node not in unread:
            rest[phases[node]].append(node)
            needed.update(node.all_input_nodes)
    regions: dict[int, list[PlacedRegion]] = defaultdict(list)
    for group in groups:
        regions[phases[group.results[0]]].append(group.placed(needed))
    return [item for phase in sorted({*regions, *rest}) for item in regions[phase] + rest[phase]]


def placed_regions(fusion: Fusion) -> list[PlacedRegion]:
    return [item for item in schedule(fusion) if isinstance(item, PlacedRegion)]


def nodes_in_regions(fusion: Fusion) -> set[fx.Node]:
    return {node for group in _groups(fusion, _phases(fusion)) for node in group.nodes}


def _phases(fusion: Fusion) -> dict[fx.Node, int]:
    """The earliest phase of each node.

    Fused operations take odd phases, and other work on the input's values even ones. What follows
    from sizes runs after the regions of either kind.
    """
    fused_of = {node: fused for fused in fusion.operations for node in fused.nodes}
    flow, phases = fusion.flow, dict[fx.Node, int]()
    floor = latest = 0
    for node in fusion.graph.nodes:
        fused = fused_of.get(node)
        nodes = fused.nodes if fused else [node]
        if node is not nodes[-1]:
            continue
        sources = (source for each in nodes for source in each.all_input_nodes)
        phase = max([floor, *(phases.get(source, 0) for source in sources)])
        if node in flow.barriers or node.op == "output":
            floor = phase = latest + latest % 2
        if node in flow.data or node in flow.unstable:
            phase += phase % 2 != bool(fused)
        phases.update(dict.fromkeys(nodes, phase))
        latest = max(latest, phase)
    return phases


def _groups(fusion: Fusion, phases: dict[fx.Node, int]) -> list[_Group]:
    """The operations of one phase that share values. Others may differ in batch size."""
    sets: Partition[Fused] = Partition()
    first_to_touch: dict[tuple[fx.Node, int], Fused] = {}
    for fused in fusion.operations:
        result = fused.nodes[-1]
        for value in (*fused.sources, result):
            sets.join(fused, first_to_touch.setdefault((value, phases[result]), fused))
    connected: dict[Fused, list[Fused]] = defaultdict(list)
    for fused in fusion.operations:
        connected[sets.find(fused)].append(fused)
    return [_Group(each) for each in connected.values() if any(map(_founds_region, each))]


def _founds_region(fused: Fused) -> bool:
    """Without a convolution, entering and leaving the runtime costs more than it saves."""
    return isinstance(fused.operation, Conv) and fused.operation.founds_region


def _take_in_sizes(fusion: Fusion, groups: list[_Group], covered: set[fx.Node]) -> set[fx.Node]:
    """Gives guards to their regions, and returns the nodes that only regions then need.

    A batch size is read from a region's input, so that no inner map has to leave the region for it.
    """
    group_of = {node: group for group in groups for node in group.results}
    unread: set[fx.Node] = set()
    for node in fusion.graph.nodes:
        if (read := size_read(node)) and read[1] == 0 and read[0] in group_of:
            node.update_arg(0, group_of[read[0]].inputs[0])
        elif node.meta["traced"].target in CHECKS and _take_check(fusion, node, group_of):
            unread.add(node)
    for node in reversed(fusion.graph.nodes):
        steady = node not in fusion.flow.data and node not in fusion.flow.unstable
        if steady and node.users and all(user in covered or user in unread for user in node.users):
            unread.add(node)
    return unread


def _take_check(fusion: Fusion, check: fx.Node, group_of: dict[fx.Node, _Group]) -> bool:
    if (formula := formula_for(check, fusion.flow, fusion.module)) is None:
        return False
    measured, function = formula
    for group in (group_of[node] for node in measured if node in group_of):
        if all(node in group.number for node in measured):
            group.checks.append(Formula(tuple(group.number[node] for node in measured), function))
            return True
    return False


def rewrite(
    order: Iterable[PlacedRegion | fx.Node],
    flow: Flow,
    module: nn.Module,
    run_region: Callable[[int, PlacedRegion], nn.Module],
) -> fx.GraphModule:
    """A module that takes the trace's tensors and returns the leaves of its result."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    held: dict[str, Any] = {}
    regions = 0
    for item in order:
        if isinstance(item, PlacedRegion):
            name = f"region_{regions}"
            held[name] = run_region(regions, item)
            regions += 1
            results = graph.call_module(name, tuple(copies[node] for node in item.inputs))
            for index, node in enumerate(item.outputs):
                copies[node] = graph.call_function(operator.getitem, (results, index))
                if item.channels_last and not node.meta["traced"].tensor.channels_last:
                    copies[node] = graph.call_method("contiguous", (copies[node],))
        elif item.op == "get_attr":
            copies[item] = graph.get_attr(item.name)
            held[item.name] = attribute(module, str(item.target))
        elif item.meta["traced"].target == "convswap.call" and not item.all_input_nodes:
            # fx cannot write a fixed-size trace's literal as source. Its reader may overwrite it.
            held[item.name] = evaluate(item, module)
            copies[item] = graph.call_method("clone", (graph.get_attr(item.name),))
        else:
            copies[item] = _copy(graph, item, copies, flow)
    return graph_module(held, graph)


def graph_module(held: dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    module = fx.GraphModule(held, graph, "Rewritten")
    vars(module).update(held)  # found without nn.Module's slow `__getattr__`
    graph.owning_module = None  # without this cycle, packed weights are freed as soon as unused
    return module


def _copy(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node], flow: Flow) -> fx.Node:
    copied = graph.node_copy(node, copies.__getitem__)
    if writes(node) and node not in flow.barriers:
        target: Any = node.args[0]
        if any(user is not node and user.target != "size" for user in target.users):
            # Phases may have moved a reader of the old value behind this write.
            with graph.inserting_before(copied):
                copied.update_arg(0, graph.call_method("clone", (copies[target],)))
    return copied
