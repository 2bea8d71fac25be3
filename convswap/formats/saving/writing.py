"""`save`."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from convswap.compiler.compiling import by_every_name, plain_torch
from convswap.formats.saving import container, graph, hints, probe, weights
from convswap.formats.saving.reading import ADAPTED, NEEDS_MODEL, as_path, sized_calls
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.trace import Signature, Trace
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    check_weights,
    example_of,
    graphs_of,
    narrow_layers,
    plain_copy,
)
from convswap.frontend.ultralytics import optimized_in
from convswap.report.data import Environment
from convswap.report.public import Report
from convswap.report.verdict import WEIGHTS_CHANGED
from convswap.support.codec import encode
from convswap.support.comparing import MODEL_TOLERANCE
from convswap.support.errors import ConvswapError, InputError
from convswap.support.files import check_writable
from convswap.support.text import dtype_name


def save(fast: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write what `optimize` returned to one safetensors file, which `load` reads on any machine.

    The file is replaced whole or not at all. A model that kept Python parts is saved without its
    graph, with a warning: load it with `load(path, model)`. One whose weights have changed since it
    was optimised is saved without the report's figures, also with a warning.
    """
    if note := write(optimized_in(fast), as_path(path)):
        warnings.warn(note, stacklevel=2)


def write(fast: nn.Module, path: Path) -> str:
    """Returns what the user must know about the file, if anything."""
    if not isinstance(fast, OptimizedModel):
        raise InputError(f"save takes what convswap.optimize returns, got a {type(fast).__name__}")
    check_writable(path)
    check_weights(fast)
    report = fast.report
    try:
        with plain_torch():
            manifest, tensors = _contents(fast, report)
    except InputError as error:
        raise InputError(f"cannot save the model: {error}") from None
    note = NEEDS_MODEL.format(manifest.needs_model) if manifest.graph is None else ""
    notes = [each for each in report.notes if not each.startswith(ADAPTED) and each != note]
    report = replace(report, notes=(*notes, note) if note else tuple(notes))
    version = max(map(_version_for, manifest.weights), default=container.FLOAT_VERSION)
    container.write(path, encode(replace(manifest, report=report.to_dict())), tensors, version)
    outdated = f"The model is saved, but {WEIGHTS_CHANGED}." if report.weights_changed else ""
    return " ".join(filter(None, [outdated, note]))


def _version_for(weight: container.Weight) -> int:
    """The lowest that can hold it, so that as many releases as possible open the file."""
    if weight.wide_maps or weight.half:
        return container.VERSION
    if not weight.quantized:
        return container.FLOAT_VERSION
    plain = weight.transposed is None and len(weight.shape) < 5
    return container.INT8_VERSION if plain else container.ANY_CONV_VERSION


def _contents(fast: OptimizedModel, report: Report) -> tuple[container.Manifest, dict[str, Tensor]]:
    model = plain_copy(fast, share_parameters=True)
    quantized = by_every_name(model, narrow_layers(fast))
    caches = [name for each in graphs_of(fast) for name in each.trace.caches]
    saved_weights, tensors = weights.pack(model, quantized, caches)
    shapes, device = _current_call(fast, report.environment)
    # In half precision each machine is off by up to the tolerance, in its own direction.
    # The probe runs int8 layers in float32.
    allowed = MODEL_TOLERANCE if quantized else report.parity.tolerance
    tolerance = 2 * allowed if allowed > MODEL_TOLERANCE else MODEL_TOLERANCE
    saved_probe, probe_tensors = probe.make(model, shapes, device, tolerance)
    tensors |= probe_tensors
    plan = tuple(hints.describe(fast))
    manifest = container.Manifest(saved_weights, saved_probe, {}, device.type, plan=plan)
    try:
        first, *others = _proven_graphs(model, manifest, tensors, device, report)
        return replace(manifest, graph=first, other_graphs=tuple(others)), tensors
    except ConvswapError as error:
        return replace(manifest, needs_model=str(error)), tensors


def _current_call(fast: OptimizedModel, optimised: Environment) -> tuple[Example, torch.device]:
    """The model may have been moved or converted since it was optimised."""
    call = example_of(fast)
    signature = Signature.of(fast.forward, call.args, call.kwargs)
    args, kwargs = signature.shortest(call.args, call.kwargs)
    shapes = replace(call, args=args, kwargs=kwargs)
    weight = next((each for each in fast.parameters() if each.is_floating_point()), None)
    if weight is None:
        return shapes, torch.device(optimised.device)

    def converted(tensor: Tensor) -> Tensor:
        follows = tensor.is_floating_point() and dtype_name(tensor.dtype) == optimised.dtype
        return tensor.to(weight.dtype) if follows else tensor

    return shapes.map(converted), weight.device


def _proven_graphs(
    model: nn.Module,
    manifest: container.Manifest,
    tensors: dict[str, Tensor],
    device: torch.device,
    report: Report,
) -> list[container.Graph]:
    """Its graphs, once a model rebuilt from them has passed what `load` will ask of it."""
    call = probe.example(manifest.probe, tensors, device)
    trace, calls = _whole_trace(model, call), [call, *sized_calls(manifest, report, call)]
    graphs = [graph.describe(trace, call)]
    for other in calls[1:] if trace.sizes else ():
        described = graph.describe(_whole_trace(model, other), other)
        if described not in graphs:
            graphs.append(described)
    rebuilt = graph.rebuild(graphs, weights.unpack(manifest.weights, tensors)[0], call, calls)
    probe.check(rebuilt, call, manifest.probe, tensors)
    _whole_trace(rebuilt, call)
    return graphs


def _whole_trace(model: nn.Module, call: Example) -> Trace:
    """For any size if that can be, and else for the call's."""
    found = capture(model, call)
    if found.depends_on_size:
        found = capture(model, call, pins=True)
    if found.whole is None:
        raise InputError(found.why_not_whole()[0])
    return found.whole
