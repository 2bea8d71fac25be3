"""Runs a captured model once, to learn which regions and convolutions run, and on what shapes."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.operations import CONVOLUTIONS
from convswap.frontend.capture.recorder import calling_module
from convswap.frontend.capture.state import has_hooks, trial
from convswap.frontend.capture.trace import Trace
from convswap.frontend.capture.tracer import run_or_explain
from convswap.frontend.fusion.fuser import Fusion
from convswap.frontend.fusion.grouping import PlacedRegion, placed_regions
from convswap.frontend.module.forward import Graph, RegionNode
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    assemble,
    graphs_of,
    noting_runs,
    plain_copy,
    runners_of,
)
from convswap.frontend.sizes import is_one_region
from convswap.ir.region import Region
from convswap.ir.spec import Pair, Shape, shape_of
from convswap.support.errors import InputError

_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_LAYERS = {getattr(F, name): name for name in (*CONVOLUTIONS, "linear")}
_TRANSPOSED_ARGUMENTS = (*_CONV_ARGUMENTS[:5], "output_padding", "groups", "dilation")


@dataclass(frozen=True)
class ConvCall:
    """One call of a convolution, or of a linear layer on pixels or tokens, by the original model.

    Its geometry is two-dimensional: a sequence is one row, and a volume's planes are stacked.
    """

    name: str
    operation: str
    input_shape: Shape
    output_shape: Shape
    kernel: Pair
    stride: Pair
    dilation: Pair
    groups: int
    sparsity: float
    seconds: float


ConvCalls = Sequence[list[ConvCall]]  # for each example


@dataclass(frozen=True)
class RegionVisit:
    """One run of a region. Equal visits need one plan."""

    trace: int
    index: int  # among the regions of that trace
    shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class RegionSite:
    """A region, and the kind of tensors that it takes and gives."""

    region: Region
    channels_last: bool
    dtype: torch.dtype
    device: str


class _ConvSpy(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(module): path for path, module in model.named_modules()}
        self.calls: list[ConvCall] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        start = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        seconds = time.perf_counter() - start
        operation = _LAYERS.get(function, "")
        names = _TRANSPOSED_ARGUMENTS if "transpose" in operation else _CONV_ARGUMENTS
        if operation:
            given = {**dict(zip(names, args, strict=False)), **(kwargs or {})}
            self._note(operation, given, result, seconds)
        return result

    def _note(self, operation: str, given: dict[str, Any], y: Tensor, seconds: float) -> None:
        x, weight = given["input"], given["weight"]
        dimensions = weight.dim() - 2
        if operation == "linear":
            if x.dim() < 3 or dimensions:
                return
            x, y, dimensions = x.movedim(-1, 1), y.movedim(-1, 1), x.dim() - 2
        call = ConvCall(
            calling_module(self.names),
            operation,
            _as_maps(x, dimensions),
            _as_maps(y, dimensions),
            kernel=_two_sides(weight.shape[2:], dimensions),
            stride=_two_sides(given.get("stride", 1), dimensions),
            dilation=_two_sides(given.get("dilation", 1), dimensions),
            groups=int(given.get("groups", 1)),
            sparsity=1 - int(weight.count_nonzero()) / max(weight.numel(), 1),
            seconds=seconds,
        )
        self.calls.append(call)


def _as_maps(tensor: Tensor, dimensions: int) -> Shape:
    batch, channels, *planes, width = (1, *tensor.shape)[-dimensions - 2 :]
    return batch, channels, math.prod(planes), width


def _two_sides(setting: Any, dimensions: int) -> Pair:
    sides = list(setting) if isinstance(setting, Sequence) else [setting]
    *_, height, width = 1, 1, *(sides * dimensions if len(sides) == 1 else sides)
    return int(height), int(width)


def conv_calls(model: nn.Module, example: Example) -> list[ConvCall]:
    model = plain_copy(model, share_parameters=True)
    with trial(model), _ConvSpy(model) as spy:
        run_or_explain(model, example)
    return spy.calls


class _Reference:
    """Stands in for the runtime."""

    blank = False  # while only their shapes are wanted, results are zeros

    def __init__(self, region: Region, place: int) -> None:
        self.region, self.place = region, place

    def __call__(self, *inputs: Tensor, channels_last: bool) -> tuple[Tensor, ...] | None:
        try:
            if any(tensor.dim() != 4 or not tensor.numel() for tensor in inputs):
                return None
            shapes = self.region.shapes([shape_of(tensor) for tensor in inputs])
        except InputError:
            return None
        layout = torch.channels_last if channels_last else torch.contiguous_format
        if self.blank:
            outputs = tuple(inputs[0].new_zeros(shapes[value]) for value in self.region.outputs)
        else:
            outputs = self.region.reference(*inputs)
        return tuple(y.contiguous(memory_format=layout) for y in outputs)


class _ReferenceGraph(Graph):
    def _region_node(self, lost: frozenset[str], index: int, placed: PlacedRegion) -> nn.Module:
        return RegionNode(placed, _Reference(placed.region, index))

    def _warn(self, cause: str) -> None:
        """The report says what did not run in a region."""


class RegionInventory:
    """The regions of each trace, their visits on each example, and the convolutions left out."""

    def __init__(
        self, model: nn.Module, traces: Sequence[Trace], examples: Sequence[Example]
    ) -> None:
        self.left: dict[str, str] = {}
        self.traces, self.regions = traces, list[list[PlacedRegion]]()
        whole = True
        for trace in traces:
            fusion = Fusion(trace, model.get_submodule(trace.path))
            self.regions.append(placed_regions(fusion))
            if trace.sizes or not traces[0].sizes:
                self.left.update(fusion.left)
                whole &= not trace.path and is_one_region(fusion)
        twin = plain_copy(model, share_parameters=True)
        unplanned: Any = [[[]] * len(regions) for regions in self.regions]
        self.reference = assemble(twin, traces, unplanned, examples[0], kind=_ReferenceGraph)
        self.sites: dict[tuple[int, int], RegionSite] = {}
        # If the model is one region and views, no value affects a shape.
        blank = [*runners_of(self.reference).values()] if whole and not has_hooks(model) else []
        for runner in blank:
            runner.blank = True
        self.visits = [self._visits(example) for example in examples]
        for runner in blank:
            runner.blank = False

    def _visits(self, example: Example) -> list[RegionVisit]:
        programs = [graph.review().program for graph in graphs_of(self.reference)]
        owners = {
            node: trace
            for trace, p in enumerate(programs)
            if p is not None
            for node in p.children()
        }
        with trial(self.reference), noting_runs() as runs:
            example.run(self.reference)
        visits = []
        for node, shapes, dtype, device in runs:
            if node in owners:  # unless the model changed its weights as it ran
                visits.append(RegionVisit(owners[node], node.runner.place, shapes))
                site = RegionSite(node.region, node.channels_last, dtype, device)
                self.sites[owners[node], node.runner.place] = site
        return visits


def general_reference(
    model: nn.Module, inventory: RegionInventory, example: Example
) -> OptimizedModel:
    """The model with its general traces alone, whose regions run in torch."""
    general = {n: trace for n, trace in enumerate(inventory.traces) if not trace.sizes}
    unplanned: Any = [[[]] * len(inventory.regions[number]) for number in general]
    twin = plain_copy(model, share_parameters=True)
    return assemble(twin, [*general.values()], unplanned, example, kind=_ReferenceGraph)
