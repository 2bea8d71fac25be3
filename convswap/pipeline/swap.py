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
from convswap.pipeline.acceptance import rewrite_and_judge
from convswap.pipeline.inventory import Survey
from convswap.pipeline.planning import Policy, Progress, plan
from convswap.pipeline.reporting import write_report
from convswap.support.gpu import on_device


def swap_convolutions(
    model: nn.Module, examples: Sequence[Example], policy: Policy, progress: Progress
) -> OptimizedModel:
    """The pipeline. `model` is in `eval()` mode, and the result shares its parameters."""
    start = time.perf_counter()
    with on_device(examples[0].image.device):
        captured = capture(model, examples[0])
        survey = Survey(model, captured.traces, examples)  # folds, fuses and finds the regions
        planned = plan(survey, policy, progress)  # rules propose; each is verified, then timed
        forced = policy.force is not None
        verdict = rewrite_and_judge(model, captured.traces, planned, examples, forced, progress)
        report = write_report(model, examples, captured, survey, planned, policy, verdict)
    verdict.model.report = replace(report, seconds=time.perf_counter() - start)
    return verdict.model


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """The caller's inference mode or autocast must not leak into the weights and the plan."""
    with torch.inference_mode(False), torch._C._DisableAutocast():
        yield
