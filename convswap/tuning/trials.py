"""Verifies and times the ways to run one layer, or one other operation."""

from __future__ import annotations

import contextlib
import operator
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from convswap.backends.base import Backend, Compiler
from convswap.backends.devices import backend_for
from convswap.backends.implementation import Implementation, Routine, density_class, density_of
from convswap.ir.dataflow import Dataflow
from convswap.ir.ops.base import Weights
from convswap.ir.plan import TORCH, Candidate, Choice, Tiling
from convswap.ir.spec import ConvSpec
from convswap.runtime.verification import LayerCheck, operation_is_right, sample_maps
from convswap.support.errors import InputError, ParityError
from convswap.support.timer import time_interleaved
from convswap.tuning.timing import Stopwatch, recall_timing, remember_timing

OUT_OF_TIME = "there was no time to try it"
# A leader that slows down by more than this was stalled, and its rivals may not have been.
_MOST_DRIFT = 1.5


def run_trials(
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    proposals: Mapping[str, Tiling],
    *,
    in_network: bool = True,
    budget: float = 0.0,
    deadline: float | None = None,
) -> list[Candidate]:
    """A candidate for every tiling of every proposal, timed unless it fails.

    Once one has a time, those that would end after `deadline`, on `time.perf_counter`, are left.
    """
    density = density_of(weight)
    tuner = Tuner(spec, lambda: (weight, bias), density, proposals, in_network=in_network)
    entries = tuner.untried if deadline is None else _best_guesses_first(tuner)[:1]
    while entries:
        start = time.perf_counter()
        with tuner.backend.compiler() as pool:
            tuner.enter(entries, pool)
            pool.finish()
        tuner.judge(0.0 if tuner.untried else budget)
        now, count = time.perf_counter(), 1
        if deadline is not None and any(trial.seconds for trial in tuner.trials):
            # The leader runs again, and another method may be far slower than those so far.
            count = int((deadline - now) * len(entries) / (2 * (now - start))) - 1
        entries = _best_guesses_first(tuner)[: max(count, 0)]
    left = (Candidate(c.implementation, c, reason=OUT_OF_TIME) for c in tuner.untried)
    return [*tuner.trials, *left]


def _best_guesses_first(tuner: Tuner) -> list[Choice]:
    places: Counter[tuple[str, str]] = Counter()

    def place(choice: Choice) -> tuple[int, bool]:
        places[choice.implementation, choice.method] += 1
        return places[choice.implementation, choice.method], not tuner.backend.is_generated(choice)

    return sorted(tuner.untried, key=place)


class Tuner:
    """The trials of one layer, in as many rounds as its caller wants.

    `in_network` times each as it would run among neighbours of its own kind: in its own layout, and
    a generated kernel without the cost of a call. Between runs, `evict_bytes` of other memory pass
    through the cache, as the rest of a network's weights do. A `forced` failure is raised.
    """

    def __init__(
        self,
        spec: ConvSpec,
        weights: Weights,
        density: float,
        proposals: Mapping[str, Tiling],
        *,
        in_network: bool = True,
        evict_bytes: int = 0,
        forced: str | None = None,
    ) -> None:
        self.spec, self.density, self._weights = spec, density, weights
        self._in_network, self._evict_bytes, self._forced = in_network, evict_bytes, forced
        self.backend = backend_for(spec.device)
        self.trials: list[Candidate] = []
        self.untried: list[Choice] = []  # each method's best guess first
        self._entered: list[tuple[Choice, Routine | None]] = []
        for name, options in proposals.items():
            methods, refusal = self.backend.accepting(name, spec, options)
            if not methods:
                self.trials.append(Candidate(name, reason=refusal))
            self.untried += _choices(methods, options, spec, density_class(density))

    def enter(self, choices: Sequence[Choice], pool: Compiler) -> None:
        """Pack the generated kernels among `choices`, and start compiling them."""
        leader = self.native_leader()
        self.untried = [choice for choice in self.untried if choice not in choices]
        self._constants = self._weights()
        # An earlier leader runs again, which puts both rounds on one scale.
        for choice in (*choices, *([leader.choice] if leader and leader.choice else [])):
            step = None
            if self.backend.is_generated(choice):
                with contextlib.suppress(Exception):  # `verify` meets it again, and reports it
                    step = self.backend.build(
                        replace(choice, lossy={}), self.spec, *self._constants
                    )
                    pool.submit(step)
            self._entered.append((choice, step))

    def judge(self, budget: float = 0.0) -> None:
        """Verify and time what was entered."""
        entered, self._entered = self._entered, []
        (weight, bias), leader = self._constants, self.native_leader()
        del self._constants
        check = LayerCheck(self.spec, weight, bias)
        entries: list[Candidate] = []
        right: dict[int, tuple[Choice, Routine]] = {}
        for choice, packed in entered:
            forced = choice.implementation == self._forced
            # One step must not find its weights in the cache because another has just run.
            own = weight.clone() if packed is None and self._evict_bytes else weight
            trial, step = verify(choice, self.spec, own, bias, check, forced=forced, exact=packed)
            if step is not None:
                right[len(entries)] = choice, step
            entries.append(trial)
        stopwatch = Stopwatch(
            self.backend, check.inputs, right, self._in_network, self._evict_bytes
        )
        seconds, scale = stopwatch.run(budget), 1.0
        if leader and leader.seconds:
            entries.pop()
            again = seconds.pop(len(entries), 0) or leader.seconds
            scale = max(leader.seconds / again, 1 / _MOST_DRIFT)
        for number, own_seconds in seconds.items():
            entries[number] = replace(entries[number], seconds=own_seconds * scale)
        self.trials += entries

    def native_leader(self) -> Candidate | None:
        timed = [
            t for t in self.trials if t.seconds and t.choice and self.backend.is_generated(t.choice)
        ]
        return min(timed, key=lambda trial: trial.seconds or 0, default=None)


def verify(
    choice: Choice,
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    check: LayerCheck,
    *,
    forced: bool,
    exact: Routine | None = None,
) -> tuple[Candidate, Routine | None]:
    """Check `choice` with its lossy options off. `exact` is that form, if it is already built.

    There is no step if it fails.
    """
    name, backend = choice.implementation, backend_for(spec.device)
    try:
        step = exact or backend.build(replace(choice, lossy={}), spec, weight, bias)
        error = check.error(step)
        if choice.lossy:
            step = backend.build(choice, spec, weight, bias)
    except (InputError, MemoryError, torch.OutOfMemoryError) as refusal:
        return Candidate(name, choice, reason=_first_line(refusal)), None
    except Exception as failure:  # such as a compiler's, which cannot be listed
        if forced:
            raise
        return Candidate(name, choice, reason=f"failed: {_first_line(failure)}"), None
    if error <= check.tolerance:
        return Candidate(name, choice, error=error), step
    reason = f"failed parity: error {error:.1e}, tolerance {check.tolerance:.1e}"
    if forced:
        raise ParityError(f"{name} ({choice.method}) {reason}")
    return Candidate(name, choice, error=error, reason=reason, failed_parity=True), None


def best_per_implementation(trials: Iterable[Candidate]) -> list[Candidate]:
    """Fastest first. An implementation with no time is shown by its most telling failure."""
    best: dict[str, Candidate] = {}
    for trial in sorted(trials, key=lambda t: (t.seconds is None, t.seconds, not t.failed_parity)):
        best.setdefault(trial.implementation, trial)
    return list(best.values())


def _choices(
    methods: Sequence[Implementation], options: Tiling, spec: ConvSpec, density: float
) -> Iterator[Choice]:
    for method in methods:
        lossy = {key: value for key, value in options.items() if key in method.lossy_options}
        exact = {key: value for key, value in options.items() if key not in lossy}
        seen = []
        for tiling in method.tilings(spec, density):
            if (merged := {**tiling, **exact}) not in seen:
                seen.append(merged)
                yield Choice(method.name, method.method, merged, lossy)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def choose_kernels(backend: Backend, flow: Dataflow) -> tuple[dict[int, str], dict[int, Routine]]:
    """Each operation's best kernel by name, and those that are not torch's, built.

    A wrong kernel is warned of.
    """
    names, routines = {}, {}
    for value in flow.operations:
        if not (builders := backend.operator_kernels(flow, value)):
            continue
        built = {name: build() for name, build in builders.items()}
        right = {
            n: r for n, r in built.items() if operation_is_right(flow, value, r, backend.device)
        }
        names[value] = _fastest(backend, flow, value, right)
        if names[value] != TORCH:
            routines[value] = right[names[value]]
    return names, routines


def _fastest(backend: Backend, flow: Dataflow, value: int, kernels: Mapping[str, Routine]) -> str:
    operation, types = flow.operations[value], [*flow.input_types(value), flow.types[value]]
    rivals = dict(kernels)
    # Among narrow layers, torch would have to convert the maps both ways.
    # In a tie torch may choose otherwise than the kernel that an export has.
    if not (kernels and (operation.discrete or any(type_.channels_last for type_ in types))):
        rivals[TORCH] = operation
    if len(rivals) == 1:
        return next(iter(rivals))
    key = (replace(operation, inputs=()), types, flow.dtype, list(rivals))
    if (name := recall_timing(backend, *key)) is None:
        maps = [x.to(backend.device, flow.dtype) for x in sample_maps(types[:-1])]
        calls = {name: backend.timer(routine, maps, {}).run for name, routine in rivals.items()}
        spreads = time_interleaved(calls, budget=0, min_rounds=3, clock=operator.call)
        seconds = {name: min(spread.samples) for name, spread in spreads.items()}
        if TORCH in seconds:
            seconds[TORCH] = backend.torch_in_place(seconds[TORCH])
        remember_timing(name := min(seconds, key=seconds.__getitem__), backend, *key)
    return name
