"""PyTorch as a careful user would run it: BatchNorm folded, weights in channels_last."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from convswap.backends.torch.library import breaks_channels_last
from convswap.frontend.capture.inputs import Example, example_for
from convswap.frontend.capture.state import trial
from convswap.frontend.capture.trace import Trace, attribute
from convswap.frontend.capture.tracer import capture
from convswap.frontend.fusion.fuser import Fusion
from convswap.frontend.fusion.grouping import graph_module
from convswap.frontend.fusion.patterns import arguments
from convswap.frontend.module.forward import Graph
from convswap.frontend.module.wrapper import assemble, plain_copy
from convswap.ir.ops.conv import CONV_ARGUMENTS, Conv
from convswap.ir.spec import Shape, shape_of


class _FoldedGraph(Graph):
    """The traced graph with folded constants. It does not watch for changes to the model."""

    def review(self, *, thoroughly: bool = False) -> Any:
        return self._review or super().review()

    def _build(self, uncalibrated: frozenset[str]) -> fx.GraphModule:
        fusion = Fusion(self.trace, self.module, epilogues=False)
        graph = fusion.graph
        held: dict[str, Tensor] = {}
        for fused in fusion.operations:
            if isinstance(fused.operation, Conv) and fused.operation.convolves:
                _fold(graph, fused.nodes, fused.operation, held)
        for node in reversed(graph.nodes):
            if node in fusion.flow.constants and not node.users:
                graph.erase_node(node)
            elif node.op == "get_attr" and node.target not in held:
                held[node.name] = attribute(self.module, str(node.target))
                node.target = node.name
            elif node.op == "call_method" and node.target == "view" and _takes_sizes(node):
                node.target = "reshape"
        return graph_module(held, graph)


def _takes_sizes(view: fx.Node) -> bool:
    return not view.kwargs and not isinstance(view.args[1], torch.dtype)


def _fold(graph: fx.Graph, nodes: list[fx.Node], conv: Conv, held: dict[str, Tensor]) -> None:
    first = nodes[0]
    given = arguments(first, **CONV_ARGUMENTS)
    assert given is not None
    weight, bias = conv.weights()
    with graph.inserting_before(first):
        for name, tensor in (
            ("weight", weight.to(memory_format=torch.channels_last)),
            ("bias", bias),
        ):
            if tensor is not None:
                held[f"{first.name}_{name}"] = tensor
                given[name] = graph.get_attr(f"{first.name}_{name}")
        risky = weight.element_size() == 2
        function = _avoiding_onednn_faults(conv) if risky else F.conv2d
        folded = graph.call_function(function, (first.args[0], *given.values()))
    nodes[-1].replace_all_uses_with(folded)
    for node in reversed(nodes):
        graph.erase_node(node)


def _avoiding_onednn_faults(conv: Conv) -> Callable[..., Tensor]:
    @functools.cache
    def unsafe(shape: Shape, dtype: torch.dtype, device: torch.device) -> bool:
        return breaks_channels_last(conv.spec(shape, dtype, device.type))

    def conv2d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        if unsafe(shape_of(x), x.dtype, x.device):
            x, weight = (t.clone(memory_format=torch.contiguous_format) for t in (x, weight))
        return F.conv2d(x, weight, *rest)

    return conv2d


def folded_baseline(model: nn.Module, example_inputs: Any = None) -> nn.Module:
    """A copy of `model` for timing against. It takes inputs in any layout."""
    model = plain_copy(model, share_parameters=True)
    example = example_for(model, example_inputs)
    baseline = fold(model, capture(model, example).traces, [example])
    return model if baseline is None else baseline


def fold(
    model: nn.Module, traces: Sequence[Trace], examples: Sequence[Example]
) -> nn.Module | None:
    """None if the Python parts of the model cannot take channels_last tensors."""
    twin = plain_copy(model, share_parameters=True)
    baseline = assemble(twin, traces, [[[]] for _ in traces], examples[0], kind=_FoldedGraph)
    try:
        with trial(twin):
            for example in examples:
                example.run(baseline)
    except RuntimeError:
        return None
    return baseline
