"""Times whole models the way a user's own loop would."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial

from torch import nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import trial
from convswap.report.data import Timing
from convswap.support.timer import Spread, time_interleaved

_ENOUGH_ROUNDS = 40
# A call longer than this refills the caches many times over, so how it finds them does not matter.
_CACHES_MATTER_BELOW = 0.1


def time_models(
    models: Mapping[str, nn.Module],
    example: Example,
    progress: Callable[[float], object] | None = None,
    budget: float = 1.0,
) -> dict[str, Spread]:
    """Each timed call follows an untimed one of the same model, as it does in a loop."""
    inputs = example.copy()
    calls = {name: partial(model, *inputs.args, **inputs.kwargs) for name, model in models.items()}
    with contextlib.ExitStack() as stack:
        for model in models.values():
            stack.enter_context(trial(model))
        start = time.perf_counter()
        next(iter(calls.values()))()
        return time_interleaved(
            calls,
            budget=budget,
            max_rounds=_ENOUGH_ROUNDS,
            device=example.image.device.type,
            lead_in=int(time.perf_counter() - start < _CACHES_MATTER_BELOW),
            progress=progress,
        )


def time_against_baselines(
    fast: nn.Module,
    eager: nn.Module,
    folded: nn.Module | None,
    example: Example,
    progress: Callable[[float], object] | None = None,
) -> Timing:
    models = {"eager": eager, "fast": fast} | ({} if folded is None else {"folded": folded})
    times = time_models(models, example, progress)
    return Timing.of(example.batch, times["eager"], times["fast"], times.get("folded"))
