"""Whether timings show a gain, and when they are too close to tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from convswap.report.data import Timing

# Smaller differences are within what two timings of one model differ by.
NOISE = 1.02
_GROWTH = 4  # of the rounds, which halves the margin
_MOST_ROUNDS = 400
_MOST_EAGER_SECONDS = 15.0


def measurably_faster(timings: Sequence[Timing]) -> bool:
    """At one size at least, and slower at none."""
    faster = any(t.speedup.median >= max(NOISE, 1 + _margin(t)) for t in timings)
    return faster and all(t.speedup.median * NOISE >= 1 for t in timings)


def settled(timing: Timing, measure: Callable[[int], Timing]) -> Timing:
    """Measure over more rounds until noise cannot change the verdict, or that takes too long."""
    most = min(_MOST_ROUNDS, int(_MOST_EAGER_SECONDS / timing.eager.median))
    while _is_close(timing) and 2 * timing.rounds <= most:
        timing = measure(min(_GROWTH * timing.rounds, most))
    return timing


def _is_close(timing: Timing) -> bool:
    return any(abs(timing.speedup.median - bar) < _margin(timing) for bar in (NOISE, 1 / NOISE))


def _margin(timing: Timing) -> float:
    """Half of the median speedup's 95% confidence interval: the notch of a box plot."""
    return 1.58 * (timing.speedup.high - timing.speedup.low) / math.sqrt(timing.rounds)
