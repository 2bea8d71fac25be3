"""Lets the calls that are timed also be those that parity compares."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import has_hooks
from convswap.frontend.module.wrapper import OptimizedModel, graphs_of

_VIEWS = {"flatten", "view", "reshape", "squeeze", "unsqueeze", "permute", "contiguous", "size"}


def only_regions(model: OptimizedModel) -> bool:
    """Whether it is regions and views alone. No value then affects a shape, or a call's time."""
    graphs = graphs_of(model)
    if [graph.trace.path for graph in graphs] != [""] or has_hooks(graphs[0].module):
        return False
    program = graphs[0].review().program
    return program is not None and all(map(_region_or_view, program.graph.nodes))


def _region_or_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return [each.op for each in node.all_input_nodes] == ["call_module"]
    name = getattr(node.target, "__name__", node.target)
    return node.op in ("placeholder", "call_module", "output") or name in _VIEWS


class SharedRuns:
    """Each of a model's turns takes the next input, and the results are kept.

    They are not copied, so it is for models that write neither to inputs nor to earlier results.
    """

    def __init__(self, inputs: Sequence[Example]) -> None:
        self.inputs = inputs
        self._turns: Counter[nn.Module] = Counter()
        self._results: dict[tuple[nn.Module, int], Any] = {}

    def next_turn(self, model: nn.Module) -> None:
        self._turns[model] += 1

    def call(self, model: nn.Module) -> None:
        number = max(self._turns[model] - 1, 0) % len(self.inputs)
        inputs = self.inputs[number]
        self._results[model, number] = model(*inputs.args, **inputs.kwargs)

    def standing_for(self, twin: nn.Module, model: nn.Module) -> SharedRuns:
        """`twin` was a fresh copy of `model`, and a model that is only regions has no state."""
        self._results |= {(model, n): y for (each, n), y in self._results.items() if each is twin}
        return self

    def result(self, model: nn.Module, number: int) -> Any:
        """None if `model` has had no turn on that input."""
        return self._results.get((model, number))
