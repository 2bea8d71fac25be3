"""One convolution across implementations, each with an NCHW tensor in and out."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.cpu.loading import NativeRoutine
from convswap.backends.devices import backend_for
from convswap.backends.implementation import MEMORY_BOUND, Routine
from convswap.backends.torch.fft import FftOps
from convswap.backends.torch.fft.pipeline import time_phases
from convswap.benchmarks.cells import (
    Allowance,
    Row,
    affordable_images,
    allowed_error,
    judge,
    labelled,
    peak_bytes,
    percent_of,
    reason_into,
    require_memory,
    timing_fields,
)
from convswap.benchmarks.comparison import zero_smallest
from convswap.ir.plan import Choice, Tiling
from convswap.ir.spec import ConvSpec
from convswap.support.comparing import LAYER_TOLERANCE, scaled_error
from convswap.support.errors import InputError, ParityError
from convswap.support.progress import Progress
from convswap.support.timer import Spread, time_interleaved
from convswap.tuning.trials import OUT_OF_TIME, best_per_implementation, run_trials

BASELINES = {"F.conv2d": torch.contiguous_format, "F.conv2d channels_last": torch.channels_last}
# Input and output as float32, as the reference, as a candidate's copies and as the error's terms.
LIVE_COPIES = 6
# On a CPU, tilings are compared on as many images as take this much arithmetic. Their reference is
# computed in float64, and that of any further images in float32.
TUNING_MULTIPLY_ADDS = 2**30
# A row is given time for a checked call and a few rounds, and for comparing its result.
_PLANNED_CALLS, _COMPARED_PER_SECOND = 6, 1e8


@dataclass(frozen=True)
class Case:
    """A convolution with a square kernel. Each of its rows starts with these fields."""

    batch: int = 1
    in_channels: int = 64
    out_channels: int = 64
    height: int = 56
    width: int = 56
    kernel: int = 3
    stride: int = 1
    padding: int | None = None  # by default half the kernel
    dilation: int = 1
    groups: int = 1
    dtype: str = "float32"
    sparsity: float = 0.0
    bias: bool = False

    def spec(self, device: str) -> ConvSpec:
        pad = self.kernel // 2 * self.dilation if self.padding is None else self.padding
        return ConvSpec(
            batch=self.batch,
            in_channels=self.in_channels,
            out_channels=self.out_channels,
            in_size=(self.height, self.width),
            kernel=(self.kernel, self.kernel),
            stride=(self.stride, self.stride),
            padding=(pad, pad, pad, pad),
            dilation=(self.dilation, self.dilation),
            groups=self.groups,
            dtype=getattr(torch, self.dtype),
            device=device.partition(":")[0],
        )


@dataclass(frozen=True)
class Problem:
    """A convolution's seeded tensors, and what it must give."""

    spec: ConvSpec
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    expected: Tensor
    tolerance: float

    @classmethod
    def random(cls, spec: ConvSpec, sparsity: float, has_bias: bool) -> Problem:
        """The weights are the same at every batch size."""
        generator = torch.Generator().manual_seed(0)
        weight, bias, x = (
            torch.randn(shape, generator=generator).to(spec.device, spec.dtype)
            for shape in (spec.weight_shape, (spec.out_channels,), spec.in_shape)
        )
        weight /= math.sqrt(weight[0].numel())
        zero_smallest(weight, sparsity)
        constants = (weight, bias if has_bias else None)
        few = _few_images(spec)
        expected = _float64_reference(few, x[: few.batch], *constants)
        eager_error = scaled_error(spec.reference(x[: few.batch], *constants), expected)
        if few.batch < spec.batch:
            wide = weight.float(), bias.float() if has_bias else None
            rest = (
                spec.reference(images.float(), *wide) for images in x[few.batch :].split(few.batch)
            )
            expected = torch.cat([expected, *rest])
        return cls(spec, x, *constants, expected, allowed_error(LAYER_TOLERANCE, x, eager_error))

    @property
    def layer(self) -> tuple[ConvSpec, Tensor, Tensor | None]:
        return self.spec, self.weight, self.bias

    def first(self, images: int) -> Problem:
        spec = replace(self.spec, batch=images)
        return replace(self, spec=spec, x=self.x[:images], expected=self.expected[:images])

    def error(self, result: Tensor) -> float:
        """Image by image, as terms the size of a large batch take long to allocate."""
        if result.shape != self.expected.shape:
            return math.inf
        lowest, highest = self.expected.aminmax()
        scale = max(-lowest.item(), highest.item())
        return max(scaled_error(*each, scale) for each in zip(result, self.expected, strict=True))

    def baseline(self, layout: torch.memory_format) -> Routine:
        spec, weight = self.spec, self.weight.contiguous(memory_format=layout)
        settings = (spec.stride, spec.padding[::2], spec.dilation, spec.groups)
        return lambda x: F.conv2d(
            x.contiguous(memory_format=layout), weight, self.bias, *settings
        ).contiguous()


@torch.no_grad()
def tune(
    spec: ConvSpec,
    weight: Tensor,
    bias: Tensor | None,
    proposal: Mapping[str, Tiling],
    budget: float,
    deadline: float | None = None,
) -> tuple[Choice, float, int]:
    """One implementation's fastest correct tiling, its seconds, and how many were left untried."""
    few = _few_images(spec)
    trials = run_trials(
        few, weight, bias, proposal, in_network=False, budget=budget, deadline=deadline
    )
    (best,) = best_per_implementation(trials)
    if best.choice is None or best.seconds is None:
        raise (ParityError if best.failed_parity else InputError)(best.reason)
    return best.choice, best.seconds, sum(trial.reason == OUT_OF_TIME for trial in trials)


def _few_images(spec: ConvSpec) -> ConvSpec:
    if spec.device != "cpu":
        return spec
    enough = TUNING_MULTIPLY_ADDS // replace(spec, batch=1).multiply_adds
    return replace(spec, batch=min(spec.batch, max(enough, 1)))


def _float64_reference(spec: ConvSpec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In bands of output rows, since float64 convolution unfolds its whole input."""
    weight, bias = weight.double(), None if bias is None else bias.double()
    unfolded_row = spec.in_channels * math.prod(spec.kernel) * spec.out_size[1] * 8
    band = max(MEMORY_BOUND // unfolded_row, 1)
    expected = x.new_empty(spec.out_shape, dtype=torch.float32)
    for image, result in zip(x, expected, strict=True):
        padded = spec.pad(image[None].double())[0]
        for index, rows in enumerate(result.split(band, 1)):
            top = index * band * spec.stride[0]
            window = padded[:, top : top + (rows.shape[1] - 1) * spec.stride[0] + spec.span[0]]
            rows.copy_(F.conv2d(window, weight, bias, spec.stride, 0, spec.dilation, spec.groups))
    return expected


@torch.no_grad()
def measure_convolution(
    case: Case,
    device: str,
    entries: Sequence[tuple[str, Tiling]],
    budget: float | None,
    progress: Progress,
) -> list[Row]:
    """A row for each baseline and for each entry: an implementation's name, and its options.

    To end within `budget`, tilings are left untried, and slow rows are timed on fewer images.
    """
    allowance = Allowance(budget)
    try:
        spec = case.spec(device)
    except InputError as error:  # such as a sweep's kernel that has outgrown the input
        place = {"kernel": case.kernel, "sparsity": case.sparsity, "dtype": case.dtype}
        return [place | {"implementation": name, "reason": str(error)} for name in dict(entries)]
    shared = asdict(case) | {"padding": spec.padding[0]}
    with reason_into(shared):
        shapes = (spec.in_shape, spec.weight_shape, spec.out_shape)
        require_memory(LIVE_COPIES * 4 * sum(map(math.prod, shapes)), spec.device)
        problem = Problem.random(_few_images(spec), case.sparsity, case.bias)
    entries = [*((name, {}) for name in BASELINES), *entries]
    rows = [shared | {"implementation": labelled(name, options)} for name, options in entries]
    if "reason" in shared:
        return rows

    clock = backend_for(spec.device).seconds
    ways: dict[int, Choice | str] = {}  # an implementation's choice, or a baseline's name
    costs: dict[int, float] = {}
    comparing = math.prod(spec.out_shape[1:]) / _COMPARED_PER_SECOND
    for index, (row, (name, options)) in enumerate(zip(rows, entries, strict=True)):
        progress("Tuning", index, len(rows))
        with reason_into(row):
            if name in BASELINES:
                call = partial(problem.baseline(BASELINES[name]), problem.x)
                once = time_interleaved({0: call}, max_rounds=1, clock=clock)[0].median
                ways[index] = name
            else:
                deadline = allowance.tuning_deadline(len(rows) - index)
                racing = allowance.close_race_seconds(len(rows))
                choice, once, untried = tune(*problem.layer, {name: options}, racing, deadline)
                ways[index] = choice
                row |= {"method": choice.method, "tiling": dict(choice.tiling)}
                row["untried_tilings"] = untried
                if name == "fft":
                    row["phase_seconds"] = _fft_phases(problem, choice, spec.batch, deadline)
            costs[index] = _PLANNED_CALLS * once / problem.spec.batch + comparing
    progress("Tuning", len(rows), len(rows))

    images = affordable_images(
        costs, allowance.left, problem.spec.batch, spec.batch, torch.get_num_threads()
    )
    if (most := max(images.values(), default=0)) > problem.spec.batch:
        problem = Problem.random(replace(spec, batch=most), case.sparsity, case.bias)
    calls: dict[int, Callable[[], Tensor]] = {}
    round_seconds = 0.0
    for done, (index, way) in enumerate(ways.items()):
        progress("Checking", done, len(ways))
        with reason_into(rows[index]):
            calls[index], once = _checked_call(problem.first(images[index]), way, rows[index])
            round_seconds += once
    progress("Checking", len(ways), len(ways))

    timing_budget, rounds = allowance.timing(round_seconds)
    timed = time_interleaved(
        calls,
        budget=timing_budget,
        min_rounds=rounds,
        clock=clock,
        warm=spec.device == "cpu",
        progress=percent_of(progress, "Timing"),
    )
    seconds = {
        index: Spread(tuple(each * spec.batch / images[index] for each in spread.samples))
        for index, spread in timed.items()
    }
    baselines = [spread for index, spread in seconds.items() if index < len(BASELINES)]
    baseline = min(baselines, key=lambda spread: spread.median, default=None)
    for index, spread in seconds.items():
        row = rows[index]
        row |= timing_fields(spread, baseline, spec.batch) | {"timed_batch": images[index]}
        row["gflops"] = 2 * spec.multiply_adds / spread.median / 1e9
    return rows


def _checked_call(
    problem: Problem, way: Choice | str, row: Row
) -> tuple[Callable[[], Tensor], float]:
    """The call, and the seconds that it took once."""
    spec, made = problem.spec, []

    def build_and_call() -> None:
        """Together, so that the packed weights and the buffers that a step keeps are counted."""
        if isinstance(way, str):
            step = problem.baseline(BASELINES[way])
        else:
            step = backend_for(spec.device).build(way, *problem.layer)
        if isinstance(step, NativeRoutine):
            step.packed.kernel.compile()
        start = time.perf_counter()
        made.append((step, step(problem.x), time.perf_counter() - start))

    row["peak_bytes"] = peak_bytes(build_and_call, spec.device)
    step, result, once = made.pop()
    if isinstance(step, NativeRoutine):  # which takes these from the system
        row["peak_bytes"] += sum(constant.nbytes for constant in step.packed.constants)
        row["peak_bytes"] += torch.get_num_threads() * step.packed.kernel.scratch_bytes
    lossy = isinstance(way, Choice) and bool(way.lossy)
    judge(row, problem.error(result), problem.tolerance, lossy)
    return partial(step, problem.x), once


def _fft_phases(problem: Problem, choice: Choice, batch: int, deadline: float) -> dict[str, float]:
    """Of the form in torch operations, since the kernel interleaves them. Scaled to `batch`."""
    in_torch, spec = FftOps(), problem.spec
    if in_torch.decline(spec):
        return {}
    tiling = choice.tiling if choice.method == "ops" else in_torch.tilings(spec, 1.0)[0]
    options = {**tiling, **choice.lossy}
    clock = backend_for(spec.device).seconds
    measure = partial(time_phases, clock, *problem.layer, options, problem.x)
    start = time.perf_counter()
    phases, now = measure(rounds=1), time.perf_counter()
    if now + 3 * (now - start) < deadline:
        phases = measure()
    return {phase: spread.median * batch / spec.batch for phase, spread in phases.items()}
