"""`load`, and the report alone."""

import contextlib
import math
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from convswap.backends.base import Backend
from convswap.backends.implementation import Routine
from convswap.compiler.compiling import by_every_name, plain_torch, replanned
from convswap.compiler.narrow_parity import compare_regions
from convswap.compiler.reporting import environment
from convswap.formats.saving import container, graph, hints, probe, weights
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import trial
from convswap.frontend.capture.trace import Trace
from convswap.frontend.capture.tracer import run_or_explain, with_lazy_setup
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import (
    OptimizedModel,
    assemble,
    graphs_of,
    hand_over,
    implementations,
    plain_copy,
    region_nodes,
)
from convswap.frontend.sizes import trace_sizes
from convswap.ir.precision import HalfLayer, NarrowLayer
from convswap.recipe import Recipe
from convswap.report.data import Environment
from convswap.report.public import Report
from convswap.runtime.building import Prebuilt
from convswap.support import cache
from convswap.support.codec import decode
from convswap.support.errors import ConvswapError, InputError, ParityError
from convswap.support.text import dimensions, printable
from convswap.support.threads import warn_once
from convswap.tuning.timing import full_key

ADAPTED = "The saved plan was adapted without timing"
NEEDS_MODEL = "The file holds no graph ({}), so it loads with convswap.load(path, model)."
_MOST_RETUNED_ELEMENTS = 2**26


def load(
    path: str | os.PathLike[str], model: nn.Module | None = None, *, retune: bool = False
) -> OptimizedModel:
    """The model that `save` wrote, checked against the probe output stored with it.

    Nothing in the file is run as code. `model` supplies the class, and is needed if the saved one
    kept Python parts; it is left alone, and its weights are not used. Nothing is timed: on another
    machine the saved plan is adapted, with a warning. `retune=True` measures a new one.
    """
    path = as_path(path)
    with _refusing(path), plain_torch():
        found = container.read(path)
        manifest: container.Manifest = decode(container.Manifest, found.manifest, "the manifest")
        report = Report.from_dict(manifest.report)
        hints.check(manifest.plan)
        if model is None and manifest.graph is None:
            raise InputError(NEEDS_MODEL.format(manifest.needs_model).replace("The file", "it", 1))
        shapes = _shapes_to_retune(report) if retune else []
        tensors = found.tensors()
        loaded, quantized = weights.unpack(manifest.weights, tensors)
        call = probe.example(manifest.probe, tensors, _device_for(manifest, model))
        # A class may have changed since the last load, which the file's own graph cannot.
        cacheable = model is None and call.backend.runs_whole_models and not retune
        known = _recall(found.checksum, call.backend) if cacheable else None
        if model is None:
            graphs = [cast(container.Graph, manifest.graph), *manifest.other_graphs]
            calls = [] if known else [call, *sized_calls(manifest, report, call)]
            model = graph.rebuild(graphs, loaded, call, calls)
        else:
            model = plain_copy(model, share_parameters=True)  # whose parameters are replaced next
            weights.install(model, weights.fitting(model, loaded), call.image.device)
            model = with_lazy_setup(model, call)
        here = environment(call.image.dtype, call.image.device)
        quantized = _runnable(by_every_name(model, quantized), call.backend, report.environment)
        if retune:
            probe.check(model, call, manifest.probe, tensors)
            return _retuned(model, list(map(call.resized, shapes)), manifest, report, quantized)
        if known:
            fast, replaced = known.assembled(model, call), 0
        else:
            fast, replaced = _planned(model, call, manifest, report, tensors, quantized)
            if cacheable and not replaced:
                _remember(found.checksum, fast, call.backend)
    warn_once(call.backend.setup_warning())
    notes = _adaptation(report.environment, here, replaced) if manifest.plan else []
    fast.report = replace(report, notes=(*report.notes, *notes))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return fast


def read_report(path: str | os.PathLike[str]) -> Report:
    path = as_path(path)
    with _refusing(path):
        return Report.from_dict(container.read(path).manifest.get("report"))


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path must be a string or a Path, got a {type(path).__name__}")
    return Path(os.path.expanduser(path))


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except ConvswapError as error:
        raise type(error)(f"cannot load {path}: {error}") from error.__cause__


def _device_for(manifest: container.Manifest, given: nn.Module | None) -> torch.device:
    if given is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        same = accelerator is not None and accelerator.type == manifest.device
        return torch.device(manifest.device if same else "cpu")
    devices = (each.device for each in given.parameters() if not each.is_meta)
    return next(devices, torch.device("cpu"))


def _runnable(
    layers: Mapping[str, NarrowLayer], backend: Backend, saved: Environment
) -> dict[str, NarrowLayer]:
    """Half-precision layers have their float32 weights, and use those where they would be slow."""
    runnable, planar = {}, not backend.generates_narrow_layers
    same_machine = saved.hardware == backend.hardware()  # where its user chose them, slow or not
    for name, layer in layers.items():
        runs = layer.precision in backend.precisions
        if not isinstance(layer, HalfLayer):
            if not runs:
                raise InputError("it has int8 layers, which run only on the CPU")
            runnable[name] = layer
        elif runs and (same_machine or backend.is_fast_in(layer.precision)):
            runnable[name] = replace(layer, planar=planar)
    return runnable


def _planned(
    model: nn.Module,
    call: Example,
    manifest: container.Manifest,
    report: Report,
    tensors: dict[str, Tensor],
    quantized: Mapping[str, NarrowLayer],
) -> tuple[OptimizedModel, int]:
    """The model on its saved plan, and how many of its layers could not follow that."""
    traces = trace_sizes(model, sized_calls(manifest, report, call), call).all
    plans = [
        hints.plans_for(t, model.get_submodule(t.path), manifest.plan, quantized) for t in traces
    ]
    exact = [[[plan.exact() for plan in sizes] for sizes in regions] for regions in plans]
    # The probe's output is exact, so lossy options are off while it is checked.
    twin = None if exact == plans else plain_copy(model, share_parameters=True)
    checked = assemble(model if twin is None else twin, traces, exact, call)
    probe.check(checked, call, manifest.probe, tensors)
    fast = checked if twin is None else assemble(model, traces, plans, call)
    if quantized and not (found := compare_regions(fast, call)).passed:
        raise ParityError(
            f"narrow layers are off by {found.largest:.1e} here, and {found.bound:.1e} is allowed"
        )
    with trial(fast):
        ran = call.run(partial(implementations, fast))
    saved = {(layer.name, layer.implementation) for hint in manifest.plan for layer in hint.layers}
    # Older files plan only 2-D convolutions, and the others have replaced nothing.
    replaced = {name for name, _ in set(ran) - saved} & {name for name, _ in saved}
    return fast, len(replaced)


def _adaptation(saved: Environment, here: Environment, replaced: int) -> list[str]:
    causes = [f"{replaced} of its layers run another implementation here"] if replaced else []
    if saved.machine != here.machine:
        causes.insert(0, printable(f"it was tuned on {saved.machine}, and this is {here.machine}"))
    advice = "The report's times are the original ones; load(path, retune=True) measures anew."
    return [f"{ADAPTED}: {'; '.join(causes)}. {advice}"] if causes else []


def sized_calls(manifest: container.Manifest, report: Report, call: Example) -> list[Example]:
    """The planned calls, if the plan has graphs for single sizes."""
    if not any(hint.sizes for hint in manifest.plan):
        return []
    images = _planned_images(report)
    if _elements(images) > _MOST_RETUNED_ELEMENTS and call.batched:
        images = [(len(call.image), *shape[1:]) for shape in images]
    if _elements(images) > _MOST_RETUNED_ELEMENTS:
        raise InputError(f"its planned sizes have more than {_MOST_RETUNED_ELEMENTS:,} elements")
    return list(map(call.resized, images))


def _planned_images(saved: Report) -> list[tuple[int, ...]]:
    calls = (saved.input_shapes, *(size.input_shapes for size in saved.other_sizes))
    return [max(shapes, key=len, default=()) for shapes in calls]


def _elements(shapes: Sequence[tuple[int, ...]]) -> int:
    return sum(abs(math.prod(shape)) for shape in shapes)


def _shapes_to_retune(saved: Report) -> list[tuple[int, ...]]:
    """The image of each saved call. A few bytes of a file must not decide to take gigabytes."""
    if _elements(images := _planned_images(saved)) > _MOST_RETUNED_ELEMENTS:
        largest = dimensions(max(images, key=math.prod))[:80]
        raise InputError(
            f"it was planned for inputs as large as {largest}, and retune=True takes at most "
            f"{_MOST_RETUNED_ELEMENTS:,} input elements in all. For more, give your own example: "
            "convswap.optimize(convswap.load(path), x)"
        )
    return images


def _retuned(
    model: nn.Module,
    examples: list[Example],
    manifest: container.Manifest,
    saved: Report,
    quantized: Mapping[str, NarrowLayer],
) -> OptimizedModel:
    lossy: dict[str, Any] = {}
    for hint in manifest.plan:
        for layer in hint.layers:
            lossy |= layer.lossy
    recipe = Recipe(force=saved.force, **lossy)
    for example in examples:
        with trial(model):
            run_or_explain(model, example)
    return replanned(model, examples, recipe, quantized, saved)


# What a checked `load` worked out is kept in the cache, for the next load of that very file.
# An entry is a pickle. It is trusted as far as the machine code that lies beside it.

_SECTION = "models"
_MOST_BYTES = cache.MOST_BYTES * 2 // 3


class Prepared(NamedTuple):
    traces: list[Trace]
    plans: list[Plans]
    routines: dict[tuple[int, int, int], dict[int, Routine]]  # by trace, region and plan

    def assembled(self, model: nn.Module, call: Example) -> OptimizedModel:
        fast, backend = assemble(model, self.traces, self.plans, call), call.backend
        store = backend.weight_store()
        hand_over(fast, {k: Prebuilt(backend, store.place(r)) for k, r in self.routines.items()})
        return fast


def _recall(checksum: str, backend: Backend) -> Prepared | None:
    stored = cache.read(_SECTION, full_key(backend, checksum))
    return None if stored is None else pickle.loads(stored)


def _remember(checksum: str, fast: OptimizedModel, backend: Backend) -> None:
    """`fast` has passed its checks, so the kernels that it has built are right."""
    routines = {
        (*place, number): built
        for place, node in region_nodes(fast).items()
        for number, built in node.runner.planned_kernels().items()
    }
    graphs = graphs_of(fast)
    entry = Prepared([each.trace for each in graphs], [each.plans for each in graphs], routines)
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        if routines and len(payload := pickle.dumps(entry)) <= _MOST_BYTES:
            cache.write(_SECTION, full_key(backend, checksum), payload)
