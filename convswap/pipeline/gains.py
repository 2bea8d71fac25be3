"""What each lossy step added, measured against the model optimised without it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from torch import nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.pipeline.planning import Preferences
from convswap.pipeline.swap import swap_convolutions
from convswap.pipeline.timing import time_models
from convswap.report.steps import LossyStep
from convswap.support.errors import ParityError
from convswap.support.gpu import on_device
from convswap.support.progress import Progress


def measure_gains(
    fast: OptimizedModel,
    steps: Sequence[tuple[LossyStep, nn.Module]],
    example: Example,
    preferences: Preferences,
    progress: Progress,
) -> tuple[LossyStep, ...]:
    """Each step comes with the model that it started from, and `fast` has had them all."""
    unmeasured = tuple(step for step, _ in steps)
    if not steps or fast.report.kept_original:
        return unmeasured

    def advance(stage: str, done: int, total: int) -> None:
        progress(f"{stage}, without lossy steps", done, total)

    exact = replace(preferences, options={})
    try:
        models = [
            before
            if isinstance(before, OptimizedModel)
            else swap_convolutions(before, [example], exact, advance)
            for _, before in steps
        ]
    except ParityError:  # a forced implementation, on weights that are not being returned
        return unmeasured
    with on_device(example.image.device):
        times = time_models({str(n): model for n, model in enumerate([*models, fast])}, example)
    return tuple(
        replace(step, gain=after.speedup_over(before).median)
        for step, (before, after) in zip(unmeasured, pairwise(times.values()), strict=True)
    )
