"""Times the steps of one layer against each other."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from convswap.codegen.memory import gather
from convswap.codegen.target import Target, host_target
from convswap.ir.plan import Choice
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.kernels.base import Step
from convswap.runtime.cuda_graph import without_launch_cost
from convswap.runtime.steps import LibraryStep, NativeStep
from convswap.runtime.verification import Probe
from convswap.support.threads import seconds_kept_waiting
from convswap.support.timer import Spread, time_interleaved
from convswap.tuning.peak import peak_probe

_FIRST_ROUNDS, _FURTHER_ROUNDS, _MOST_ROUNDS = 3, 6, 200
# Long runs vary less, so rounds stop early once they have taken this many seconds.
_LONG_ENOUGH = 0.2
_STILL_IN_THE_RACE = 1.3  # times the leader's first showing
# Signs of a stall: a share of the time spent waiting for a processor, or uneven runs.
_MOST_WAITING, _MOST_UNEVEN = 0.2, 2.0
_SHOWINGS = 3
_WARM_UP_REPEATS = 50_000  # about 0.1 ms


def wants_channels_last(choice: Choice | None) -> bool:
    return choice is not None and choice.tiling.get("layout") == "channels_last"


class Race:
    """Everything runs a few rounds, and those that are still close run more."""

    def __init__(
        self,
        spec: ConvSpec,
        probe: Probe,
        steps: Mapping[int, Step],
        choices: Mapping[int, Choice | None],
        in_network: bool,
        evict_bytes: int,
    ) -> None:
        self._device, self._evict_bytes = spec.device, evict_bytes
        self._since_eviction = set(steps)
        self._calls: dict[int, Callable[[], object]] = {}
        self._tensors: dict[int, list[Tensor]] = {}
        self._self_timed = {n for n, s in steps.items() if in_network and isinstance(s, NativeStep)}
        # Nothing is close to an implementation's best unless it is that implementation's too.
        self._teams = {
            n: None if in_network or c is None else c.implementation for n, c in choices.items()
        }

        @functools.cache
        def channels_last() -> list[Tensor]:
            return [x.contiguous(memory_format=torch.channels_last) for x in probe.inputs]

        @functools.cache
        def in_arena(types: tuple[ValueType, ...]) -> list[Tensor]:
            return arena_buffers(types, [*probe.inputs, probe.inputs[0].new_zeros(spec.out_shape)])

        call: Callable[..., object]
        for number, step in steps.items():
            if not in_network:
                tensors, call = probe.inputs, functools.partial(_as_nchw, step)
            elif isinstance(step, NativeStep):
                tensors, call = (
                    in_arena(step.kernel.tensors),
                    functools.partial(native_seconds, step),
                )
            elif isinstance(step, LibraryStep):
                tensors, call = in_arena(step.types)[:-1], step.on_stored
            else:
                tensors = channels_last() if wants_channels_last(choices[number]) else probe.inputs
                call = functools.partial(step)
            self._tensors[number], self._calls[number] = tensors, functools.partial(call, *tensors)
            if in_network:
                self._calls[number] = without_launch_cost(self._calls[number], spec.device)

    def run(self, budget: float) -> dict[int, float]:
        if not self._calls:
            return {}
        first = self._first_showing()
        seconds = {number: spread.median for number, spread in first.items()}
        finalists = [
            number
            for number, own in seconds.items()
            if all(
                own <= _STILL_IN_THE_RACE * other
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

    def _first_showing(self) -> dict[int, Spread]:
        """It is so short that one stall can cover it, and then it is repeated."""
        showings = []
        for _ in range(_SHOWINGS):
            start, waited = time.perf_counter(), seconds_kept_waiting()
            showings.append(self._time(list(self._calls), _LONG_ENOUGH, _FIRST_ROUNDS))
            waiting = (seconds_kept_waiting() - waited) / (time.perf_counter() - start)
            even = all(s.median <= _MOST_UNEVEN * min(s.samples) for s in showings[-1].values())
            brief = time.perf_counter() - start < 2 * _LONG_ENOUGH
            if not brief or (even and waiting <= _MOST_WAITING):
                break
        return min(showings, key=lambda each: sum(spread.median for spread in each.values()))

    def _time(self, numbers: list[int], budget: float, most_rounds: int) -> dict[int, Spread]:
        return time_interleaved(
            {number: self._calls[number] for number in numbers},
            budget=budget,
            min_rounds=2,
            max_rounds=most_rounds,
            device=self._device,
            warm=self._device == "cpu",  # each has just been verified
            before=self._evict if self._evict_bytes else None,
            self_timed=self._self_timed,
        )

    def _evict(self, number: int) -> None:
        """Steps share no weights, so one eviction serves a run of each."""
        if number in self._since_eviction:
            ballast(self._evict_bytes).sum()
            self._since_eviction.clear()
        self._since_eviction.add(number)
        for activations in self._tensors[number]:  # the layer before has only just written these
            activations.max() if activations.dtype == torch.uint8 else activations.sum()
        _warm_up(host_target())()


@functools.cache
def _warm_up(target: Target) -> Callable[[], object]:
    """After a pause, Intel's cores run wide products at a fraction of their speed for a while."""
    return peak_probe(_WARM_UP_REPEATS, target)[0]


@functools.lru_cache(maxsize=1)
def ballast(size: int) -> Tensor:
    return torch.ones(size // 4, dtype=torch.float32, device="cpu")


def _as_nchw(step: Step, *inputs: Tensor) -> Tensor:
    return step(*inputs).contiguous()


def arena_buffers(types: Sequence[ValueType], maps: Sequence[Tensor]) -> list[Tensor]:
    """`maps` as a kernel meets them in a program: stored by their types, and aligned."""
    stored = [type_.encode(x).contiguous() for type_, x in zip(types, maps, strict=True)]
    copies = gather([x.flatten().view(torch.uint8).numpy() for x in stored])
    pairs = zip(copies, stored, strict=True)
    return [torch.from_numpy(copy).view(x.dtype).view(x.shape) for copy, x in pairs]


def native_seconds(step: NativeStep, *tensors: Tensor) -> float:
    return step.program.profile(tensors)[0]
