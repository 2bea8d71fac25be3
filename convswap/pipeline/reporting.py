"""Turns what capture and the planner found into the report's rows."""

from __future__ import annotations

import platform
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.tracer import Capture
from convswap.ir.plan import LayerDecision
from convswap.pipeline.acceptance import CheckedModel
from convswap.pipeline.inventory import ConvCall, ConvCalls, RegionInventory
from convswap.pipeline.planning import ModelPlan, Preferences
from convswap.pipeline.precision import fake_quantizer_advice
from convswap.pipeline.profile import profile
from convswap.report.data import Environment, LayerRow, SizeResult, Skipped
from convswap.report.public import Report
from convswap.support.gpu import uses_tf32
from convswap.support.threads import quota_warning
from convswap.support.version import __version__

_SWAPPED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_IN_PYTHON = "called from code that stays Python"


def write_report(
    model: nn.Module,
    examples: Sequence[Example],
    calls: ConvCalls,
    captured: Capture,
    inventory: RegionInventory,
    planned: ModelPlan,
    preferences: Preferences,
    checked: CheckedModel,
) -> Report:
    name = type(model).__name__
    sizes = []
    for example, made, decisions, parity, timing in zip(
        examples, calls, planned.decisions, checked.parities, checked.timings, strict=True
    ):
        rows = _rows(made, decisions, inventory.left, checked.kept_original)
        dtype = str(example.image.dtype).removeprefix("torch.")
        rows = [replace(r, name=r.name or name, precision=r.precision or dtype) for r in rows]
        sizes.append(SizeResult(example.shapes, tuple(rows), parity, timing))
    called = {row.name for size in sizes for row in size.layers}
    warnings = [
        f"no layer matches {glob!r} in the rules" for glob in preferences.rules.unmatched(called)
    ]
    if preferences.force and not any(
        row.implementation == preferences.force for row in sizes[0].layers
    ):
        warnings.append(f"{preferences.force} was forced, but can run none of the convolutions")
    if preferences.options and not any(row.implementation == "fft" for row in sizes[0].layers):
        warnings.append("the FFT options had no effect, as no layer runs as fft: force or pin it")
    if examples[0].image.is_cpu and (throttled := quota_warning()):
        warnings.append(throttled)
    if (advice := fake_quantizer_advice(model)) and not checked.warnings:
        warnings.append(advice)
    native_share, torch_costs = profile(checked.model, examples[0])
    return Report(
        model=name,
        input_shapes=examples[0].shapes,
        layers=sizes[0].layers,
        parity=checked.parities[0],
        timing=checked.timings[0],
        environment=environment(examples[0].image.dtype, examples[0].image.device),
        input_source=examples[0].source,
        force=preferences.force,
        kept_original=checked.kept_original,
        skipped=tuple(_skipped(model, {**captured.refusals, **inventory.left}, called)),
        other_sizes=tuple(sizes[1:]),
        lossy=checked.lossy,
        warnings=(*checked.warnings, *warnings),
        native_share=native_share,
        torch_costs=torch_costs,
    )


def _rows(
    calls: list[ConvCall], decisions: list[LayerDecision], left: Mapping[str, str], kept: str
) -> list[LayerRow]:
    """One row for each call that the original makes, in its order."""
    decided: dict[object, deque[LayerDecision]] = defaultdict(deque)
    for each in decisions:
        decided[_key(each.name, each.origin, each.spec.out_shape, each.spec.kernel)].append(each)
    rows = []
    for call in calls:
        if matching := decided[_key(call.name, call.operation, call.output_shape, call.kernel)]:
            row = replace(LayerRow.of(matching.popleft()), **_geometry(call))
            if "transpose" in call.operation:  # it runs with zeros between its own weights
                row = replace(row, sparsity=call.sparsity)
            rows.append(_reverted(row) if kept else row)
        elif call.operation != "linear":
            reason = left.get(call.name, _IN_PYTHON)
            rows.append(LayerRow(call.name, "torch", call.sparsity, reason, **_geometry(call)))
    return rows


def _key(name: str, operation: str, *shapes: tuple[int, ...]) -> object:
    """Other layers run with another geometry than the model's, so their order has to do."""
    return name, operation, shapes if operation in ("conv1d", "conv2d") else ()


def _geometry(call: ConvCall) -> dict[str, Any]:
    names = ("operation", "input_shape", "output_shape", "kernel", "stride", "dilation", "groups")
    return {name: getattr(call, name) for name in names}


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
    on_gpu = device.type == "cuda"
    return Environment(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        threads=torch.get_num_threads(),
        hardware=torch.cuda.get_device_name(device) if on_gpu else _processor(),
        tf32=uses_tf32(dtype, device.type) if on_gpu else None,
        versions={
            "convswap": __version__,
            "torch": str(torch.__version__),
            "llvmlite": metadata.version("llvmlite"),
        },
    )


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
