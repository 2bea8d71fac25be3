"""The report as plain data. Times are seconds for one call on the whole batch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from convswap.report.steps import (
    FFT,
    Alternative,
    LossyStep,
    PruningSummary,
    QuantizationSummary,
    pruning_steps,
)
from convswap.support.codec import decode, encode
from convswap.support.errors import InputError
from convswap.support.text import counted

if TYPE_CHECKING:
    from convswap.ir.plan import Candidate, LayerDecision
    from convswap.support.timer import Spread

REPORT_VERSION = 1
Settings = dict[str, int | float | str | bool]
# Quartiles further apart than this share of their median mark a machine as noisy, and so does
# waiting for a processor for this share of the time.
_STEADY = 0.1


@dataclass(frozen=True)
class Measurement:
    """A median between its first and third quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, spread: Spread) -> Measurement:
        return cls(spread.median, spread.low, spread.high)

    @property
    def variation(self) -> float:
        return (self.high - self.low) / self.median if self.median else 0.0


@dataclass(frozen=True)
class Timing:
    """The whole model, timed in turns with its baselines."""

    batch: int
    rounds: int
    eager: Measurement
    optimized: Measurement
    speedup: Measurement  # over eager, round by round
    folded: Measurement | None = None  # BatchNorm folded, channels_last
    speedup_over_folded: Measurement | None = None
    waiting: float = 0.0  # the share of the measurement spent waiting for a free processor

    @classmethod
    def of(cls, batch: int, eager: Spread, optimized: Spread, folded: Spread | None) -> Timing:
        return cls(
            batch=batch,
            rounds=len(eager.samples),
            eager=Measurement.of(eager),
            optimized=Measurement.of(optimized),
            speedup=Measurement.of(optimized.speedup_over(eager)),
            folded=Measurement.of(folded) if folded else None,
            speedup_over_folded=Measurement.of(optimized.speedup_over(folded)) if folded else None,
        )

    @property
    def variation(self) -> float:
        return max(each.variation for each in (self.eager, self.optimized, self.speedup))

    @property
    def busy(self) -> bool:
        return self.waiting > _STEADY

    @property
    def noisy(self) -> bool:
        return self.busy or self.variation > _STEADY


@dataclass(frozen=True)
class Parity:
    """The result against the model that was optimised (after any pruning and quantising)."""

    passed: bool
    max_error: float  # relative to each output's own scale
    tolerance: float
    mean_relative_error: float | None = None  # the customary mean of |a - b| / |b + 1|
    inputs: int = 1  # how many different inputs were compared
    note: str = ""


@dataclass(frozen=True)
class LossyError:
    """What lossy FFT options change in the outputs. Parity is checked with them off."""

    max_error: float
    mean_relative_error: float | None = None


@dataclass(frozen=True)
class CandidateRow:
    """One implementation on one layer: its best time, or the reason why it has none."""

    implementation: str
    method: str = ""
    seconds: float | None = None
    error: float | None = None
    reason: str = ""
    failed_parity: bool = False

    @classmethod
    def of(cls, candidate: Candidate) -> CandidateRow:
        return cls(
            implementation=candidate.implementation,
            method=candidate.choice.method if candidate.choice else "",
            seconds=candidate.seconds,
            error=candidate.error,
            reason=candidate.reason,
            failed_parity=candidate.failed_parity,
        )


@dataclass(frozen=True)
class LayerRow:
    """One call of a convolution, or of a linear layer on each pixel or token."""

    name: str
    implementation: str
    sparsity: float
    reason: str
    candidates: tuple[CandidateRow, ...] = ()
    seconds: float | None = None
    method: str = ""
    tiling: Settings = field(default_factory=dict)
    lossy: Settings = field(default_factory=dict)
    input_shape: tuple[int, int, int, int] = (0, 0, 0, 0)
    output_shape: tuple[int, int, int, int] = (0, 0, 0, 0)
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    residual: bool = False
    activation: str = "identity"
    precision: str = ""  # of its products; empty means the model's dtype
    operation: str = "conv2d"  # the function that the model calls
    wide_torch_seconds: float | None = None  # for a narrow layer, PyTorch's time before rounding

    @classmethod
    def of(cls, decision: LayerDecision) -> LayerRow:
        spec, choice = decision.spec, decision.choice
        return cls(
            name=decision.name,
            implementation=choice.implementation,
            sparsity=decision.sparsity,
            reason=decision.reason,
            candidates=tuple(map(CandidateRow.of, decision.candidates)),
            seconds=decision.seconds,
            method=choice.method,
            tiling=dict(choice.tiling),
            lossy=dict(choice.lossy),
            input_shape=spec.in_shape,
            output_shape=spec.out_shape,
            kernel=spec.kernel,
            stride=spec.stride,
            dilation=spec.dilation,
            groups=spec.groups,
            residual=spec.residual,
            activation=spec.activation.kind,
            operation=decision.origin,
            precision=spec.precision,
        )

    @property
    def runner_up(self) -> CandidateRow | None:
        others = [c for c in self.timed_candidates if c.implementation != self.implementation]
        return others[0] if others else None

    @property
    def torch_seconds(self) -> float | None:
        """The time of PyTorch's own convolution at its best, if it was timed."""
        timed = (c.seconds for c in self.timed_candidates if c.implementation == "torch")
        return self.wide_torch_seconds or next(timed, None)

    @property
    def timed_candidates(self) -> list[CandidateRow]:
        """Fastest first."""
        timed = [c for c in self.candidates if c.seconds is not None and not c.failed_parity]
        return sorted(timed, key=lambda candidate: candidate.seconds or 0.0)


@dataclass(frozen=True)
class Skipped:
    """A module or convolution that still runs as the user wrote it."""

    name: str
    reason: str


@dataclass(frozen=True)
class TorchCost:
    """What all calls of one of PyTorch's operations take of the optimised model's time."""

    operation: str
    calls: int
    share: float


@dataclass(frozen=True)
class SizeResult:
    """The outcome at one more input size."""

    input_shapes: tuple[tuple[int, ...], ...]
    layers: tuple[LayerRow, ...]
    parity: Parity | None = None
    timing: Timing | None = None


@dataclass(frozen=True)
class Environment:
    device: str = "cpu"
    dtype: str = "float32"
    threads: int = 1
    hardware: str = ""
    tf32: bool | None = None  # on CUDA, for both sides of parity and timing; None elsewhere
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def machine(self) -> str:
        """The hardware, with the number of threads where that matters."""
        threads = f", {counted(self.threads, 'thread')}" * (self.device == "cpu")
        return (self.hardware or self.device) + threads


@dataclass(frozen=True, repr=False)
class ReportData:
    """What `optimize` chose and measured."""

    model: str
    input_shapes: tuple[tuple[int, ...], ...]
    layers: tuple[LayerRow, ...]
    parity: Parity
    timing: Timing | None = None
    environment: Environment = field(default_factory=Environment)
    input_source: str = ""  # where the shape came from, if the caller gave none
    force: str | None = None
    kept_original: str = ""  # why the original computation was returned, if it was
    skipped: tuple[Skipped, ...] = ()
    other_sizes: tuple[SizeResult, ...] = ()
    pruning: PruningSummary | None = None
    lossy: LossyError | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    seconds: float | None = None  # spent optimising, pruning and quantising aside
    steps: tuple[LossyStep, ...] = ()  # in the order in which they were applied
    quantization: QuantizationSummary | None = None
    native_share: float | None = None  # of a call's time, in generated code; None on a GPU
    torch_costs: tuple[TorchCost, ...] = ()  # largest first
    regions: int = 0  # that one call runs
    weights_changed: bool = False  # since `optimize`, so that nothing has been measured on them
    alternatives: tuple[Alternative, ...] = ()  # with `precision`, the exact model first
    suggestion: str = ""  # after an exact run, the mode to try next
    export_blockers: tuple[str, ...] | None = None  # empty if it exports; None if that is not known

    @property
    def speedup(self) -> float:
        """Of the returned model over eager PyTorch. NaN once its weights have changed."""
        if self.weights_changed and not self.kept_original:
            return math.nan
        return 1.0 if self.kept_original or self.timing is None else self.timing.speedup.median

    @property
    def exact_speedup(self) -> float | None:
        """What the same model gains with no lossy step. None where that was not measured."""
        gain = math.prod(step.gain or 0.0 for step in self.steps)
        return self.speedup / gain if gain > 0 and not math.isnan(self.speedup) else None

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values: what `--json` writes."""
        speedups = {"speedup": self.speedup, "exact_speedup": self.exact_speedup}
        return {"version": REPORT_VERSION, **encode(speedups), **encode(self)}

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """The inverse of `to_dict`. Raises `InputError` on anything else."""
        version = data.get("version") if isinstance(data, dict) else None
        if not isinstance(data, dict) or version != REPORT_VERSION:
            raise InputError(f"this convswap reads report version {REPORT_VERSION}, not {version}")
        report: Self = decode(cls, data, "report")
        if "steps" in data:
            return report
        return replace(report, steps=(*pruning_steps(report.pruning), *report.fft_steps()))

    def fft_steps(self) -> list[LossyStep]:
        """The lossy FFT options in use, as one step or none."""
        if self.lossy is None:
            return []
        options = [f"{key}={value}" for row in self.layers for key, value in row.lossy.items()]
        return [LossyStep(FFT, ", ".join(dict.fromkeys(options)) or "its options on")]
