"""Verifies and times the ways to run one layer."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from convswap.codegen.workers import CompilerPool
from convswap.ir.plan import Candidate, Choice, Tiling
from convswap.ir.spec import ConvSpec
from convswap.kernels import registry
from convswap.kernels.base import Step
from convswap.lowering.layers import density_class, density_of
from convswap.ops.base import Weights
from convswap.runtime.steps import NativeStep, step_for
from convswap.runtime.verification import Probe
from convswap.support.errors import InputError, ParityError
from convswap.support.threads import usable_threads
from convswap.tuning.layouts import Kind, kind_of
from convswap.tuning.race import Race

OUT_OF_TIME = "there was no time to try it"
# A leader that slows down by more than this was stalled, and its rivals may not have been.
_MOST_DRIFT = 1.5


def try_implementations(
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    names: Iterable[str],
    *,
    options: Mapping[str, Tiling] | None = None,
    budget: float = 0.0,
) -> list[Candidate]:
    """Each implementation's best tiling as a call of its own, with NCHW tensors in and out."""
    proposals = {name: (options or {}).get(name, {}) for name in names}
    with torch.no_grad():
        trials = run_trials(spec, weight, bias, proposals, in_network=False, budget=budget)
    return best_per_implementation(trials)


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
    contest = Contest(spec, lambda: (weight, bias), density, proposals, in_network=in_network)
    heat = contest.untried if deadline is None else _best_guesses_first(contest.untried)[:1]
    while heat:
        start = time.perf_counter()
        with CompilerPool(usable_threads()) as pool:
            contest.enter(heat, pool)
            pool.finish()
        contest.judge(0.0 if contest.untried else budget)
        now, count = time.perf_counter(), 1
        if deadline is not None and any(trial.seconds for trial in contest.trials):
            # The leader runs again, and another method may be far slower than those so far.
            count = int((deadline - now) * len(heat) / (2 * (now - start))) - 1
        heat = _best_guesses_first(contest.untried)[: max(count, 0)]
    left = (Candidate(c.implementation, c, reason=OUT_OF_TIME) for c in contest.untried)
    return [*contest.trials, *left]


def _best_guesses_first(choices: Sequence[Choice]) -> list[Choice]:
    places: Counter[tuple[str, str]] = Counter()

    def place(choice: Choice) -> tuple[int, bool]:
        places[choice.implementation, choice.method] += 1
        return places[choice.implementation, choice.method], kind_of(choice) is not Kind.NATIVE

    return sorted(choices, key=place)


class Contest:
    """The trials of one layer, in as many heats as its caller wants.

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
        self.trials: list[Candidate] = []
        self.untried: list[Choice] = []  # each method's best guess first
        self._entered: list[tuple[Choice, Step | None]] = []
        for name, options in proposals.items():
            choices = list(_choices(name, options, spec, density_class(density)))
            if not choices:
                self.trials.append(
                    Candidate(name, reason=registry.accepting(name, spec, options)[1])
                )
            self.untried += choices

    def enter(self, choices: Sequence[Choice], pool: CompilerPool) -> None:
        """Pack the next heat's generated kernels, and start compiling them."""
        leader = self.native_leader()
        self.untried = [choice for choice in self.untried if choice not in choices]
        self._constants = self._weights()
        # An earlier leader runs again, which puts both heats on one scale.
        for choice in (*choices, *([leader.choice] if leader and leader.choice else [])):
            step = None
            if kind_of(choice) is Kind.NATIVE:
                with contextlib.suppress(Exception):  # `verify` meets it again, and reports it
                    step = step_for(replace(choice, lossy={}), self.spec, *self._constants)
            if isinstance(step, NativeStep):
                pool.submit(step.kernel.source, step.kernel.target)
            self._entered.append((choice, step))

    def judge(self, budget: float = 0.0) -> None:
        """Verify and time what was entered."""
        entered, self._entered = self._entered, []
        (weight, bias), leader = self._constants, self.native_leader()
        del self._constants
        probe = Probe(self.spec, weight, bias)
        heat: list[Candidate] = []
        steps: dict[int, Step] = {}
        for choice, packed in entered:
            forced = choice.implementation == self._forced
            # One step must not find its weights in the cache because another has just run.
            own = weight.clone() if packed is None and self._evict_bytes else weight
            trial, step = verify(choice, self.spec, own, bias, probe, forced=forced, exact=packed)
            if step is not None:
                steps[len(heat)] = step
            heat.append(trial)
        choices = {number: heat[number].choice for number in steps}
        race = Race(self.spec, probe, steps, choices, self._in_network, self._evict_bytes)
        seconds, scale = race.run(budget), 1.0
        if leader and leader.seconds:
            heat.pop()
            again = seconds.pop(len(heat), 0) or leader.seconds
            scale = max(leader.seconds / again, 1 / _MOST_DRIFT)
        for number, own_seconds in seconds.items():
            heat[number] = replace(heat[number], seconds=own_seconds * scale)
        self.trials += heat

    def native_leader(self) -> Candidate | None:
        timed = [
            t for t in self.trials if t.seconds and t.choice and kind_of(t.choice) is Kind.NATIVE
        ]
        return min(timed, key=lambda trial: trial.seconds or 0, default=None)


def verify(
    choice: Choice,
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    probe: Probe,
    *,
    forced: bool,
    exact: Step | None = None,
) -> tuple[Candidate, Step | None]:
    """Check `choice` with its lossy options off. `exact` is that form, if it is already built.

    There is no step if it fails.
    """
    name = choice.implementation
    try:
        step = exact or step_for(replace(choice, lossy={}), spec, weight, bias)
        error = probe.error(step)
        if choice.lossy:
            step = step_for(choice, spec, weight, bias)
    except (InputError, MemoryError, torch.OutOfMemoryError) as refusal:
        return Candidate(name, choice, reason=_first_line(refusal)), None
    except Exception as failure:  # such as a compiler's, which cannot be listed
        if forced:
            raise
        return Candidate(name, choice, reason=f"failed: {_first_line(failure)}"), None
    if error <= probe.tolerance:
        return Candidate(name, choice, error=error), step
    reason = f"failed parity: error {error:.1e}, tolerance {probe.tolerance:.1e}"
    if forced:
        raise ParityError(f"{name} ({choice.method}) {reason}")
    return Candidate(name, choice, error=error, reason=reason, failed_parity=True), None


def best_per_implementation(trials: Iterable[Candidate]) -> list[Candidate]:
    """Fastest first. An implementation with no time is shown by its most telling failure."""
    best: dict[str, Candidate] = {}
    for trial in sorted(trials, key=lambda t: (t.seconds is None, t.seconds, not t.failed_parity)):
        best.setdefault(trial.implementation, trial)
    return list(best.values())


def _choices(name: str, options: Tiling, spec: ConvSpec, density: float) -> Iterator[Choice]:
    for method in registry.accepting(name, spec, options)[0]:
        lossy = {key: value for key, value in options.items() if key in method.lossy_options}
        exact = {key: value for key, value in options.items() if key not in lossy}
        seen = []
        for tiling in method.tilings(spec, density):
            if (merged := {**tiling, **exact}) not in seen:
                seen.append(merged)
                yield Choice(name, method.method, merged, lossy)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
