"""Gathers fused operations into the largest regions that the graph's order allows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from torch import fx

from convswap.frontend.capture.flow import Partition
from convswap.frontend.fusion.fuser import Fused, Fusion
from convswap.ops.region import Region, worth_a_region


@dataclass(frozen=True, eq=False)
class PlacedRegion:
    """A region, and where it sits in the traced graph."""

    region: Region
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    # The layout that the original gave, on which a later `.view()` may rely.
    channels_last: bool


def schedule(fusion: Fusion) -> list[PlacedRegion | fx.Node]:
    """Regions and the remaining nodes, in an order in which they can run."""
    fused_of = {node: fused for fused in fusion.operations for node in fused.nodes}
    phases = _phases(fusion, fused_of)
    regions: dict[int, list[PlacedRegion]] = defaultdict(list)
    covered: set[fx.Node] = set()
    for members in _connected(fusion.operations, phases):
        if worth_a_region([fused.operation for fused in members]):
            regions[phases[members[0].nodes[-1]]].append(_placed(members))
            covered.update(node for fused in members for node in fused.nodes)
    rest: dict[int, list[fx.Node]] = defaultdict(list)
    for node in fusion.graph.nodes:
        if node not in covered:
            rest[phases[node]].append(node)
    return [item for phase in sorted({*regions, *rest}) for item in regions[phase] + rest[phase]]


def _phases(fusion: Fusion, fused_of: dict[fx.Node, Fused]) -> dict[fx.Node, int]:
    """The earliest phase of each node. Fused operations take odd phases, the rest even ones."""
    phases: dict[fx.Node, int] = {}
    floor = latest = 0
    for node in fusion.graph.nodes:
        fused = fused_of.get(node)
        nodes = fused.nodes if fused else [node]
        if node is not nodes[-1]:
            continue
        sources = (source for each in nodes for source in each.all_input_nodes)
        phase = max([floor, *(phases.get(source, 0) for source in sources)])
        if node in fusion.flow.barriers or node.op == "output":
            floor = phase = latest + latest % 2
        phase += phase % 2 != bool(fused)
        phases.update(dict.fromkeys(nodes, phase))
        latest = max(latest, phase)
    return phases


def _connected(operations: list[Fused], phases: dict[fx.Node, int]) -> list[list[Fused]]:
    """The operations of one phase that share values. Others may differ in batch size."""
    sets: Partition[Fused] = Partition()
    first_to_touch: dict[tuple[fx.Node, int], Fused] = {}
    for fused in operations:
        result = fused.nodes[-1]
        for value in (*fused.sources, result):
            sets.join(fused, first_to_touch.setdefault((value, phases[result]), fused))
    members: dict[Fused, list[Fused]] = defaultdict(list)
    for fused in operations:
        members[sets.find(fused)].append(fused)
    return list(members.values())


def _placed(members: list[Fused]) -> PlacedRegion:
    inside = {node for fused in members for node in fused.nodes}
    inputs = dict.fromkeys(s for fused in members for s in fused.sources if s not in inside)
    results = [fused.nodes[-1] for fused in members]
    number = {node: index for index, node in enumerate([*inputs, *results])}
    operations = tuple(
        replace(
            fused.operation, inputs=tuple(number[fused.sources[i]] for i in fused.operation.inputs)
        )
        for fused in members
    )
    outputs = tuple(node for node in results if not inside.issuperset(node.users))
    region = Region(len(inputs), operations, tuple(number[node] for node in outputs))
    channels_last = any(node.meta["traced"].tensor.channels_last for node in outputs)
    return PlacedRegion(region, tuple(inputs), outputs, channels_last)
