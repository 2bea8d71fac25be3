"""Runs a captured model once, to learn which regions and convolutions run, and on what shapes."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import CONVOLUTIONS
from convswap.frontend.capture.recorder import calling_module
from convswap.frontend.capture.state import has_hooks, trial
from convswap.frontend.capture.trace import Trace
from convswap.frontend.capture.tracer import run_or_explain
from convswap.frontend.fusion.fuser import Fusion, PlacedRegion, placed_regions
from convswap.frontend.module.forward import Graph, RegionNode, TorchRunner
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    assemble,
    noting_runs,
    plain_copy,
    region_nodes,
)
from convswap.frontend.sizes import is_one_region
from convswap.ir.region import Region
from convswap.ir.spec import Pair, Shape
from convswap.report.data import LayerRow
from convswap.tuning.planner import RegionCall

_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_LAYERS = {getattr(F, name): name for name in (*CONVOLUTIONS, "linear")}
_TRANSPOSED_ARGUMENTS = (*_CONV_ARGUMENTS[:5], "output_padding", "groups", "dilation")

ConvCalls = Sequence[list[LayerRow]]  # for each example


@dataclass(frozen=True)
class RegionVisit:
    """One run of a region. Equal visits need one plan."""

    trace: int
    index: int  # among the regions of that trace
    shapes: tuple[Shape, ...]


class Watching(TorchFunctionMode):
    """After each call into torch, calls `note(function, args, kwargs, result, seconds)`."""

    def __init__(self, note: Callable[[Any, Any, Any, Any, float], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        start = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        self._note(function, args, kwargs or {}, result, time.perf_counter() - start)
        return result


def conv_calls(model: nn.Module, example: Example) -> list[LayerRow]:
    """A row for each call that `model` makes of a convolution, or a linear layer on maps or tokens.

    Their geometry is two-dimensional: a sequence is one row, and a volume's planes are stacked.
    """
    model = plain_copy(model, share_parameters=True)
    paths = {id(module): path for path, module in model.named_modules()}
    calls = []

    def note(function: Any, args: Any, kwargs: Any, y: Tensor, seconds: float) -> None:
        if (operation := _LAYERS.get(function)) is None:
            return
        names = _TRANSPOSED_ARGUMENTS if "transpose" in operation else _CONV_ARGUMENTS
        given = dict(zip(names, args, strict=False), **kwargs)
        x, weight = given["input"], given["weight"]
        dimensions = weight.dim() - 2
        if operation == "linear":
            if x.dim() < 3 or dimensions:
                return
            x, y, dimensions = x.movedim(-1, 1), y.movedim(-1, 1), x.dim() - 2
        call = LayerRow(
            name=calling_module(paths),
            implementation="torch",
            reason="",
            operation=operation,
            input_shape=_as_maps(x, dimensions),
            output_shape=_as_maps(y, dimensions),
            kernel=_two_sides(weight.shape[2:], dimensions),
            stride=_two_sides(given.get("stride", 1), dimensions),
            dilation=_two_sides(given.get("dilation", 1), dimensions),
            groups=int(given.get("groups", 1)),
            sparsity=1 - int(weight.count_nonzero()) / max(weight.numel(), 1),
            seconds=seconds,
        )
        calls.append(call)

    with trial(model), Watching(note):
        run_or_explain(model, example)
    return calls


def _as_maps(tensor: Tensor, dimensions: int) -> Shape:
    batch, channels, *planes, width = (1, *tensor.shape)[-dimensions - 2 :]
    return batch, channels, math.prod(planes), width


def _two_sides(setting: Any, dimensions: int) -> Pair:
    sides = list(setting) if isinstance(setting, Sequence) else [setting]
    *_, height, width = 1, 1, *(sides * dimensions if len(sides) == 1 else sides)
    return int(height), int(width)


def _zeros(region: Region, shapes: list[Shape], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [inputs[0].new_zeros(shapes[value]) for value in region.outputs]


class _ReferenceGraph(Graph):
    def _region_node(self, lost: frozenset[str], index: int, placed: PlacedRegion) -> nn.Module:
        return RegionNode(placed, TorchRunner(placed.region))

    def _warn(self, cause: str) -> None:
        """The report says what did not run in a region."""


class RegionInventory:
    """The regions of each trace, their visits on each example, and the convolutions left out."""

    def __init__(
        self, model: nn.Module, traces: Sequence[Trace], examples: Sequence[Example]
    ) -> None:
        self.model, self.examples = model, examples
        self.left: dict[str, str] = {}
        self.traces, self.regions = traces, list[list[PlacedRegion]]()
        whole = True
        for trace in traces:
            fusion = Fusion(trace, model.get_submodule(trace.path))
            self.regions.append(placed_regions(fusion))
            if trace.sizes or not traces[0].sizes:
                self.left.update(fusion.left)
                whole &= not trace.path and is_one_region(fusion)
        self.sites: dict[tuple[int, int], RegionCall] = {}  # the last call of each region
        reference = self.in_torch(model, examples[0], range(len(traces)))
        if whole and not has_hooks(model):  # then no value affects a shape
            for node in region_nodes(reference).values():
                node.runner.compute = partial(_zeros, node.region)
        self.visits = [self._visits(reference, example) for example in examples]

    def in_torch(self, model: nn.Module, example: Example, traces: Sequence[int]) -> OptimizedModel:
        """A copy of the model with the traces of these numbers, whose regions run in torch."""
        unplanned: Any = [[[]] * len(self.regions[number]) for number in traces]
        twin, chosen = plain_copy(model, share_parameters=True), [self.traces[n] for n in traces]
        return assemble(twin, chosen, unplanned, example, kind=_ReferenceGraph)

    def _visits(self, reference: OptimizedModel, example: Example) -> list[RegionVisit]:
        places = {node: place for place, node in region_nodes(reference).items()}
        with trial(reference), noting_runs() as runs:
            example.run(reference)
        visits = []
        for node, shapes, dtype, device in runs:
            if place := places.get(node):  # unless the model changed its weights as it ran
                visits.append(RegionVisit(*place, shapes))
                call = RegionCall(node.region, shapes, dtype, device, node.channels_last)
                self.sites[place] = call
        return visits
