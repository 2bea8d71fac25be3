"""Finds the views through which a caller can write to another result, or to an input."""

import itertools
from collections import defaultdict
from typing import Any

from torch import fx

from convswap.frontend.capture.flow import operation_of, viewed_source, writes

_REPEATING = ("unfold", "expand", "expand_as", "broadcast_to", "as_strided")


def overlapping_views(graph: fx.Graph) -> set[fx.Node]:
    """With those that lead to them. Two overlap unless they are apart at every image size."""
    returned = next(iter(reversed(graph.nodes))).all_input_nodes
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
