"""A cell is one measurement, or why there is none. Each has a share of the time and the memory."""

import contextlib
import itertools
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convswap.backends.cuda import uses_tf32
from convswap.benchmarks import DEFAULT_LIMIT
from convswap.support.comparing import TF32_EPSILON
from convswap.support.errors import ConvswapError, InputError, ParityError
from convswap.support.progress import Progress
from convswap.support.timer import Spread

Row = dict[str, Any]

_LONGEST_REASON = 300


def percent_of(progress: Progress, stage: str) -> Callable[[float], None]:
    """`progress` in the form that the timer takes."""
    return lambda share: progress(stage, int(100 * share), 100)


@contextmanager
def reason_into(row: Row) -> Iterator[None]:
    """Record any failure as the row's reason, so that the sweep goes on."""
    try:
        yield
    except Exception as error:
        row["reason"] = _describe(error)
        if isinstance(error, ParityError):
            row["passed"] = False


def _describe(error: Exception) -> str:
    message = " ".join(str(error).split())[:_LONGEST_REASON]
    if isinstance(error, ConvswapError):
        return message
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in message:
        return "too large for memory"
    return f"{type(error).__name__}: {message}"


def judge(row: Row, error: float, tolerance: float, lossy: bool = False) -> None:
    """Record a result's error, and raise if it is too large. A lossy result gets no verdict."""
    row |= {"max_error": error, "tolerance": tolerance}
    if lossy:
        return
    if not error <= tolerance:
        raise ParityError(f"wrong result: error {error:.1e}, above the tolerance {tolerance:.1e}")
    row["passed"] = True


def allowed_error(float32_tolerance: float, x: Tensor, eager_error: float) -> float:
    """Coarse arithmetic is held to twice what eager PyTorch loses in it."""
    if uses_tf32(x.dtype, x.device):  # which cuDNN leaves out on some layers
        float32_tolerance = max(float32_tolerance, TF32_EPSILON)
    return max(float32_tolerance, 2 * eager_error) if is_coarse(x) else float32_tolerance


def is_coarse(x: Tensor) -> bool:
    return x.dtype.itemsize < 4 or uses_tf32(x.dtype, x.device)


def quartiles(key: str, spread: Spread) -> Row:
    return {key: spread.median, f"{key}_low": spread.low, f"{key}_high": spread.high}


def timing_fields(seconds: Spread, baseline: Spread | None, batch: int) -> Row:
    fields = quartiles("seconds", seconds)
    fields |= {"rounds": len(seconds.samples), "samples_per_second": batch / seconds.median}
    return fields | (quartiles("speedup", seconds.speedup_over(baseline)) if baseline else {})


def labelled(name: str, options: Mapping[str, object]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in options.items())])


# Without a budget, a table takes at most the first, of which timing aims at the second.
DEFAULT_TIMING = 1.0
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
        return min(DEFAULT_TIMING, self._limit * _TUNING_SHARE / 4) / implementations

    def timing(self, round_seconds: float) -> tuple[float, int]:
        """The seconds to spend on timing, and the fewest rounds."""
        left = self.left
        seconds = max(left - round_seconds, 0)
        if self._budget is None:
            seconds = min(seconds, DEFAULT_TIMING)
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


def require_memory(needed: float, device: str) -> None:
    """Linux kills a process that takes too much instead of failing its allocation."""
    available = available_bytes(device)
    if needed > available:
        raise InputError(
            f"too large for memory: needs about {needed / 2**30:.1f} GiB, "
            f"and {available / 2**30:.1f} GiB are free"
        )


def available_bytes(device: str) -> float:
    if device.startswith("cuda"):
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    limits = [math.inf]
    with contextlib.suppress(OSError):
        found = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
        limits += [int(kibibytes) * 1024 for kibibytes in found]
    with contextlib.suppress(OSError, ValueError):  # a container with no limit says "max"
        group = Path("/sys/fs/cgroup")
        used = re.findall(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
        limits.append(int((group / "memory.max").read_text()) - sum(map(int, used)))
    return min(limits)


def peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most that `call` holds at once from PyTorch's allocator, its result included."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints as it starts
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        call()
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
