"""Times one layer's candidates against each other, and remembers timings between runs."""

import functools
import hashlib
import json
import operator
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convswap.backends.base import Backend, Timer
from convswap.backends.implementation import Routine
from convswap.ir.plan import Candidate, Choice
from convswap.support import cache as disk
from convswap.support.threads import seconds_kept_waiting
from convswap.support.timer import Spread, time_interleaved

_FIRST_ROUNDS, _FURTHER_ROUNDS, _MOST_ROUNDS = 3, 6, 200
# Long runs vary less, so rounds stop early once they have taken this many seconds.
_LONG_ENOUGH = 0.2
_STILL_CLOSE = 1.3  # times the leader's first timing
# Signs of a stall: a share of the time spent waiting for a processor, or uneven runs.
_MOST_WAITING, _MOST_UNEVEN = 0.2, 2.0
_ATTEMPTS = 3


class Stopwatch:
    """Everything runs a few rounds, and those that are still close run more."""

    def __init__(
        self,
        backend: Backend,
        inputs: Sequence[Tensor],
        candidates: Mapping[int, tuple[Choice, Routine]],
        in_network: bool,
        evict_bytes: int,
    ) -> None:
        self._backend, self._evict_bytes = backend, evict_bytes
        self._since_eviction = set(candidates)
        # Alone, each implementation's best is wanted, however far it is behind the others.
        self._teams = {
            n: None if in_network else c.implementation for n, (c, _) in candidates.items()
        }
        shared: dict[Any, Any] = {}

        @functools.cache
        def channels_last() -> list[Tensor]:
            return [x.contiguous(memory_format=torch.channels_last) for x in inputs]

        def timer(choice: Choice, routine: Routine) -> Timer:
            if in_network:
                return backend.timer(
                    routine, channels_last() if choice.channels_last else inputs, shared
                )
            return Timer(lambda: backend.seconds(lambda: routine(*inputs).contiguous()), inputs)

        self._timers = {number: timer(*each) for number, each in candidates.items()}

    def run(self, budget: float) -> dict[int, float]:
        if not self._timers:
            return {}
        first = self._first_timing()
        seconds = {number: spread.median for number, spread in first.items()}
        finalists = [
            number
            for number, own in seconds.items()
            if all(
                own <= _STILL_CLOSE * other
                for n, other in seconds.items()
                if self._teams[n] == self._teams[number]
            )
        ]
        if len(finalists) == 1:
            return seconds
        further = self._time(
            finalists, budget or _LONG_ENOUGH, _MOST_ROUNDS if budget else _FURTHER_ROUNDS
        )
        final = {n: statistics.median(first[n].samples + further[n].samples) for n in finalists}
        # The machine's speed drifts, so the others' times are moved along with the finalists'.
        drift = sum(final.values()) / sum(seconds[number] for number in finalists)
        return {number: final.get(number, own * drift) for number, own in seconds.items()}

    def _first_timing(self) -> dict[int, Spread]:
        """It is so short that one stall can cover it, and then it is repeated."""
        timings = []
        for _ in range(_ATTEMPTS):
            start, waited = time.perf_counter(), seconds_kept_waiting()
            timings.append(self._time(list(self._timers), _LONG_ENOUGH, _FIRST_ROUNDS))
            waiting = (seconds_kept_waiting() - waited) / (time.perf_counter() - start)
            even = all(s.median <= _MOST_UNEVEN * min(s.samples) for s in timings[-1].values())
            brief = time.perf_counter() - start < 2 * _LONG_ENOUGH
            if not brief or (even and waiting <= _MOST_WAITING):
                break
        return min(timings, key=lambda each: sum(spread.median for spread in each.values()))

    def _time(self, numbers: list[int], budget: float, most_rounds: int) -> dict[int, Spread]:
        return time_interleaved(
            {number: self._timers[number].run for number in numbers},
            budget=budget,
            min_rounds=2,
            max_rounds=most_rounds,
            clock=operator.call,
            warm=not self._backend.asynchronous,  # each has just been verified
            before=self._evict if self._evict_bytes else None,
        )

    def _evict(self, number: int) -> None:
        """Candidates share no weights, so one eviction serves a run of each."""
        if evicts := number in self._since_eviction:
            self._since_eviction.clear()
        self._since_eviction.add(number)
        self._backend.prepare_caches(self._evict_bytes * evicts, self._timers[number])


def recall_timing(backend: Backend, *key: object) -> Any:
    """What `remember_timing` stored under the same key on the same set-up, or None."""
    stored = disk.read("timings", full_key(backend, key))
    return None if stored is None else json.loads(stored, object_hook=_decode)


def remember_timing(value: object, backend: Backend, *key: object) -> None:
    """`value` is JSON data that may hold candidates and choices."""
    disk.write("timings", full_key(backend, key), json.dumps(value, default=asdict).encode())


def _decode(fields: dict[str, Any]) -> object:
    if "failed_parity" in fields:
        return Candidate(**fields)
    return Choice(**fields) if "lossy" in fields else fields


def full_key(backend: Backend, key: object) -> str:
    return repr((backend.fingerprint(), _source_digest(), key))


@cache
def _source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
