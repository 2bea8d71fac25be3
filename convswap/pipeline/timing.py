"""Times whole models the way a user's own loop would."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from torch import nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import trial
from convswap.report.data import Timing
from convswap.support.threads import seconds_kept_waiting
from convswap.support.timer import Spread, time_interleaved

_ENOUGH_ROUNDS = 40
_MOST_REPEATS = 8
# A call longer than this refills the caches many times over, so how it finds them does not matter.
_CACHES_MATTER_BELOW = 0.05


def time_models(
    models: Mapping[str, nn.Module],
    example: Example,
    progress: Callable[[float], object] | None = None,
    budget: float = 1.0,
    rounds: int = 5,
) -> dict[str, Spread]:
    """Each turn is a short loop of one model, and all turns last about as long.

    With single calls, a stall would more often hit the slower model, and the median would drop it
    from the faster one's times, though a real loop pays for it.
    """
    inputs, device = example.copy(), example.image.device.type
    calls = {name: partial(model, *inputs.args, **inputs.kwargs) for name, model in models.items()}
    with contextlib.ExitStack() as stack:
        for model in models.values():
            stack.enter_context(trial(model))
        first = time_interleaved(calls, max_rounds=1, device=device)
        slowest = max(spread.median for spread in first.values())
        return time_interleaved(
            calls,
            budget=budget,
            min_rounds=rounds,
            max_rounds=max(rounds, _ENOUGH_ROUNDS),
            device=device,
            lead_in=int(slowest < _CACHES_MATTER_BELOW),
            repeats={n: min(round(slowest / s.median), _MOST_REPEATS) for n, s in first.items()},
            warm=True,
            progress=progress,
        )


def time_against_baselines(
    fast: nn.Module,
    eager: nn.Module,
    folded: nn.Module | None,
    example: Example,
    progress: Callable[[float], object] | None = None,
    rounds: int = 5,
) -> Timing:
    models = {"eager": eager, "fast": fast} | ({} if folded is None else {"folded": folded})
    start, waited = time.perf_counter(), seconds_kept_waiting()
    times = time_models(models, example, progress, rounds=rounds)
    # Steady competition for the processors slows the models unequally, yet leaves no spread.
    waiting = (seconds_kept_waiting() - waited) / (time.perf_counter() - start)
    timing = Timing.of(example.batch, times["eager"], times["fast"], times.get("folded"))
    return replace(timing, waiting=waiting)
