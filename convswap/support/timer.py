"""The one timer: interleaved turns, warm-up discarded, medians with their spread."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Key = TypeVar("Key", bound=Hashable)
# While this holds a list, whatever launches generated code adds each launch's seconds to it.
NATIVE_SECONDS: ContextVar[list[float] | None] = ContextVar("native_seconds", default=None)


@dataclass(frozen=True)
class Spread:
    """Samples, one per round: seconds, or ratios of seconds."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return float(np.median(self.samples))

    @property
    def low(self) -> float:
        """The first quartile."""
        return float(np.quantile(self.samples, 0.25))

    @property
    def high(self) -> float:
        """The third quartile."""
        return float(np.quantile(self.samples, 0.75))

    def speedup_over(self, baseline: Spread) -> Spread:
        """Ratios within each round, so that the machine's drift cancels."""
        return Spread(tuple(b / a for a, b in zip(self.samples, baseline.samples, strict=True)))


def host_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_interleaved(
    calls: Mapping[Key, Callable[[], object]],
    *,
    budget: float = 1.0,
    min_rounds: int = 5,
    max_rounds: int = 200,
    clock: Callable[[Any], float] = host_seconds,
    lead_in: int = 0,
    repeats: Mapping[Key, int] | None = None,
    warm: bool = False,
    before: Callable[[Key], object] | None = None,
    progress: Callable[[float], object] | None = None,
) -> dict[Key, Spread]:
    """Time each call once per round, until `min_rounds` are done and `budget` seconds are spent.

    A turn makes `lead_in` untimed calls, runs `before` untimed and then times one call, or the mean
    of its `repeats`. `progress` gets the share done. `clock` makes a call and gives its seconds.
    Each call is made once beforehand, unless all are `warm`.
    """
    keys = list(calls)
    samples: dict[Key, list[float]] = {key: [] for key in keys}
    for call in () if warm else calls.values():
        clock(call)
    start = time.perf_counter()
    for finished in range(1, max_rounds + 1):
        # Rotating the order keeps any one call from always going first.
        first = finished % max(len(keys), 1)
        for key in keys[first:] + keys[:first]:
            for _ in range(lead_in):
                calls[key]()
            if before is not None:
                before(key)
            count = repeats[key] if repeats else 1
            samples[key].append(sum(clock(calls[key]) for _ in range(count)) / count)
        spent = (time.perf_counter() - start) / budget if budget else 1.0
        done = max(min(finished / min_rounds, spent, 1.0), finished / max_rounds)
        if progress is not None:
            progress(done)
        if done >= 1:
            break
    return {key: Spread(tuple(seconds)) for key, seconds in samples.items()}
