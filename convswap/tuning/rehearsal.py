"""Settles close calls by running the whole region, where caches are as they will really be."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Mapping, Sequence

import torch

from convswap.codegen.kernel import PackedKernel
from convswap.codegen.target import host_target
from convswap.ir.plan import Choice
from convswap.lowering.dataflow import Dataflow
from convswap.lowering.liveness import images_in_cache
from convswap.runtime.constants import ConstantStore
from convswap.runtime.executable import Executable, Schedule
from convswap.runtime.verification import random_tensor
from convswap.support import gpu
from convswap.support.timer import time_interleaved
from convswap.tuning.layer import Layer, handicap
from convswap.tuning.layouts import Kind, kind_of

_CLOSE = 1.25
_CHALLENGERS = 2
_BUDGET = 0.75  # seconds for each comparison
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
# A run this long leaves nothing in the caches, and varies little.
_LONG_RUN = 0.02

Choices = dict[int, Choice]


class Rehearsal:
    def __init__(self, flow: Dataflow, layers: Mapping[int, Layer], outside: Kind) -> None:
        self._flow, self._layers, self._store = flow, layers, ConstantStore()
        spec = next(iter(layers.values())).spec
        self._device, self._in_cache = spec.device, images_in_cache(flow, host_target())
        # A pass or two for each thread shows as much as a larger batch would.
        self._batch = flow.batch
        if spec.device == "cpu":
            passes = max(torch.get_num_threads(), 2)
            self._batch = min(self._batch, max(self._in_cache, 2) * passes)
        self._layout = (
            torch.channels_last if outside is Kind.CHANNELS_LAST else torch.contiguous_format
        )
        self._inputs = [
            random_tensor((self._batch, *flow.types[value].shape), spec).contiguous(
                memory_format=self._layout
            )
            for value in range(flow.region.input_count)
        ]

    def fastest(self, plans: Sequence[Choices]) -> tuple[Choices, Schedule]:
        """The best of `plans`, and the best way to take the batch through it."""
        options = []
        for choices in plans:
            has_stretch = any(kind_of(choice) is Kind.NATIVE for choice in choices.values())
            options += [
                (choices, each) for each in (self._schedules() if has_stretch else [Schedule()])
            ]
            if gpu.can_capture(self._device):
                options.append((choices, Schedule(cuda_graph=True)))
        if len(options) == 1:
            return options[0]
        executables = {id(choices): self._executable(choices) for choices in plans}
        calls = {
            number: functools.partial(self._run, executables[id(choices)], schedule)
            for number, (choices, schedule) in enumerate(options)
        }
        if on_cpu := self._device == "cpu":  # where a plan's schedules all run the same code
            for executable in executables.values():
                self._run(executable, Schedule())
        spreads = time_interleaved(
            calls,
            warm=on_cpu,
            budget=_BUDGET,
            min_rounds=_FEWEST_ROUNDS,
            max_rounds=_MOST_ROUNDS,
            device=self._device,
        )
        return options[max(spreads, key=lambda n: spreads[n].speedup_over(spreads[0]).median)]

    def refine(self, choices: Choices, schedule: Schedule) -> Choices:
        """Try each generated kernel's closest rivals in its place."""
        rivals = {value: self._rivals(value, choice) for value, choice in choices.items()}
        variants = [
            {value: ranked[min(place, len(ranked) - 1)] for value, ranked in rivals.items()}
            for place in range(max(map(len, rivals.values())))
        ]
        if len(variants) == 1:
            return choices
        # One pass shows each kernel's time as well as several would.
        threads = host_target().threads if schedule.pass_per_thread else 1
        inputs = [x[: threads * (schedule.images_per_pass or self._in_cache)] for x in self._inputs]
        profiles: list[list[dict[int, float]]] = [[] for _ in variants]

        def record(number: int, executable: Executable) -> None:
            profiles[number].append(executable.profile(inputs, schedule))

        calls = {
            n: functools.partial(record, n, self._executable(v)) for n, v in enumerate(variants)
        }
        # The lead-in brings back whatever part of a small network would have stayed in cache.
        calls[0]()
        lead_in = int(sum(profiles[0].pop().values()) < _LONG_RUN)
        time_interleaved(
            calls,
            budget=_BUDGET,
            min_rounds=_FEWEST_ROUNDS,
            max_rounds=_MOST_ROUNDS,
            lead_in=lead_in,
            warm=True,
        )
        timed = [runs[lead_in :: lead_in + 1] for runs in profiles]

        def score(value: int, number: int) -> float:
            pairs = zip(timed[number], timed[0], strict=True)
            ratio = statistics.median(run[value] / max(first[value], 1e-9) for run, first in pairs)
            return ratio * handicap(variants[number][value])

        winners = {v: min(range(len(rivals[v])), key=functools.partial(score, v)) for v in choices}
        return {value: variants[number][value] for value, number in winners.items()}

    def _rivals(self, value: int, choice: Choice) -> list[Choice]:
        if kind_of(choice) is not Kind.NATIVE:
            return [choice]
        native = [
            each for each in self._layers[value].contenders() if kind_of(each[1]) is Kind.NATIVE
        ]
        close = [
            rival
            for seconds, rival in native
            if seconds <= _CLOSE * native[0][0] and rival != choice
        ]
        return [choice, *close[:_CHALLENGERS]]

    def _schedules(self) -> list[Schedule]:
        threads, schedules = host_target().threads, [Schedule()]
        if self._batch >= threads > 1:
            sizes = {max(self._in_cache // threads, 1), self._in_cache}
            schedules += [
                Schedule(n, True) for n in sorted(sizes) if n == 1 or n * threads <= 2 * self._batch
            ]
        if min(self._batch, self._in_cache) > 1:  # others may be using the shared cache too
            schedules.append(Schedule(min(self._batch, self._in_cache) // 2))
        if self._batch > self._in_cache:
            schedules.append(Schedule(2 * self._in_cache))
        return schedules

    def _executable(self, choices: Choices) -> Executable:
        convs = {value: self._layers[value].built(choice) for value, choice in choices.items()}
        kernels = {value: each for value, each in convs.items() if isinstance(each, PackedKernel)}
        for value, placed in self._store.place_kernels(kernels).items():
            convs[value] = placed  # and the unplaced copy is freed
            self._layers[value].keep(choices[value], placed)
        return Executable(self._flow, convs, host_target(), store=self._store)

    def _run(self, executable: Executable, schedule: Schedule) -> None:
        for output in executable(self._inputs, schedule):
            output.contiguous(memory_format=self._layout)
