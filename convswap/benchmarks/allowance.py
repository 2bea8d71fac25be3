"""Divides the time that one table may take between tuning, checking and timing."""

from __future__ import annotations

import time
from collections.abc import Mapping

# Without a budget, a table takes at most the first, of which timing aims at the second.
DEFAULT_LIMIT, _DEFAULT_TIMING = 120.0, 1.0
_TUNING_SHARE = 0.4
_ROUNDS = 5
_NEGLIGIBLE_ROUND = 0.02


class Allowance:
    def __init__(self, budget: float | None) -> None:
        self._start, self._budget = time.perf_counter(), budget
        self._limit = DEFAULT_LIMIT if budget is None else budget

    @property
    def left(self) -> float:
        return max(self._start + self._limit - time.perf_counter(), 0)

    def tuning_deadline(self, waiting: int) -> float:
        """For the next of the `waiting` implementations, which inherit what it does not use."""
        now = time.perf_counter()
        return now + (self._start + _TUNING_SHARE * self._limit - now) / waiting

    def close_race_seconds(self, implementations: int) -> float:
        """For telling one implementation's best tilings apart."""
        return min(_DEFAULT_TIMING, self._limit * _TUNING_SHARE / 4) / implementations

    def timing(self, round_seconds: float) -> tuple[float, int]:
        """The seconds to spend on timing, and the fewest rounds."""
        left = self.left
        seconds = max(left - round_seconds, 0)
        if self._budget is None:
            seconds = min(seconds, _DEFAULT_TIMING)
        if round_seconds < _NEGLIGIBLE_ROUND:
            return seconds, _ROUNDS
        return seconds, min(max(int(left / round_seconds), 1), _ROUNDS)


def affordable_images(
    image_seconds: Mapping[int, float], seconds: float, fewest: int, batch: int, threads: int
) -> dict[int, int]:
    """For each row, the batch or a part that threads share evenly. Quick rows leave time over."""
    images: dict[int, int] = {}
    for row in sorted(image_seconds, key=image_seconds.__getitem__):
        fitting = int(seconds / (len(image_seconds) - len(images)) / image_seconds[row])
        count = batch if fitting >= batch else fitting // threads * threads or fitting
        images[row] = max(count, fewest)
        seconds = max(seconds - images[row] * image_seconds[row], 0)
    return images
