"""From a model whose weights are final, and its examples, to a faster model."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.tracer import Capture, capture
from convswap.frontend.module.wrapper import OptimizedModel, plain_copy
from convswap.ir.narrow import NarrowLayer
from convswap.pipeline.acceptance import rewrite_and_check
from convswap.pipeline.inventory import ConvCalls, RegionInventory, conv_calls
from convswap.pipeline.planning import ModelPlan, Preferences, plan
from convswap.pipeline.reporting import write_report
from convswap.runtime.runner import clamping
from convswap.support.gpu import on_device
from convswap.support.progress import Progress
from convswap.support.threads import warn_of_quota
from convswap.support.torch_internals import autocast_disabled


@dataclass(frozen=True)
class PlannedModel:
    """A model whose layers have been timed, and which is yet to be rewritten and checked."""

    model: nn.Module
    examples: Sequence[Example]
    preferences: Preferences
    captured: Capture
    inventory: RegionInventory
    plan: ModelPlan
    seconds: float


def swap_convolutions(
    model: nn.Module,
    examples: Sequence[Example],
    preferences: Preferences,
    progress: Progress,
    quantized: Mapping[str, NarrowLayer] | None = None,
    calls: ConvCalls | None = None,
) -> OptimizedModel:
    """The pipeline. `model` is in `eval()` mode, and the result shares its parameters.

    `quantized` has the layers that run in int8, by the name of their weight. `calls` spares a run
    of `model` on each example.
    """
    return finish(prepare(model, examples, preferences, progress, quantized), progress, calls)


def prepare(
    model: nn.Module,
    examples: Sequence[Example],
    preferences: Preferences,
    progress: Progress,
    quantized: Mapping[str, NarrowLayer] | None = None,
) -> PlannedModel:
    start = time.perf_counter()
    if examples[0].image.is_cpu:
        warn_of_quota()
    with on_device(examples[0].image.device):
        captured = capture(plain_copy(model, share_parameters=True), examples[0])
        inventory = RegionInventory(model, captured.traces, examples)
        planned = plan(inventory, preferences, progress, by_every_name(model, quantized or {}))
    seconds = time.perf_counter() - start
    return PlannedModel(model, examples, preferences, captured, inventory, planned, seconds)


def finish(
    ready: PlannedModel, progress: Progress, calls: ConvCalls | None = None
) -> OptimizedModel:
    start = time.perf_counter() - ready.seconds
    model, examples, captured, planned = ready.model, ready.examples, ready.captured, ready.plan
    with on_device(examples[0].image.device):
        forced = ready.preferences.force is not None
        checked = rewrite_and_check(model, captured.traces, planned, examples, forced, progress)
        calls = calls or [conv_calls(model, example) for example in examples]
        report = write_report(
            model, examples, calls, captured, ready.inventory, planned, ready.preferences, checked
        )
    checked.model.report = replace(report, seconds=time.perf_counter() - start)
    return checked.model


def by_every_name(model: nn.Module, quantized: Mapping[str, NarrowLayer]) -> dict[str, NarrowLayer]:
    """A graph may know a tied weight by any of its names."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    layers = {id(weights[name]): layer for name, layer in quantized.items() if name in weights}
    return {name: layers[id(weight)] for name, weight in weights.items() if id(weight) in layers}


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """The caller's inference mode or autocast must not leak into the weights and the plan.

    Nor may int8 turn to float32 on the noise that it is checked and timed with.
    """
    with torch.inference_mode(False), autocast_disabled(), clamping():
        yield
