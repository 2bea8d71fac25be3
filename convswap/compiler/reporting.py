"""Turns what capture and the planner found into the report's rows."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import nn

from convswap.backends.devices import backend_for
from convswap.compiler.acceptance import CheckedModel
from convswap.compiler.evidence import fake_quantizer_advice
from convswap.compiler.inventory import ConvCalls, Watching
from convswap.compiler.planning import ModelPlan
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.recorder import calling_module
from convswap.frontend.capture.state import trial
from convswap.frontend.module.wrapper import noting_runs
from convswap.frontend.sizes import Traces
from convswap.ir.plan import LayerDecision
from convswap.report.data import Environment, LayerRow, SizeResult, Skipped, TorchCost
from convswap.report.public import Report
from convswap.support import __version__
from convswap.support.text import dtype_name
from convswap.support.threads import switched
from convswap.support.timer import NATIVE_SECONDS

_SWAPPED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_IN_PYTHON = "called from code that stays Python"
_GEOMETRY = ("operation", "input_shape", "output_shape", "kernel", "stride", "dilation", "groups")


def write_report(
    planned: ModelPlan, checked: CheckedModel, traces: Traces, calls: ConvCalls
) -> Report:
    inventory, recipe = planned.inventory, planned.recipe
    model, examples = inventory.model, inventory.examples
    name = type(model).__name__
    sizes = []
    for example, made, decisions, parity, timing in zip(
        examples, calls, planned.decisions, checked.parities, checked.timings, strict=True
    ):
        rows = _rows(made, decisions, inventory.left, checked.kept_original)
        dtype = dtype_name(example.image.dtype)
        rows = [replace(r, name=r.name or name, precision=r.precision or dtype) for r in rows]
        sizes.append(SizeResult(example.shapes, tuple(rows), parity, timing))
    called = {row.name for size in sizes for row in size.layers}
    warnings = [
        f"no layer matches {glob!r} in the rules" for glob in recipe.rule_set.unmatched(called)
    ]
    if recipe.force and not any(row.implementation == recipe.force for row in sizes[0].layers):
        warnings.append(f"{recipe.force} was forced, but can run none of the convolutions")
    if recipe.options and not any(row.implementation == "fft" for row in sizes[0].layers):
        warnings.append("the FFT options had no effect, as no layer runs as fft: force or pin it")
    if throttled := examples[0].backend.setup_warning():
        warnings.append(throttled)
    if (advice := fake_quantizer_advice(model)) and not checked.warnings:
        warnings.append(advice)
    native_share, torch_costs, regions = profile(checked.model, examples[0])
    return Report(
        model=name,
        input_shapes=examples[0].shapes,
        layers=sizes[0].layers,
        parity=checked.parities[0],
        timing=checked.timings[0],
        environment=environment(examples[0].image.dtype, examples[0].image.device),
        input_source=examples[0].source,
        force=recipe.force,
        kept_original=checked.kept_original,
        skipped=tuple(_skipped(model, {**traces.refusals, **inventory.left}, called)),
        export_blockers=(*traces.export_blockers, *_export_blockers(checked)),
        other_sizes=tuple(sizes[1:]),
        lossy=checked.lossy,
        warnings=(*checked.warnings, *warnings),
        native_share=native_share,
        torch_costs=torch_costs,
        regions=regions,
    )


def _export_blockers(checked: CheckedModel) -> Iterator[str]:
    if checked.kept_original and checked.timings[0] is None:
        yield f"the original was kept, since {checked.kept_original}"
    elif checked.lossy:
        yield "generated kernels have no lossy FFT options"


def _rows(
    calls: list[LayerRow], decisions: list[LayerDecision], left: Mapping[str, str], kept: str
) -> list[LayerRow]:
    """One row for each call that the original makes, in its order."""
    decided: dict[object, deque[LayerDecision]] = defaultdict(deque)
    for each in decisions:
        decided[_key(each.name, each.origin, each.spec.out_shape, each.spec.kernel)].append(each)
    rows = []
    for call in calls:
        if matching := decided[_key(call.name, call.operation, call.output_shape, call.kernel)]:
            geometry = {name: getattr(call, name) for name in _GEOMETRY}
            row = replace(LayerRow.of(matching.popleft()), **geometry)
            if "transpose" in call.operation:  # it runs with zeros between its own weights
                row = replace(row, sparsity=call.sparsity)
            rows.append(_reverted(row) if kept else row)
        elif call.operation != "linear":
            rows.append(replace(call, reason=left.get(call.name, _IN_PYTHON), seconds=None))
    return rows


def _key(name: str, operation: str, *shapes: tuple[int, ...]) -> object:
    """Other layers run with another geometry than the model's, so their order has to do."""
    return name, operation, shapes if operation in ("conv1d", "conv2d") else ()


def _reverted(row: LayerRow) -> LayerRow:
    unfused = replace(row, method="", tiling={}, lossy={}, residual=False, activation="identity")
    reason = "the original computation was kept"
    return replace(
        unfused, implementation="torch", precision="", reason=reason, seconds=row.torch_seconds
    )


def _skipped(model: nn.Module, reasons: dict[str, str], called: set[str]) -> list[Skipped]:
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, nn.ConvTranspose3d):
            reasons.setdefault(name, "transposed 3-D convolutions are not swapped")
        elif isinstance(module, torch.jit.ScriptModule):
            parent = modules[name.rpartition(".")[0]]
            if not name or not isinstance(parent, torch.jit.ScriptModule):
                reasons[name] = "it is TorchScript"
        elif isinstance(module, _SWAPPED) and name and name not in called:
            reasons.setdefault(name, "the example does not call it")
    return [Skipped(name or type(model).__name__, reason) for name, reason in reasons.items()]


def environment(dtype: torch.dtype, device: torch.device) -> Environment:
    backend = backend_for(device)
    return Environment(
        device=device.type,
        dtype=dtype_name(dtype),
        threads=torch.get_num_threads(),
        hardware=backend.hardware(),
        tf32=backend.uses_tf32(dtype),
        versions={
            "convswap": __version__,
            "torch": str(torch.__version__),
            "llvmlite": metadata.version("llvmlite"),
        },
    )


# Inside a region they are the plan's choice, so their names would not be the user's own.
PLANNED = "layers planned for torch"
_MOST_CALLS = 7
_SECONDS = 0.2
_LEAST_SHARE, _LARGE_SHARE = 0.005, 0.1


class Profile(NamedTuple):
    native_share: float | None = None
    torch_costs: tuple[TorchCost, ...] = ()
    regions: int = 0


def profile(fast: nn.Module, example: Example) -> Profile:
    """`fast` has already run on `example`. Empty on a GPU, whose work the host cannot time."""
    if example.backend.asynchronous:
        return Profile()
    inputs = example.copy()
    call = partial(fast, *inputs.args, **inputs.kwargs)
    with trial(fast):
        # Watching operations slows a call, so the whole is timed without it.
        with noting_runs() as runs:
            total, native = _native_time(call)
        if 1 - native / total < _LEAST_SHARE:
            return Profile(native / total, (), len(runs))
        # The less there is to divide, the less its noise matters.
        budget = _SECONDS * min((1 - native / total) / _LARGE_SHARE, 1)
        timed = [(total, native)]
        timed += [_native_time(call) for _ in _some_calls(budget - total)]
        regions = {id(run.node): PLANNED for run in runs}
        watched = [_operation_times(call, regions) for _ in _some_calls(budget)]
    native_share = statistics.median(native / total for total, native in timed)
    last = watched[-1]
    seconds = {name: statistics.median(sum(each[name]) for each in watched) for name in last}
    total = statistics.median(total for total, _ in timed)
    # The machine may have slowed down in between.
    scale = min(1 / total, (1 - native_share) / (sum(seconds.values()) or 1))
    costs = (TorchCost(name, len(last[name]), scale * each) for name, each in seconds.items())
    largest = sorted((c for c in costs if c.share >= _LEAST_SHARE), key=lambda cost: -cost.share)
    return Profile(native_share, tuple(largest), len(runs))


def _native_time(call: Callable[[], object]) -> tuple[float, float]:
    """One call's seconds, and those of them in generated code."""
    launches: list[float] = []
    with switched(NATIVE_SECONDS, launches):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start, sum(launches)


def _operation_times(call: Callable[[], Any], regions: Mapping[int, str]) -> dict[str, list[float]]:
    """The seconds of each operation in one call, by its name or by that of its region."""
    times = defaultdict(list)

    def note(function: Any, args: Any, kwargs: Any, result: Any, seconds: float) -> None:
        name = getattr(function, "__name__", "").strip("_")
        if name not in ("", "get", "data_ptr"):  # reading an attribute, such as `shape`
            times[calling_module(regions) or name].append(seconds)

    with Watching(note):
        call()
    return times


def _some_calls(seconds: float) -> Iterator[int]:
    """One at least, if there is any time."""
    deadline = time.perf_counter() + seconds
    for number in range(_MOST_CALLS if seconds > 0 else 0):
        yield number
        if time.perf_counter() > deadline:
            return
