"""The exact part of the pipeline: from a model and its examples to a faster model."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.tracer import capture
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.pipeline.acceptance import rewrite_and_check
from convswap.pipeline.inventory import RegionInventory
from convswap.pipeline.planning import Preferences, plan
from convswap.pipeline.reporting import write_report
from convswap.support.gpu import on_device
from convswap.support.progress import Progress
from convswap.support.threads import warn_of_quota
from convswap.support.torch_internals import autocast_disabled


def swap_convolutions(
    model: nn.Module, examples: Sequence[Example], preferences: Preferences, progress: Progress
) -> OptimizedModel:
    """The pipeline. `model` is in `eval()` mode, and the result shares its parameters."""
    start = time.perf_counter()
    if examples[0].image.is_cpu:
        warn_of_quota()
    with on_device(examples[0].image.device):
        captured = capture(model, examples[0])
        inventory = RegionInventory(model, captured.traces, examples)
        planned = plan(inventory, preferences, progress)
        forced = preferences.force is not None
        checked = rewrite_and_check(model, captured.traces, planned, examples, forced, progress)
        report = write_report(model, examples, captured, inventory, planned, preferences, checked)
    checked.model.report = replace(report, seconds=time.perf_counter() - start)
    return checked.model


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """The caller's inference mode or autocast must not leak into the weights and the plan."""
    with torch.inference_mode(False), autocast_disabled():
        yield
