"""One convolution call while it is being planned: its proposals, trials and final account."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from convswap.backends.devices import backend_for
from convswap.backends.implementation import Routine, density_class, density_of
from convswap.ir.ops.conv import Conv
from convswap.ir.plan import PLAIN_TORCH, Candidate, Choice, LayerDecision, Tiling
from convswap.ir.precision import QUAD, in_quads
from convswap.ir.spec import ConvSpec
from convswap.runtime.verification import LayerCheck
from convswap.support.errors import ParityError
from convswap.tuning.rules import RuleSet
from convswap.tuning.timing import recall_timing, remember_timing
from convswap.tuning.trials import Tuner, best_per_implementation, verify

# An implementation must be faster by this much for each step of rank to beat a simpler one.
_TIE = 0.01


@dataclass(frozen=True)
class TuningSettings:
    rules: RuleSet
    force: str | None = None
    options: Mapping[str, Tiling] = field(default_factory=dict)
    evict_bytes: int = 0


class Layer:
    def __init__(self, conv: Conv, spec: ConvSpec, settings: TuningSettings) -> None:
        self.conv, self.spec, self._settings = conv, spec, settings
        self.backend = backend_for(spec.device)
        weight, _ = conv.weights()
        self.density = density_of(weight)
        self.trials: list[Candidate] = []
        self._built: dict[str, Routine] = {}
        self._propose()
        self._forced = self._required if self._required == settings.force else None
        zeros = [density_class(self.density)]
        if spec.operands == "int8" and zeros[0] < 1:
            zeros += map(density_class, _sparse_work(weight, self.backend.sparse_int8()[0] or QUAD))
        self.key = repr((spec, zeros, self._proposals, self._required, settings.evict_bytes))

    def _propose(self) -> None:
        proposal = self._settings.rules.propose(self.conv.name, self.spec, 1 - self.density)
        force, pinned = self._settings.force, proposal.pinned
        if not self.conv.convolves:  # they name ways to convolve
            force, pinned = (name if name == "torch" else None for name in (force, pinned))

        def options(name: str) -> Tiling:
            return {
                **proposal.implementations.get(name, {}),
                **self._settings.options.get(name, {}),
            }

        self._proposals = {name: options(name) for name in ("torch", *proposal.implementations)}
        self._untimed, self._note = dict(proposal.ruled_out), ""
        self._required: str | None = None
        wanted, why = force, "forced"
        if proposal.excluded:
            wanted, why = "torch", "excluded by a rule"
        elif force is None and pinned:
            wanted, why = pinned, "pinned by a rule"
        if wanted is not None:
            methods, refusal = self.backend.accepting(wanted, self.spec, options(wanted))
            if methods:
                self._required, self._note, self._untimed = wanted, why, {}
                self._proposals = {"torch": {}, wanted: options(wanted)}
            else:
                self._untimed[wanted], self._note = refusal, f"{wanted} declined: {refusal}"
        if self.spec.narrow:
            self._propose_narrow()

    def _propose_narrow(self) -> None:
        """Without AMX, torch is no rival on narrow operands. Dense kernels take any sparsity."""
        if self._required is None:
            for name in ("shift", "depthwise"):
                if not self._kernels_accept():
                    self._proposals.setdefault(name, {})
        libraries, _ = self.backend.accepting("torch", self.spec)
        if self._kernels_accept() and [each.method for each in libraries] == ["eager"]:
            del self._proposals["torch"]

    def _kernels_accept(self) -> bool:
        others = (each for each in self._proposals.items() if each[0] != "torch")
        return any(self.backend.accepting(name, self.spec, options)[0] for name, options in others)

    def recall(self) -> bool:
        """Take the trials of a layer like this one from the cache, if they are there."""
        self.trials = recall_timing(self.backend, self.key) or []
        return bool(self.trials)

    def tuner(self) -> Tuner:
        return Tuner(
            self.spec,
            self.conv.weights,
            self.density,
            self._proposals,
            evict_bytes=self._settings.evict_bytes,
            forced=self._forced,
        )

    def remember(self, trials: list[Candidate]) -> bool:
        """Whether they hold for other layers too: a failure may be down to these weights."""
        self.trials = trials
        if any(trial.failed_parity or trial.reason.startswith("failed") for trial in trials):
            return False
        remember_timing(trials, self.backend, self.key)
        return True

    def contenders(self) -> list[tuple[float, Choice]]:
        """What may be chosen, best first, with seconds that favour the simpler one in a tie."""
        timed = [(t.seconds, t.choice) for t in self.trials if t.choice and t.seconds is not None]
        allowed = [each for each in timed if each[1].implementation == self._required] or timed
        ranked = [(seconds * self.handicap(choice), choice) for seconds, choice in allowed]
        return sorted(ranked, key=lambda each: each[0]) or [(0.0, PLAIN_TORCH)]

    def handicap(self, choice: Choice) -> float:
        """A factor on its time, which favours the simpler implementation in a tie."""
        found = self.backend.find(choice)
        return (1 + _TIE * found.rank) * found.discount if found else 1

    def built(self, choice: Choice) -> Routine:
        if repr(choice) not in self._built:
            self.keep(choice, self.backend.build(choice, self.spec, *self.conv.weights()))
        return self._built[repr(choice)]

    def keep(self, choice: Choice, routine: Routine) -> None:
        self._built[repr(choice)] = routine

    def final_kernel(self, choice: Choice) -> Routine | None:
        """None unless `choice` is exact, generated code. The layer keeps nothing that it built."""
        built = None
        if self.backend.is_generated(choice) and not choice.lossy:
            with contextlib.suppress(Exception):  # `decide` meets it again, and reports it
                built = self.built(choice)
        self._built = {}
        return built

    def decide(self, choice: Choice, batch: int, exact: Routine | None) -> LayerDecision:
        """Check `choice` on this layer's own weights, which its timings may not have come from."""
        trials, reason = list(self.trials), ""
        if choice != PLAIN_TORCH:
            weight, bias = self.conv.weights()
            check = LayerCheck(self.spec, weight, bias)
            try:
                checked, step = verify(
                    choice, self.spec, weight, bias, check, forced=bool(self._forced), exact=exact
                )
            except ParityError as error:
                raise ParityError(f"{self.conv.name}: {error}") from None
            if step is None:
                trials = [t for t in trials if t.implementation != choice.implementation]
                trials.append(checked)
                reason = f"{choice.implementation} {checked.reason}"
                choice = PLAIN_TORCH
        scale = batch / self.spec.batch
        trials = [t if t.seconds is None else replace(t, seconds=t.seconds * scale) for t in trials]
        candidates = best_per_implementation(trials)
        tried = {candidate.implementation for candidate in candidates}
        candidates += [
            Candidate(n, reason=why) for n, why in self._untimed.items() if n not in tried
        ]
        return LayerDecision(
            name=self.conv.name,
            spec=replace(self.spec, batch=batch),
            sparsity=1 - self.density,
            choice=choice,
            seconds=next((trial.seconds for trial in trials if trial.choice == choice), None),
            reason=reason or self._reason(choice, candidates),
            candidates=tuple(candidates),
            weight_name=self.conv.weight_name,
            origin=self.conv.origin,
        )

    def _reason(self, choice: Choice, candidates: list[Candidate]) -> str:
        if choice.implementation == self._required:
            return self._note
        timed = [candidate for candidate in candidates if candidate.seconds is not None]
        if len(timed) <= 1:
            reason = "the only candidate"
        elif timed[0].choice == choice:
            reason = "fastest"
        else:
            reason = "fastest in place"
        failures = [f"{c.implementation} {c.reason}" for c in candidates if c.failed_parity]
        declined = [self._note] if self._required is None and self._note else []
        return "; ".join([reason, *failures, *declined])


def _sparse_work(weight: Tensor, span: int) -> tuple[float, float]:
    """The shares of the work that the two sparse int8 kernels do, which depend on where zeros lie.

    One skips empty blocks of four channels. The other follows the fullest row in each span.
    """
    kept = weight != 0
    blocks = in_quads(kept).any(2).sum() * QUAD
    fullest = in_quads(kept, span).sum(2).amax(0).sum() * len(weight)
    return int(blocks) / weight.numel(), int(fullest) / weight.numel()
