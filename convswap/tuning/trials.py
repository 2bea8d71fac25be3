"""Verifies and times the ways to run one layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from convswap.codegen.memory import gather
from convswap.ir.plan import Candidate, Choice, Tiling
from convswap.ir.spec import ConvSpec
from convswap.ir.types import ValueType
from convswap.kernels import registry
from convswap.kernels.base import Step
from convswap.lowering.layers import density_class, density_of
from convswap.runtime.cuda_graph import without_launch_cost
from convswap.runtime.steps import NativeStep, step_for
from convswap.support.errors import InputError, ParityError
from convswap.support.timer import time_interleaved
from convswap.tuning.verification import Probe

_FIRST_ROUNDS, _FINAL_ROUNDS = 3, 9
_STILL_IN_THE_RACE = 1.3  # times the leader's first showing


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
    evict_bytes: int = 0,
    forced: str | None = None,
    budget: float = 0.0,
) -> list[Candidate]:
    """A candidate for every tiling of every proposal, timed unless it fails.

    `in_network` times each as it would run among neighbours of its own kind: in its own layout, and
    a generated kernel without the cost of a call. Before each run, `evict_bytes` of other memory
    pass through the cache, as the rest of a network's weights do. A `forced` failure is raised.
    """
    probe = Probe(spec, weight, bias)
    trials: list[Candidate] = []
    steps: dict[int, Step] = {}
    for name, options in proposals.items():
        choices = list(_choices(name, options, spec, density_class(density_of(weight))))
        if not choices:
            trials.append(Candidate(name, reason=registry.accepting(name, spec, options)[1]))
        for choice in choices:
            trial, step = verify(choice, spec, weight, bias, probe, forced=name == forced)
            if step is not None:
                steps[len(trials)] = step
            trials.append(trial)
    choices_by_number = {number: trials[number].choice for number in steps}
    race = _Race(spec, probe, steps, choices_by_number, in_network, evict_bytes)
    for number, seconds in race.run(budget).items():
        trials[number] = replace(trials[number], seconds=seconds)
    return trials


def verify(
    choice: Choice,
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    probe: Probe,
    *,
    forced: bool,
) -> tuple[Candidate, Step | None]:
    """Build `choice` and check it with its lossy options off. There is no step if it fails."""
    name = choice.implementation
    try:
        step = step_for(replace(choice, lossy={}), spec, weight, bias)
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


def wants_channels_last(choice: Choice | None) -> bool:
    return choice is not None and choice.tiling.get("layout") == "channels_last"


def _choices(name: str, options: Tiling, spec: ConvSpec, density: float) -> Iterator[Choice]:
    for method in registry.accepting(name, spec, options)[0]:
        lossy = {key: value for key, value in options.items() if key in method.lossy_options}
        exact = {key: value for key, value in options.items() if key not in lossy}
        seen = []
        for tiling in method.tilings(spec, density):
            if (merged := {**tiling, **exact}) not in seen:
                seen.append(merged)
                yield Choice(name, method.method, merged, lossy)


class _Race:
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
            else:
                tensors = channels_last() if wants_channels_last(choices[number]) else probe.inputs
                call = functools.partial(step)
            self._tensors[number], self._calls[number] = tensors, functools.partial(call, *tensors)
            if in_network:
                self._calls[number] = without_launch_cost(self._calls[number], spec.device)

    def run(self, budget: float) -> dict[int, float]:
        if not self._calls:
            return {}
        seconds = self._medians(list(self._calls), _FIRST_ROUNDS, 0.0)
        finalists = [
            number
            for number, own in seconds.items()
            if all(
                own <= _STILL_IN_THE_RACE * other
                for n, other in seconds.items()
                if self._teams[n] == self._teams[number]
            )
        ]
        if len(finalists) == 1 and not budget:
            return seconds
        final = self._medians(finalists, _FINAL_ROUNDS, budget)
        # The machine's speed drifts, so the others' times are moved along with the finalists'.
        drift = sum(final.values()) / sum(seconds[number] for number in finalists)
        return {number: final.get(number, own * drift) for number, own in seconds.items()}

    def _medians(self, numbers: list[int], rounds: int, budget: float) -> dict[int, float]:
        spreads = time_interleaved(
            {number: self._calls[number] for number in numbers},
            budget=budget,
            min_rounds=rounds,
            device=self._device,
            before=self._evict if self._evict_bytes else None,
            self_timed=self._self_timed,
        )
        return {number: spread.median for number, spread in spreads.items()}

    def _evict(self, number: int) -> None:
        ballast(self._evict_bytes).sum()
        for activations in self._tensors[number]:  # the layer before has only just written these
            activations.max() if activations.dtype == torch.uint8 else activations.sum()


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


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
