"""Where the optimised model's time goes: to generated code, or to which of PyTorch's operations."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.overrides import TorchFunctionMode

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.recorder import calling_module
from convswap.frontend.capture.state import trial
from convswap.frontend.module.wrapper import noting_runs
from convswap.report.data import TorchCost
from convswap.support.timer import native_stopwatch

# Inside a region they are the plan's choice, so their names would not be the user's own.
PLANNED = "layers planned for torch"
_MOST_CALLS = 7
_SECONDS = 0.2
_LEAST_SHARE, _LARGE_SHARE = 0.005, 0.1


class Profile(NamedTuple):
    native_share: float | None = None
    torch_costs: tuple[TorchCost, ...] = ()


class _OperationClock(TorchFunctionMode):
    def __init__(self, regions: Mapping[int, str]) -> None:
        super().__init__()
        self._regions = regions
        self.seconds: dict[str, float] = defaultdict(float)
        self.calls: Counter[str] = Counter()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        start = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        seconds = time.perf_counter() - start
        name = getattr(function, "__name__", "").strip("_")
        if name not in ("", "get", "data_ptr"):  # reading an attribute, such as `shape`
            name = calling_module(self._regions) or name
            self.seconds[name] += seconds
            self.calls[name] += 1
        return result


def profile(fast: nn.Module, example: Example) -> Profile:
    """`fast` has already run on `example`. Empty on a GPU, whose work the host cannot time."""
    if not example.image.is_cpu:
        return Profile()
    inputs = example.copy()
    call = partial(fast, *inputs.args, **inputs.kwargs)
    with trial(fast):
        # Watching operations slows a call, so the whole is timed without it.
        with noting_runs() as runs:
            total, native = _native_time(call)
        if 1 - native / total < _LEAST_SHARE:
            return Profile(native / total)
        # The less there is to divide, the less its noise matters.
        budget = _SECONDS * min((1 - native / total) / _LARGE_SHARE, 1)
        timed = [(total, native)]
        timed += [_native_time(call) for _ in _some_calls(budget - total)]
        totals, natives = zip(*timed, strict=True)
        regions = {id(run.node): PLANNED for run in runs}
        clocks = []
        for _ in _some_calls(budget):
            with _OperationClock(regions) as clock:
                call()
            clocks.append(clock)
    native_share = statistics.median(n / t for n, t in zip(natives, totals, strict=True))
    seconds = {name: statistics.median(c.seconds[name] for c in clocks) for name in clock.calls}
    # The machine may have slowed down in between.
    scale = min(1 / statistics.median(totals), (1 - native_share) / (sum(seconds.values()) or 1))
    costs = (TorchCost(name, clock.calls[name], scale * each) for name, each in seconds.items())
    largest = sorted((c for c in costs if c.share >= _LEAST_SHARE), key=lambda cost: -cost.share)
    return Profile(native_share, tuple(largest))


def _native_time(call: Callable[[], object]) -> tuple[float, float]:
    """One call's seconds, and those of them in generated code."""
    with native_stopwatch() as launches:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start, sum(launches)


def _some_calls(seconds: float) -> Iterator[int]:
    """One at least, if there is any time."""
    deadline = time.perf_counter() + seconds
    for number in range(_MOST_CALLS if seconds > 0 else 0):
        yield number
        if time.perf_counter() > deadline:
            return
