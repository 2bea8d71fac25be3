"""Arguments that the graph computes from constants and from the sizes of maps."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import fx, nn

from convswap.frontend.capture.flow import Flow, evaluate
from convswap.frontend.capture.operations import Mismatch
from convswap.frontend.fusion.patterns import shape
from convswap.ir.spec import Shape
from convswap.support.errors import InputError

_SIZES_KEPT = 4


def size_read(node: Any) -> tuple[fx.Node, int] | None:
    """The tensor and the axis, if the node is `tensor.size(axis)`."""
    if not isinstance(node, fx.Node) or (node.op, node.target) != ("call_method", "size"):
        return None
    return node.args if len(node.args) == 2 else None  # type: ignore[return-value]


def formula_for(
    arguments: Any, flow: Flow, module: nn.Module
) -> tuple[list[fx.Node], Callable[..., Any]] | None:
    """The maps that `arguments` measure, and a function of their shapes that gives the values.

    None if they also depend on the input's values, or on the batch size: one program takes any.
    """
    pending: list[fx.Node] = []
    fx.map_arg(arguments, pending.append)
    seen: set[fx.Node] = set()
    reads: dict[fx.Node, tuple[fx.Node, int]] = {}
    while pending:
        if (node := pending.pop()) in seen or node in flow.constants:
            continue
        seen.add(node)
        if (read := size_read(node)) and read[0] in flow.data:
            if read[1] == 0 or len(shape(read[0])) != 4:
                return None
            reads[node] = read
        elif node in flow.data or node in flow.unstable:
            return None
        else:
            pending += node.all_input_nodes
    measured = list(dict.fromkeys(source for source, _ in reads.values()))

    @lru_cache(_SIZES_KEPT)
    def values(*shapes: Shape) -> Any:
        sizes = {node: shapes[measured.index(each)][axis] for node, (each, axis) in reads.items()}
        try:
            return evaluate(arguments, module, sizes)
        except (Mismatch, ArithmeticError, AssertionError, IndexError, RuntimeError) as error:
            raise InputError(str(error)) from None

    return measured, values
