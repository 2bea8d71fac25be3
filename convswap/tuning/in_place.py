"""Settles close calls by running the whole region, where caches are as they will really be."""

import functools
import statistics
from collections.abc import Mapping, Sequence

import torch

from convswap.backends.executable import Executable
from convswap.backends.implementation import Routine
from convswap.ir.dataflow import Dataflow
from convswap.ir.plan import Choice, Schedule
from convswap.runtime.verification import random_tensor
from convswap.support.threads import usable_threads
from convswap.support.timer import time_interleaved
from convswap.tuning.layer import Layer

_CLOSE = 1.25
_CHALLENGERS = 2
_BUDGET = 0.75  # seconds for each comparison
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
# A run this long leaves nothing in the caches, and varies little.
_LONG_RUN = 0.02

Choices = dict[int, Choice]


class InPlaceTiming:
    def __init__(
        self,
        flow: Dataflow,
        layers: Mapping[int, Layer],
        operators: Mapping[int, Routine],
        channels_last: bool,
    ) -> None:
        first = next(iter(layers.values()))
        self._flow, self._layers, self._operators = flow, layers, operators
        self._backend, self._store = first.backend, first.backend.weight_store()
        self._in_cache = self._backend.micro_batch(flow)
        # A micro-batch or two for each thread shows as much as a larger batch would.
        self._batch = min(flow.batch, max(self._in_cache, 2) * max(torch.get_num_threads(), 2))
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        shapes = [(self._batch, *flow.types[v].shape) for v in range(flow.region.input_count)]
        maps = (random_tensor(shape, first.spec) for shape in shapes)
        self._inputs = [x.contiguous(memory_format=self._layout) for x in maps]

    def fastest(self, plans: Sequence[Choices]) -> tuple[Choices, Schedule]:
        """The best of `plans`, and the best way to take the batch through it."""
        backend, options = self._backend, []
        for choices in plans:
            generated = any(map(backend.is_generated, choices.values()))
            options += [(choices, s) for s in backend.schedules(self._flow, self._batch, generated)]
        if len(options) == 1:
            return options[0]
        executables = {id(choices): self._executable(choices) for choices in plans}
        calls = {
            number: functools.partial(self._run, executables[id(choices)], schedule)
            for number, (choices, schedule) in enumerate(options)
        }
        if warm := not backend.asynchronous:  # a plan's schedules then all run the same code
            for executable in executables.values():
                self._run(executable, Schedule())
        spreads = time_interleaved(
            calls,
            warm=warm,
            budget=_BUDGET,
            min_rounds=_FEWEST_ROUNDS,
            max_rounds=_MOST_ROUNDS,
            clock=backend.seconds,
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
        # One micro-batch shows each kernel's time as well as several would.
        threads = usable_threads() if schedule.per_thread else 1
        inputs = [x[: threads * (schedule.micro_batch or self._in_cache)] for x in self._inputs]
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
            return ratio * self._layers[value].handicap(variants[number][value])

        winners = {v: min(range(len(rivals[v])), key=functools.partial(score, v)) for v in choices}
        return {value: variants[number][value] for value, number in winners.items()}

    def _rivals(self, value: int, choice: Choice) -> list[Choice]:
        generated = self._backend.is_generated
        if not generated(choice):
            return [choice]
        native = [each for each in self._layers[value].contenders() if generated(each[1])]
        close = [
            rival
            for seconds, rival in native
            if seconds <= _CLOSE * native[0][0] and rival != choice
        ]
        return [choice, *close[:_CHALLENGERS]]

    def _executable(self, choices: Choices) -> Executable:
        convs = self._store.place({v: self._layers[v].built(each) for v, each in choices.items()})
        for value, placed in convs.items():  # which frees the copy that was not placed
            self._layers[value].keep(choices[value], placed)
        return self._backend.lower(self._flow, {**convs, **self._operators}, self._store)

    def _run(self, executable: Executable, schedule: Schedule) -> None:
        for output in executable(self._inputs, schedule):
            output.contiguous(memory_format=self._layout)
