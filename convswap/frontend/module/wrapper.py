"""The module that `optimize` returns: the model's own copy, with graphs installed in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar, cast

import torch
from torch import nn

from convswap.frontend.capture.copying import copy_model
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.trace import Trace, image_sizes, short_name
from convswap.frontend.module.forward import RUNS, Graph, Plans, RegionRun
from convswap.frontend.module.stand_in import Bypassed, Forward, StandIn, without_stand_ins
from convswap.frontend.module.watch import Calibrated, Reach, reach_of
from convswap.ir.precision import NarrowLayer
from convswap.runtime.building import Prebuilt
from convswap.runtime.notices import Notices
from convswap.support.comparing import weights_checksum
from convswap.support.errors import InputError
from convswap.support.threads import switched
from convswap.support.torch_internals import (
    COMPILED_CALL,
    MODULE_TABLES,
    TRANSIENT_BUFFERS,
    child_table,
    convert_tensors,
    load_own_tensors,
    uncompiled,
)

Report = TypeVar("Report")  # defined by a higher layer
_SHARED = (*MODULE_TABLES, TRANSIENT_BUFFERS)


class _Entry(StandIn):
    """The wrapper's `forward`, with the model's signature."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.model.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


class OptimizedModel(nn.Module, Generic[Report]):
    """Has the model's signature, attributes, submodules and `state_dict`, and a `report`."""

    _convswap_report: tuple[Any, int] | None  # with the checksum of the weights that it is about
    _convswap_model: nn.Module
    _convswap_graphs: list[Graph]
    _convswap_example: Example

    def __init__(self, model: nn.Module, graphs: list[Graph], example: Example) -> None:
        super().__init__()
        for name in _SHARED:
            del vars(self)[name]  # `__getattr__` supplies the model's own
        vars(self).update(
            training=model.training,
            forward=_Entry(model),
            _convswap_report=None,
            _convswap_model=model,
            _convswap_graphs=graphs,
            _convswap_example=example.map(lambda tensor: torch.empty_like(tensor, device="meta")),
        )

    @property
    def report(self) -> Report:
        """It gives no figures while the weights differ from those that were measured."""
        report, checksum = self._convswap_report or (None, 0)
        if report is not None and checksum != weights_checksum(self._convswap_model):
            report = report.without_figures(self._convswap_model)
        return cast(Report, report)

    @report.setter
    def report(self, report: Report) -> None:
        earlier = self._convswap_report
        checksum = earlier[1] if earlier else weights_checksum(self._convswap_model)
        self._convswap_report = report, checksum

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_convswap_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._convswap_model, name)
        _expose(self, Reach.MODULES if name in _SHARED else reach_of(value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "report":
            object.__setattr__(self, name, value)
            return
        if name in vars(self) or name == COMPILED_CALL:
            vars(self)[name] = value
        if name not in vars(self) or name == "training":
            setattr(model_of(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(model_of(self), name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._convswap_model)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for graph in self._convswap_graphs:
            graph.review()  # before anything can change the copy

    def __del__(self) -> None:
        # The model and its graphs refer to each other, and would hold packed weights for long.
        if "_convswap_graphs" in vars(self):
            self._forget()

    def __repr__(self) -> str:
        return f"Optimized{self._convswap_model!r}"

    def train(self, mode: bool = True) -> OptimizedModel:
        """In training mode the original computation runs."""
        if mode or self.training:
            self._forget()
        else:
            check_weights(self)
        self._convswap_model.train(mode)
        vars(self)["training"] = mode
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> OptimizedModel:
        before = self._addresses()
        convert_tensors(self._convswap_model, fn, recurse)
        if self._addresses() != before:
            self._forget()
        return self

    def _addresses(self) -> list[tuple[int, torch.dtype]]:
        parameters = self._convswap_model.parameters()
        return [(parameter.data_ptr(), parameter.dtype) for parameter in parameters]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        _expose(self, Reach.VALUES)
        return self._convswap_model.state_dict(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        _expose(self, Reach.VALUES)
        return self._convswap_model.named_parameters(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._forget()
        _expose(self, Reach.VALUES)  # with `assign`, the caller keeps the tensors
        return self._convswap_model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """What a parent module's `load_state_dict` calls."""
        self._forget()
        load_own_tensors(model_of(self), *args, **kwargs)

    def _forget(self) -> None:
        for graph in self._convswap_graphs:
            graph.forget()


def assemble(
    model: nn.Module,
    traces: Sequence[Trace],
    plans: Sequence[Plans],
    example: Example,
    kind: type[Graph] = Graph,
    notices: Notices | None = None,
) -> OptimizedModel:
    """Take over `model`, which is in `eval()` mode. Nothing is run or timed.

    A trace whose plans are empty is not rewritten.
    """
    general = [trace.path for trace in traces if not trace.sizes]
    if len(plans) != len(traces) or len(set(general)) != len(general):
        raise InputError("each traced module needs one trace and one list of plans")
    notices = notices or Notices()
    every_plan = [plan for regions in plans for sizes in regions for plan in sizes]
    lossy, calibration = any(plan.lossy for plan in every_plan), None
    if any(layer.input for plan in every_plan for layer in plan.quantized.values()):
        calibration = Calibrated(model, traces)
    try:
        graphs = [
            kind(model.get_submodule(trace.path), trace, list(planned), notices)
            for trace, planned in zip(traces, plans, strict=True)
        ]
        for graph in reversed(graphs):  # each hands on to the one that it covers
            graph.in_lossy_model, graph.calibration = lossy, calibration
            graph.install()
        _mark_covered_convolutions(model, graphs, notices)
        for graph in graphs:
            graph.review()
    except AttributeError as error:
        raise InputError(f"the graph does not fit the model: {error}") from error
    return OptimizedModel(model, graphs, example)


def _mark_covered_convolutions(model: nn.Module, graphs: list[Graph], notices: Notices) -> None:
    nodes = (node for graph in graphs if graph.plans for node in graph.trace.nodes)
    for name in {node.scope for node in nodes if "conv" in short_name(node.target)} - {""}:
        module = model.get_submodule(name)
        if not isinstance(vars(module).get("forward"), Forward):
            Bypassed(module, name, notices).install()


def model_of(fast: OptimizedModel) -> nn.Module:
    """From now on each call checks whether the model has changed, as its holder may change it."""
    _expose(fast, Reach.MODULES)
    return fast._convswap_model


def _expose(fast: OptimizedModel, reach: Reach) -> None:
    for graph in fast._convswap_graphs:
        graph.expose(reach)


def check_weights(fast: OptimizedModel) -> None:
    """Compare every value with what was packed, where a call compares only a few."""
    graphs = [graph for graph in fast._convswap_graphs if graph.reachable]
    if graphs and graphs[0].calibration:
        graphs[0].calibration.forget()
    for graph in graphs:
        graph.review(thoroughly=True)


def narrow_layers(fast: OptimizedModel) -> dict[str, NarrowLayer]:
    """By the name of their weight, without those whose calibration no longer holds."""
    layers = {}
    for graph in graphs_of(fast):
        if not any(plan.quantized for sizes in graph.plans for plan in sizes):
            continue
        uncalibrated = graph.review().uncalibrated
        for region, sizes in graph.planned_regions():
            for value, layer in sizes[0].quantized.items():
                name = region.convs[value].weight_name
                if not (layer.input and name in uncalibrated):
                    layers[name] = layer
    return layers


def report_of(fast: OptimizedModel[Report]) -> Report:
    """As it was written, without the pass over the weights that `fast.report` makes."""
    assert fast._convswap_report is not None
    return cast(Report, fast._convswap_report[0])


def graphs_of(fast: OptimizedModel) -> list[Graph]:
    return fast._convswap_graphs


def region_nodes(fast: OptimizedModel) -> dict[tuple[int, int], Any]:
    """Each `RegionNode`, by the numbers of its graph and of itself."""
    programs = enumerate(graph.review().program for graph in graphs_of(fast))
    return {
        (graph, index): node
        for graph, program in programs
        for index, node in enumerate(program.children() if program else ())
    }


def hand_over(fast: OptimizedModel, prebuilt: Mapping[tuple[int, int, int], Prebuilt]) -> None:
    """Give verified layers, by graph, region and plan, to a model that has just been assembled."""
    nodes = region_nodes(fast)
    for (graph, index, number), each in prebuilt.items():
        if (graph, index) in nodes:
            nodes[graph, index].runner.adopt(number, each)


def graph_for(fast: OptimizedModel, example: Example) -> Graph | None:
    """The one that has the whole model at this size."""
    for graph in (each for each in graphs_of(fast) if not each.trace.path):
        tensors = graph.trace.signature.tensors(example.args, example.kwargs) or ()
        if graph.trace.sizes in ((), image_sizes(tensors)):
            return graph
    return None


def example_of(fast: OptimizedModel) -> Example:
    """The call that was optimised, with meta tensors in place of the caller's data."""
    return fast._convswap_example


def planned_examples(fast: OptimizedModel) -> list[Example]:
    """`example_of`, and the same call at each further planned size."""
    further = (max(size.input_shapes, key=len) for size in report_of(fast).other_sizes)
    return [example_of(fast), *map(example_of(fast).resized, further)]


def plain_copy(model: nn.Module, *, share_parameters: bool = False) -> nn.Module:
    """An `eval()` copy without what `optimize` or `torch.compile` has put around or into it."""
    if isinstance(model, OptimizedModel):
        return plain_copy(model._convswap_model, share_parameters=share_parameters)
    if (compiled := uncompiled(model)) is not None:
        return plain_copy(compiled, share_parameters=share_parameters)
    copied = copy_model(model, share_parameters=share_parameters)
    for module in copied.modules():
        for name, child in child_table(module).items():
            if isinstance(child, OptimizedModel):
                child_table(module)[name] = child._convswap_model
    return without_stand_ins(copied)


def noting_runs() -> AbstractContextManager[Any]:
    """Gives a list, in which each region that runs inside the block is noted."""
    return switched(RUNS, list[RegionRun]())


def implementations(fast: nn.Module, /, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
    """Make one call, and list the name and implementation of each convolution that regions ran."""
    with noting_runs() as runs:
        fast(*args, **kwargs)
    return [
        (run.node.region.convs[value].name, implementation)
        for run in runs
        for value, implementation in sorted(run.node.runner.implementations(*run.shapes).items())
        if run.node.region.convs[value].convolves
    ]
