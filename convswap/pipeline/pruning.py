"""From a float model to its pruned form, assessed and optimised."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from convswap.compress.job import open_job
from convswap.compress.prune.pipeline import prune_original
from convswap.compress.prune.request import PruningRequest
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.pipeline.gains import measure_gains
from convswap.pipeline.optimiser import Optimiser
from convswap.pipeline.planning import Preferences
from convswap.pipeline.stopwatch import PipelineStopwatch
from convswap.pipeline.swap import swap_convolutions
from convswap.report.steps import pruning_steps


def optimize_pruned(
    model: nn.Module, examples: Sequence[Example], preferences: Preferences, options: dict[str, Any]
) -> OptimizedModel:
    """`options` are the fields of `PruningRequest`. Without an amount, it only evaluates."""
    progress = options["progress"]
    optimiser = Optimiser(examples, preferences, progress)
    request = PruningRequest(**{"amount": 0.0, **options}, stopwatch=PipelineStopwatch(optimiser))
    with open_job(model, request) as job:
        job.runner = optimiser.run
        pruned, summary = prune_original(job, request)
    if preferences.options:
        fast = swap_convolutions(pruned, examples, preferences, progress)
    else:
        fast = optimiser.swap(pruned).fast
    starts = [(step, optimiser.baseline(job.original)) for step in pruning_steps(summary)]
    starts += [(step, pruned) for step in fast.report.fft_steps()]
    steps = measure_gains(fast, starts, examples[0], preferences, progress)
    fast.report = replace(fast.report, pruning=summary, steps=steps)
    return fast
